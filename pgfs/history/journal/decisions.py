"""Stores the policy's decisions, the questions that wait for an answer, and the supervisors that can answer them."""

from collections.abc import Collection
from typing import NamedTuple
from uuid import UUID

from pgfs.model import paths
from pgfs.model.branches import Branch
from pgfs.model.operations import Caller
from pgfs.model.steps import Decision
from pgfs.store.pg.database import Database

SUPERVISOR_SECONDS = 5
"""How long a supervisor counts as present after its last heartbeat."""

_LISTED = """
    select d.id, b.name, d.at, d.kind, d.actor, d.step, d.action, d.risk, d.reason, d.verdict, d.expires_at,
           d.decided_by, d.decided_at
    from pgfs_data.decision d join pgfs_data.branch b on b.workspace = $1 and b.id = d.branch
    where d.workspace = $1
"""
_IS_OPEN = "verdict = 'waiting' and coalesce(d.expires_at > clock_timestamp(), true)"
IS_ATTENDING = f"s.expires_at - clock_timestamp() between '0' and interval '{SUPERVISOR_SECONDS + 60} s'"
"""SQL condition: supervisor `s` is present. The upper bound drops a dead one after the clock was set back."""
_IS_OUTDATED = "expires_at is not null and at > clock_timestamp() + interval '1 minute'"
"""The clock was set back, so the question's timeout would come too late."""


class Question(NamedTuple):
    kind: str
    action: str
    reason: str | None = None
    risk: str | None = None
    seconds: float | None = None
    """How long to wait for an answer. None waits for ever."""
    supervisor: UUID | None = None


async def log(database: Database, branch: Branch, caller: Caller, question: Question, verdict: str) -> int:
    kind, action, reason, risk, seconds, supervisor = question
    number: int = await database.value(
        "insert into pgfs_data.decision values ($1, pgfs_data.next_entry($1), $2, clock_timestamp(), $3, $4, $5, $6,"
        " $7, $8, $9, clock_timestamp() + make_interval(secs => $10), $11) returning id",
        branch.workspace_id, branch.id, kind, caller.actor, caller.step, paths.storable(action), risk,
        reason and paths.storable(reason), verdict, seconds, supervisor,
    )  # fmt: skip
    return number


async def numbered(database: Database, workspace: int, numbers: Collection[int]) -> list[Decision]:
    """The decisions with these numbers. First it closes the questions that have timed out or lost their supervisor."""
    await database.fetch(
        f"""
        update pgfs_data.decision d
        set verdict = case when expires_at <= clock_timestamp() or supervisor is not null and {_IS_OUTDATED}
                           then 'timed out' else 'abandoned' end,
            decided_at = clock_timestamp()
        where workspace = $1 and id = any($2) and verdict = 'waiting'
          and (expires_at <= clock_timestamp() or {_IS_OUTDATED} or supervisor is not null and not exists (
              select from pgfs_data.supervisor s
              where s.workspace = $1 and s.id = d.supervisor and {IS_ATTENDING}))
        """,
        workspace, list(numbers),
    )  # fmt: skip
    return [Decision(*row) for row in await database.fetch(f"{_LISTED} and d.id = any($2)", workspace, list(numbers))]


async def answer(
    database: Database, workspace: int, number: int, verdict: str, actor: str | None, reason: str | None = None
) -> bool:
    """False if the question is no longer waiting."""
    return bool(
        await database.value(
            "update pgfs_data.decision d set verdict = $3, decided_by = $4, decided_at = clock_timestamp(),"
            f" reason = coalesce($5, reason) where workspace = $1 and id = $2 and {_IS_OPEN} returning true",
            workspace, number, verdict, actor, reason and paths.storable(reason),
        )
    )  # fmt: skip


async def waiting(database: Database, workspace: int) -> list[Decision]:
    """The questions that wait for a person's answer."""
    query = f"{_LISTED} and d.kind in ('approval', 'brake') and {_IS_OPEN} order by d.id"
    return [Decision(*row) for row in await database.fetch(query, workspace)]


async def pauses(database: Database, branch: Branch) -> dict[str | None, int]:
    """Maps each actor that the brake has paused to its decision's number."""
    rows = await database.fetch(
        "select actor, id from pgfs_data.decision"
        " where kind = 'brake' and workspace = $1 and verdict = 'waiting' and branch = $2",
        branch.workspace_id, branch.id,
    )  # fmt: skip
    return {row[0]: row[1] for row in rows}


async def latest(database: Database, workspace: int, actor: str | None, limit: int | None) -> list[Decision]:
    """The latest decisions of all branches, oldest first."""
    query = f"{_LISTED} and d.actor is not distinct from coalesce($2, d.actor) order by d.id desc limit $3"
    return [Decision(*row) for row in reversed(await database.fetch(query, workspace, actor, limit))]


async def attend(database: Database, workspace: int, supervisor: UUID, branch: int | None) -> None:
    """A supervisor's heartbeat. `branch` is None if it supervises all branches."""
    await database.fetch(
        """
        with gone as (
            delete from pgfs_data.supervisor where workspace = $1 and id <> $2 and expires_at < now() - interval '1 h'
        )
        insert into pgfs_data.supervisor values ($1, $2, $3, clock_timestamp() + make_interval(secs => $4))
        on conflict (workspace, id) do update set expires_at = excluded.expires_at
        """,
        workspace, supervisor, branch, SUPERVISOR_SECONDS,
    )  # fmt: skip


async def leave(database: Database, workspace: int, supervisor: UUID) -> None:
    await database.fetch("delete from pgfs_data.supervisor where workspace = $1 and id = $2", workspace, supervisor)


async def asked_of(database: Database, workspace: int, supervisor: UUID) -> dict[int, int]:
    """Maps each question that waits for this supervisor to its step."""
    rows = await database.fetch(
        "select id, step from pgfs_data.decision d"
        f" where kind = 'supervision' and workspace = $1 and {_IS_OPEN} and supervisor = $2",
        workspace, supervisor,
    )  # fmt: skip
    return {row[0]: row[1] for row in rows}
