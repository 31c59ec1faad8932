"""The tree in memory: a bounded cache of attributes and listings that never drops an uncommitted change."""

import errno
import stat
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterable, Sequence

import msgspec

from pgfs.errors import DamageError
from pgfs.model.operations import ROOT, Attributes, Operation
from pgfs.model.versions import View
from pgfs.store.trees import Trees
from pgfs.vfs.gate import NotYet, refusal
from pgfs.vfs.inode_table import InodeTable
from pgfs.vfs.loader import Loader
from pgfs.vfs.prefetch import PrefetchBudget, PrefetchQueue

Listing = dict[bytes, int]

# One request needs a few of each at once, whatever the limit.
_FEWEST_INODES, _FEWEST_LISTINGS = 100, 8
_POSITION_BITS = (1 << 62) - 1
_GUESSED_ENTRIES = 4000


def position_after(name: bytes) -> int:
    """A name's offset in a listing. As on ext4 it is a hash, so it survives changes. . and .. have the lowest."""
    return (hash(name) & _POSITION_BITS) + 3


class TreeCache:
    def __init__(self, loader: Loader, known: InodeTable, limit: int) -> None:
        self._loader = loader
        self._known = known
        self._limit = max(limit, _FEWEST_INODES)
        self._attributes: OrderedDict[int, Attributes] = OrderedDict()
        self._listings: OrderedDict[int, Listing] = OrderedDict()
        self._orders: dict[int, list[bytes]] = {}
        self._entry_count = 0
        self._prefetch_queue = PrefetchQueue()
        self._budget = PrefetchBudget()
        self._changed_at: OrderedDict[int, int] = OrderedDict()

    def attributes(self, inode: int) -> Attributes:
        found = self._attributes.get(inode)
        if found is None:
            raise self.miss([inode])
        self._attributes.move_to_end(inode)
        return found

    def cached_attributes(self, inode: int) -> Attributes | None:
        return self._attributes.get(inode)

    def listing(self, directory: int) -> Listing:
        if directory in self._budget.guessed and self._budget.confirm(directory):
            self._guess_around(directory)
        found = self._listings.get(directory)
        if found is None:
            raise self._miss_listing(directory)
        self._listings.move_to_end(directory)
        return found

    def ordered(self, directory: int) -> list[bytes]:
        """Its names by position. The list is kept up to date until forget_order()."""
        if directory not in self._orders:
            self._orders[directory] = sorted(self.listing(directory), key=position_after)
        return self._orders[directory]

    def forget_order(self, directory: int) -> None:
        self._orders.pop(directory, None)

    def expect(self, directory: int) -> None:
        """Begins to load a directory that will surely be needed."""
        self._prefetch_queue.add(directory, [directory])
        self._budget.earn()
        self._guess()

    def cached_listing(self, directory: int) -> Listing | None:
        return self._listings.get(directory)

    def miss(self, inodes: Sequence[int]) -> NotYet:
        """Loads these inodes' attributes. The first is the one that is needed."""
        origins = self._known.origins(inodes[0])

        async def fetch(trees: Trees, view: View) -> tuple[dict[int, Attributes], bool]:
            found = await trees.attributes(view, inodes)
            for origin in reversed(origins):
                if inodes[0] not in found:
                    gone = await trees.attributes(origin.view, [origin.inode or inodes[0]])
                    found.update((inodes[0], msgspec.structs.replace(state, nlink=0)) for state in gone.values())
            # A purge takes an inode's names too, which damage does not. This mount may not have heard of it yet.
            return found, inodes[0] not in found and not await trees.all_places(inodes[:1])

        def keep(fetched: tuple[dict[int, Attributes], bool], _: int) -> None:
            found, is_purged = fetched
            if inodes[0] not in found and inodes[0] not in self._attributes:
                if is_purged or ((known := self._known.by_inode.get(inodes[0])) and known.is_purged):
                    raise refusal(errno.ESTALE)
                raise DamageError(f"Inode {inodes[0]} is not stored.", "pgfs check")
            self._keep(reversed(found.items()))

        return self._loader.miss(("attributes", inodes[0]), fetch, keep)

    def apply(self, operation: Operation) -> None:
        for inode, state in operation.states:
            self._attributes[inode] = state
            self._changed_at[inode] = operation.version
            self._changed_at.move_to_end(inode)
        if operation.kind == "mkdir":
            self._listings[operation.inode] = {}
        for directory, name, target in operation.entries:
            listing = self._listings[directory]
            if (names := self._orders.get(directory)) is not None:
                if target is None:
                    del names[names.index(name, bisect_left(names, position_after(name), key=position_after))]
                elif name not in listing:
                    insort(names, name, key=position_after)
            self._entry_count -= len(listing)
            if target is None:
                del listing[name]
            else:
                listing[name] = target
            self._entry_count += len(listing)

    def trim(self) -> None:
        settled = self._loader.settled
        while self._changed_at and next(iter(self._changed_at.values())) <= settled:
            self._changed_at.popitem(last=False)
        for _ in range(len(self._attributes) - self._limit):
            inode = next(iter(self._attributes))
            if inode in self._changed_at or inode == ROOT:  # commands look at the root when the database is away
                self._attributes.move_to_end(inode)
            else:
                del self._attributes[inode]
        for _ in range(len(self._listings) - _FEWEST_LISTINGS):
            if self._entry_count + len(self._listings) <= self._limit:
                break
            directory = next(iter(self._listings))
            if directory in self._changed_at:
                self._listings.move_to_end(directory)
            else:
                self._entry_count -= len(self._listings.pop(directory))

    def keep_only(self, inodes: Sequence[int]) -> None:
        self._attributes = OrderedDict((i, self._attributes[i]) for i in inodes if i in self._attributes)
        self._listings = OrderedDict((i, self._listings[i]) for i in inodes if i in self._listings)
        self._orders = {i: self._orders[i] for i in inodes if i in self._orders}
        self._entry_count = sum(map(len, self._listings.values()))

    def count_all_as_stored(self) -> None:
        """Call after a swap: all is committed then, and later versions need not be higher than earlier ones."""
        self._changed_at.clear()

    def discard(self, inode: int) -> None:
        self._attributes.pop(inode, None)
        self.forget_order(inode)
        self._entry_count -= len(self._listings.pop(inode, ()))

    def replace(self, inode: int, attributes: Attributes | None, entries: Iterable[tuple[bytes, int | None]]) -> None:
        """For a swap: gives a cached inode its new attributes, and applies the changes of its listing."""
        listing = self._listings.get(inode)
        self.discard(inode)
        if attributes is None:
            return
        self._attributes[inode] = attributes
        if listing is not None and stat.S_ISDIR(attributes.mode):
            for name, target in entries:
                if target is None:
                    listing.pop(name, None)
                else:
                    listing[name] = target
            self._listings[inode] = listing
            self._entry_count += len(listing)

    def _miss_listing(self, directory: int) -> NotYet:
        if not self._loader.is_loading(("listing", directory)):
            self._budget.earn()
            self._guess_around(directory)
        return self._loader.miss(
            ("listing", directory), lambda trees, view: trees.listings(view, [directory]), self._keep_listings
        )

    def _keep_listings(self, listings: dict[int, list[tuple[bytes, int, Attributes]]], _: int) -> None:
        self._keep((inode, attributes) for entries in listings.values() for _, inode, attributes in entries)
        for directory, entries in reversed(listings.items()):
            if directory not in self._listings:
                self._listings[directory] = {name: inode for name, inode, _ in entries}
                self._entry_count += len(entries)
                below = sorted((position_after(name), inode) for name, inode, a in entries if stat.S_ISDIR(a.mode))
                self._prefetch_queue.add(directory, [inode for _, inode in below])

    def _guess_around(self, directory: int) -> None:
        """Prefetches its subdirectories first, and then its siblings: git, for one, walks in an order of its own."""
        known = self._known.by_inode.get(directory)
        if known and known.place:
            self._prefetch_queue.prefer(known.place[0])
        self._prefetch_queue.prefer(directory)
        self._guess(directory)

    def _guess(self, needed: int | None = None) -> None:
        """Loads the directories that a walk, depth first, would come to next."""
        wanted: dict[int, None] = {}
        room = min(self._limit // 8, _GUESSED_ENTRIES)
        while self._prefetch_queue and len(wanted) < self._budget.balance and self._loader.can_guess():
            directory = self._prefetch_queue.pop()
            if not (
                directory == needed or directory in self._listings or self._loader.is_loading(("listing", directory))
            ):
                wanted[directory] = None
        if wanted:
            self._budget.spend(wanted)
            keys = [("listing", directory) for directory in wanted]
            self._loader.guess(
                keys, lambda trees, view: trees.some_listings(view, list(wanted), room), self._keep_listings
            )

    def _keep(self, loaded: Iterable[tuple[int, Attributes]]) -> None:
        self.trim()  # first, so that the request finds what was loaded for it
        for inode, attributes in loaded:
            self._attributes.setdefault(inode, attributes)  # what is in memory is at least as new
