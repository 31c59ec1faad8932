"""Looks paths up in one version of a tree, and follows symlinks as a mount would."""

import errno
import stat
from collections.abc import Iterator
from typing import NamedTuple

from pgfs.api.history import History
from pgfs.api.stored_file import StoredFile
from pgfs.errors import PathError, path_error
from pgfs.history.edits import file_calls
from pgfs.history.edits.draft import DraftEntry
from pgfs.history.trees import tree_reader
from pgfs.model import paths
from pgfs.model.operations import Attributes
from pgfs.model.versions import View, spell, tip_of
from pgfs.store.trees import Trees


class Node(NamedTuple):
    path: bytes
    """Without symlinks on the way."""
    inode: int
    attributes: Attributes

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.attributes.mode)


class Browser:
    """The tree that a ref named when the object was created. Paths are bytes, and the root's is empty."""

    def __init__(self, history: History, ref: str) -> None:
        self._history, self._ref, self._call = history, ref, history.connection.call
        self._view = history.view(ref)
        self._trees = Trees(history.connection.database, history.branch.workspace_id, lists_layer=False)
        self._lookups = _Lookups(self._trees, self._view)
        self.version = spell(tip_of(self._view))

    def find(self, path: bytes, follows: bool = True) -> Node:
        """`follows` is about the last name. Symlinks on the way to it are always followed."""
        real, entry = self._call(self._lookups.resolve(path, follows))
        if entry is None:
            raise tree_reader.absent(paths.spelled(real), self._ref)
        return Node(real, *entry)

    def below(self, top: Node, depth: int | None) -> Iterator[Node]:
        """What a directory holds, down to this depth. It enters no symlink."""
        level, reached = [top], 0
        while level and reached != depth:
            listings = self._call(self._trees.listings(self._view, [each.inode for each in level]))
            found = [
                Node(directory.path + b"/" + name, inode, attributes)
                for directory in level
                for name, inode, attributes in listings[directory.inode]
            ]
            yield from found
            level, reached = [node for node in found if node.is_directory], reached + 1

    def open(self, node: Node) -> StoredFile:
        if not stat.S_ISREG(node.attributes.mode):
            cause = f"{paths.spelled(node.path)} is a {tree_reader.kind_of(node.attributes.mode)} in {self._ref}."
            raise path_error(errno.EISDIR if node.is_directory else errno.EINVAL, cause, "name a regular file")
        return self._history.open_inode(self._view, node.inode, node.attributes, paths.spelled(node.path))


class _Lookups:
    def __init__(self, trees: Trees, view: View) -> None:
        self._trees, self._view = trees, view
        self._known: dict[bytes, DraftEntry | None] = {}

    async def resolve(self, path: bytes, follows: bool) -> file_calls.Resolved:
        try:
            return await file_calls.resolve(self, path, follows)
        except PathError as error:
            if error.errno in (errno.EACCES, errno.ENAMETOOLONG):  # a name that no file can have, such as .pgfs
                return file_calls.Resolved(path, None)
            raise

    async def look_ahead(self, path: bytes) -> None:
        await self.find(path)  # one query for the whole way

    async def find(self, path: bytes) -> DraftEntry | None:
        if path not in self._known:
            found = await self._trees.find_all(self._view, way := list(paths.upwards(path)))
            self._known |= {each: DraftEntry(*found[each]) if each in found else None for each in way}
        return self._known[path]
