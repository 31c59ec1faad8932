"""A tree being edited in memory."""

import stat
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pgfs.errors import PgfsError
from pgfs.history.builds.new_times import NewTimes
from pgfs.history.trees.tree_reader import kind_of
from pgfs.model import databases, limits, paths
from pgfs.model.branches import Branch
from pgfs.model.changes import Conflict, Difference
from pgfs.model.clock import file_time
from pgfs.model.edits import Detail, Side
from pgfs.model.left_out import LeftOut, Removals
from pgfs.model.operations import ROOT, Attributes, Caller, Change, Kind, Operation
from pgfs.model.versions import View
from pgfs.store import workspaces
from pgfs.store.content import keyring, slices
from pgfs.store.content.ciphers import Cipher
from pgfs.store.content.file_content import Body, Buffer, has_lost
from pgfs.store.pg.database import Database
from pgfs.store.trees import Entries, Trees

_MAKING: dict[int, Kind] = {stat.S_IFREG: "create", stat.S_IFDIR: "mkdir", stat.S_IFLNK: "symlink"}
_DIRECTORY_SIZE = 4096
_FEWEST_NUMBERS = 64
_COARSE_DEPTH = 3
_IN_DATABASES = f"{limits.DATABASES}/".encode()
_MOST_FOLLOWED, _MOST_LOOKUPS = 100_000, 64


class DraftEntry(NamedTuple):
    inode: int
    attributes: Attributes


class Draft:
    """The operations of one edit, and the facts to report about it. They are not in the log until the edit commits.

    The tree is consistent after each operation. Except in rewrite(), new content gets a new inode, so programs that
    have the old file open or mapped are not disturbed.
    """

    def __init__(self, database: Database, branch: Branch, view: View, kind: Kind, caller: Caller) -> None:
        self.database, self.branch, self.view, self.kind, self.caller = database, branch, view, kind, caller
        self.trees = Trees(database, branch.workspace_id)
        self.now = file_time()
        self.operations: list[Operation] = []
        self.bodies: dict[int, Body] = {}
        """The slices of each file that the draft creates or rewrites."""
        self.generations: dict[tuple[int, int], Body] = {}
        """The same by inode and generation, which includes the content that a later rewrite replaces."""
        self.chunks: dict[bytes, Buffer] = {}
        """The chunks that are not stored yet."""
        self.source: int | None = None
        """The version that the edit takes its files from."""
        self.detail = Detail()
        self.database_sources: dict[str, int] = {}
        """The version that each development database is taken from."""
        self.reversed_kind: str | None = None
        self.reversed_step: int | None = None
        self.is_worth_logging = False
        """Commit the edit even if no file changes."""
        self.returns_to_source = False
        """The result is exactly the source's tree, so it is committed like a rollback, without operations."""
        self.removals = Removals()
        """With `returns_to_source`, the thinned files to remove from that tree."""
        self.left_out = LeftOut()
        """The paths that stay as they are, because gc has thinned the content that would replace them."""
        self.new_times = NewTimes()
        self._opening_states: tuple[tuple[int, Attributes], ...] = ()
        self.found_equal: list[tuple[Attributes, Attributes]] = []
        """For each file that an import leaves unchanged, its attributes here and in the source."""
        self.conflicts: list[Conflict] = []
        self.overruled: Sequence[str] = ()
        """The paths at which an undo wins its conflicts, since a service wrote them as it was stopped."""
        self.ignored: list[str] = []
        self.repositories_left: list[str] = []
        self.git_notes: list[str] = []
        """Warnings about repositories. Unlike the others, they do not mean that a part of the edit is missing."""
        self.mount: str | None = None
        """Where the caller sees the tree, for the commands in those."""
        self.steps: list[int] = []
        """The steps that the edit takes back or replays."""
        self.warnings: list[str] = []
        self.may_cut_off: Callable[[Caller], bool] | None = None
        """Says whether the edit may replace or remove a file that this caller has open for writing. None allows all."""
        self.left_late: list[bytes] = []
        """The paths that a revert keeps, because a step's program wrote them after the step had ended."""
        self.open_logs: set[int] = set()
        """The inodes that a program has open only to append. If one is replaced, the program appends to
        the new file.
        """
        self._changes: list[tuple[bytes, str, int, bytes | None]] = []
        self._attributes: dict[int, Attributes] = {}
        self._listings: dict[int, dict[bytes, int]] = {}
        self._stored: dict[int, dict[bytes, DraftEntry]] = {}
        """Listings as they are in `view`, without the draft's changes."""
        self._partial: dict[int, set[bytes]] = {}
        """The listings that hold only some names, each with the names that have been looked up."""
        self._directories = {b"": ROOT}
        self._stamped: set[int] = set()
        self._aside: dict[int, bytes] = {}
        self._made: set[int] = set()
        self._rewritten: set[int] = set()
        self._merged: set[int] = set()
        self._numbers = iter(range(0))

    def follow(self, committed: "Draft") -> None:
        """Takes over what the previous draft knows of the tree. Its commit must be the last in this draft's view."""
        if len(committed._attributes) <= _MOST_FOLLOWED:
            self._attributes, self._listings = committed._attributes, committed._listings
            self._directories, self._partial = committed._directories, committed._partial
        self._numbers = committed._numbers

    async def cipher(self) -> Cipher:
        return await keyring.cipher(self.database, self.branch.workspace_id)

    async def find(self, path: bytes) -> DraftEntry | None:
        if not path:
            if ROOT not in self._attributes:
                self._attributes |= await self.trees.attributes(self.view, [ROOT])
            return DraftEntry(ROOT, self._attributes[ROOT])
        parent, name = paths.split(path)
        directory = await self._directory(parent)
        inode = None if directory is None else await self._child(directory, name)
        return None if inode is None else DraftEntry(inode, self._attributes[inode])

    async def look_ahead(self, path: bytes) -> None:
        """Looks up all the names on the way to the path in one query."""
        inode: int | None = ROOT
        names = path.split(b"/")[1:]
        while names and inode and (inode not in self._attributes or stat.S_ISDIR(self._attributes[inode].mode)):
            await self._load(inode)
            inode = await self._child(inode, *names)
            del names[0]

    async def find_stored(self, wanted: Iterable[bytes]) -> dict[bytes, DraftEntry]:
        """What was at these paths before the draft. Leaves out the paths that did not exist."""
        directories: dict[bytes, dict[bytes, DraftEntry]] = {}

        async def listing(path: bytes) -> dict[bytes, DraftEntry]:
            for above in () if path in directories else reversed(list(paths.upwards(path))):
                if above not in directories:
                    parent, name = paths.split(above)
                    entry = directories[parent].get(name) if above else await self.find(b"")
                    directories[above] = {}
                    if entry and stat.S_ISDIR(entry.attributes.mode):
                        await self.prefetch([entry.inode])
                        directories[above] = self._stored[entry.inode]
            return directories[path]

        places = {path: paths.split(path) for path in wanted}
        return {path: entry for path, (parent, name) in places.items() if (entry := (await listing(parent)).get(name))}

    async def prefetch(self, directories: Iterable[int]) -> None:
        """Lists many stored directories in few queries. Otherwise each takes a query when it is first used."""
        if missing := [inode for inode in directories if inode not in self._stored]:
            self.remember(self.view, await self.trees.listings(self.view, missing))

    async def prefetch_below(self, top: int) -> None:
        """Lists the stored directories of a subtree, a level at a time."""
        level = [top]
        while level := [inode for inode in level if inode not in self._made]:
            await self.prefetch(level)
            entries = (entry for directory in level for entry in self._stored[directory].values())
            level = [inode for inode, attributes in entries if stat.S_ISDIR(attributes.mode)]

    async def listing(self, path: bytes) -> dict[bytes, DraftEntry]:
        """The entries of a directory, by path, without the sandbox's layer."""
        directory = await self._directory(path)
        assert directory, path
        await self._complete(directory)
        found = {path + b"/" + name: inode for name, inode in self._listings[directory].items()}
        return {at: DraftEntry(n, self._attributes[n]) for at, n in found.items() if at != limits.LAYER.encode()}

    def remember(self, view: View, listings: Mapping[int, Entries]) -> None:
        """Takes complete listings that someone else has read, and keeps those of its own tree."""
        if view == self.view:
            for directory, entries in listings.items():
                self._stored[directory] = {name: DraftEntry(inode, a) for name, inode, a in entries}

    async def attributes(self, inode: int) -> Attributes | None:
        if inode not in self._attributes:
            self._attributes |= await self.trees.attributes(self.view, [inode])
        return self._attributes.get(inode)

    async def put(
        self,
        path: bytes,
        attributes: Attributes,
        body: Body | None = None,
        origin: int | None = None,
        is_merged: bool = False,
    ) -> int:
        """Creates an inode at the path, replacing whatever is there. `is_merged` says that no other tree has its
        content.
        """
        a, is_directory = attributes, stat.S_ISDIR(attributes.mode)
        inode = next(self._numbers, None) or await self._more_numbers()
        kind = _MAKING.get(stat.S_IFMT(a.mode), "mknod")
        size, allocated = _DIRECTORY_SIZE if is_directory else len(a.target or b""), 0
        if kind == "create":
            if has_lost(body):
                raise slices.thinned(paths.spelled(path), "leave it out, or take it from a later ref")
            self.bodies[inode] = self.generations[inode, 0] = body or {}
            size, allocated = a.size, _allocated(self.bodies[inode])
        elif is_directory:
            self._listings[inode] = {}
        self._made.add(inode)
        self._merged.update([inode] * is_merged)
        new = Attributes(
            a.mode, a.uid, a.gid, 1 + is_directory, size, allocated, 0, a.rdev,
            a.atime, a.atime_ns, a.mtime, a.mtime_ns, *self.now, a.target, a.xattrs,
        )  # fmt: skip
        (await self._name(kind, path, inode, new)).origin = origin
        return inode

    async def rewrite(self, path: bytes, attributes: Attributes, body: Body) -> None:
        """Gives a file new content in place, as a program's truncation and write do."""
        node = await self.find(path)
        assert node, path
        emptied = replace(attributes, size=0, allocated=0, generation=node.attributes.generation + 1)
        emptied = self._changed(self.with_current_mtime(emptied))
        self.bodies[node.inode] = self.generations[node.inode, emptied.generation] = body
        operation = self._record("truncate", path, ((node.inode, emptied),))
        if attributes.size:
            filled = replace(emptied, size=attributes.size, allocated=_allocated(body))
            operation = self._record("write", path, ((node.inode, filled),))
        operation.change = "modified"
        if node.inode not in self._made and node.inode not in self._rewritten:
            self._changes.append((path, "modified", emptied.mode, None))
        self._rewritten.add(node.inode)

    async def link(self, path: bytes, inode: int) -> None:
        """Adds a hard link to an inode of this tree."""
        await self.attributes(inode)
        if not (there := await self.find(path)) or there.inode != inode:
            await self._name("link", path, inode, None)

    async def remove(self, path: bytes) -> None:
        """Removes the path and everything below it."""
        top = await self.find(path)
        doomed = [(path, top.inode)] if top else []
        for below, inode in doomed:  # it grows as it is read
            if stat.S_ISDIR(self._attributes[inode].mode):
                await self._directory(below)
                await self._complete(inode)
                doomed += [(below + b"/" + name, child) for name, child in self._listings[inode].items()]
        for below, inode in reversed(doomed):
            parent, name = paths.split(below)
            directory, new = self._directories[parent], self._unlinked(inode)
            is_directory = stat.S_ISDIR(new.mode)
            states = ((inode, new), *self._modified(directory, -is_directory))
            kind: Kind = "rmdir" if is_directory else "unlink"
            self._record(kind, below, states, ((directory, name, None),), None if is_directory else "deleted")
            self._directories.pop(below, None)
            self._changes.append((self._aside.get(inode, below), "deleted", new.mode, None))

    async def move(self, old: bytes, new: bytes) -> None:
        """A file at the new path is replaced. No directory may be there."""
        inode = await self._move(old, new)
        self._changes.append((new, "renamed", self._attributes[inode].mode, self._aside.pop(inode, old)))

    async def step_aside(self, path: bytes) -> bytes:
        """Frees a path by renaming its file, which must be moved or removed later. Returns the temporary name."""
        parent, name = paths.split(path)[0], f"{limits.ASIDE_PREFIX}{len(self.operations)}".encode()
        while await self.find(parent + b"/" + name):
            name += b"-"
        self._aside.setdefault(await self._move(path, parent + b"/" + name), path)
        return name

    async def set_attributes(self, path: bytes, attributes: Attributes) -> None:
        """Sets the mode, owner, times and extended attributes."""
        node, a = await self.find(path), attributes
        assert node, path
        old = node.attributes
        new = replace(old, mode=stat.S_IFMT(old.mode) | stat.S_IMODE(a.mode), uid=a.uid, gid=a.gid, xattrs=a.xattrs)
        kind: Kind = "chmod" if new.mode != old.mode else "setxattr" if new.xattrs != old.xattrs else "chown"
        if new == old:
            kind = "utimes"
        elif node.inode not in self._made:
            self._changes.append((path, "modified", new.mode, None))
        new = replace(new, atime=a.atime, atime_ns=a.atime_ns, mtime=a.mtime, mtime_ns=a.mtime_ns)
        if new != old:
            self._record(kind, path, ((node.inode, self._changed(new)),))

    def set_times(self) -> None:
        """Applies `new_times` without adding operations. Call it just before the commit, since a build
        may be running.
        """
        states, waiting = self.new_times.states(), {}
        if self.returns_to_source:
            self._opening_states = tuple(states.items())
            return
        for inode, a in states.items():
            state = self._attributes.get(inode, a)
            if state.nlink:
                waiting[inode] = self._changed(replace(state, mtime=a.mtime, mtime_ns=a.mtime_ns))
        self._attributes |= waiting
        for op in reversed(self.operations):
            op.states = tuple((inode, waiting.pop(inode, state)) for inode, state in op.states)
        if waiting:
            self.operations[-1].states += tuple(waiting.items())

    def changed_directories(self) -> list[bytes]:
        """A few paths at or below which all changes lie."""
        changed = {path for op in self.operations for path in (op.path, op.old_path) if path}
        return paths.topmost({b"/".join(path.split(b"/", _COARSE_DEPTH + 1)[: _COARSE_DEPTH + 1]) for path in changed})

    def has_made(self, inode: int) -> bool:
        return inode in self._made

    def is_merged(self, inode: int) -> bool:
        return inode in self._merged

    async def is_empty(self, path: bytes) -> bool:
        directory = await self._directory(path)
        if directory is not None and not self._listings[directory]:
            await self._complete(directory)
        return directory is None or not self._listings[directory]

    def named(self) -> dict[bytes, DraftEntry]:
        """Everything that the draft has created, moved or linked, by its final path."""
        places = {(directory, name) for op in self.operations for directory, name, _ in op.entries}
        found, waiting = {}, [(b"", ROOT)] if places else []
        for path, directory in waiting:  # it grows as it is read
            for name, inode in self._listings[directory].items():
                if (directory, name) in places:
                    found[path + b"/" + name] = DraftEntry(inode, self._attributes[inode])
                if inode in self._listings:
                    waiting.append((path + b"/" + name, inode))
        return found

    def with_current_mtime(self, attributes: Attributes) -> Attributes:
        return replace(attributes, mtime=self.now[0], mtime_ns=self.now[1])

    def changes(self) -> list[Difference]:
        """The differences to report. An added or deleted directory is listed only if none of its entries is."""
        implied = {paths.split(path)[0] for path, _, _, _ in self._changes}
        found = [
            Difference(paths.spelled(path), change, kind_of(mode), None if old is None else paths.spelled(old))
            for path, change, mode, old in sorted(self._changes, key=lambda change: change[0])
            if not (path in implied and change in ("added", "deleted") and stat.S_ISDIR(mode))
            and not path.startswith(_IN_DATABASES)
        ]
        whole = {path: change for path, change, _, _ in self._changes if path.startswith(_IN_DATABASES)}
        tops = map(databases.directory_of, self._changed_databases())
        return found + [Difference(top, whole.get(top.encode(), "modified"), "database") for top in tops]

    def _changed_databases(self) -> list[str]:
        inside = (path for path, _, _, _ in self._changes if path.startswith(_IN_DATABASES))
        return sorted(set(filter(None, map(databases.of_state, inside))))

    def spare_others(self, preferred: Side | None) -> None:
        """Forbids replacing files that other actors have open for writing, unless theirs is preferred."""
        self.may_cut_off = None if preferred == "theirs" else lambda who: who.actor == self.caller.actor

    def displaced(self) -> dict[int, bytes]:
        """Maps each inode that loses its last name to its path."""
        return {inode: op.path for op in self.operations for inode, state in op.states if not state.nlink}

    async def header(self) -> Operation:
        """The edit's first operation, which has its kind, its source and the number of operations that follow."""
        root = await self.find(b"")
        assert root
        span = None if self.returns_to_source else len(self.operations)
        detail = replace(self.detail, databases={n: self.database_sources.get(n) for n in self._changed_databases()})
        header = Operation(
            self.kind, self.caller, ROOT, b"/", root.attributes, self._opening_states,
            span=span, source=self.source, detail=detail.encoded(),
        )  # fmt: skip
        return self.removals.add_to(header)

    async def _name(self, kind: Kind, path: bytes, inode: int, new: Attributes | None) -> Operation:
        """Gives a name to a new inode, or without `new` to one that has a name already."""
        directory, name = await self._place(path)
        is_directory = kind == "mkdir"
        replaced = self._listings[directory].get(name)
        if replaced and (is_directory or stat.S_ISDIR(self._attributes[replaced].mode)):
            await self.remove(path)
            replaced = None
        new = new or self._changed(replace(self._attributes[inode], nlink=self._attributes[inode].nlink + 1))
        states = ((inode, new), *self._modified(directory, is_directory))
        if replaced:
            states += ((replaced, self._unlinked(replaced)),)
        change: Change | None = None if is_directory else "modified" if replaced else "created"
        operation = self._record(kind, path, states, ((directory, name, inode),), change)
        operation.replaced = replaced
        self._changes.append((path, "modified" if replaced else "added", new.mode, None))
        return operation

    async def _move(self, old: bytes, new: bytes) -> int:
        node = await self.find(old)
        source, destination = await self._place(old), await self._place(new)
        assert node, old
        assert not paths.is_within(new, [old]), new
        is_directory = stat.S_ISDIR(node.attributes.mode)
        crosses = is_directory and source[0] != destination[0]
        states = dict(self._modified(source[0], -crosses) + self._modified(destination[0], crosses))
        if replaced := self._listings[destination[0]].get(destination[1]):
            states[replaced] = self._unlinked(replaced)
        changed = ((node.inode, self._changed(node.attributes)), *states.items())
        entries = ((*source, None), (*destination, node.inode))
        operation = self._record("rename", new, changed, entries, "modified" if replaced else "moved")
        operation.old_path, operation.replaced = old, replaced
        if is_directory:
            self._directories = {b"": ROOT}
        return node.inode

    def _record(
        self,
        kind: Kind,
        path: bytes,
        states: tuple[tuple[int, Attributes], ...],
        entries: tuple[tuple[int, bytes, int | None], ...] = (),
        change: Change | None = None,
    ) -> Operation:
        """The first state is that of the operation's own inode."""
        for inode, state in states:
            self._attributes[inode] = state
            self._stamped.add(inode)
        for directory, name, target in entries:
            if target is None:
                del self._listings[directory][name]
            else:
                self._listings[directory][name] = target
        inode, attributes = states[0]
        self.operations.append(Operation(kind, self.caller, inode, path or b"/", attributes, states, entries, change))
        return self.operations[-1]

    def _modified(self, directory: int, subdirectories: int) -> tuple[tuple[int, Attributes], ...]:
        """The directory's state after a change to its entries.

        A state that repeats the last one is left out, since no ref can name the middle of an edit.
        """
        old = self._attributes[directory]
        if not subdirectories and directory in self._stamped and (old.mtime, old.mtime_ns) == self.now:
            return ()
        return ((directory, self._changed(self.with_current_mtime(replace(old, nlink=old.nlink + subdirectories)))),)

    def _unlinked(self, inode: int) -> Attributes:
        old = self._attributes[inode]
        return self._changed(replace(old, nlink=0 if stat.S_ISDIR(old.mode) else old.nlink - 1))

    def _changed(self, attributes: Attributes) -> Attributes:
        return replace(attributes, ctime=self.now[0], ctime_ns=self.now[1])

    async def _place(self, path: bytes) -> tuple[int, bytes]:
        """The directory's inode and the name for a path. Raises if the path cannot be created."""
        parent, name = paths.split(path)
        directory = await self._directory(parent)
        if directory is None:
            fault = f"{paths.spelled(parent)} is not a directory"
        elif await self._child(directory, name):
            return directory, name
        elif (
            name in (b"", b".", b"..")
            or b"\0" in name
            or path == b"/" + limits.PAST_DIRECTORY
            or (self.kind in ("import", "init") and (path == limits.LAYER.encode() or path.startswith(_IN_DATABASES)))
        ):
            fault = "that name is reserved"
        elif len(name) > limits.MAX_NAME_BYTES:
            fault = f"a name may have at most {limits.MAX_NAME_BYTES} bytes"
        elif len(path) > limits.MAX_PATH_BYTES or path.count(b"/") > limits.MAX_PATH_NAMES:
            fault = f"a path may have at most {limits.MAX_PATH_BYTES:,} bytes and {limits.MAX_PATH_NAMES:,} names"
        elif len(self._listings[directory]) >= limits.MAX_ENTRIES:
            fault = f"a directory may have at most {limits.MAX_ENTRIES:,} entries"
        else:
            return directory, name
        raise PgfsError(f"Cannot create {paths.spelled(path[:500])}: {fault}.", "rename it, or leave it out")

    async def _directory(self, path: bytes) -> int | None:
        """Loads its listing. None if there is no directory at the path."""
        inode = self._directories.get(path)
        if inode in self._listings:
            return inode
        await self.find(b"")
        for above in reversed(list(paths.upwards(path))):
            inode = await self._child(inode, paths.split(above)[1]) if above and inode else ROOT
            if inode is None or not stat.S_ISDIR(self._attributes[inode].mode):
                return None
            self._directories[above] = inode
            await self._load(inode)
        return inode

    async def _load(self, directory: int) -> None:
        """A program's edit touches few names of a directory that may be large, so it looks up only those."""
        if directory not in self._listings:
            if self.kind != "edit":
                await self.prefetch([directory])
            self._listings[directory], self._partial[directory] = {}, set()
            if self.kind != "edit":
                await self._complete(directory)

    async def _complete(self, directory: int) -> None:
        if directory in self._partial:
            await self.prefetch([directory])
            known, listing = self._partial.pop(directory, ()), self._listings[directory]
            for name, (child, attributes) in self._stored[directory].items():
                if name not in known:
                    listing[name] = child
                    self._attributes.setdefault(child, attributes)

    async def _child(self, directory: int, name: bytes, *further: bytes) -> int | None:
        """If the name has to be looked up, the `further` names below it are looked up too."""
        if directory in self._partial and name not in self._partial[directory]:
            if len(self._partial[directory]) >= _MOST_LOOKUPS:
                await self._complete(directory)
            else:
                await self._look_up(directory, [name, *further])
        return self._listings[directory].get(name)

    async def _look_up(self, directory: int, names: list[bytes]) -> None:
        found = await self.trees.follow(self.view, directory, names)
        for index, (inode, attributes) in enumerate(found):
            self._attributes.setdefault(inode, attributes)
            if index < len(names) and stat.S_ISDIR(attributes.mode):
                await self._load(inode)
                if inode in self._partial and names[index] not in self._partial[inode]:
                    self._partial[inode].add(names[index])
                    self._listings[inode].update((names[index], child) for child, _ in found[index + 1 : index + 2])

    async def _more_numbers(self) -> int:
        count = max(len(self._made), _FEWEST_NUMBERS)
        self._numbers = iter(await workspaces.reserve_inodes(self.database, self.branch.workspace_id, count))
        return next(self._numbers)


def _allocated(body: Body) -> int:
    return sum(part.length for parts in body.values() for part in parts)
