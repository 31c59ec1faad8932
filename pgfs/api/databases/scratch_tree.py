"""A writable copy of a stored directory, which costs nothing to make and is never committed.

Reads go to history. Written pages go to a file without a name, so nothing outlasts the process.
"""

import errno
import itertools
import os
import stat
from collections import OrderedDict
from typing import BinaryIO

from pgfs.api.connection import ServerConnection
from pgfs.api.stored_file import StoredFile
from pgfs.errors import PgfsError
from pgfs.model.operations import Attributes
from pgfs.model.versions import View
from pgfs.store.trees import Trees

PAGE = 8192
_FILES_WITH_BLOCKS = 4


class Node:
    def __init__(self, number: int, path: str, mode: int, stored: tuple[int, Attributes] | None = None) -> None:
        self.number, self.path, self.stored = number, path, stored
        """`stored` is its inode in history, with that inode's attributes."""
        self.mode = stat.S_IFDIR | 0o700 if stat.S_ISDIR(mode) else stat.S_IFREG | 0o600
        self.size = self.intact = stored[1].size if stored else 0
        """Truncation has dropped the stored bytes beyond `intact`."""
        self.pages: dict[int, int] = {}
        """For each written page, its offset in the file of pages."""
        self.recovered: set[int] = set()
        """The pages that recovery has read."""
        self.entries: dict[bytes, Node] | None = None if stored else {}
        self.users = 1
        """Its names and its open handles."""

    def visited(self) -> set[int]:
        return self.recovered.union(list(self.pages))


class ScratchTree:
    def __init__(
        self, connection: ServerConnection, workspace: int, view: View, top: tuple[int, Attributes], pages: BinaryIO
    ) -> None:
        self.connection, self.view, self.trees = connection, view, Trees(connection.database, workspace)
        self.root = Node(1, "data", stat.S_IFDIR, top)
        self.nodes, self.is_recovering = {1: self.root}, True
        self._numbers, self._pages, self._offsets = itertools.count(2), pages, itertools.count(0, PAGE)
        self._free: list[int] = []
        self._files: OrderedDict[Node, StoredFile] = OrderedDict()

    def entries(self, directory: Node) -> dict[bytes, Node]:
        if directory.entries is None:
            assert directory.stored
            entries = {}
            for name, inode, found in self.connection.call(self.trees.listing(self.view, directory.stored[0])):
                path = f"{directory.path}/{os.fsdecode(name)}"
                if stat.S_ISLNK(found.mode):  # a server would follow it, and write to the present's files
                    raise PgfsError(
                        f"The database's {path} leads out of the tree, so history lacks a part of it.",
                        "keep its tables in the default tablespace",
                    )
                entries[name] = self._new(path, found.mode, (inode, found))
            directory.entries = entries
        return directory.entries

    def find(self, path: str) -> Node | None:
        node: Node | None = self.root
        for name in path.split("/"):
            node = self.entries(node).get(name.encode()) if node else None
        return node

    def child(self, directory: Node, name: bytes) -> Node:
        if not (node := self.entries(directory).get(name)):
            raise OSError(errno.ENOENT, "absent")
        return node

    def create(self, directory: Node, name: bytes, mode: int) -> Node:
        node = self.entries(directory)[name] = self._new(f"{directory.path}/{os.fsdecode(name)}", mode)
        return node

    def remove(self, directory: Node, name: bytes) -> None:
        if stat.S_ISDIR((node := self.child(directory, name)).mode) and self.entries(node):
            raise OSError(errno.ENOTEMPTY, "not empty")
        self.release(self.entries(directory).pop(name))

    def rename(self, directory: Node, name: bytes, target: Node, new_name: bytes) -> None:
        if new_name in self.entries(target):
            self.remove(target, new_name)
        self.entries(target)[new_name] = self.entries(directory).pop(name)

    def release(self, node: Node) -> None:
        node.users -= 1
        if not node.users:
            self.truncate(node, 0)

    def read(self, node: Node, offset: int, length: int) -> bytes:
        end, found = min(offset + length, node.size), bytearray()
        pages = range(offset // PAGE, -(-end // PAGE))
        if self.is_recovering:
            node.recovered.update(pages)
        if offset < node.intact and not all(page in node.pages for page in pages):
            found += self._stored_file(node).read(offset, min(end, node.intact) - offset)
        found += bytes(max(end - offset, 0) - len(found))
        for page in pages if offset < end else ():
            if (place := node.pages.get(page)) is not None:
                low, high = max(offset, page * PAGE), min(end, (page + 1) * PAGE)
                found[low - offset : high - offset] = os.pread(self._pages.fileno(), high - low, place + low % PAGE)
        return bytes(found)

    def write(self, node: Node, offset: int, data: bytes) -> None:
        end = offset + len(data)
        for page in range(offset // PAGE, -(-end // PAGE)):
            low, high = max(offset, page * PAGE), min(end, (page + 1) * PAGE)
            content = bytearray(self.read(node, page * PAGE, PAGE) if high - low < PAGE else b"").ljust(PAGE, b"\0")
            content[low % PAGE : high - page * PAGE] = data[low - offset : high - offset]
            if page not in node.pages:
                node.pages[page] = self._free.pop() if self._free else next(self._offsets)
            if os.pwrite(self._pages.fileno(), content, node.pages[page]) < PAGE:
                raise OSError(errno.ENOSPC, "full")
        node.size = max(node.size, end)

    def truncate(self, node: Node, size: int) -> None:
        if size < node.size and size // PAGE in node.pages:
            self.write(node, size, bytes(-size % PAGE))
        self._free += [node.pages.pop(page) for page in list(node.pages) if page * PAGE >= size]
        node.size, node.intact = size, min(size, node.intact)

    def _new(self, path: str, mode: int, stored: tuple[int, Attributes] | None = None) -> Node:
        node = Node(next(self._numbers), path, mode, stored)
        self.nodes[node.number] = node
        return node

    def _stored_file(self, node: Node) -> StoredFile:
        """Each keeps some blocks in memory, so only the latest few stay."""
        assert node.stored
        file = self._files.pop(node, None) or StoredFile(
            self.connection, self.trees, self.view, *node.stored, node.path
        )
        self._files[node] = file
        if len(self._files) > _FILES_WITH_BLOCKS:
            self._files.popitem(last=False)
        return file
