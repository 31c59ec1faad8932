"""Requests that list a directory."""

import os
import stat
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable

from pgfs.model.limits import LAYER_DIRECTORY
from pgfs.model.operations import ROOT, Attributes
from pgfs.vfs.recovery_log import RecoveryTable
from pgfs.vfs.state import MountState
from pgfs.vfs.tree_cache import position_after

_INODES_PER_MISS = 500
_REMEMBERED = 50_000
DOTS = [b".", b".."]
# The kernel takes only the number and the kind from these two.
DOT_ATTRIBUTES = Attributes(stat.S_IFDIR, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0)

Emit = Callable[[bytes, int, Attributes, int, int], bool]
"""Takes a name, its inode, attributes and incarnation, and the next position. False if there was no room."""


class Directories:
    def __init__(self, state: MountState) -> None:
        self._state = state
        self._handles = state.directory_handles
        self.listers: RecoveryTable[bool] = state.recovery.table("listers", bool)
        """The threads that have opened any, as a watcher does; 0 for those of other pid namespaces."""
        self._openings: Counter[int] = Counter(inode for inode, _ in self._handles.values())
        self._opened_as: dict[int, Attributes] = {}

    def open(self, directory: int, thread: int) -> tuple[int, bool]:
        """Also tells whether it has surely not changed, nor moved, since it was last opened."""
        number = next(self._state.handle_numbers)
        self._handles.put(number, (directory, thread))
        self._openings[directory] += 1
        if thread not in self.listers:
            if len(self.listers) >= _REMEMBERED:
                for gone in [each for each in self.listers if each and not os.path.exists(f"/proc/{each}")]:
                    self.listers.remove(gone)
            self.listers.put(thread, True)
        attributes = self._state.tree.cached_attributes(directory)
        if attributes is not None and self._opened_as.get(directory) is attributes:
            return number, not self._state.stale.unsettled
        if len(self._opened_as) >= _REMEMBERED:
            self._opened_as.clear()
        if attributes is not None:
            self._opened_as[directory] = attributes
        return number, False

    def read(self, number: int, position: int, emit: Emit) -> None:
        """A position depends on the name alone, so it holds through any change, and for any handle.

        All is given as it is now, not as at the opening: the kernel caches it, also for other programs.
        """
        tree, known = self._state.tree, self._state.known
        directory, _ = self._handles[number]
        listing, names = tree.listing(directory), tree.ordered(directory)
        emitted = False
        if position < len(DOTS):
            parent = ROOT if directory == ROOT else known.place(directory)[0]
            for index in range(position, len(DOTS)):
                emitted = emit(DOTS[index], parent if index else directory, DOT_ATTRIBUTES, 0, index + 1)
        for index in range(bisect_right(names, position, key=position_after), len(names)):
            inode = listing[name := names[index]]
            if directory == ROOT and name == LAYER_DIRECTORY:
                continue
            if (attributes := tree.cached_attributes(inode)) is None:
                if emitted:
                    return
                raise tree.miss([listing[n] for n in names[index : index + _INODES_PER_MISS]])
            earlier = known.by_inode.get(inode)
            if not emit(name, inode, attributes, earlier.incarnation if earlier else 0, position_after(name)):
                return
            known.looked_up(inode, (directory, name))
            emitted = True

    def exchange(self, one: int, other: int) -> None:
        """Handles go with their nodes."""
        opposite = {one: other, other: one}
        for number, (inode, thread) in self._handles.items():
            if inode in opposite:
                self._handles.put(number, (opposite[inode], thread))
        self._openings = Counter(inode for inode, _ in self._handles.values())

    def open_inodes(self) -> set[int]:
        return set(self._openings)

    def release(self, number: int) -> None:
        directory, _ = self._handles.pop(number)
        self._handles.touch(number)
        self._openings[directory] -= 1
        if not self._openings[directory]:
            del self._openings[directory]
            self._state.tree.forget_order(directory)
