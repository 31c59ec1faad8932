"""The operations on a branch's timeline, newest first."""

from datetime import datetime
from pathlib import PurePosixPath

import msgspec

from pgfs.model.reports import Branch, LogEntry
from pgfs.store.database import Database


class Filter(msgspec.Struct, frozen=True):
    path: str | None = None
    """That path, and all below it."""
    actor: str | None = None
    after_version: int = 0
    after_time: datetime | None = None


# What happened at a path or below it, the moves of its directories, and the rollbacks across any of those.
_AT_PATH = """
    and o.version in (
        with direct as materialized (
            select version from pgfs_data.operation
            where workspace = $1
              and (path = $8 or path ^@ ($8 || '/') or old_path = $8 or old_path ^@ ($8 || '/')
                   or old_path = any ($9) or path = any ($9) and old_path is not null)
        )
        select version from direct
        union all
        select r.version from pgfs_data.rollback r
        where r.ws = $1 and exists (
            select from pgfs_data.stretches_between($1, r.replaced, r.base) stretch
            where stretch && (select range_agg(int8range(version, version, '[]')) from direct))
    )
"""


async def page(database: Database, branch: Branch, wanted: Filter, before: int | None, count: int) -> list[LogEntry]:
    path = PurePosixPath(wanted.path or "/")
    by_path = [wanted.path, [str(parent) for parent in path.parents]] if path.parents else []
    rows = await database.fetch(
        f"""
        with saved as (
            select version, array_agg(name order by created_at) as names
            from pgfs_data.savepoints_of($1, $2) group by version
        )
        select o.version::text, o.at, o.kind, o.path, o.old_path,
               case when pgfs_data.kind_of(o.mode) <> 'directory' then o.size end,
               o.actor, o.process, o.pid, o.step,
               o.version <@ (select pgfs_data.view_of($1, head) from pgfs_data.branch where workspace = $1 and id = $2),
               (select base::text from pgfs_data.segment
                where workspace = $1 and number = pgfs_data.segment_of(o.version)
                  and o.version = pgfs_data.first_version(pgfs_data.segment_of(o.version))),
               coalesce(saved.names, '{{}}')
        from (
            select * from pgfs_data.operation o
            where o.workspace = $1 and o.version > $3 and o.version < $4
              and o.version <@ (select pgfs_data.timeline($1, $2))
              and ($5::text is null or o.actor = $5) and ($6::timestamptz is null or o.at > $6)
              {_AT_PATH if by_path else ""}
            order by o.version desc limit $7
        ) o left join saved using (version)
        order by o.version desc
        """,
        branch.workspace_id, branch.id, wanted.after_version, before or (1 << 63) - 1, wanted.actor,
        wanted.after_time, count, *by_path,
    )  # fmt: skip
    return [LogEntry(*row) for row in rows]
