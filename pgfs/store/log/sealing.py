"""Seals batches, so that gc and purge may change their rows.

Sealing verifies a batch's digest, adds its rows to the seal's sum, and drops the digest. A batch that does not match
its digest is never sealed.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence

from pgfs.errors import DamageError
from pgfs.model.versions import first_version, segment_of, spell
from pgfs.store.log import audit
from pgfs.store.log.rows import Batch
from pgfs.store.log.tables import KEYS
from pgfs.store.pg.database import Connection, Row

# Within an edit, a directory's state is not repeated for each entry, so it may lie in an earlier batch.
_STAMPED = """
    select distinct inode from pgfs_data.inode_version
    where workspace::bigint = $1::integer and last_version <= $3
      and last_version >= case when mode >> 12 = 4 then (
              select least($2, (select version from pgfs_data.edit_around($1, $2)))) else $2 end
      and last_version >= (select least($2, (select version from pgfs_data.edit_around($1, $2))))
"""
_ROWS = {
    "operation": "select * from pgfs_data.operation where workspace = $1 and version between $2 and $3",
    "inode_version": """
        select * from pgfs_data.inode_version where workspace::bigint = $1::integer and last_version between $2 and $3
    """,
    "entry_version": f"""
        select e.* from ({_STAMPED}) s,
             lateral (select * from pgfs_data.entry_version
                      where workspace::bigint = $1::integer and directory = s.inode
                        and version between $2 and $3 offset 0) e
    """,
    "block_version": f"""
        select b.* from ({_STAMPED}) s,
             lateral (select * from pgfs_data.block_version
                      where workspace = $1 and inode = s.inode and version between $2 and $3 offset 0) b
    """,
}


async def unsealed_until(connection: Connection, workspace: int, version: int, limit: int) -> list[Row]:
    """The first unsealed batches of a version's segment, up to the batch that holds the version."""
    segment = segment_of(version)
    return await connection.fetch(
        "select * from pgfs_data.batch where workspace = $1 and last_version >= $2"
        " and last_version < $3 and digest is not null and first_version <= $4"
        " order by last_version limit $5",
        workspace, first_version(segment), first_version(segment + 1), version, limit,
    )  # fmt: skip


async def unsealed_holding(connection: Connection, workspace: int, versions: Collection[int]) -> list[Row]:
    """The unsealed batches that hold any of these versions, in order."""
    return await connection.fetch(
        """
        select distinct b.* from unnest($2::bigint[]) version,
             lateral (select * from pgfs_data.batch where workspace = $1 and last_version >= version
                      order by last_version limit 1) b
        where b.digest is not null order by b.last_version
        """,
        workspace, list(versions),
    )  # fmt: skip


async def seal(connection: Connection, workspace: int, batches: Sequence[Row]) -> int:
    """Seals consecutive batches of one segment. Returns the amount to add to the seal's sum."""
    first, ends = batches[0]["first_version"], [batch["last_version"] for batch in batches]
    parts = [Batch([], [], [], [], []) for _ in batches]
    for index, (table, query) in enumerate(_ROWS.items()):
        rows = await connection.fetch(query, workspace, first, ends[-1])
        for row in sorted(rows, key=lambda row: [row[key] for key in KEYS[table]]):
            parts[bisect_left(ends, row["version"])][index].append(tuple(row))
    change = 0
    for batch, rows_of_batch in zip(batches, parts, strict=True):
        segment: Sequence[int | None] = ()
        if batch["first_version"] == first_version(number := segment_of(first)):
            query = "select number, branch, base, replaced from pgfs_data.segment where workspace = $1 and number = $2"
            segment = tuple(await connection.fetchrow(query, workspace, number) or ())
        if rows_of_batch.digest(segment) != batch["digest"]:
            span = f"{spell(batch['first_version'])} to {spell(batch['last_version'])}"
            raise DamageError(f"The rows of {span} are not those that were written.", "pgfs check")
        change += audit.total_of(rows_of_batch, segment)
    await connection.execute(
        "update pgfs_data.batch set digest = null where workspace = $1 and last_version = any($2)", workspace, ends
    )
    return change


async def merge(
    connection: Connection, workspace: int, batches: Sequence[Row], is_needed: Callable[[Row], bool]
) -> None:
    """Joins each sealed batch that is not needed with the next batch, if that has the same writer."""
    gone, grown, start = [], [], None
    for batch, following in zip(batches, [*batches[1:], None], strict=True):
        is_start = batch["first_version"] == first_version(segment_of(batch["first_version"]))
        if following and following["writer"] == batch["writer"] and not (is_start or is_needed(batch)):
            gone.append(batch["last_version"])
            start = start or batch["first_version"]
        elif start:
            grown.append((batch["last_version"], start))
            start = None
    await connection.execute(
        "delete from pgfs_data.batch where workspace = $1 and last_version = any($2)", workspace, gone
    )
    await connection.executemany(
        "update pgfs_data.batch set first_version = $3 where workspace = $1 and last_version = $2",
        [(workspace, *row) for row in grown],
    )


def runs(batches: Sequence[Row], most_operations: int) -> list[list[Row]]:
    """Splits sorted batches into runs that seal() accepts."""
    found: list[list[Row]] = []
    for batch in batches:
        is_next = bool(found) and batch["first_version"] == found[-1][-1]["last_version"] + 1
        if not is_next or batch["last_version"] - found[-1][0]["first_version"] >= most_operations:
            found.append([])
        found[-1].append(batch)
    return found
