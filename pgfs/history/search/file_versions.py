"""Lists every version of every file on some branches, newest first, for grep to search."""

import stat
from bisect import bisect_left
from collections.abc import AsyncIterator, Sequence
from datetime import datetime
from typing import NamedTuple

import msgspec

from pgfs.history.search import path_operations
from pgfs.history.trees.content_equality import equal_after_all
from pgfs.model import paths
from pgfs.model.limits import LAYER
from pgfs.model.operations import ROOT
from pgfs.model.versions import View, advanced, first_version, segment_of
from pgfs.store import file_history
from pgfs.store.log.operations import time_of
from pgfs.store.pg.database import Database, Row
from pgfs.store.trees import Trees

_OPERATIONS_PER_QUERY = 2000
_MOST_REMEMBERED = 200_000


class FileVersion(NamedTuple):
    version: int
    at: datetime
    branch: str
    path: str
    inode: int
    saved_as: str | None = None
    """For a temporary file, the path that it went on to replace."""


class VersionPage(NamedTuple):
    view: View
    """The view of the segment that holds all these versions."""
    files: list[FileVersion]


class FileSelection(msgspec.Struct, frozen=True):
    within: Sequence[str] = ()
    """Only these paths, and what lies below them."""
    after: datetime | None = None
    until: datetime | None = None
    versions: tuple[int, int] = (0, (1 << 63) - 1)
    """After the first, and up to the second."""

    def includes(self, path: str) -> bool:
        """The sandbox layer is included only if a path in it is asked for."""
        return any(
            paths.contains(top, path) and paths.contains(LAYER, top) == paths.contains(LAYER, path)
            for top in self.within or "/"
        )

    def parts_of(self, directory: str) -> list[str]:
        """The topmost of the selected paths that lie in a directory."""
        if self.includes(directory):
            return [directory]
        inside = {top for top in self.within if paths.contains(directory, top)}
        return sorted(top for top in inside if not any(top != other and paths.contains(other, top) for other in inside))


class FileVersions:
    """Lists file versions. A file gets one at each close, move, link, edit or rollback.

    A file that is still open also gets one wherever its content could be lost or asked for: before it is truncated,
    moved or removed, at a savepoint, at a segment's base, and at its last write.
    """

    def __init__(self, database: Database, workspace: int, selection: FileSelection) -> None:
        self._database = database
        self._workspace = workspace
        self._selection = selection
        self._trees = Trees(database, workspace, lists_layer=False)
        self._linked: set[int] = set()
        self._wanted: list[int] | None = None
        """The only operations that matter to the selected paths, if those are known."""
        self._saved_versions: list[int] = []
        """The versions that a savepoint names, or that a segment starts from, in order. Passed ones are removed."""
        self._covered: set[int] = set()
        """Inodes whose earlier writes only lead up to a version that has been yielded already."""
        self._saved_as: dict[int, str] = {}

    async def in_tree(self, version: int) -> AsyncIterator[VersionPage]:
        at = await time_of(self._database, self._workspace, version)
        root = FileVersion(version, at, await self._branch(version), "/", ROOT)
        async for page in self._below(await self._trees.view(version), root):
            yield page

    async def on_timelines(self, branches: Sequence[int]) -> AsyncIterator[VersionPage]:
        tops = () if "/" in self._selection.within else self._selection.within
        linked = await file_history.hard_linked(self._database, self._workspace, tops)
        self._wanted = await path_operations.versions(self._database, self._workspace, tops, linked) if tops else None
        (row,) = await self._database.fetch(
            """
            select (select range_agg(pgfs_data.timeline($1, id)) from unnest($2::integer[]) id),
                   array(select version from pgfs_data.savepoint where workspace = $1
                         union select base from pgfs_data.segment where workspace = $1 and base is not null
                         order by 1)
            """,
            self._workspace, branches,
        )  # fmt: skip
        self._linked, self._saved_versions = set(linked), row[1]
        for first, last in reversed(row[0]):
            for segment in range(segment_of(last), segment_of(first) - 1, -1):
                async for page in self._in_segment(segment, min(last + 1, first_version(segment + 1))):
                    yield page

    async def _in_segment(self, segment: int, before: int) -> AsyncIterator[VersionPage]:
        first = first_version(segment)
        if not self._next_page(first, before):
            return
        view, branch = await self._trees.view(first), await self._branch(first)
        self._covered.clear()
        tip, moment, renamed = 0, None, False
        async for operations in self._operations(first, before):
            files = []
            for op in operations:
                # The operations of an edit share one time, and only the tree after the last can be read.
                if op["at"] != moment:
                    tip, moment, renamed = op["version"], op["at"], False
                if self._passes_saved(op["version"]) or len(self._covered) + len(self._saved_as) > _MOST_REMEMBERED:
                    self._covered.clear()
                    self._saved_as.clear()
                here = FileVersion(tip, op["at"], branch, op["path"], op["inode"])
                if op["version"] == first and not op["thinned"]:
                    files += await self._brought_back(here, advanced(view, tip))
                for file, is_directory in self._left_by(op, here):
                    if is_directory and op["thinned"]:
                        continue
                    moved_on = (renamed or file.inode in self._linked) and not op["thinned"]
                    for path in await self._paths(advanced(view, tip), file.inode) if moved_on else [file.path]:
                        if is_directory:
                            yield VersionPage(view, files)
                            files = []
                            async for page in self._below(advanced(view, tip), file._replace(path=path)):
                                yield page
                        elif self._selection.includes(path):
                            files.append(file._replace(path=path))
                renamed = renamed or op["old_path"] is not None or op["change"] == "deleted"
            yield VersionPage(view, files)

    def _left_by(self, op: Row, file: FileVersion) -> list[tuple[FileVersion, bool]]:
        """The file versions that an operation leaves, each with whether it may be a directory to search.

        Call it for the operations from the newest to the oldest.
        """
        kind, inode = op["kind"], op["inode"]
        if kind == "exchange":
            self._covered.difference_update((inode, op["replaced"]))
            both = (file, file._replace(path=op["old_path"], inode=op["replaced"]))
            return [(side, True) for side in both]
        if stat.S_ISDIR(op["mode"]):
            return [(file, True)] if op["old_path"] else []
        is_version = op["change"] not in (None, "deleted")
        is_last_write = kind in ("create", "write", "truncate") and inode not in self._covered
        found = []
        if stat.S_ISREG(op["mode"]) and (is_version or is_last_write):
            found.append((file._replace(saved_as=self._saved_as.pop(inode, None)), False))
            self._covered.add(inode)
            if op["old_path"] and op["change"] == "modified" and self._selection.includes(file.path):
                self._saved_as[inode] = file.path
        if kind in ("create", "truncate", "rename", "unlink"):
            self._covered.difference_update((inode, op["replaced"]))
        return found

    def _passes_saved(self, version: int) -> bool:
        """Whether a saved version lies between this operation, inclusive, and the newer one that was asked about."""
        count = len(self._saved_versions)
        del self._saved_versions[bisect_left(self._saved_versions, version) :]
        return len(self._saved_versions) < count

    def _next_page(self, first: int, before: int) -> list[tuple[int, int]]:
        """The ranges of versions to read next, in order."""
        after, until = self._selection.versions
        first, before = max(first, after + 1), min(before, until + 1)
        if self._wanted is None:
            return [(first, before - 1)] if first < before else []
        low, high = bisect_left(self._wanted, first), bisect_left(self._wanted, before)
        ranges: list[tuple[int, int]] = []
        for version in self._wanted[max(low, high - _OPERATIONS_PER_QUERY) : high]:
            ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == version - 1 else version, version))
        return ranges

    async def _operations(self, first: int, before: int) -> AsyncIterator[list[Row]]:
        """Yields the selected operations in pages, newest first."""
        while ranges := self._next_page(first, before):
            rows = await self._database.fetch(
                """
                select o.*, pgfs_data.is_thinned($1, version) as thinned
                from unnest($2::bigint[], $3::bigint[]) stretch(first, last),
                     lateral (select version, at, kind, change, path, old_path, inode, replaced, mode
                              from pgfs_data.log_backwards($1, stretch.first, stretch.last)
                              where ($4::timestamptz is null or at > $4) and ($5::timestamptz is null or at <= $5)
                              limit $6) o
                order by version desc
                """,
                self._workspace, *zip(*ranges, strict=True), self._selection.after, self._selection.until,
                _OPERATIONS_PER_QUERY,
            )  # fmt: skip
            yield rows
            before = rows[-1]["version"] if len(rows) == _OPERATIONS_PER_QUERY else ranges[0][0]

    async def _brought_back(self, start: FileVersion, view: View) -> list[FileVersion]:
        """The files that a rollback brought back. They may come from another branch's tree."""
        tops = self._selection.parts_of("/")
        rows = await self._database.fetch(
            """
            select pgfs_data.path_text(c.path), c.old, c.new, s.replaced
            from pgfs_data.segment s, pgfs_data.changed_paths($1, pgfs_data.view_of($1, s.replaced), $3, $4) c
            where s.workspace = $1 and s.number = $2 and s.replaced is not null
              and not pgfs_data.is_thinned($1, s.replaced)
              and c.new is not null and pgfs_data.kind_of(c.mode) = 'file'
            order by c.path
            """,
            self._workspace, segment_of(start.version), view, None if "/" in tops else list(map(paths.as_bytes, tops)),
        )  # fmt: skip
        rows = [row for row in rows if self._selection.includes(row[0])]
        if modified := [(old, new) for _, old, new, _ in rows if old]:
            before = await self._trees.view(rows[0]["replaced"])
            equal = await equal_after_all(self._database, self._workspace, before, view, modified)
            rows = [row for row in rows if (row["old"], row["new"]) not in equal]
        return [start._replace(path=path, inode=inode) for path, _, inode, _ in rows]

    async def _below(self, view: View, top: FileVersion) -> AsyncIterator[VersionPage]:
        """The selected files at a path or below it."""
        for path in self._selection.parts_of(top.path):
            if (inode := await self._trees.find(view, path)) is None:
                continue
            if not stat.S_ISDIR((await self._trees.attributes(view, [inode]))[inode].mode):
                yield VersionPage(view, [top._replace(path=path, inode=inode)])
                continue
            async for found in self._trees.walk(view, inode, paths.as_bytes(path.rstrip("/"))):
                files = sorted((below, number) for below, number, a in found if stat.S_ISREG(a.mode))
                yield VersionPage(
                    view, [top._replace(path=paths.as_text(below), inode=number) for below, number in files]
                )

    async def _paths(self, view: View, inode: int) -> list[str]:
        rows = await self._database.fetch(
            "select pgfs_data.path_text(p) from pgfs_data.paths_at($1, $2, $3) p order by p",
            self._workspace, inode, view,
        )  # fmt: skip
        return [row[0] for row in rows]

    async def _branch(self, version: int) -> str:
        name: str = await self._database.value("select pgfs_data.branch_name_of($1, $2)", self._workspace, version)
        return name
