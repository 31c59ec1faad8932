"""Requests that look up, add, remove and move names. The kernel has checked permissions."""

import errno
import stat

from msgspec.structs import replace

from pgfs.model import acls
from pgfs.model.clock import file_time
from pgfs.model.limits import (
    LAYER_DIRECTORY,
    MAX_ENTRIES,
    MAX_NAME_BYTES,
    MAX_PATH_BYTES,
    MAX_PATH_NAMES,
    PAST_DIRECTORY,
)
from pgfs.model.operations import ROOT, Attributes, Caller, Change, Kind, Operation
from pgfs.vfs import package_stores
from pgfs.vfs.callers import Credentials
from pgfs.vfs.gate import refusal
from pgfs.vfs.inode_numbers import FIRST_PAST, refuse_past
from pgfs.vfs.inode_table import Place
from pgfs.vfs.state import MountState

MAX_LINKS = 2**31 - 1
RENAME_NOREPLACE, RENAME_EXCHANGE, RENAME_WHITEOUT = 1, 2, 4
_PAST_PLACE = (ROOT, PAST_DIRECTORY)

Time = tuple[int, int]
LookupResult = tuple[int, Attributes, int]
"""An inode, its attributes and its incarnation."""


class Namespace:
    def __init__(self, state: MountState) -> None:
        self._state = state
        self._tree = state.tree
        self._known = state.known
        self._stale = state.stale

    def lookup(self, credentials: Credentials, directory: int, name: bytes) -> LookupResult | None:
        inode = self._child(directory, name)
        found = None if inode is None else self._found(inode, self._tree.attributes(inode), (directory, name))
        self._stale.note_lookup(credentials.pid, (directory, name), inode)
        return found

    def make(
        self, credentials: Credentials, kind: Kind, place: Place, mode: int, rdev: int = 0, target: bytes | None = None
    ) -> tuple[LookupResult, Caller]:
        directory, name = place
        parent = self._require_vacant(credentials, place)
        caller = self._state.callers.identify(credentials, path := self._new_path(place))
        is_directory, gid = stat.S_ISDIR(mode), credentials.gid
        if parent.mode & stat.S_ISGID:
            gid, mode = parent.gid, mode | stat.S_ISGID * is_directory
        new = acls.inheriting(Attributes.new(mode, credentials.uid, gid, rdev, target), parent, credentials.umask)
        inode = self._state.numbers.take()
        states = ((inode, new), (directory, _modified(parent, (new.ctime, new.ctime_ns), is_directory)))
        # A file that is created open becomes a version when it is closed.
        change: Change | None = None if kind in ("create", "mkdir") else "created"
        is_store = is_directory and place == package_stores.PLACE and package_stores.is_made_by(caller)
        rules = self._state.numbers.take() if is_store else None
        self._state.record(Operation(kind, caller, inode, path, new, states, ((directory, name, inode),), change))
        if rules:
            package_stores.hide(self._state, caller, inode, rules)
        return self._found(inode, new, place), caller

    def link(self, credentials: Credentials, inode: int, place: Place) -> LookupResult:
        refuse_past(inode)
        directory, name = place
        parent, old = self._require_vacant(credentials, place), self._tree.attributes(inode)
        if old.nlink == 0:
            raise self._stale.vanished(inode)
        # overlayfs would make all whiteouts one inode, and so tie together the steps that made them.
        if old.nlink >= MAX_LINKS or (old.mode == stat.S_IFCHR and _is_in_layer(self._known.path(*place))):
            raise refusal(errno.EMLINK)
        caller = self._state.callers.identify(credentials, path := self._new_path(place))
        self._state.database_files.admit_path(caller, self._known.path(inode))  # the new name is a way to write it
        if self._state.guard.is_alert:
            self._state.guard.admit_path(caller, "link", self._known.path(inode))
        self._admit_new_name(credentials, "link", inode)
        now = file_time()
        new = _relinked(old, now, old.nlink + 1)
        states = ((inode, new), (directory, _modified(parent, now)))
        self._state.record(Operation("link", caller, inode, path, new, states, ((directory, name, inode),), "created"))
        return self._found(inode, new, place)

    def remove(self, credentials: Credentials, place: Place, is_directory: bool) -> None:
        directory, name = place
        self._require_current(credentials, place, needed=place)
        inode = self._require_present(place)
        old, parent = self._tree.attributes(inode), self._tree.attributes(directory)
        self._require_removable(inode, old, is_directory)
        caller = self._state.callers.identify(credentials, path := self._known.path(directory, name))
        now = file_time()
        new = _unlinked(old, now)
        states = ((inode, new), (directory, _modified(parent, now, -is_directory)))
        operation = Operation("rmdir", caller, inode, path, new, states, ((directory, name, None),))
        if not is_directory:
            operation.kind, operation.change = "unlink", "deleted"
        self._state.record(operation)
        self._note_removal(inode, new, place)

    def rename(self, credentials: Credentials, source: Place, destination: Place, flags: int) -> None:
        if flags & RENAME_WHITEOUT:
            return self._rename_leaving_whiteout(credentials, source, destination, flags - RENAME_WHITEOUT)
        if flags not in (0, RENAME_NOREPLACE, RENAME_EXCHANGE):
            raise refusal(errno.EINVAL)
        exchange = flags == RENAME_EXCHANGE
        self._require_current(credentials, source, destination, needed=source)
        inode = self._require_present(source)
        self._require_directory(destination)
        other = self._child(*destination)
        if other is None and exchange:
            raise refusal(errno.ENOENT)
        if other is None and source[0] != destination[0]:
            self._require_room(destination[0])
        if other is not None and flags == RENAME_NOREPLACE:
            raise refusal(errno.EEXIST)
        if other == inode:
            # The kernel asks only if it takes them for two, and after a success it would bury the target.
            raise refusal(errno.ESTALE)
        self._admit_new_name(credentials, "rename", inode, source)
        if other is not None and exchange:
            self._admit_new_name(credentials, "rename", other, destination)

        now = file_time()
        states = {d: _modified(self._tree.attributes(d), now) for d in (source[0], destination[0])}
        self._carry(states, inode, source[0], destination[0], now)
        if other is not None and exchange:
            self._carry(states, other, destination[0], source[0], now)
        elif other is not None:
            victim = self._tree.attributes(other)
            self._require_removable(other, victim, stat.S_ISDIR(states[inode].mode))
            states[other] = _unlinked(victim, now)
            states[destination[0]] = _modified(states[destination[0]], now, -stat.S_ISDIR(victim.mode))
        saves = other is not None and not exchange and not stat.S_ISDIR(states[inode].mode)
        self._state.record(
            Operation(
                "exchange" if exchange else "rename",
                self._state.callers.identify(credentials, path := self._new_path(destination)),
                inode,
                path,
                states[inode],
                tuple(states.items()),
                ((*source, other if exchange else None), (*destination, inode)),
                change="modified" if saves else "moved",
                old_path=self._known.path(*source),
                replaced=other,
            )
        )
        self._known.moved(inode, source, destination)
        if other is not None and exchange:
            self._known.moved(other, destination, source)
        elif other is not None:
            self._note_removal(other, states[other], destination)
        return None

    def _rename_leaving_whiteout(self, credentials: Credentials, source: Place, destination: Place, flags: int) -> None:
        """overlayfs needs this. The whiteout cannot be refused once the name is free, so all is asked for first."""
        if not _is_in_layer(path := self._known.path(*source)):
            raise refusal(errno.EINVAL)
        self._state.queue.require_writable()
        caller, whiteout = self._state.callers.identify(credentials, path), self._state.numbers.take()
        self.rename(credentials, source, destination, flags)
        directory, new = source[0], Attributes.new(stat.S_IFCHR, credentials.uid, credentials.gid)
        states = ((whiteout, new), (directory, _modified(self._tree.attributes(directory), (new.ctime, new.ctime_ns))))
        operation = Operation("mknod", caller, whiteout, path, new, states, ((*source, whiteout),), "created")
        self._state.record(operation, is_owed=True)

    def _admit_new_name(self, credentials: Credentials, kind: str, inode: int, old: Place | None = None) -> None:
        if self._state.guard.unreadable:
            path, mode = self._known.path(*old or self._known.place(inode)), self._tree.attributes(inode).mode
            self._state.read_guard.admit_new_name(credentials, kind, path, stat.S_ISDIR(mode))

    def _carry(self, states: dict[int, Attributes], inode: int, out_of: int, into: int, now: Time) -> None:
        """Adds to `states` what moving an inode between two directories does."""
        old = self._tree.attributes(inode)
        if stat.S_ISDIR(old.mode) and out_of != into:
            if self._known.is_within(into, inode):
                raise refusal(errno.EINVAL)
            states[out_of], states[into] = _modified(states[out_of], now, -1), _modified(states[into], now, 1)
        states[inode] = _relinked(old, now, old.nlink)

    def _child(self, directory: int, name: bytes) -> int | None:
        if len(name) > MAX_NAME_BYTES:
            raise refusal(errno.ENAMETOOLONG)
        return self._tree.listing(directory).get(name)

    def _new_path(self, place: Place) -> bytes:
        path = self._known.path(*place)
        if len(path) > MAX_PATH_BYTES or path.count(b"/") > MAX_PATH_NAMES:
            raise refusal(errno.ENAMETOOLONG)
        return path

    def _found(self, inode: int, attributes: Attributes, place: Place) -> LookupResult:
        return inode, attributes, self._known.looked_up(inode, place)

    def _require_current(self, credentials: Credentials, *places: Place, needed: Place | None = None) -> None:
        for place in places:
            if place[0] >= FIRST_PAST or place == _PAST_PLACE:
                raise refusal(errno.EROFS)
        self._state.queue.require_writable()
        self._stale.require_current(credentials.pid, *places, needed=needed)

    def _require_directory(self, place: Place) -> Attributes:
        parent = self._tree.attributes(place[0])
        if parent.nlink == 0:
            raise self._stale.vanished(place[0])
        return parent

    def _require_vacant(self, credentials: Credentials, place: Place) -> Attributes:
        self._require_current(credentials, place)
        parent = self._require_directory(place)
        if self._child(*place) is not None:
            raise refusal(errno.EEXIST)
        self._require_room(place[0])
        return parent

    def _require_room(self, directory: int) -> None:
        if len(self._tree.listing(directory)) >= MAX_ENTRIES:
            raise refusal(errno.ENOSPC)

    def _require_present(self, place: Place) -> int:
        self._require_directory(place)
        inode = self._child(*place)
        if inode is None:
            raise refusal(errno.ENOENT)
        return inode

    def _require_removable(self, inode: int, attributes: Attributes, as_directory: bool) -> None:
        if stat.S_ISDIR(attributes.mode) != as_directory:
            raise refusal(errno.ENOTDIR if as_directory else errno.EISDIR)
        if as_directory and self._tree.listing(inode):
            raise refusal(errno.ENOTEMPTY)

    def _note_removal(self, inode: int, attributes: Attributes, place: Place) -> None:
        self._known.unlinked(inode, place, attributes.nlink)
        if stat.S_ISDIR(attributes.mode) and (known := self._known.by_inode.get(inode)):
            known.removed_by_kernel = True


def _is_in_layer(path: bytes) -> bool:
    return path.startswith(b"/%s/" % LAYER_DIRECTORY)


def _modified(directory: Attributes, now: Time, subdirectories: int = 0) -> Attributes:
    nlink = directory.nlink + subdirectories
    return replace(directory, nlink=nlink, mtime=now[0], mtime_ns=now[1], ctime=now[0], ctime_ns=now[1])


def _relinked(attributes: Attributes, now: Time, nlink: int) -> Attributes:
    return replace(attributes, nlink=nlink, ctime=now[0], ctime_ns=now[1])


def _unlinked(attributes: Attributes, now: Time) -> Attributes:
    return _relinked(attributes, now, 0 if stat.S_ISDIR(attributes.mode) else attributes.nlink - 1)
