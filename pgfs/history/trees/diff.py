"""Lists the differences between two trees, and produces their patches.

To find renames, it pairs deleted files with added ones by inode, then by equal content, then by similarity.
"""

import hashlib
import stat
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Hashable, Iterator, Sequence
from posixpath import basename
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import msgspec

from pgfs.history import sandbox_layer
from pgfs.history.trees import tree_reader
from pgfs.history.trees.compared_files import ComparedFile, ComparedFiles, groups
from pgfs.history.trees.content_equality import equal_after_all
from pgfs.model import paths
from pgfs.model.changes import Difference
from pgfs.model.git import similarity
from pgfs.model.git.patches import Patch, Side, fits_git
from pgfs.model.limits import LAYER_FILES
from pgfs.model.operations import Attributes
from pgfs.model.versions import View
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees
from pgfs.util.overlap import awaited_ahead

if TYPE_CHECKING:
    from pgfs.history.unreadable import ReadCheck

MAX_LIKENESS_BYTES = 32 << 20
"""How many bytes of each side are compared for similarity. The smallest files go first."""
_LARGE_CANDIDATES = 8
_FIELDS = len(Attributes.__struct_fields__)


class Rename(NamedTuple):
    old: ComparedFile
    new: ComparedFile
    similarity: int | None
    """In percent. None for a directory or a special file, and for a large file that changed."""


async def find_renames(
    sides: ComparedFiles, gone: Sequence[ComparedFile], added: Sequence[ComparedFile]
) -> list[Rename]:
    renames: list[Rename] = []
    for search in (_same_inodes, _equal_small, _equal_large, _similar):
        if not gone or not added:
            break
        found = await search(sides, gone, added)
        olds, news = {rename.old.path for rename in found}, {rename.new.path for rename in found}
        # All empty files are equal, so only the first search, by inode, may pair them.
        gone = [file for file in gone if file.size and file.path not in olds]
        added = [file for file in added if file.size and file.path not in news]
        renames += found
    return renames


async def _same_inodes(
    sides: ComparedFiles, gone: Sequence[ComparedFile], added: Sequence[ComparedFile]
) -> list[Rename]:
    renames = []
    pairs = _paired([(file, file.inode) for file in gone], [(file, file.inode) for file in added])
    for group in groups(pairs, lambda pair: pair):
        small = [(old, new) for old, new in group if old.is_regular and not (old.is_large or new.is_large)]
        bodies = iter(await sides.bodies([file for pair in small for file in pair]))
        changed = [(old, new) for old, new in small if (next(bodies), old.size) != (next(bodies), new.size)]
        contents = iter(await sides.contents([file for pair in changed for file in pair]))
        percents = {old.path: similarity.similarity(next(contents), next(contents)) for old, _ in changed}
        for old, new in group:
            percent: int | None = percents.get(old.path, 100)
            if not (old.is_regular or stat.S_ISLNK(old.attributes.mode)):
                percent = None
            elif old.is_large or new.is_large:
                percent = 100 if await sides.are_equal(old, new) else None
            renames.append(Rename(old, new, percent))
    return renames


async def _equal_small(
    sides: ComparedFiles, gone: Sequence[ComparedFile], added: Sequence[ComparedFile]
) -> list[Rename]:
    sizes = {file.size for file in gone} & {file.size for file in added}

    async def labelled(files: Sequence[ComparedFile]) -> list[tuple[ComparedFile, Hashable]]:
        labels: list[tuple[ComparedFile, Hashable]] = []
        for group in groups([f for f in files if f.size in sizes and not f.is_large], lambda file: [file]):
            for file, content in zip(group, await sides.contents(group), strict=True):
                labels.append((file, (file.is_regular, hashlib.sha256(content).digest())))
        return labels

    return [Rename(old, new, 100) for old, new in _paired(await labelled(gone), await labelled(added))]


async def _equal_large(
    sides: ComparedFiles, gone: Sequence[ComparedFile], added: Sequence[ComparedFile]
) -> list[Rename]:
    renames = []
    free: defaultdict[int, list[ComparedFile]] = defaultdict(list)
    for new in added:
        free[new.size].append(new)
    for old in (file for file in gone if file.is_large):
        name = basename(old.path)
        for new in sorted(free[old.size], key=lambda file: basename(file.path) != name)[:_LARGE_CANDIDATES]:
            if await sides.are_equal(old, new):
                renames.append(Rename(old, new, 100))
                free[old.size].remove(new)
                break
    return renames


async def _similar(sides: ComparedFiles, gone: Sequence[ComparedFile], added: Sequence[ComparedFile]) -> list[Rename]:
    async def read(files: dict[bytes, ComparedFile]) -> dict[bytes, bytes]:
        return dict(zip(files, await sides.contents(list(files.values())), strict=True))

    olds, news = _affordable(gone), _affordable(added)
    pairs = similarity.pair_similar(await read(olds), await read(news)) if olds and news else {}
    return [Rename(olds[old], news[new], percent) for old, (new, percent) in pairs.items()]


def _affordable(files: Sequence[ComparedFile]) -> dict[bytes, ComparedFile]:
    chosen, room = {}, MAX_LIKENESS_BYTES
    for file in sorted((f for f in files if f.is_regular and not f.is_large), key=lambda file: file.size):
        if (room := room - file.size) < 0:
            break
        chosen[file.path] = file
    return chosen


def _paired(
    gone: Sequence[tuple[ComparedFile, Hashable]], added: Sequence[tuple[ComparedFile, Hashable]]
) -> list[tuple[ComparedFile, ComparedFile]]:
    olds, news = ({file.path: file for file, _ in side} for side in (gone, added))
    old_labels, new_labels = ({file.path: label for file, label in side} for side in (gone, added))
    return [(olds[old], news[new]) for old, new in similarity.pair_equal(old_labels, new_labels).items()]


Iterate = Callable[[AsyncIterator[bytes]], Iterator[bytes]]


class Change(NamedTuple):
    difference: Difference
    old: ComparedFile | None
    new: ComparedFile | None

    def to_read(self) -> list[ComparedFile]:
        """The files whose content the patch needs. A file that was only renamed is not read."""
        is_moved = self.difference.similarity == 100
        return [f for f in (self.old, self.new) if f and not f.is_large and not (is_moved and f.is_regular)]


class Comparison(msgspec.Struct, frozen=True):
    database: Database
    workspace: int
    old: View
    new: View
    within: Sequence[str] = ()
    """Only these paths, and what lies below them."""
    renames: bool = False
    """Without it, a rename is a deletion and an addition."""
    part: Literal["tree", "layer", "both"] = "both"
    """The project's files, the sandbox layer, or both. "layer" shows the paths as a sandbox sees them."""
    check: "ReadCheck | None" = None
    """For an agent, under a policy with unreadable paths."""

    async def differences(self) -> list[Difference]:
        if not self.renames:
            found = [difference for _, difference, _ in await self._rows()]
        else:
            found = [change.difference for change in await self.changes()]
        if self.part != "layer":
            return found
        found = _without_whiteouts(found) + await self._replaced_directories()
        return sorted(dict.fromkeys(found), key=lambda each: (each.path, each.change != "deleted"))

    async def _replaced_directories(self) -> list[Difference]:
        """The host's directories that a sandbox removed and made again. Each is listed as deleted and as added."""
        ways = (self.old, self.new), (self.new, self.old)
        found = [await sandbox_layer.newly_hiding(self.database, self.workspace, *views) for views in ways]
        return [
            Difference(path, change, "directory")
            for path in map(paths.as_text, found[0] + found[1])
            if any(paths.contains(top, path) for top in self.within or "/")
            for change in ("deleted", "added")
        ]

    async def patches(self, iterate: Iterate, chosen: Sequence[Change] | None = None) -> AsyncIterator[list[Patch]]:
        """Yields pages. `iterate` lets the caller's thread read a large file, if and when it wants the bytes."""
        sides, trees = ComparedFiles(self.database, self.workspace), Trees(self.database, self.workspace)

        def side(file: ComparedFile, content: bytes | None) -> Side:
            view, path, inode, attributes = file

            def stream() -> Iterator[bytes]:
                return iterate(tree_reader.named_content(trees, view, inode, attributes, paths.spelled(path)))

            return Side(attributes.mode, file.size, content, stream)

        async def page_of(group: list[Change]) -> list[Patch]:
            withheld = await self._withheld(group)
            wanted = [file for change in group if change.difference not in withheld for file in change.to_read()]
            thinned = await sides.thinned(wanted)
            wanted = [file for file in wanted if (file.view, file.inode) not in thinned]
            contents = dict(zip([(f.view, f.inode) for f in wanted], await sides.contents(wanted), strict=True))
            page = []
            for difference, old, new in group:
                if difference in withheld:
                    ends = [file and Side(file.attributes.mode, file.size, None) for file in (old, new)]
                    page.append(Patch(difference, ends[0], ends[1], difference.similarity == 100, is_withheld=True))
                    continue
                before, after = old and contents.get((old.view, old.inode)), new and contents.get((new.view, new.inode))
                keeps_content = difference.similarity == 100 or (before is not None and before == after)
                if old and new and old.is_large and difference.change == "modified":
                    keeps_content = await sides.are_equal(old, new)
                page.append(Patch(difference, old and side(old, before), new and side(new, after), keeps_content))
            return page

        waiting = groups(await self.changes() if chosen is None else chosen, Change.to_read)
        async for page in awaited_ahead(map(page_of, waiting)):
            yield page

    async def changes(self) -> list[Change]:
        changes = [
            Change(
                difference,
                row[0] and ComparedFile(self.old, path, row[0], Attributes(*row[2 : 2 + _FIELDS])),
                row[1] and ComparedFile(self.new, path, row[1], Attributes(*row[2 + _FIELDS :])),
            )
            for path, difference, row in await self._rows(", (before).*, (after).*")
        ]
        return await self._with_renames(changes) if self.renames else changes

    async def _withheld(self, changes: list[Change]) -> set[Difference]:
        if not self.check:
            return set()
        files = {f.inode: paths.spelled(f.path) for change in changes for f in change[1:] if f and f.is_regular}
        inodes = await self.check.withhold("diff", files)
        return {change.difference for change in changes if any(f and f.inode in inodes for f in change[1:])}

    async def _with_renames(self, changes: list[Change]) -> list[Change]:
        """Replaces a deletion and an addition by a rename, at the addition's position in the list."""
        gone = [old for _, old, new in changes if old and not new]
        added = [new for _, old, new in changes if new and not old]
        thinned = await ComparedFiles(self.database, self.workspace).thinned([*gone, *added])
        gone, added = ([file for file in side if (file.view, file.inode) not in thinned] for side in (gone, added))
        if self.check and gone and added:  # how similar a guess is would give the content away
            hidden = await self.check.among([file.inode for file in (*gone, *added)])
            gone, added = ([file for file in side if file.inode not in hidden] for side in (gone, added))
        arrivals: dict[bytes, Rename] = {}
        # Two searches, so that files in .git neither pair with the project's files nor use up their budget.
        for fits in (True, False):
            olds, news = ([f for f in side if fits_git(f.path, f.attributes.mode) == fits] for side in (gone, added))
            found = await find_renames(ComparedFiles(self.database, self.workspace), olds, news)
            arrivals |= {rename.new.path: rename for rename in found}
        departures = {rename.old.path for rename in arrivals.values()}
        result = []
        for difference, old, new in changes:
            if new and (rename := arrivals.get(new.path)):
                old, spelled = rename.old, paths.as_text(rename.old.path)
                difference = Difference(difference.path, "renamed", difference.kind, spelled, rename.similarity)
            elif old and old.path in departures:
                continue
            result.append(Change(difference, old, new))
        return result

    @property
    def _top(self) -> bytes:
        """The directory that the listed paths start from."""
        return LAYER_FILES.encode() if self.part == "layer" else b""

    async def _rows(self, columns: str = "") -> list[tuple[bytes, Difference, list[Any]]]:
        """Each path that differs, in order. Its row has the old inode, the new one, and then the `columns`."""
        start = self._top
        tops = paths.topmost(start + paths.in_tree(path) for path in self.within or "/")
        rows = await self.database.fetch(
            f"""
            select path, change, mode, old, new {columns} from pgfs_data.changed_paths($1, $2, $3, $4)
            where case when pgfs_data.is_in_layer(path) then $5 <> 'tree' and substring(path for length($6::bytea)) = $6
                       else $5 <> 'layer' end
              and pgfs_data.readable($1, $2) and pgfs_data.readable($1, $3)
            order by path, change desc
            """,
            self.workspace, self.old, self.new, None if tops == [b""] else tops, self.part, LAYER_FILES.encode() + b"/",
        )  # fmt: skip
        modified = [(row[3], row[4]) for row in rows if row[1] == "modified"]
        equal = await equal_after_all(self.database, self.workspace, self.old, self.new, modified)
        return [
            (path[len(start) :], Difference(paths.spelled(path[len(start) :]), change, tree_reader.kind_of(mode)), rest)
            for path, change, mode, *rest in rows
            if not equal or (rest[0], rest[1]) not in equal
        ]


def _without_whiteouts(found: list[Difference]) -> list[Difference]:
    """Shows overlayfs's whiteouts as deleted files. Each device in the layer is one: a sandbox can make no others."""
    opposite = {"added": "deleted", "deleted": "added", "modified": "deleted"}
    return [
        Difference(each.path, opposite.get(each.change, each.change), "file")
        if each.kind == "character device"
        else each
        for each in found
    ]
