"""The past trees that have been given to the kernel, and their inode numbers.

A number is a slot and a stored inode side by side. So nothing is kept for each inode, only a count for each tree.
"""

import re
from collections import OrderedDict

import msgspec
import trio

from pgfs.model.operations import ROOT, Attributes
from pgfs.model.versions import View, tip_of
from pgfs.vfs.inode_numbers import FIRST_PAST
from pgfs.vfs.inode_table import Place
from pgfs.vfs.recovery_log import RecoveryTable

TOP, AT, SAVEPOINTS = range(FIRST_PAST + 1, FIRST_PAST + 4)

MAX_NAMED = 1000
_FIRST_SLOT = 2
_USUAL_SLOTS = (1 << 53) // FIRST_PAST  # JavaScript can tell the numbers in these apart
_LASTING_NAME = re.compile(rb"(v\d{11,})@(\d+)")


class PastTree(msgspec.Struct, eq=False, array_like=True):
    """One version under one name. Two names never share one: the kernel gives a directory a single place."""

    slot: int
    place: Place
    view: View
    root: Attributes
    lookups: int = 0
    """Of all its inodes together."""
    is_named: bool = False
    """Its place leads to it."""

    @property
    def version(self) -> int:
        return tip_of(self.view)

    @property
    def lasting_place(self) -> Place:
        """Where it goes if its name moves on while a program is inside."""
        return AT, b"v%d@%d" % (self.version, self.slot)

    def number(self, inode: int = ROOT) -> int:
        return self.slot * FIRST_PAST + inode


class PastTrees:
    def __init__(self, by_slot: RecoveryTable[PastTree]) -> None:
        self._by_slot = by_slot
        self._named = OrderedDict((tree.place, tree) for tree in by_slot.values() if tree.is_named)
        self._last_slot = max(by_slot, default=_FIRST_SLOT - 1)
        self._surplus: set[Place] = set()
        self._nameless: set[PastTree] = set()
        self._untidy = trio.Event()

    def split(self, number: int) -> tuple[PastTree, int]:
        slot, inode = divmod(number, FIRST_PAST)
        return self._by_slot[slot], inode

    def count_lookup(self, tree: PastTree) -> None:
        tree.lookups += 1
        self._by_slot.touch(tree.slot)

    def named(self, place: Place) -> PastTree | None:
        lasting = _LASTING_NAME.fullmatch(place[1])
        owner = self._by_slot.get(int(lasting[2])) if lasting else None
        if owner and owner.lasting_place == place and not owner.is_named:
            self.remove(place)  # another stood in while the owner still had a name
            owner.place = place
            self._name(owner)
        if found := self._named.get(place):
            self._named.move_to_end(place)
        return found

    def add(self, place: Place, view: View, root: Attributes) -> PastTree:
        if (found := self.named(place)) and found.view == view:
            return found
        self.remove(place)
        tree = PastTree(self._free_slot(), place, view, root)
        self._by_slot[tree.slot] = tree
        self._name(tree)
        return tree

    def put_back(self, place: Place, tree: PastTree) -> PastTree:
        """Gives a name to a tree that had it before, with the same inode numbers if they are still free."""
        if self.named(place) is tree:
            return tree
        if self._by_slot.setdefault(tree.slot, tree) is not tree:
            return self.add(place, tree.view, tree.root)
        self.remove(place)
        if tree.is_named:
            del self._named[tree.place]
        tree.place = place
        self._name(tree)
        return tree

    def remove(self, place: Place) -> None:
        """The tree stays for as long as the kernel knows any of it."""
        if tree := self._named.pop(place, None):
            tree.is_named = False
            self._by_slot.touch(tree.slot)
            if not tree.lookups:
                del self._by_slot[tree.slot]
            elif place != tree.lasting_place:
                self._nameless.add(tree)
                self._untidy.set()

    def remove_all(self) -> list[Place]:
        """Returns the names that the kernel must drop now.

        Those of savepoints are left for later: their directory may be locked by a mkdir that waits for the caller.
        """
        places = list(self._named)
        for place in places:
            self.remove(place)
        self._surplus.update(place for place in places if place[0] == SAVEPOINTS)
        self._untidy.set()
        return [place for place in places if place[0] != SAVEPOINTS]

    def forget(self, number: int, lookups: int) -> None:
        if tree := self._by_slot.get(number // FIRST_PAST):
            tree.lookups -= lookups
            self._by_slot.touch(tree.slot)
            if not tree.lookups and not tree.is_named:
                del self._by_slot[tree.slot]
                self._nameless.discard(tree)

    async def next_untidy(self) -> tuple[list[Place], list[PastTree]]:
        """The names that the kernel should drop, and the trees that have lost theirs."""
        await self._untidy.wait()
        found = list(self._surplus), list(self._nameless)
        self._untidy, self._surplus, self._nameless = trio.Event(), set(), set()
        return found

    def _name(self, tree: PastTree) -> None:
        self._named[tree.place], tree.is_named = tree, True
        self._by_slot.touch(tree.slot)
        self._surplus.discard(tree.place)
        self._nameless.discard(tree)
        if len(self._named) > MAX_NAMED:
            place, oldest = next(iter(self._named.items()))
            self.remove(place)
            if oldest.lookups:
                self._surplus.add(place)
                self._untidy.set()

    def _free_slot(self) -> int:
        """In rotation, so that a program that remembers a number does not soon meet it again."""
        while True:
            self._last_slot += 1
            if self._last_slot >= _USUAL_SLOTS and len(self._by_slot) < _USUAL_SLOTS // 2:
                self._last_slot = _FIRST_SLOT
            if self._last_slot not in self._by_slot:
                return self._last_slot


def without_slot(name: bytes) -> bytes:
    """A lasting name goes on meaning its version after its tree has been forgotten."""
    lasting = _LASTING_NAME.fullmatch(name)
    return lasting[1] if lasting else name
