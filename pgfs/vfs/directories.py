"""Requests that list a directory."""

import stat
from collections.abc import Callable

from pgfs.model.operations import ROOT, Attributes
from pgfs.vfs.state import State

_INODES_PER_MISS = 500
DOTS = [b".", b".."]
# The kernel takes only the number and the kind from these two.
DOT_ATTRIBUTES = Attributes(stat.S_IFDIR, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0)

Emit = Callable[[bytes, int, Attributes, int, int], bool]
"""Takes a name, its inode, attributes and incarnation, and the next position. False if there was no room."""


class Directories:
    def __init__(self, state: State) -> None:
        self._state = state
        self._open: dict[int, tuple[int, list[bytes]]] = {}

    def open(self, directory: int) -> int:
        number = next(self._state.handle_numbers)
        self._open[number] = (directory, [])
        return number

    def read(self, number: int, position: int, emit: Emit) -> None:
        """Positions index the names as they were at the start, so removals move nothing.

        What each name leads to is looked up now: the kernel caches it, and a rollback may have come between.
        """
        tree, known = self._state.tree, self._state.known
        directory, names = self._open[number]
        listing = tree.listing(directory)
        if position == 0 or not names:
            names[:] = [*DOTS, *listing]
        emitted = False
        if position < len(DOTS):
            parent = ROOT if directory == ROOT else known.place(directory)[0]
            for index in range(position, len(DOTS)):
                emitted = emit(names[index], parent if index else directory, DOT_ATTRIBUTES, 0, index + 1)
        for index in range(max(position, len(DOTS)), len(names)):
            name = names[index]
            if (inode := listing.get(name)) is None:
                continue
            if (attributes := tree.cached_attributes(inode)) is None:
                if emitted:
                    return
                raise tree.miss([listing[n] for n in names[index : index + _INODES_PER_MISS] if n in listing])
            earlier = known.by_inode.get(inode)
            if not emit(name, inode, attributes, earlier.incarnation if earlier else 0, index + 1):
                return
            known.looked_up(inode, (directory, name))
            emitted = True

    def open_inodes(self) -> set[int]:
        return {directory for directory, _ in self._open.values()}

    def release(self, number: int) -> None:
        del self._open[number]
