"""Purges a path: finds every file that was ever at or below it, on any branch, and removes those from every version.

The file at a path changes only when an entry along the path does, so only the trees at those versions are searched.
"""

import stat
from bisect import bisect_right
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from pgfs.history.attachments import Stored
from pgfs.model import paths
from pgfs.model.edits import Detail
from pgfs.model.operations import ROOT
from pgfs.model.purges import PURGED_PATH, Remnant
from pgfs.model.versions import first_version, segment_of
from pgfs.store import unused_chunks
from pgfs.store.content import slices
from pgfs.store.log import operations, scans
from pgfs.store.log.segments import SEGMENT_END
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
    if not txn.report.dry_run:
        # A base that outlived its version may be of this file too, and nothing records whose it was.
        bases = await txn.fetch("select distinct base from pgfs_data.chunk where workspace = $1 and base is not null")
        if hashes := (theirs - shared) | {row[0] for row in bases}:
            await unused_chunks.remove_unnamed(txn.connection, txn.workspace, hashes)


T = TypeVar("T")
Arrival = tuple[int, int]
"""A version, and an inode that got a name in that version."""

_VERSIONS_PER_QUERY = 500

# The log also has files that never had a name, and files of trees that gc has thinned.
_LOGGED = "select distinct inode from pgfs_data.log_under($1, $2) where mode >> 12 not in (0, 4)"
_AT_PATH = """
    select tip, ino from unnest($2::bigint[]) tip, pgfs_data.find($1, $3, pgfs_data.view_of($1, tip)) ino
    where ino is not null
"""
_WITHIN = """
    select tip, ino from unnest($2::bigint[], $3::bigint[]) wanted(tip, ino)
    where exists (select from pgfs_data.paths_at($1, ino, pgfs_data.view_of($1, tip)) path
                  where substring(path for octet_length($4::bytea)) = $4)
"""
_BELOW = """
    select distinct t.inode, (t.attributes).mode
    from unnest($2::bigint[], $3::bigint[]) top(tip, ino), pgfs_data.subtree($1, ino, pgfs_data.view_of($1, tip)) t
"""


class InodesAtPath:
    def __init__(self, txn: PurgeTransaction, path: str) -> None:
        self._txn, self._path = txn, path
        self.files: set[int] = set()
        """Every inode found that is not a directory."""
        self.directories: set[int] = set()

    async def find(self) -> None:
        self._readable = await _Readable.load(self._txn)
        self.files = {row[0] for row in await self._txn.fetch(_LOGGED, self._path)}
        await self._take(await self._at_path())
        searched: set[int] = set()
        while fresh := self.directories - searched:
            searched |= fresh
            rows = await self._txn.fetch(scans.LINKS_IN_DIRECTORIES, list(fresh))
            for some in _portions(self._arrivals(rows)):
                within = await self._txn.fetch(_WITHIN, *zip(*some, strict=True), paths.as_bytes(self._path) + b"/")
                await self._take([(row[0], row[1]) for row in within])

    async def _at_path(self) -> list[Arrival]:
        found, tips, prefix = [(0, ROOT)], set[int](), b""
        for name in paths.as_bytes(self._path).split(b"/")[1:]:
            prefix += b"/" + name
            rows = await self._txn.fetch(scans.LINKS_WITH_NAME, list({i for _, i in found}), name)
            tips.update(tip for tip, _ in self._arrivals(rows))
            found = []
            for some in _portions(list(tips)):
                self._txn.progress("following the path")
                found += [(r[0], r[1]) for r in await self._txn.fetch(_AT_PATH, some, paths.as_text(prefix))]
            tips = {tip for tip, _ in found}
        return found

    def _arrivals(self, entries: list[Row]) -> list[Arrival]:
        """A directory may have gained files while it was elsewhere, so each of its arrivals counts."""
        return [(tip, inode) for at, inode in entries if inode not in self.files for tip in self._readable.after(at)]

    async def _take(self, tops: list[Arrival]) -> None:
        for some in _portions(tops):
            self._txn.progress(f"finding files: {len(self.files):,}")
            for inode, mode in await self._txn.fetch(_BELOW, *zip(*some, strict=True)):
                (self.directories if stat.S_ISDIR(mode) else self.files).add(inode)


class _Readable:
    """Finds the trees that are not thinned. A thinned one lacks rows, and could show a file where it never was."""

    def __init__(self, gaps: list[tuple[int, int]], forks: list[tuple[int, int]], ends: dict[int, int]) -> None:
        self._gaps, self._forks, self._ends = gaps, forks, ends

    @classmethod
    async def load(cls, txn: PurgeTransaction) -> "_Readable":
        gaps = await txn.fetch("select first, last from pgfs_data.thinned where workspace = $1 and not partly")
        segments = await txn.fetch(f"select number, base, {SEGMENT_END} from pgfs_data.segment s where workspace = $1")
        forks = sorted((base, number) for number, base, _ in segments if base)
        return cls(sorted((first, last) for first, last in gaps), forks, {row[0]: row[2] for row in segments})

    def after(self, version: int) -> list[int]:
        """The nearest readable trees that contain the version."""
        found, waiting = [], [version]
        for tip in waiting:  # it grows as it is read
            index = bisect_right(self._gaps, tip, key=lambda gap: gap[0])
            if not index or (last := self._gaps[index - 1][1]) < tip:
                found.append(tip)
                continue
            low, high = (bisect_right(self._forks, bound, key=lambda fork: fork[0]) for bound in (tip - 1, last))
            waiting += [first_version(number) for _, number in self._forks[low:high]]
            waiting += [last + 1] * (last < self._ends.get(segment_of(tip), 0))
        return found


def _portions(items: list[T]) -> list[list[T]]:
    return [items[first : first + _VERSIONS_PER_QUERY] for first in range(0, len(items), _VERSIONS_PER_QUERY)]
