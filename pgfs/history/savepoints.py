"""Creates and looks up savepoints, which are names for versions."""

from collections.abc import Mapping
from contextlib import nullcontext
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from pgfs.errors import PgfsError, UsageError
from pgfs.history import attachments
from pgfs.model import names
from pgfs.model.branches import Branch
from pgfs.model.policy import RISKS, Risk
from pgfs.model.savepoints import Attachment, Savepoint, SavepointExtras
from pgfs.model.versions import View, same_trees, tip_of
from pgfs.store.pg.database import Database, Row
from pgfs.store.pins import Pin

_COLUMNS = "name, version::text, created_at, message, actor, automatic, metadata, expires_at, attachments"


async def create(
    database: Database,
    branch: Branch,
    version: int,
    name: str | None,
    message: str | None,
    actor: str | None,
    extras: SavepointExtras,
    at: datetime | None = None,
) -> Savepoint:
    """With the same `at`, it is safe to repeat when the reply was lost."""
    at = at or datetime.now(UTC)
    if name is not None:
        await _validate(database, branch, name)
    while True:
        async with database.connection() as connection:
            row = await connection.fetchrow(
                f"""
                insert into pgfs_data.savepoint
                select $1, $2, coalesce($3, 'save-' || 1 + greatest(
                           0, (select max(substr(name, 6)::numeric) from pgfs_data.savepoint
                               where workspace = $1 and branch = $2 and name ~ '^save-[0-9]+$'),
                           (select max(substr(name, 6)::numeric) from pgfs_data.savepoints_of($1, $2)
                            where $2 > 1 and name ~ '^save-[0-9]+$'))),
                       $4, $5, $6, $7, false, $8, $9, $10
                where not exists (select from pgfs_data.savepoint
                                  where workspace = $1 and branch = $2 and version = $4 and created_at = $5)
                on conflict do nothing returning {_COLUMNS}
                """,
                branch.workspace_id, branch.id, name, version, at, message, actor, *msgspec.structs.astuple(extras),
            )  # fmt: skip
        row = row or await database.row(
            f"select {_COLUMNS} from pgfs_data.savepoint where workspace = $1 and branch = $2 and created_at = $3",
            branch.workspace_id, branch.id, at,
        )  # fmt: skip
        if row:
            return _savepoint(row)
        if name is not None:
            raise _taken(branch, name)


async def require_free(database: Database, branch: Branch, name: str) -> None:
    """Checks the name early, before work that would be wasted if it were taken."""
    await _validate(database, branch, name)
    query = "select true from pgfs_data.savepoint where workspace = $1 and branch = $2 and name = $3"
    if await database.value(query, branch.workspace_id, branch.id, name):
        raise _taken(branch, name)


def _taken(branch: Branch, name: str) -> PgfsError:
    return PgfsError(f'{branch} has a savepoint named "{name}" already.', "choose another name, or give none")


class AutomaticReason(NamedTuple):
    """Why an automatic savepoint is taken, and what to attach to it."""

    message: str
    risk: Risk
    """The risk decides how long gc keeps the savepoint."""
    actor: str | None = None
    files: Mapping[str, bytes] = {}


async def ensure(database: Database, branch: Branch, view: View, reason: AutomaticReason) -> str:
    """Returns the name of a savepoint of this tree. It takes an automatic one if none exists.

    An existing automatic savepoint is renewed, so that it lasts at least as long as a new one would.
    """
    workspace, now = branch.workspace_id, datetime.now(UTC)
    name: str | None = await database.value(
        """
        with found as (
            select * from pgfs_data.savepoints_of($1, $2)
            where version = any($3) and (automatic or expires_at is null) order by automatic, created_at desc limit 1
        ), renewed as (
            update pgfs_data.savepoint s
            set needed_at = greatest(s.needed_at, least($4, clock_timestamp())),
                risk = ($6::text[])[greatest(array_position($6, s.risk), array_position($6, $5))]
            from found f where s.workspace = $1 and (s.branch, s.name) = (f.branch, f.name) and s.automatic
              -- A token may not change one that a wrong clock has dated far ahead.
              and (s.needed_at > clock_timestamp() + interval '1 day' and pgfs_data.is_tenant()) is not true
        )
        select name from found
        """,
        workspace, branch.id, same_trees(view), now, reason.risk, RISKS,
    )  # fmt: skip
    return name or await _take(database, branch, tip_of(view), reason, now)


async def _take(database: Database, branch: Branch, version: int, reason: AutomaticReason, now: datetime) -> str:
    workspace, name = branch.workspace_id, ""
    async with Pin(database, workspace, None) if reason.files else nullcontext():
        attached = await attachments.store(database, workspace, reason.files)
        while not name:
            name = await database.value(
                "insert into pgfs_data.savepoint values ($1, $2, 'auto-' || pgfs_data.next_entry($1), $3, $4, $5, $6,"
                " true, default, null, $7, $8) on conflict do nothing returning name",
                workspace, branch.id, version, now, reason.message, reason.actor, attached, reason.risk,
            )  # fmt: skip
    return name


async def of(database: Database, branch: Branch) -> list[Savepoint]:
    """Oldest first."""
    rows = await database.fetch(
        f"select {_COLUMNS} from pgfs_data.savepoints_of($1, $2) s order by s.version, created_at",
        branch.workspace_id, branch.id,
    )  # fmt: skip
    return [_savepoint(row) for row in rows]


async def version_of(database: Database, branch: Branch, name: str) -> int | None:
    found: int | None = await database.value(
        "select version from pgfs_data.savepoints_of($1, $2) where name = $3", branch.workspace_id, branch.id, name
    )
    return found


async def latest(database: Database, branch: Branch) -> Savepoint | None:
    """The savepoint that `rollback` and `diff` use by default."""
    own = "(select * from pgfs_data.savepoint where workspace = $1 and branch = $2 and version >> 36 >= $2)"
    for among in (own, "pgfs_data.savepoints_of($1, $2)"):
        if row := await database.row(
            f"select {_COLUMNS} from {among} s where not automatic order by s.version desc, created_at desc limit 1",
            branch.workspace_id, branch.id,
        ):  # fmt: skip
            return _savepoint(row)
    return None


async def owner_of(database: Database, branch: Branch, name: str) -> tuple[str | None, int]:
    """The name of the savepoint's branch, or None if that was deleted, and the savepoint's version."""
    row = await database.row(
        "select case when b.deleted_at is null then b.name end, s.version from pgfs_data.savepoints_of($1, $2) s"
        " join pgfs_data.branch b on b.workspace = $1 and b.id = s.branch where s.name = $3",
        branch.workspace_id, branch.id, name,
    )  # fmt: skip
    if row is None:
        raise PgfsError(f'{branch} has no savepoint named "{name}".', "pgfs savepoints")
    return row[0], row[1]


async def _validate(database: Database, branch: Branch, name: str) -> None:
    names.validate(name, "savepoint")
    row = await database.row(
        "select pgfs_data.is_reserved_name($2),"
        " exists (select from pgfs_data.branch where workspace = $1 and name = $2)",
        branch.workspace_id, name,
    )  # fmt: skip
    assert row is not None
    if any(row):
        meaning = "a branch" if row[1] else "a time, a version or a step"
        raise UsageError(f'"{name}" would read as {meaning}.', f"use a name such as {names.derive('at-' + name)}")


def _savepoint(row: Row) -> Savepoint:
    name, version, created_at, message, actor, automatic, metadata, expires_at, attached = row
    return Savepoint(
        name, version, created_at, message, actor, automatic,
        msgspec.json.decode(metadata), expires_at, msgspec.json.decode(attached, type=list[Attachment]),
    )  # fmt: skip
