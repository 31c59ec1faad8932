"""Reads the files on the two sides of a diff, many in one query."""

import stat
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from pgfs.history import thinning
from pgfs.history.trees.content_equality import equal_after_all
from pgfs.model.operations import Attributes
from pgfs.model.versions import View
from pgfs.store.content.file_content import Body, FileContent, has_lost
from pgfs.store.pg.database import Database

T = TypeVar("T")

MAX_TEXT_BYTES = 16 << 20
"""A larger file is never held in memory, and is compared like a binary one."""
_GROUP_FILES, _GROUP_BYTES = 1000, 8 << 20


class ComparedFile(NamedTuple):
    """A file of any kind, including a directory or a symlink, in one of the two trees."""

    view: View
    path: bytes
    inode: int
    attributes: Attributes

    @property
    def is_regular(self) -> bool:
        return stat.S_ISREG(self.attributes.mode)

    @property
    def size(self) -> int:
        return 0 if stat.S_ISDIR(self.attributes.mode) else self.attributes.size

    @property
    def is_large(self) -> bool:
        return self.attributes.size > MAX_TEXT_BYTES


def groups(items: Sequence[T], files_of: Callable[[T], Sequence[ComparedFile]]) -> Iterator[list[T]]:
    """Splits the items into groups that are small enough to read at once. Large files are not counted."""
    group: list[T] = []
    size = 0
    for item in items:
        group.append(item)
        size += sum([file.attributes.size for file in files_of(item) if not file.is_large])
        if len(group) == _GROUP_FILES or size >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


class ComparedFiles:
    def __init__(self, database: Database, workspace: int) -> None:
        self._database = database
        self._workspace = workspace
        self._bodies = FileContent(database, workspace)
        self._is_partial: dict[View, bool] = {}

    async def bodies(self, files: Sequence[ComparedFile]) -> list[Body]:
        found: dict[tuple[View, int], Body] = {}
        for view in {file.view for file in files}:
            own = [(file.inode, file.attributes) for file in files if file.view == view and file.is_regular]
            found |= zip([(view, inode) for inode, _ in own], await self._bodies.load(view, own), strict=True)
        return [found.get((file.view, file.inode), {}) for file in files]

    async def thinned(self, files: Sequence[ComparedFile]) -> set[tuple[View, int]]:
        """The view and the inode of each file whose content gc has removed."""
        for view in {file.view for file in files} - self._is_partial.keys():
            self._is_partial[view] = await thinning.is_partial(self._database, self._workspace, view)
        files = [file for file in files if self._is_partial[file.view]]
        return {(f.view, f.inode) for f, body in zip(files, await self.bodies(files), strict=True) if has_lost(body)}

    async def contents(self, files: Sequence[ComparedFile]) -> list[bytes]:
        """The bytes of each file. For a symlink, its target."""
        sizes = [file.size * file.is_regular for file in files]
        read = await self._bodies.read(list(zip(await self.bodies(files), sizes, strict=True)))
        return [file.attributes.target or content for file, content in zip(files, read, strict=True)]

    async def are_equal(self, old: ComparedFile, new: ComparedFile) -> bool:
        """Whether two files of any size have the same content."""
        if old.size != new.size:
            return False
        pairs = [(old.inode, new.inode)]
        return await self._database.value(
            "select pgfs_data.same_content($1, $2, $3, $4, $5)"
            " where pgfs_data.readable($1, $3) and pgfs_data.readable($1, $5)",
            self._workspace, old.inode, old.view, new.inode, new.view,
        ) or bool(await equal_after_all(self._database, self._workspace, old.view, new.view, pairs, False))  # fmt: skip
