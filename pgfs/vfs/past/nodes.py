"""The inodes of .pgfs that are in no stored tree: history/, steps/, the control files and the README.

A node never changes. When the content behind a name does, the name leads to a new node. The kernel looks these names up
at every use, so it cannot keep an old size or an old page, and two callers can get different files under one name.
"""

import itertools
import os
import stat
from typing import Literal

import msgspec
from msgspec.structs import replace

from pgfs.model.operations import Attributes
from pgfs.vfs.inode_numbers import FIRST_PAST
from pgfs.vfs.past import control_requests
from pgfs.vfs.past.trees import TOP
from pgfs.vfs.recovery_log import RecoveryTable

GENERATED = range(FIRST_PAST + FIRST_PAST // 2, 2 * FIRST_PAST)
"""The numbers of these nodes, and of their open files. No past tree has them."""
UNSIZED = GENERATED.start
"""Stands in a listing for a file that is made only when it is looked up, so that a walk computes nothing."""
_SHOWN = {name: UNSIZED + index for index, name in enumerate(control_requests.NAMES, 1)}

NodeKind = Literal["history", "version", "steps", "step", "step file", "control", "readme", "purged"]


def own_attributes(mode: int, size: int = 0) -> Attributes:
    """A link count of 1 tells `find` that a directory's links are not counted."""
    new = replace(Attributes.new(mode, os.getuid(), os.getgid()), nlink=1)
    return new if stat.S_ISDIR(mode) else replace(new, size=size, allocated=size)


class Node(msgspec.Struct, array_like=True):
    """A row of the recovery log."""

    kind: NodeKind
    parent: int
    name: bytes
    attributes: Attributes
    variant: str = ""
    """Tells apart the files that one name can lead to."""
    path: bytes = b""
    """Under history/, the path in the tree. For a version, the path that the file had then."""
    version: int = 0
    inode: int = 0
    step: int = 0
    lookups: int = 0

    @classmethod
    def directory(cls, kind: NodeKind, parent: int, name: bytes, path: bytes = b"", step: int = 0) -> "Node":
        return cls(kind, parent, name, own_attributes(stat.S_IFDIR | 0o755), path=path, step=step)

    @property
    def key(self) -> tuple[int, bytes, str]:
        return self.parent, self.name, self.variant


class Nodes:
    """The nodes that the kernel knows."""

    def __init__(self, table: RecoveryTable[Node], first_free: int) -> None:
        self._table = table
        self._numbers = {node.key: number for number, node in table.items()}
        self.free_numbers = itertools.count(max(UNSIZED + len(_SHOWN) + 1, first_free, max(table, default=0) + 1))
        self._unsized = Node("purged", TOP, b"", own_attributes(stat.S_IFREG | 0o444))

    def __getitem__(self, number: int) -> Node:
        return self._table.get(number, self._unsized)

    def shown_number(self, number: int) -> int:
        """The st_ino for `stat`. A control file keeps one, or cp would skip it as replaced."""
        node = self[number]
        return _SHOWN[node.name] if node.kind == "control" else number

    def known(self, parent: int, name: bytes) -> Node | None:
        return self._table.get(self._numbers.get((parent, name, ""), 0))

    def count_lookup(self, node: Node) -> tuple[int, Attributes]:
        if (number := self._numbers.get(node.key)) is None:
            number = self._numbers[node.key] = next(self.free_numbers)
            self._table[number] = replace(node, lookups=0)
        self._table[number].lookups += 1
        self._table.touch(number)
        return number, self._table[number].attributes

    def forget(self, number: int, lookups: int) -> None:
        if node := self._table.get(number):
            node.lookups -= lookups
            self._table.touch(number)
            if node.lookups <= 0:
                self._table.remove(number)
                self._numbers.pop(node.key, None)

    def purge(self) -> list[int]:
        """Drops the names from the tree, and all that leads to content. Returns the files whose pages must go."""
        doomed = {n: node for n, node in self._table.items() if node.path or node.kind == "step file"}
        for number, node in doomed.items():
            del self._numbers[node.key]
            self._table.put(number, Node("purged", TOP, b"", node.attributes, lookups=node.lookups))
        return [number for number, node in doomed.items() if node.kind != "history"]
