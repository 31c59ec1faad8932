"""Finds the merge base of two trees, from their views and from the merges in those views.

After a merge that took only some paths, different paths have different bases. graft() joins those into one tree.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self, TypeAlias

from pgfs.history.trees.nodes import Tree
from pgfs.model import paths
from pgfs.model.edits import Detail
from pgfs.model.versions import first_version, segment_of
from pgfs.store.pg.database import Database

VersionVector = dict[int, int]
"""For each segment, the last version whose changes a tree contains, directly or through merges."""


@dataclass(frozen=True)
class VirtualBase:
    """The base of two trees that have several latest common ancestors: the merge of those, as in git.

    It stands for the merge of `one` and `other` over `base`.
    """

    one: "Base"
    other: int
    base: "Base"


Base: TypeAlias = int | VirtualBase


def versions_in(base: Base) -> Iterator[int]:
    if isinstance(base, VirtualBase):
        yield from (*versions_in(base.one), base.other, *versions_in(base.base))
    else:
        yield base


@dataclass(frozen=True, eq=False)
class _Edit:
    """A merge, or an edit that changes which merges count."""

    source: int
    base: int | None
    """Set only for an undo or a redo, which applied the difference from `base` to `source`."""
    paths: frozenset[bytes]
    left: frozenset[bytes]
    """`paths` limits a merge to some paths, and `left` holds the paths that it left out."""
    drops: tuple[int, ...]
    """The merges that a revert took back."""

    def covers(self, path: bytes) -> bool:
        return (not self.paths or paths.is_within(path, self.paths)) and not paths.is_within(path, self.left)


class Ancestry:
    """A workspace's graph of segments and merges."""

    def __init__(self, segment_bases: dict[int, int | None], edits: dict[int, _Edit]) -> None:
        self._segment_bases = segment_bases
        self._edits = edits
        self._versions = sorted(edits)
        self._merges_after: dict[int, frozenset[_Edit]] = {}
        self._seen: set[_Edit] = set()

    @classmethod
    async def load(cls, database: Database, workspace: int) -> Self:
        segments = await database.fetch("select number, base from pgfs_data.segment where workspace = $1", workspace)
        rows = await database.fetch(
            "select version, kind, source, detail::text from pgfs_data.log_edits($1) where source is not null",
            workspace,
        )
        edits = {}
        for version, kind, source, text in rows:
            detail = Detail.decode(text)
            drops = detail.taken.merges if detail.taken else ()
            if kind == "merge" or detail.base or drops:
                covered, left = (frozenset(map(paths.in_tree, spelled)) for spelled in (detail.paths, detail.left))
                edits[version] = _Edit(source, detail.base, covered, left, drops)
        return cls({row[0]: row[1] for row in segments}, edits)

    def bases(self, ours: int, theirs: int) -> dict[bytes, Base]:
        """Maps a path to the base for everything at and below it. Without partial merges, the only key is the root."""
        self._seen = set()
        self._vector([ours, theirs], frozenset())
        partial = [merge for merge in self._seen if merge.paths or merge.left]
        by_omission: dict[frozenset[_Edit], Base] = {}
        found: dict[bytes, Base] = {}
        for path in sorted({b""}.union(*(merge.paths | merge.left for merge in partial))):
            omitted = frozenset(merge for merge in partial if not merge.covers(path))
            if omitted not in by_omission:
                by_omission[omitted] = self._base([ours], theirs, omitted)
            if by_omission[omitted] != next((found[above] for above in paths.upwards(path) if above in found), None):
                found[path] = by_omission[omitted]
        return found

    def _base(self, ours: list[int], theirs: int, omitted: frozenset[_Edit]) -> Base:
        """The latest common ancestor, as if the `omitted` merges had not happened."""
        mine, other = self._vector(ours, omitted), self._vector([theirs], omitted)
        common = {min(last, other[segment]) for segment, last in mine.items() if segment in other}
        common -= {self._segment_bases[segment_of(version)] for version in common}
        in_view = {segment_of(version) for version in self._tips(ours[0])}
        latest: dict[int, VersionVector] = {}
        for version in sorted(common, key=lambda v: (segment_of(v) in in_view, v), reverse=True):
            if not any(_has(known, version) for known in latest.values()):
                known = self._vector([version], omitted)
                latest = {v: k for v, k in latest.items() if not _has(known, v)} | {version: known}
        versions = sorted(latest)
        base: Base = versions[0]
        for count, version in enumerate(versions[1:], 1):
            base = VirtualBase(base, version, self._base(versions[:count], version, omitted))
        return base

    def _vector(self, versions: list[int], omitted: frozenset[_Edit]) -> VersionVector:
        known: VersionVector = {}
        waiting = list(versions)
        while waiting:
            if not _has(known, version := waiting.pop()):
                for tip in self._tips(version):
                    if _has(known, tip):
                        break
                    known[segment_of(tip)] = tip
                merges = self._merges(version) - omitted
                self._seen |= merges
                waiting += sorted(merge.source for merge in merges if not _has(known, merge.source))
        return known

    def _merges(self, version: int) -> frozenset[_Edit]:
        """The merges in a version's view that have not been undone or reverted."""
        unseen: list[int] = []
        merges: frozenset[_Edit] = frozenset()
        for at in self._edits_in_view(version):
            if at in self._merges_after:
                merges = self._merges_after[at]
                break
            unseen.append(at)
        for at in reversed(unseen):
            edit = self._edits[at]
            if edit.drops:
                merges -= {self._edits[version] for version in edit.drops}
            elif edit.base is None:
                merges |= {edit}
            else:
                before, after = self._merges(edit.base), self._merges(edit.source)
                merges = merges - (before - after) | (after - before)
            self._merges_after[at] = merges
        return merges

    def _edits_in_view(self, version: int) -> Iterator[int]:
        """Newest first."""
        for tip in self._tips(version):
            first = bisect_left(self._versions, first_version(segment_of(tip)))
            yield from reversed(self._versions[first : bisect_right(self._versions, tip)])

    def _tips(self, version: int | None) -> Iterator[int]:
        """The last version of each segment in the version's view, newest first."""
        while version is not None:
            yield version
            version = self._segment_bases[segment_of(version)]


def _has(known: VersionVector, version: int) -> bool:
    return known.get(segment_of(version), 0) >= version


def graft(bases: Mapping[bytes, Tree]) -> Tree:
    """Builds one tree from several. Each supplies its path and all below it, except where a deeper path has its own."""
    parts: defaultdict[bytes, Tree] = defaultdict(dict)
    for tree in {id(tree): tree for tree in bases.values()}.values():
        for path, node in tree.items():
            top = next(above for above in paths.upwards(path) if above in bases)
            if bases[top] is tree:
                parts[top][path] = node
    whole = parts.pop(b"")
    directories = {node.inode: path for path, node in whole.items() if node.is_directory}
    for top in sorted(parts):
        # The part's parent directory may have another name in the rest of the tree.
        parent = paths.split(top)[0]
        home = directories.get(bases[top][parent].inode)
        if home is None:
            home = parent
            if any(above in whole and not whole[above].is_directory for above in paths.upwards(parent)):
                continue
            for above in reversed(list(paths.upwards(parent))):
                whole.setdefault(above, bases[top][above])
        if home + top[len(parent) :] not in whole:
            for path, node in parts[top].items():
                whole[home + path[len(parent) :]] = node
                if node.is_directory:
                    directories.setdefault(node.inode, home + path[len(parent) :])
    return whole
