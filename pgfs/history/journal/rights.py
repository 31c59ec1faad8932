"""Refuses what an agent may not do unless the policy gives it the right. Each refusal is logged."""

from typing import NoReturn

from pgfs.errors import RefusedError
from pgfs.history.clauses import IN_DATABASES
from pgfs.history.databases import timeline
from pgfs.history.edits.work_choice import WorkChoice, first_of_another
from pgfs.history.journal import decisions
from pgfs.history.journal.decisions import Question
from pgfs.model import databases, paths
from pgfs.model.branches import Branch
from pgfs.model.databases import SNAPSHOT
from pgfs.model.operations import Caller
from pgfs.model.policy import Policy, Right
from pgfs.model.versions import View, missing_from
from pgfs.store.pg.database import Database

_IS_NO_CLIENTS = f"(not {IN_DATABASES} or o.process = 'pgfs' and o.path !~ '^(/[^/]+){{3}}/{SNAPSHOT}')"
"""Among the databases' files, only an edit counts. A client may write them without changing anything."""


def hint_for(right: Right) -> str:
    return f'ask a person to do it, or to add "{right}" to agents.may in the policy'


async def refuse(database: Database, branch: Branch, caller: Caller, question: Question, hint: str) -> NoReturn:
    await decisions.log(database, branch, caller, question, "refused")
    raise RefusedError(f"{caller.actor or 'An agent'} may not {question.action}: {question.reason}.", hint)


async def require(
    database: Database, branch: Branch, policy: Policy, caller: Caller, right: Right, action: str
) -> None:
    if not policy.allows(caller, right):
        await refuse(database, branch, caller, Question("right", action, "it is an agent"), hint_for(right))
    if policy.binds(caller):
        await decisions.log(database, branch, caller, Question("right", action, f"agents may {right}"), "allowed")


async def require_own_rollback(database: Database, branch: Branch, caller: Caller, old: View, new: View) -> None:
    """Refuses a rollback that takes back others' work, or that goes to another branch's tree: an unreviewed merge."""
    workspace, own = branch.workspace_id, WorkChoice(actor=caller.actor)
    if other := await first_of_another(database, workspace, missing_from(old, new), own, _IS_NO_CLIENTS):
        name = databases.name_in(paths.in_tree(other[1]))
        reason = f"that would also take back what {other[0]} did to {f'database {name}' if name else other[1]}"
    elif other := await timeline.other_client(database, workspace, old, new, caller.actor):
        reason = f"that would also take back what {other[0]} did to database {other[1]}"
    elif not await database.value(
        "select $3::int8multirange <@ pgfs_data.timeline($1, $2)", branch.workspace_id, branch.id, new
    ):
        reason = "that is another branch's tree"
    else:
        return
    hint = "pgfs revert --step N takes back only your own work, and pgfs merge takes in a branch's"
    await refuse(database, branch, caller, Question("right", "roll back", reason), hint)
