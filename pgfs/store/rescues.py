"""What went to a rescue branch."""

from typing import NamedTuple
from uuid import UUID

from pgfs.model.versions import first_version, segment_of
from pgfs.store.database import Database


class Rescued(NamedTuple):
    head: int
    inodes: set[int]
    pids: set[int]


async def of_writer(database: Database, workspace: int, writer: UUID) -> Rescued:
    """Call when all of its queue is committed."""
    head = await database.value(
        "select last_version from pgfs_data.batch where writer = $1 order by position desc, last_version desc limit 1",
        writer,
    )
    row = await database.row(
        "select array(select * from pgfs_data.stamped_inodes($1, $2)),"
        " array(select distinct pid from pgfs_data.operation"
        "       where workspace = $1 and version between $3 and $4 and pid is not null)",
        workspace, ((first := first_version(segment_of(head)) + 1, head),), first, head,
    )  # fmt: skip
    assert row
    return Rescued(head, set(row[0]), set(row[1]))
