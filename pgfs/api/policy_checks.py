"""Shows and sets the policy, answers approvals, and checks commands and edits against the policy."""

import asyncio
import stat
from fnmatch import fnmatchcase

from pgfs.api import discovery
from pgfs.api.arguments import checked_limit
from pgfs.api.handle import WorkspaceHandle
from pgfs.daemon import registry
from pgfs.daemon.control import protocol
from pgfs.errors import PgfsError, RefusedError, UsageError
from pgfs.history.edits import restore
from pgfs.history.edits.draft import Draft
from pgfs.history.journal import brake, policies, reviews, rights
from pgfs.history.journal import decisions as log
from pgfs.history.journal.decisions import Question
from pgfs.model import paths
from pgfs.model.branches import Branch
from pgfs.model.policy import Policy, Right
from pgfs.model.steps import Decision, PolicyText
from pgfs.model.tokens import Access

_TAKING_IN = ("merge", "replay", "restore")
_TAKING_BACK = ("revert", "undo", "redo")


def in_force(workspace: WorkspaceHandle) -> policies.InForce:
    return workspace.connection.call(policies.in_force(workspace.connection.database, workspace.branch.workspace_id))


def policy(workspace: WorkspaceHandle) -> PolicyText:
    """The policy in force, as it was written."""
    from pgfs.policy.parser import template

    connection = workspace.connection
    stored = connection.call(policies.text(connection.database, workspace.branch.workspace_id))
    return stored or PolicyText(template(), None, None)


def default_rules() -> PolicyText:
    from pgfs.policy.risk_rules import default_rules_text

    return PolicyText(default_rules_text(), None, None)


def check_policy(content: bytes, source: str) -> PolicyText:
    """Parses a policy without storing it, so it needs no workspace."""
    from pgfs.policy.parser import decode, parse

    parse(content, source)
    return PolicyText(decode(content, source), None, None, dry_run=True)


def set_policy(
    workspace: WorkspaceHandle, text: str | bytes, *, source: str = "The policy", dry_run: bool = False
) -> PolicyText:
    """Replaces the policy of all the workspace's branches, with immediate effect. Errors call the text `source`."""
    from pgfs.policy.parser import decode, parse

    content = text.encode("utf-8", "surrogatepass") if isinstance(text, str) else text
    if dry_run:
        return check_policy(content, source)
    parsed = parse(content, source)
    require(workspace, "set-policy", "change the policy")
    database, call, branch = workspace.connection.database, workspace.connection.call, workspace.branch
    caller = workspace.caller()
    stored = call(policies.put(database, branch.workspace_id, decode(content, source), caller.actor))
    call(log.log(database, branch, caller, Question("policy", "set the policy"), "allowed"))
    for record in registry.records():
        if record.branch.workspace_key == branch.workspace_key and record.writes:
            registry.note_failing_closed(record, parsed.fail_closed)
    reload_mounts(workspace.branch)
    return stored


def approvals(workspace: WorkspaceHandle) -> list[Decision]:
    """The steps and the paused actors that wait for a person's approval, on any branch."""
    return workspace.connection.call(log.waiting(workspace.connection.database, workspace.branch.workspace_id))


def approve(workspace: WorkspaceHandle, id: int, *, deny: bool = False) -> Decision:
    """Lets a critical step run, or a paused actor continue. With `deny`, refuses the step."""
    database, call, branch = workspace.connection.database, workspace.connection.call, workspace.branch
    require(workspace, "approve", f"{'deny' if deny else 'approve'} {id}")
    found = call(log.numbered(database, branch.workspace_id, [id])) if 0 < id < 1 << 62 else []
    if not found or found[0].kind not in ("approval", "brake"):
        raise PgfsError(f"There is no approval {id}.", "pgfs approvals")
    if deny and found[0].kind == "brake":
        hint = f"pgfs revert --actor {found[0].actor} takes its work back"
        raise UsageError(f"{found[0].actor} stays paused until it is approved, so there is nothing to deny.", hint)
    verdict = "refused" if deny else "approved"
    is_answered = call(log.answer(database, branch.workspace_id, id, verdict, workspace.caller().actor))
    (decision,) = call(log.numbered(database, branch.workspace_id, [id]))
    if not is_answered:
        raise PgfsError(f"Approval {id} no longer waits: it is {decision.verdict}.", "pgfs approvals")
    if decision.kind == "brake":
        reload_mounts(workspace.branch)
    return decision


def decisions(workspace: WorkspaceHandle, *, actor: str | None = None, limit: int | None = None) -> list[Decision]:
    """The policy's latest decisions, on any branch, oldest first."""
    connection, wanted = workspace.connection, None if actor is None else paths.storable(actor)
    return connection.call(log.latest(connection.database, workspace.branch.workspace_id, wanted, checked_limit(limit)))


def require(workspace: WorkspaceHandle, right: Right, action: str, access: Access | None = None) -> None:
    """Refuses an agent that lacks the right, and a token that lacks the matching access."""
    workspace.require_access(access or ("write" if right == "take-back-others" else "admin"))
    if (caller := workspace.caller()).is_agent:
        connection, rules = workspace.connection, in_force(workspace).policy
        connection.call(rights.require(connection.database, workspace.branch, rules, caller, right, action))


async def check_edit(draft: Draft) -> None:
    """Refuses an edit that the policy does not allow."""
    database, branch, caller = draft.database, draft.branch, draft.caller
    in_force = await policies.in_force(database, branch.workspace_id)
    rules = in_force.policy
    if rules.binds(caller) and draft.kind not in _TAKING_BACK:
        await _check_agents_edit(draft, rules)
    if draft.kind == "edit" and (number := await brake.apply(draft, rules)):
        await asyncio.to_thread(reload_mounts, branch)
        raise RefusedError(
            f"{caller.actor} deletes in bulk, and is paused, so nothing was changed.",
            f"a person runs: pgfs approve {number}",
        )
    if (source := await unreviewed_source(draft, in_force)) is not None:
        reason = f"{source} has not passed a review as it is now"
        await log.log(database, branch, caller, Question("review", f"{draft.kind} from {source}", reason), "refused")
        raise RefusedError(f"The policy refuses this {draft.kind}: {reason}.", f"pgfs review {source}")


async def unreviewed_source(draft: Draft, rules: policies.InForce) -> str | None:
    """The branch that must pass a review before the policy allows this edit, if there is one."""
    review = rules.policy.review
    is_guarded = review.required and any(fnmatchcase(draft.branch.name, name) for name in review.into)
    if not (is_guarded and draft.kind in _TAKING_IN and draft.source):
        return None
    return await reviews.unreviewed(draft.database, draft.branch, await draft.trees.view(draft.source), rules.number)


async def _check_agents_edit(draft: Draft, rules: Policy) -> None:
    from pgfs.policy.bounds import Bounds

    database, branch, caller, bounds = draft.database, draft.branch, draft.caller, Bounds(rules)
    if number := (await log.pauses(database, branch)).get(caller.actor):
        question = Question("brake", draft.kind, "it is paused")
        await rights.refuse(database, branch, caller, question, f"a person runs: pgfs approve {number}")
    changes = draft.changes()
    touched = [(change.path, change.old_path, change.kind == "directory") for change in changes]
    if draft.kind == "edit":  # each call counts, as it does in a mount
        touched = [
            (
                paths.spelled(op.path),
                (op.old_path and paths.spelled(op.old_path)) or None,
                stat.S_ISDIR(op.attributes.mode),
            )
            for op in draft.operations
        ]
    for new, former, is_directory in () if bounds.is_empty else touched:
        for path in filter(None, (new, former)):
            if objection := bounds.objection(caller.actor, path, is_directory, bool(former)):
                question = Question("path", f"{draft.kind} that", objection)
                await rights.refuse(database, branch, caller, question, "leave that path out, or ask a person")
    if draft.kind == "restore" and draft.source and not rules.allows(caller, "take-back-others"):
        old = await draft.trees.view(draft.source)
        if other := await restore.overwritten(draft, old, [change.path for change in changes]):
            question = Question("right", "restore that", f"it would take back what {other[0]} did to {other[1]}")
            hint = "pgfs revert --step N takes back only your own work"
            await rights.refuse(database, branch, caller, question, hint)


def reload_mounts(branch: Branch) -> None:
    """Makes the workspace's mounts on this machine read its settings again."""
    key = branch.workspace_key
    for daemon in discovery.daemons(lambda record: record.branch.workspace_key == key):
        daemon.ask_if_running(protocol.Reload(), type(None))
