"""Requests on .pgfs and all below it. Only a purge changes the past, so unlike other requests these may await."""

import errno
import itertools
import os
import stat
from collections.abc import Callable, Sequence

from pgfs.model.limits import MAX_NAME_BYTES, PAST_DIRECTORY
from pgfs.model.operations import ROOT, Attributes
from pgfs.model.versions import View
from pgfs.vfs.callers import Credentials
from pgfs.vfs.directories import DOT_ATTRIBUTES, DOTS
from pgfs.vfs.gate import refusal
from pgfs.vfs.inode_numbers import FIRST_PAST
from pgfs.vfs.inode_table import Place
from pgfs.vfs.past.control_files import Answering
from pgfs.vfs.past.generated import GeneratedFiles, Listed
from pgfs.vfs.past.nodes import GENERATED, own_attributes
from pgfs.vfs.past.reader import PastReader
from pgfs.vfs.past.resolver import RefResolver, Walkers, walk_of
from pgfs.vfs.past.trees import AT, SAVEPOINTS, TOP, PastTree, PastTrees
from pgfs.vfs.read_guard import ReadGuard
from pgfs.vfs.reads import ReadLog
from pgfs.vfs.recovery_log import RecoveryLog, RecoveryTable

Emit = Callable[[bytes, int, Attributes, bool, int], bool]
"""Takes a name, its number and attributes, whether the name can move, and the next position. False if no room."""

REF_DIRECTORIES = (AT, SAVEPOINTS)
"""What a name in these means can change without this mount's knowledge, so the kernel must ask each time."""

_Opened = tuple[int, list[tuple[bytes, int]]]
"""A directory, and the savepoints that it was found to hold."""

_IN_TOP = {b"at": AT, b"savepoints": SAVEPOINTS}
_OWN = (TOP, AT, SAVEPOINTS)
_SAVEPOINTS_PER_REPLY = 24  # about as many as a page of reply holds


class Past:
    def __init__(
        self,
        source: PastReader,
        resolver: RefResolver,
        generated: GeneratedFiles,
        recovery: RecoveryLog,
        guard: ReadGuard,
        reads: ReadLog,
    ) -> None:
        self.generated, self._guard, self._reads = generated, guard, reads
        self._source = source
        self._resolver = resolver
        self.trees = PastTrees(recovery.table("past trees", PastTree))
        self._walkers = Walkers()
        # With write permission, the owner is told EROFS instead of EACCES. Who may take a savepoint is checked here.
        self._own = {n: own_attributes(stat.S_IFDIR | (0o777 if n == SAVEPOINTS else 0o755)) for n in _OWN}
        self._listed: dict[int, Sequence[Listed]] = {}
        """The generated entries of each open directory."""
        self._open: RecoveryTable[_Opened] = recovery.table("past directories", _Opened)
        self._files: RecoveryTable[int] = recovery.table("past files", int)
        """How often each is open."""
        self._handle_numbers = itertools.count(max(self._open, default=FIRST_PAST) + 1)

    async def lookup(self, credentials: Credentials, directory: int, name: bytes) -> tuple[int, Attributes] | None:
        if directory == ROOT:
            return TOP, self._own[TOP]
        if directory == TOP and name in _IN_TOP:
            return _IN_TOP[name], self._own[_IN_TOP[name]]
        if directory == TOP or directory in GENERATED:
            return await self.generated.lookup(credentials, directory, name)
        if directory in REF_DIRECTORIES:
            return await self._look_up_ref(credentials, (directory, name))
        if len(name) > MAX_NAME_BYTES:
            raise refusal(errno.ENAMETOOLONG)
        tree, parent = self.trees.split(directory)
        found = (await self._source.listing(tree, parent)).entries.get(name)
        if found is None:
            return None
        self._count(tree, (parent, name), *found)
        return tree.number(found[0]), found[1]

    async def attributes(self, number: int) -> Attributes:
        if number <= SAVEPOINTS:
            return self._own[number]
        if number in GENERATED:
            return self.generated.nodes[number].attributes
        return await self._source.attributes(*self.trees.split(number))

    def forget_lookups(self, number: int, lookups: int) -> None:
        (self.generated.nodes if number in GENERATED else self.trees).forget(number, lookups)

    async def take_savepoint(
        self, credentials: Credentials, name: bytes, mode: int, answering: Answering
    ) -> tuple[int, Attributes]:
        status = await self.generated.control.take_savepoint(credentials, name, mode)
        try:
            tree = await self._resolve((SAVEPOINTS, name))
        finally:
            answering()
            self.generated.control.finish_savepoint()
        if not tree:
            raise refusal({2: errno.EINVAL, 3: errno.EPERM}.get(status or 0, errno.EIO))
        if status:
            raise refusal(errno.EEXIST)
        self.trees.count_lookup(tree)
        return tree.number(), tree.root

    def open(self, credentials: Credentials, number: int, flags: int) -> int:
        """A file's handle is its number."""
        if flags & (os.O_ACCMODE | os.O_TRUNC):
            raise refusal(errno.EROFS)
        self._guard.admit_stored(credentials, self.trees.split(number)[1])
        if self._reads.is_on:
            self._reads.note(self._reads.unnoted(credentials, number, flags, self._path))
        self._files.put(number, self._files.get(number, 0) + 1)
        return number

    def release(self, number: int) -> None:
        if number in GENERATED:
            self.generated.release(number)
        elif others := (self._files.remove(number) or 1) - 1:
            self._files.put(number, others)

    def open_versions(self) -> set[int]:
        """Of the trees in which a file or a directory is open."""
        numbers = [*self._files, *(number for number, _ in self._open.values())]
        return {self.trees.split(n)[0].version for n in numbers if _is_stored(n)} | self.generated.open_versions()

    def forget(self) -> tuple[list[Place], list[int]]:
        """After a purge. Returns the names and the inodes that the kernel must drop."""
        self._source.forget()
        self._walkers = Walkers()
        self._listed.clear()
        return self.trees.remove_all(), [*self._files, *self.generated.forget()]

    async def read(self, number: int, offset: int, length: int) -> bytes:
        if number in GENERATED:
            return await self.generated.read(number, offset, length)
        return await self._source.read(*self.trees.split(number), offset, length)

    def open_directory(self, number: int) -> int:
        handle = next(self._handle_numbers)
        self._open.put(handle, (number, []))
        return handle

    def release_directory(self, handle: int) -> None:
        self._open.remove(handle)
        self._listed.pop(handle, None)

    async def read_directory(self, handle: int, position: int, emit: Emit) -> None:
        """Whatever can fail comes before the first name: the kernel would never forget names that it did not get."""
        number, saved = self._open[handle]
        first = max(position - len(DOTS), 0)
        if number == SAVEPOINTS and (position == 0 or not saved):
            saved[:] = await self._resolver.savepoints()
            self._open.touch(handle)
        page = saved[first : first + _SAVEPOINTS_PER_REPLY]
        roots = [await self._root((SAVEPOINTS, name), version) for name, version in page]
        listing = await self._source.listing(*self.trees.split(number)) if _is_stored(number) else None
        if (number == TOP or number in GENERATED) and (position == 0 or handle not in self._listed):
            self._listed[handle] = await self.generated.listing(number)
        if position < len(DOTS):
            dots = (number, await self._parent(number))
            for index in range(position, len(DOTS)):
                emit(DOTS[index], dots[index], DOT_ATTRIBUTES, False, index + 1)

        positions = itertools.count(first + len(DOTS) + 1)
        if number == TOP:
            for name, child in list(_IN_TOP.items())[first:]:
                emit(name, child, self._own[child], False, next(positions))
            first = max(first - len(_IN_TOP), 0)
        for entry in itertools.islice(self._listed.get(handle, ()), first, None):
            if not self.generated.offer(entry, lambda name, child, a: emit(name, child, a, True, next(positions))):
                return
        for (name, _), root in zip(page, roots, strict=True):
            tree = self.trees.add((SAVEPOINTS, name), *root)
            if not emit(name, tree.number(), tree.root, True, next(positions)):
                return
            self.trees.count_lookup(tree)
        if listing:
            tree, directory = self.trees.split(number)
            for index in range(first, len(listing.names)):
                inode, attributes = listing.entries[listing.names[index]]
                if not emit(listing.names[index], tree.number(inode), attributes, False, next(positions)):
                    return
                self._count(tree, (directory, listing.names[index]), inode, attributes)

    async def _look_up_ref(self, credentials: Credentials, place: Place) -> tuple[int, Attributes] | None:
        walk = walk_of(credentials.pid, place)
        earlier = self._walkers.tree(walk) if walk else None
        tree = self.trees.put_back(place, earlier) if earlier else await self._resolve(place)
        if tree is None:
            return None
        if walk:
            self._walkers.note(walk, tree)
        self.trees.count_lookup(tree)
        return tree.number(), tree.root

    async def _resolve(self, place: Place) -> PastTree | None:
        last = self.trees.named(place)
        version = await self._resolver.version(place, last.version if last else None)
        if version is None:
            self.trees.remove(place)
            return None
        return self.trees.add(place, *await self._root(place, version))

    async def _root(self, place: Place, version: int) -> tuple[View, Attributes]:
        last = self.trees.named(place)
        return (last.view, last.root) if last and last.version == version else await self._source.root(version)

    async def _parent(self, number: int) -> int:
        if number <= SAVEPOINTS:
            return ROOT if number == TOP else TOP
        if number in GENERATED:
            return self.generated.nodes[number].parent
        tree, inode = self.trees.split(number)
        return tree.place[0] if inode == ROOT else tree.number((await self._source.place(tree, inode))[0])

    def _path(self, number: int) -> bytes:
        """From the mount's root. May raise NotYet."""
        tree, inode = self.trees.split(number)
        kind = next(name for name, directory in _IN_TOP.items() if directory == tree.place[0])
        return b"/".join((b"", PAST_DIRECTORY, kind, tree.place[1])) + self._source.path(tree, inode)

    def _count(self, tree: PastTree, place: Place, inode: int, attributes: Attributes) -> None:
        self.trees.count_lookup(tree)
        self._source.expect(tree, place, inode, attributes)


def _is_stored(number: int) -> bool:
    return number > SAVEPOINTS and number not in GENERATED
