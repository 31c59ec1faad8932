"""Stores the results of `pgfs drill`, which rehearses a restore."""

import msgspec

from pgfs.model.backups import Drill
from pgfs.store.pg.database import Database


async def record(database: Database, workspace: int, d: Drill) -> Drill:
    number = await database.value(
        """
        insert into pgfs_data.drill
        values ($1, pgfs_data.next_entry($1), $2, $3, $4, $5, $6, $7::text::bigint, $8, $9, $10, $11, $12, $13, $14)
        returning id
        """,
        workspace, d.at, d.seconds, d.actor, d.branch, d.ref, d.version, d.backup, d.entries, d.bytes, d.hash,
        d.command, d.exit_status, d.problem,
    )  # fmt: skip
    return msgspec.structs.replace(d, id=number)


async def latest(database: Database, workspace: int, limit: int | None) -> list[Drill]:
    """Oldest first."""
    rows = await database.fetch(
        """
        select id, at, seconds, actor, branch, problem is null as passed, problem, ref, version::text,
               backup::text, entries, bytes, hash, command, exit_status
        from pgfs_data.drill where workspace = $1 order by id desc limit $2
        """,
        workspace, limit,
    )  # fmt: skip
    return [Drill(**dict(row.items())) for row in reversed(rows)]
