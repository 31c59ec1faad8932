"""Describes whose work a command means, and finds others' work in a range of versions."""

from dataclasses import dataclass

from pgfs.history import thinning
from pgfs.history.clauses import CHANGES_TREE
from pgfs.model.edits import RevertedWork
from pgfs.model.operations import Caller
from pgfs.model.versions import View
from pgfs.store.pg.database import Database

_LAST = 2**63 - 1

IS_CHOSEN = """
    coalesce((o.step = any($3::bigint[]) or o.actor = $4 and (o.pid = any($9::integer[])) is not true or o.pid = $5)
             and o.version > $6 and o.version <= $7 and (o.step is null or not $8), false)
"""
"""SQL condition: operation `o` is part of the chosen work. Pass WorkChoice.arguments as $3 to $9."""
IS_LATE = """
    coalesce(o.process is distinct from 'pgfs' and (o.process = 'git' and o.path like '%/.git/%') is not true and case
        when o.step is not null then o.at > (select ended_at from pgfs_data.step where workspace = $1 and id = o.step
                                                and (agent is null or command is not null))
        else not $8 and o.at <@ (
            select tstzmultirange(tstzrange(min(started_at) filter (where agent is not null), null))
                   - range_agg(tstzrange(least(started_at, ended_at), ended_at, '[]'))
            from pgfs_data.step where actor = $4 and workspace = $1 having bool_or(agent is not null))
    end, false)
"""
"""SQL condition: the chosen operation `o` is *late*: a program that a step left running made it after the step ended.

A program that has detached itself has no step. But an agent with hooks does nothing between its steps, so its writes at
such times are late too. git's background upkeep is not late, nor is a formatter that follows an agent's edit.
"""


@dataclass(frozen=True)
class WorkChoice:
    """The work of these steps, of this actor and of this process, between two versions."""

    steps: frozenset[int] = frozenset()
    actor: str | None = None
    pid: int | None = None
    after: int = 0
    until: int = _LAST
    outside_steps: bool = False
    """Only operations that belong to no step."""
    includes_late: bool = False
    """Also what a step's programs wrote after it had ended."""
    spared: frozenset[int] = frozenset()
    """The pids of the actor's processes whose work is not chosen."""

    @property
    def arguments(self) -> tuple[object, ...]:
        return sorted(self.steps), self.actor, self.pid, self.after, self.until, self.outside_steps, list(self.spared)

    def includes(self, caller: Caller) -> bool:
        if self.outside_steps and caller.step:
            return False
        by_actor = caller.actor is not None and caller.actor == self.actor and caller.pid not in self.spared
        return by_actor or caller.step in self.steps or (caller.pid is not None and caller.pid == self.pid)

    def covers(self, taken: RevertedWork) -> bool:
        """Whether all the work that an earlier revert took back lies within this choice."""
        if self.outside_steps and not taken.outside_steps:
            return False
        by_actor = self.actor is not None and taken.actor == self.actor
        by_step = bool(taken.steps) and self.steps.issuperset(taken.steps)
        return (by_actor or by_step) and self.after < taken.first and taken.last <= self.until


async def first_of_another(
    database: Database, workspace: int, versions: View, choice: WorkChoice, condition: str = "true", *arguments: object
) -> tuple[str, str] | None:
    """The actor and the path of an operation that is not chosen, if there is one."""
    row = await database.row(
        f"select coalesce(o.actor, 'an unknown writer'), o.path from pgfs_data.log_in($1, $2) o"
        f" where not {IS_CHOSEN} and {CHANGES_TREE} and o.span is null and {condition}"
        " order by o.change is null, o.version desc limit 1",
        workspace, versions, *choice.arguments, *arguments,
    )  # fmt: skip
    if not row and await thinning.last_in(database, workspace, versions):
        return "anyone", "files in history that gc has thinned"
    return (row[0], row[1]) if row else None


async def any_of_another(database: Database, workspace: int, versions: View, choice: WorkChoice) -> bool:
    """Whether any operation is late or not chosen. Unlike in first_of_another(), a rollback counts too."""
    query = (
        f"select true from pgfs_data.log_in($1, $2) o where (not {IS_CHOSEN} or {IS_LATE})"
        " and o.kind not in ('close', 'flush') limit 1"
    )
    found = await database.value(query, workspace, versions, *choice.arguments)
    return bool(found or await thinning.last_in(database, workspace, versions))
