"""Requests on a file's content: create, open, read, write and truncate."""

import errno
import mmap
import os
import time

import trio
from msgspec.structs import replace

from pgfs.model.clock import file_time
from pgfs.model.operations import Attributes, Caller, Change, Operation
from pgfs.vfs import database_files, privileges
from pgfs.vfs.callers import Credentials
from pgfs.vfs.gate import NotYet, refusal
from pgfs.vfs.handles import Handle
from pgfs.vfs.inode_table import Place
from pgfs.vfs.namespace import LookupResult, Namespace
from pgfs.vfs.readahead import ReadAhead
from pgfs.vfs.state import MountState

MAX_FILE_BYTES = 1 << 50
_NOBODY = Caller()
_ROOM_CHECK_SECONDS = 0.05
_LARGE_WRITE, _REST_OF_APPEND_SECONDS = 128 << 10, 0.5


class FileIo:
    def __init__(self, state: MountState, namespace: Namespace) -> None:
        self._state = state
        self._namespace = namespace
        self._tree = state.tree
        self._content = state.content
        self._read_ahead = ReadAhead(state.tree, state.content, state.known)
        self._known = state.known.by_inode
        self._reads = state.reads

    def create(self, credentials: Credentials, place: Place, mode: int, flags: int) -> tuple[int, LookupResult]:
        if self._state.guard.unreadable and flags & os.O_ACCMODE != os.O_WRONLY:
            self._state.read_guard.admit_creation(credentials, self._state.known.path(*place))
        found, caller = self._namespace.make(credentials, "create", place, mode)
        handle = Handle(next(self._state.handle_numbers), found[0], flags, caller, credentials.pid, True, True)
        return self._register(handle), found

    def open(self, credentials: Credentials, inode: int, flags: int) -> int:
        if flags & os.O_ACCMODE != os.O_WRONLY:
            self._state.read_guard.admit(credentials, inode)
        handle = Handle(next(self._state.handle_numbers), inode, flags, _NOBODY, credentials.pid)
        reads = self._reads.is_on and self._reads.unnoted_file(credentials, inode, flags)
        stale, changes = self._state.stale, handle.can_write or flags & os.O_TRUNC
        if flags & os.O_ACCMODE != os.O_WRONLY and stale.precedes_turn(inode):
            stale.require_told(inode)
            if not changes:
                stale.require_found_again(credentials.pid, inode, self._tree.attributes(inode))
        if changes:
            self._state.queue.require_writable()
            self._state.queue.require_released()  # an edit that is under way may replace the file
            handle.caller = self._state.callers.identify(credentials, path := self._state.known.path(inode))
            self._state.database_files.admit_path(handle.caller, path)
            if self._state.guard.is_alert:
                self._state.guard.admit_path(handle.caller, "open", path)
            old = self._tree.attributes(inode)
            stale.require_unswapped(credentials.pid, inode, old)
            handle.kernel_size_is_stale = stale.is_unsure(inode)
            if flags & os.O_TRUNC:
                new = privileges.after_truncation(replace(stamped(old), size=0), credentials)
                self.truncate(handle.caller, inode, new, handle)
        if reads:
            self._reads.note(reads)
        return self._register(handle)

    def read(self, number: int, offset: int, length: int) -> bytes | bytearray | memoryview:
        inode = self._state.handles[number].inode
        attributes = self._tree.attributes(inode)
        end = min(offset + length, attributes.size)
        self._note_pages(inode, end)
        if offset >= end:
            return b""
        self._read_ahead.note(inode, attributes, offset)
        return self._content.read(inode, attributes, offset, end)

    def write(self, number: int, offset: int, data: bytes) -> int:
        handle = self._state.handles[number]
        if handle.is_cut_off:
            raise refusal(errno.EIO)
        self._state.queue.require_writable()
        if not self._content.has_room():
            raise NotYet(self._wait_for_room)
        inode, old = self._destination(handle)
        kernel_offset = offset
        if handle.kernel_size_is_stale and self._is_append(handle, offset):
            handle.kernel_size_is_stale = offset != old.size or self._state.stale.unsettled > 0
            self._state.handles.touch(number)
            offset = old.size
        if offset >= MAX_FILE_BYTES:
            raise refusal(errno.EFBIG)
        data = data[: MAX_FILE_BYTES - offset]
        end = offset + len(data)
        allocated = old.allocated + self._content.holes_within(inode, old, offset, end)
        seconds, nanoseconds = file_time()
        new = replace(
            old, size=max(old.size, end), allocated=allocated,
            mtime=seconds, mtime_ns=nanoseconds, ctime=seconds, ctime_ns=nanoseconds,
        )  # fmt: skip
        if new.mode & privileges.SET_ID or new.xattrs:
            new = privileges.after_write(new, handle.thread)
        path, databases = self._state.known.path(handle.inode), self._state.database_files
        if path.startswith(database_files.BELOW):  # at each new mtime the kernel would drop all the file's pages
            new = replace(new, mtime=old.mtime, mtime_ns=old.mtime_ns)
        caller = databases.writer(handle, path) if databases.backends else handle.caller
        operation = Operation("write", caller, inode, path, new, ((inode, new),))
        operation.old_size, operation.offset, operation.data = old.size, offset, data
        self._state.record(operation)
        self._note_write(handle, inode)
        self._note_pages(inode, kernel_offset + len(data))
        if handle.flags & os.O_APPEND:
            self._note_append(handle, kernel_offset, len(data), offset != kernel_offset)
        if handle.may_be_mapped or new.mode != old.mode:  # the kernel expects no new times from a mapped page
            self._state.outdate(handle.inode)
        return len(data)

    def truncate(self, caller: Caller, inode: int, new: Attributes, handle: Handle | None) -> None:
        """`new` has the new size, and whatever else changes with it."""
        if new.size > MAX_FILE_BYTES:
            raise refusal(errno.EFBIG)
        if handle and handle.is_cut_off:
            raise refusal(errno.EIO)
        path = self._state.known.path(inode)
        target, old = self._destination(handle) if handle else (inode, self._tree.attributes(inode))
        if target != inode:
            new = replace(stamped(old), size=new.size)
        if new.size < old.size:
            allocated = self._content.prepare_cut(target, old, new.size)
            new = replace(new, allocated=allocated, generation=old.generation + (new.size == 0))
        change: Change | None = "modified" if handle is None and new.nlink else None
        self._state.record(
            Operation("truncate", caller, target, path, new, ((target, new),), change=change, old_size=old.size)
        )
        if known := self._known.get(inode):
            known.pages_end = min(known.pages_end, new.size)
            self._known.touch(inode)
        if handle:
            self._note_write(handle, target)

    async def _wait_for_room(self) -> None:
        """A commit frees room in the cache. So does the end of a load, which the queue does not announce."""
        with trio.move_on_after(_ROOM_CHECK_SECONDS):
            await self._state.queue.next_progress()

    def _register(self, handle: Handle) -> int:
        self._state.handles.put(handle.number, handle)
        return handle.number

    def _is_append(self, handle: Handle, offset: int) -> bool:
        known = self._known.get(handle.inode)
        may_be_writeback = known and handle.can_dirty_pages and offset % mmap.PAGESIZE == 0
        is_writeback = known and may_be_writeback and offset < max(known.pages_end, known.earlier_pages_end)
        return bool(handle.flags & os.O_APPEND) and not is_writeback

    def _note_pages(self, inode: int, end: int) -> None:
        if (known := self._known.get(inode)) and known.pages_end < end:
            known.pages_end = end
            self._known.touch(inode)

    def _note_append(self, handle: Handle, kernel_offset: int, length: int, is_displaced: bool) -> None:
        if not handle.has_appended:
            handle.has_appended = True
            self._state.handles.touch(handle.number)
        may_go_on = (kernel_offset + length) % mmap.PAGESIZE == 0 or length >= _LARGE_WRITE
        handle.appending_until = time.monotonic() + _REST_OF_APPEND_SECONDS if may_go_on else 0
        if is_displaced and (known := self._known.get(handle.inode)):
            known.told_at = time.monotonic()
            self._state.on_displaced(handle.inode)

    def _destination(self, handle: Handle) -> tuple[int, Attributes]:
        """A write that races a rollback counts as earlier. It goes to an unlinked inode, not the restored file."""
        if handle.number not in self._state.stale.handles:
            return handle.inode, self._tree.attributes(handle.inode)
        if handle.stand_in is not None:
            return handle.stand_in, self._tree.attributes(handle.stand_in)
        return self._state.numbers.take(), replace(self._tree.attributes(handle.inode), nlink=0, size=0, allocated=0)

    def _note_write(self, handle: Handle, inode: int) -> None:
        if inode != handle.inode:
            handle.stand_in = inode
            self._state.stale.written_late.add(handle.inode)
        elif handle.written:
            return
        else:
            handle.written = True
        self._state.handles.touch(handle.number)


def stamped(attributes: Attributes) -> Attributes:
    seconds, nanoseconds = file_time()
    return replace(attributes, mtime=seconds, mtime_ns=nanoseconds, ctime=seconds, ctime_ns=nanoseconds)
