"""Rename detection for diffs: pairs deleted files with added ones by inode, then equal content, then similarity."""

import hashlib
import stat
from collections import defaultdict
from collections.abc import Hashable, Sequence
from posixpath import basename
from typing import NamedTuple

from pgfs.history.trees.compared_files import ComparedFile, ComparedFiles, groups
from pgfs.model.git import similarity

MAX_LIKENESS_BYTES = 32 << 20
"""How many bytes of each side are compared for similarity. The smallest files go first."""
_LARGE_CANDIDATES = 8


class Rename(NamedTuple):
    old: ComparedFile
    new: ComparedFile
    similarity: int | None
    """In percent. None for a directory or a special file, and for a large file that changed."""


async def find(sides: ComparedFiles, gone: Sequence[ComparedFile], added: Sequence[ComparedFile]) -> list[Rename]:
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
