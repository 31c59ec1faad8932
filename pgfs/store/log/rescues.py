"""Finds out what a writer committed to a rescue branch after it lost the lease."""

from datetime import datetime
from typing import NamedTuple
from uuid import UUID

from pgfs.model.versions import first_version, segment_of
from pgfs.store.pg.database import Database


class Rescued(NamedTuple):
    branch: str
    head: int
    head_at: datetime
    inodes: set[int]
    pids: set[int]


async def of_writer(database: Database, workspace: int, writer: UUID) -> Rescued | None:
    """Call it when the writer's whole queue is committed. None if no rescue branch was needed."""
    last = await database.row(
        """
        select b.name, t.last_version, o.at
        from (select * from pgfs_data.batch where writer = $1 order by position desc, last_version desc limit 1) t
        join pgfs_data.segment s on s.workspace = t.workspace and s.number = pgfs_data.segment_of(t.last_version)
        join pgfs_data.branch b on b.workspace = s.workspace and b.id = s.branch
        cross join pgfs_data.log_at(t.workspace, t.last_version) o
        where t.last_version <> t.position
        """,
        writer,
    )
    if not last:
        return None
    name, head, at = last
    row = await database.row(
        "select array(select * from pgfs_data.stamped_inodes($1, $2)),"
        " array(select distinct pid from pgfs_data.log_in($1, $2) where pid is not null)",
        workspace, ((first_version(segment_of(head)) + 1, head),),
    )  # fmt: skip
    assert row
    return Rescued(name, head, at, set(row[0]), set(row[1]))
