"""Finds the pages of a table that may hold different rows in two recovered copies of one server.

A page holds the same rows in both if it came from the same writes, recovery has visited it in neither, and the
transactions that it can mention ended alike. Equal bytes can stand in for the same writes, as in the copy that a revert
makes. All other pages must be read.
"""

import functools
import itertools
import re
from collections.abc import Collection, Iterator

from pgfs.api.databases.past import PastDatabase
from pgfs.api.databases.scratch_tree import PAGE, Node, ScratchTree
from pgfs.model.blocks import BLOCK_BITS, BLOCK_SIZE, block_count

_PAGES_PER_BLOCK, _BLOCKS_PER_SEGMENT = BLOCK_SIZE // PAGE, 1024
_BLOCKS_PER_QUERY = 64
_STATUSES_PER_FILE = 32 * PAGE * 4
_COMMITTED = bytes(byte & ~(byte >> 1) & 0x55 for byte in range(256))  # pg_xact has two bits for each; 01 is a commit
_RELATION_FILE = re.compile(rb"\d+(\.\d+)?")


class ChangedPages:
    def __init__(self, old: ScratchTree, new: ScratchTree, next_transaction: int) -> None:
        self._trees, self._next = (old, new), next_transaction

    @classmethod
    def of(cls, old: PastDatabase | None, new: PastDatabase | None) -> "ChangedPages | None":
        if not (old and new and old.tree and new.tree):
            return None
        return cls(old.tree, new.tree, min(old.next_transaction, new.next_transaction))

    def file_of(self, side: int, path: str) -> int | None:
        """The inode that stores a table. Unlike an OID, two forks never choose the same."""
        return node.stored[0] if (node := self._trees[side].find(path)) and node.stored else None

    def is_same_database(self, old_oid: int, new_oid: int) -> bool:
        old, new = (tree.find(f"base/{old_oid}") for tree in self._trees)
        if not (old and new and old_oid == new_oid and self._ended_alike):
            return False
        files = [
            {name: (node.stored, node.size, node.intact, bool(node.visited()))
             for name, node in tree.entries(top).items() if _RELATION_FILE.fullmatch(name)}
            for tree, top in zip(self._trees, (old, new), strict=True)
        ]  # fmt: skip
        inodes = [stored[0] for stored, *_ in files[0].values() if stored]
        is_recovered = any(is_visited for *_, is_visited in files[0].values())
        return files[0] == files[1] and not is_recovered and not self._stamped(inodes)

    def ranges(self, path: str, toasts: Collection[str | None] = ()) -> list[range] | None:
        """The page numbers of the table at this path. None stands for all.

        Two forks may write equal pages that point to different long values, which lie in the files `toasts`.
        """
        if not self._ended_alike:
            return None
        found: list[range] = []
        for segment in itertools.count():
            old, new = (tree.find(f"{path}.{segment}" if segment else path) for tree in self._trees)
            if not (old or new):
                break
            for block in self._blocks(old, new, toasts) if old and new else range(_BLOCKS_PER_SEGMENT):
                first = (segment * _BLOCKS_PER_SEGMENT + block) * _PAGES_PER_BLOCK
                found.append(
                    range(found.pop().start if found and found[-1].stop == first else first, first + _PAGES_PER_BLOCK)
                )
        return found

    def _blocks(self, old: Node, new: Node, toasts: Collection[str | None]) -> list[int]:
        end = block_count(max(old.size, new.size))
        if not (old.stored and new.stored):
            return list(range(end))
        if (is_copy := _content(old) != _content(new)) and any(self.ranges(toast) for toast in toasts if toast):
            return list(range(end))
        is_same_size = old.size == new.size == old.intact == new.intact
        shared = end if is_same_size else min(old.intact, new.intact) >> BLOCK_BITS
        recovered = {page // _PAGES_PER_BLOCK for node in (old, new) for page in node.visited()}
        written = self._written((old, new), shared) if is_copy or self._stamped([old.stored[0]]) else ()
        return sorted({*range(shared, end), *recovered, *written})

    def _written(self, files: tuple[Node, Node], end: int) -> Iterator[int]:
        skipped = int(_content(files[0]) != _content(files[1]))  # a copy's slices have a version of their own
        for first in range(0, end, _BLOCKS_PER_QUERY):
            blocks = list(range(first, min(first + _BLOCKS_PER_QUERY, end)))
            fetches = [
                tree.connection.start(tree.trees.slices(tree.view, *_content(file), blocks))
                for tree, file in zip(self._trees, files, strict=True)
            ]
            old, new = (fetch.result() for fetch in fetches)
            for block in blocks:
                if [each[skipped:] for each in old[block]] != [each[skipped:] for each in new[block]]:
                    yield block

    def _stamped(self, inodes: list[int]) -> set[int]:
        old, new = self._trees
        return old.connection.call(old.trees.stamped([old.view, new.view], inodes))

    @functools.cached_property
    def _ended_alike(self) -> bool:
        """False if a transaction spans the checkpoint of one copy, and has committed only in the other."""
        if self._next >> 32:  # the numbers have wrapped around
            return False
        for first in range(0, self._next, _STATUSES_PER_FILE):
            count, found = min(self._next - first, _STATUSES_PER_FILE), set()
            for tree in self._trees:
                if node := tree.find(f"pg_xact/{first // _STATUSES_PER_FILE:04X}"):  # it goes once no row needs it
                    commits = tree.read(node, 0, count // 4 + 1).translate(_COMMITTED)
                    found.add(int.from_bytes(commits, "little") & ((1 << 2 * count) - 1))
            if len(found) > 1:
                return False
        return True


def _content(node: Node) -> tuple[int, int]:
    assert node.stored
    return node.stored[0], node.stored[1].generation
