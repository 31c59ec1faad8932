"""The inodes that the kernel has looked up: their lookup counts, their names, and the kernel's numbers for them."""

from itertools import islice
from typing import NamedTuple

import msgspec
import trio

from pgfs.model.operations import ROOT
from pgfs.model.versions import View
from pgfs.vfs.loader import Loader
from pgfs.vfs.recovery_log import RecoveryLog, RecoveryTable

Place = tuple[int, bytes]
"""(directory, name)."""

_SURPLUS_AT_ONCE = 20_000
_NOWHERE = (ROOT, b"(removed)")


class Origin(NamedTuple):
    """Where to read a file that a rollback took away while the kernel still knew it."""

    view: View
    size_limit: int | None = None
    """The smallest size that it has had since."""
    inode: int | None = None
    """Its number in that view, if that now belongs to the restored file."""


class KnownInode(msgspec.Struct, gc=False, eq=False, array_like=True, omit_defaults=True):
    lookups: int = 0
    place: Place | None = None
    """The name that its operations are logged under. An unlinked inode keeps its last."""
    other_places: tuple[Place, ...] = ()
    incarnation: int = 0
    """FUSE's generation. The kernel never revives a directory that it removed, so one that comes back must look new."""
    removed_by_kernel: bool = False
    is_purged: bool = False
    origins: tuple[Origin, ...] = ()
    swapped_at: float = 0.0
    told_at: float = 0.0
    """When the kernel last had its size wrong."""
    found_by: set[int] | None = None
    """If another mount has moved it, the threads that have looked it up since."""
    pages_end: int = 0
    """How far the kernel has read or written it since a swap dropped its pages.

    A write request does not say whether it is a writeback or an append. Only a writeback lies before this point.
    """
    earlier_pages_end: int = 0
    """The same for the pages that it has yet to be told to drop."""


class InodeTable:
    """An inode stays here until the kernel has forgotten each of its lookups. Paths are built from this table."""

    _OTHER_PLACES = 8

    def __init__(self, loader: Loader, limit: int, recovery: RecoveryLog) -> None:
        self._loader = loader
        self._limit = limit
        self._too_many = trio.Event()
        self.by_inode: RecoveryTable[KnownInode] = recovery.table("known", KnownInode)
        self.by_inode.setdefault(ROOT, KnownInode())
        self._touch = self.by_inode.touch

    def looked_up(self, inode: int, place: Place) -> int:
        """Counts a lookup, and returns the inode's incarnation."""
        known = self.by_inode.get(inode)
        if known is None:
            known = self.by_inode[inode] = KnownInode()
            if len(self.by_inode) > self._limit:
                self._too_many.set()
        known.lookups += 1
        self._touch(inode)
        if known.place is None:
            known.place = place
        elif known.place != place and place not in known.other_places:
            known.other_places = (place, *known.other_places[: self._OTHER_PLACES])
        return known.incarnation

    def forget(self, inode: int, lookups: int) -> None:
        if inode != ROOT and (known := self.by_inode.get(inode)):
            known.lookups -= lookups
            self._touch(inode)
            if known.lookups <= 0:
                del self.by_inode[inode]

    async def surplus(self) -> list[int]:
        """Waits until there are too many, and returns the oldest. They move to the end, as the kernel may keep them."""
        await self._too_many.wait()
        self._too_many = trio.Event()
        oldest = list(islice(self.by_inode, min(max(len(self.by_inode) - self._limit * 7 // 8, 0), _SURPLUS_AT_ONCE)))
        for inode in oldest:
            self.by_inode[inode] = self.by_inode.pop(inode)
        return oldest

    def moved(self, inode: int, old: Place, new: Place) -> None:
        if known := self.by_inode.get(inode):
            self._touch(inode)
            if known.place in (old, None):
                known.place = new
            else:
                known.other_places = tuple(new if place == old else place for place in known.other_places)

    def unlinked(self, inode: int, place: Place, links_left: int) -> None:
        if known := self.by_inode.get(inode):
            places = [other for other in (known.place, *known.other_places) if other and other != place]
            known.place = places[0] if places else None if links_left else place
            known.other_places = tuple(places[1:])
            self._touch(inode)

    def origins(self, inode: int) -> tuple[Origin, ...]:
        known = self.by_inode.get(inode)
        return known.origins if known else ()

    def place(self, inode: int) -> Place:
        known = self.by_inode.get(inode)
        if known and known.place:
            return known.place

        def keep(places: list[Place], _: int) -> None:
            known = self.by_inode.setdefault(inode, KnownInode())
            known.place = known.place or (places[0] if places else _NOWHERE)

        raise self._loader.miss(("place", inode), lambda trees, view: trees.places(view, inode), keep, drain_first=True)

    def path(self, inode: int, name: bytes | None = None) -> bytes:
        """The path of the inode, or of a name in that directory."""
        names, find = [] if name is None else [name], self.by_inode.get
        while inode != ROOT:
            inode, name = ((known := find(inode)) and known.place) or self.place(inode)
            names.append(name)
        names.reverse()
        return b"/" + b"/".join(names)

    def known_path(self, inode: int) -> bytes | None:
        """As path(), but it loads nothing."""
        return self.path(inode) if self.is_known_within(inode, {ROOT}) else None

    def is_within(self, directory: int, top: int) -> bool:
        while directory not in (top, ROOT):
            directory, _ = self.place(directory)
        return directory == top

    def is_known_within(self, inode: int, tops: set[int]) -> bool:
        """As is_within(), but it loads nothing. Just after a swap, the known places may form a cycle."""
        seen = set()
        while inode not in tops and inode not in seen and (known := self.by_inode.get(inode)) and known.place:
            seen.add(inode)
            inode = known.place[0]
        return inode in tops


class NodeNumbers:
    """A *node* is the kernel's number for an inode. It is the inode's own number until a swap exchanges two.

    Open files, cached pages and inotify watches belong to a node, so an exchange takes them along to the other inode.
    """

    def __init__(self, recovery: RecoveryLog) -> None:
        self._nodes: RecoveryTable[int] = recovery.table("nodes", int)
        self._inodes = {node: inode for inode, node in self._nodes.items()}

    def inode(self, node: int) -> int:
        return self._inodes.get(node, node)

    def node(self, inode: int) -> int:
        return self._nodes.get(inode, inode)

    def exchange(self, one: int, other: int) -> None:
        self._nodes[one], self._nodes[other] = self.node(other), self.node(one)
        self._inodes[self._nodes[one]], self._inodes[self._nodes[other]] = one, other
        self._nodes.touched.update((one, other))
