"""Removes files from every version, without changing any other file."""

import stat

import msgspec
from msgspec.structs import replace

from pgfs.history.attachments import Stored
from pgfs.model.edits import Detail
from pgfs.model.purges import PURGED_PATH, Remnant
from pgfs.store import unused_chunks
from pgfs.store.content import slices
from pgfs.store.log import operations, scans
from pgfs.store.pg.database import Row
from pgfs.upkeep.purge.transaction import PurgeTransaction

_NOTHING: dict[str, object] = {
    "kind": "purged", "inode": 0, "mode": 0, "path": PURGED_PATH,
    "size": None, "change": None, "old_path": None, "replaced": None, "origin": None,
}  # fmt: skip
_OPERATIONS = """
    select * from pgfs_data.log_all($1)
    where inode in (select unnest($2::bigint[])) or replaced in (select unnest($2::bigint[]))
       or origin in (select unnest($2::bigint[]))
"""
_LATEST_PATHS = f"select distinct {operations.last_path('wanted')} from unnest($2::bigint[]) wanted"


async def remove(txn: PurgeTransaction) -> set[int]:
    """Removes the files in `txn.inodes`. Returns the steps that wrote them."""
    steps = await _remove_from_log(txn)
    await _remove_from_merges(txn)
    await _remove_entries(txn)
    gone, named = list(txn.inodes), set[bytes]()
    async for page in txn.pages("removing blocks", scans.BLOCK_ROWS_OF_INODES, gone, size=200):
        for row in page:
            txn.rewrite.remove("block_version", row)
            named.update(part.chunk for part in slices.unpack(row["version"], row["slices"]))
    async for page in txn.pages("removing inodes", scans.INODE_ROWS_OF_INODES, gone):
        for row in page:
            txn.rewrite.remove("inode_version", row)
    await _remove_chunks(txn, {chunk for chunk in named if chunk != slices.HOLE and not slices.is_lost(chunk)})
    return steps


async def _remove_from_log(txn: PurgeTransaction) -> set[int]:
    gone, steps = txn.inodes, set()
    async for page in txn.pages("rewriting the log", _OPERATIONS, list(gone)):
        for row in page:
            if row["inode"] in gone:
                txn.paths.update(filter(None, (row["path"], row["old_path"])))
                steps.add(row["step"])
            txn.rewrite.replace("operation", row, **await _purged_columns(txn, row))
    return steps - {None}


async def _purged_columns(txn: PurgeTransaction, op: Row) -> dict[str, object]:
    """The columns to change in an operation on a purged file. Its effect on other files stays in the log."""
    gone, other = txn.inodes, op["replaced"]
    if op["inode"] not in gone:
        columns: dict[str, object] = {"origin": None} if op["origin"] in gone else {}
        if other in gone and op["old_path"]:
            columns |= {"replaced": None, "kind": "rename", "change": "moved"}
        elif other in gone:
            columns |= {"replaced": None, "change": "created"}
        return columns
    if other is None or other in gone:
        return dict(_NOTHING)
    query = "select size, mode from pgfs_data.inode_at($1, $2, pgfs_data.view_of($1, $3))"
    size, mode = next(iter(await txn.fetch(query, other, op["version"])), (0, stat.S_IFREG))
    columns = _NOTHING | {"inode": other, "size": size, "mode": mode}
    if op["kind"] == "exchange":
        return columns | {"kind": "rename", "change": "moved", "path": op["old_path"], "old_path": op["path"]}
    return columns | {"kind": "unlink", "change": "deleted", "path": op["path"]}


async def _remove_from_merges(txn: PurgeTransaction) -> None:
    query = "select * from pgfs_data.log_edits($1) where detail is not null"
    async for page in txn.pages("rewriting the log", query):
        for row in page:
            old = Detail.decode(row["detail"])
            taken, left = (tuple(PURGED_PATH if p in txn.paths else p for p in ps) for ps in (old.paths, old.left))
            if (new := replace(old, paths=taken, left=left)) != old:
                txn.rewrite.replace("operation", row, detail=new.encoded())


async def _remove_entries(txn: PurgeTransaction) -> None:
    """Deletes the files' entries. An entry that hides an older entry of another file becomes a removal instead."""
    key, hides, directories = None, False, set()
    async for page in txn.pages("removing names", scans.ENTRY_ROWS_OF_INODES_NAMES, list(txn.inodes)):
        for row in page:
            if key != (key := (row["directory"], row["name"])):
                hides = False
                directories.add(row["directory"])
            if row["inode"] is not None and row["inode"] not in txn.inodes:
                hides = True
            elif not hides:
                txn.rewrite.remove("entry_version", row)
            elif row["inode"] is not None:
                txn.rewrite.replace("entry_version", row, inode=None)
    await txn.drop_checkpoints(directories)


async def _remove_chunks(txn: PurgeTransaction, theirs: set[bytes]) -> None:
    shared, copies = set[bytes](), set[int]()
    async for page in txn.pages("looking for copies", scans.ALL_SLICES, size=200):
        for inode, version, packed in page:
            if inode not in txn.inodes and (both := theirs & {p.chunk for p in slices.unpack(version, packed)}):
                shared |= both
                copies.add(inode)
    for path in sorted(row[0] or "" for row in await txn.fetch(_LATEST_PATHS, list(copies))):
        detail = "Another file has, or had, some of the same content."
        txn.report.remnants.append(Remnant("copy", detail, "purge that path too", path or None))
    query = "select name, attachments from pgfs_data.savepoint where workspace = $1 and attachments <> '[]'"
    async for page in txn.pages("looking for copies", query, size=20):
        for savepoint, text in page:
            attached = msgspec.json.decode(text, type=list[Stored])
            if both := theirs & {bytes.fromhex(chunk) for each in attached for chunk in each.chunks}:
                shared |= both
                detail = f"An attachment of savepoint {savepoint} has some of the same content."
                txn.report.remnants.append(Remnant("copy", detail, "delete that savepoint, and run pgfs gc"))
    txn.report.chunks = len(theirs - shared)
    if theirs - shared and not txn.report.dry_run:
        await unused_chunks.remove_unnamed(txn.connection, txn.workspace, theirs - shared)
