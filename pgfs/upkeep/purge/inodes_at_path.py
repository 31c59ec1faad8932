"""Finds every file that was ever at a path or below it, in any version of any branch.

The file at a path changes only when an entry along the path does, so only the trees at those versions are searched.
"""

import stat
from bisect import bisect_right
from typing import TypeVar

from pgfs.model import paths
from pgfs.model.operations import ROOT
from pgfs.model.versions import first_version, segment_of
from pgfs.store.log import scans
from pgfs.store.log.segments import SEGMENT_END
from pgfs.store.pg.database import Row
from pgfs.upkeep.purge.transaction import PurgeTransaction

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
