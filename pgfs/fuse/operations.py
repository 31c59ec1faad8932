"""pyfuse3's handlers. Each translates one request of the kernel into a call of the vfs."""

import errno
import functools
import logging
import stat
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from time import perf_counter
from types import CoroutineType
from typing import Any, TypeVar, TypeVarTuple, overload

import pyfuse3
from pyfuse3 import EntryAttributes, FileInfo, FUSEError, ReaddirToken, RequestContext, SetattrFields, StatvfsData

from pgfs.errors import PgfsError
from pgfs.fuse import raw_requests
from pgfs.fuse.entries import PAGE, absence, entry_of, past_entry_of
from pgfs.fuse.event_replies import HANDLE, EventReplies, stand_in_attributes
from pgfs.fuse.notifier import PROBED_NAME
from pgfs.fuse.pyfuse3_internals import Poller
from pgfs.model import acls
from pgfs.model.limits import MAX_NAME_BYTES, PAST_DIRECTORY
from pgfs.model.measurements import REQUEST_BOUNDS, Histogram
from pgfs.model.operations import ROOT, Attributes, Kind
from pgfs.vfs.filesystem import Filesystem
from pgfs.vfs.gate import NotYet
from pgfs.vfs.handles import Handle
from pgfs.vfs.inode_numbers import FIRST_PAST, STAND_INS
from pgfs.vfs.metadata import AttributeChanges, get_xattr
from pgfs.vfs.namespace import LookupResult
from pgfs.vfs.past.nodes import GENERATED
from pgfs.vfs.past.requests import REF_DIRECTORIES, Past
from pgfs.vfs.past.trees import SAVEPOINTS
from pgfs.vfs.privileges import CAPABILITIES
from pgfs.vfs.recovery_log import Request

requests: dict[str, Histogram] = {}
"""How long each kind of request took. It is global, as a process has only one mount."""
errors: Counter[str] = Counter()
"""How often requests failed, by the name of the error."""

log = logging.getLogger(__name__)
Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")
Later = Coroutine[Any, Any, T]

# The kernel asks for the first before a file's first write, and for the second whenever a non-owner enters the root.
_ASKED_OFTEN = (CAPABILITIES, acls.ACCESS)


@overload
def _answering(
    handler: Callable[["Operations", *Arguments], Later[T]],
) -> Callable[["Operations", *Arguments], Later[T]]: ...
@overload
def _answering(
    handler: Callable[["Operations", *Arguments], T | Later[T]],
) -> Callable[["Operations", *Arguments], Later[T]]: ...
def _answering(
    handler: Callable[["Operations", *Arguments], T | Later[T]],
) -> Callable[["Operations", *Arguments], Later[T]]:
    """Times a handler, and turns each failure into a FUSEError: any other exception would end the mount.

    A handler that raises NotYet is called again. One that must await, as for the past, returns a coroutine instead.
    """
    observe = requests.setdefault(handler.__name__.replace("_", ""), Histogram.up_to(REQUEST_BOUNDS)).observe

    @functools.wraps(handler)
    async def answer(self: "Operations", /, *arguments: *Arguments) -> T:
        began = perf_counter()
        try:
            try:
                result: Any = handler(self, *arguments)
            except NotYet as lack:
                result = self.retry(lack, handler, self, *arguments)
            if type(result) is CoroutineType:
                return await result  # type: ignore[no-any-return]
            self.cache_counts.hits += 1
            return result  # type: ignore[no-any-return]
        except FUSEError:
            raise
        except OSError as error:
            number = error.errno or errno.EIO
        except PgfsError as error:
            log.error("%s failed: %s", handler.__name__, error.cause)
            number = errno.EIO
        except Exception:
            log.exception("%s failed", handler.__name__)
            number = errno.EIO
        finally:
            self.save_changes()
            observe(perf_counter() - began)
        errors[errno.errorcode.get(number, "EIO")] += 1
        raise FUSEError(number)

    return answer


class Operations(pyfuse3.Operations):
    """Each attempt of a request translates its nodes anew: a swap can give them to other inodes while it waits.

    flush is left out on purpose: every write is in the spool already, and after ENOSYS the kernel stops asking.
    """

    supports_dot_lookup = False
    enable_acl = True  # the kernel asks for an ACL only when someone other than the owner uses a file

    def __init__(self, filesystem: Filesystem, past: Past, event_replies: EventReplies, poller: Poller) -> None:
        self._poller = poller
        self._past, self._event_replies = past, event_replies
        self._filesystem, self._state = filesystem, filesystem.state
        self._gate, self._recovery = filesystem.state.gate, filesystem.state.recovery
        self.cache_counts, self.save_changes = self._gate.cache_counts, self._recovery.flush
        self._lease = filesystem.state.queue.lease
        self._stale = filesystem.state.stale
        self._inode, self._node = filesystem.state.nodes.inode, filesystem.state.nodes.node
        self._tree = filesystem.state.tree
        self._namespace = filesystem.namespace
        self._directories = filesystem.directories
        self._files = filesystem.files
        self._metadata = filesystem.metadata

    def init(self) -> None:
        self._poller.ask_for_features()

    async def retry(self, lack: NotYet, handler: Callable[[*Arguments], Any], *arguments: *Arguments) -> Any:
        def attempt() -> Any:
            try:
                return handler(*arguments)
            except NotYet:
                self._recovery.end()
                raise

        self._recovery.end()
        result = await self._gate.retry(attempt, lack)
        return await result if type(result) is CoroutineType else result

    def _begin(self, request: Request) -> None:
        """Names a change in the recovery log first, so that after a crash the next daemon does not repeat it."""
        self._gate.require_open()
        self._recovery.begin(request)

    def _with_attributes(self, node: int, use: Callable[[Attributes], T]) -> T | Later[T]:
        if node >= FIRST_PAST:
            return self._with_past_attributes(node, use)
        self._gate.require_open()
        return use(stand_in_attributes(node) if node in STAND_INS else self._tree.attributes(self._inode(node)))

    async def _with_past_attributes(self, node: int, use: Callable[[Attributes], T]) -> T:
        return use(await self._past.attributes(node))

    def _make(
        self, opcode: int, kind: Kind, ctx: RequestContext, parent: int, name: bytes, mode: int, rdev: int = 0,
        target: bytes | None = None,
    ) -> EntryAttributes:  # fmt: skip
        self._begin((opcode, parent, ctx.pid))
        return entry_of(*self._namespace.make(ctx, kind, (self._inode(parent), name), mode, rdev, target)[0])

    def _entry(self, found: LookupResult) -> EntryAttributes:
        inode, attributes, incarnation = found
        return entry_of(self._node(inode), attributes, incarnation)

    def _remove(self, opcode: int, ctx: RequestContext, parent: int, name: bytes) -> None:
        if ctx.pid == self._event_replies.pid:
            self._gate.require_open()
            self._event_replies.change_names((self._inode(parent), name))
        else:
            self._begin((opcode, parent, ctx.pid))
            self._namespace.remove(ctx, (self._inode(parent), name), opcode == raw_requests.RMDIR)

    async def _look_up_past(self, ctx: RequestContext, directory: int, name: bytes) -> EntryAttributes:
        can_move = directory in REF_DIRECTORIES or directory in GENERATED
        if found := await self._past.lookup(ctx, directory, name):
            return past_entry_of(*found, can_move or found[0] in GENERATED)
        if can_move:
            raise FUSEError(errno.ENOENT)  # unlike an absence, this is not cached
        return absence()

    async def _take_savepoint(self, ctx: RequestContext, name: bytes, mode: int) -> EntryAttributes:
        answering = functools.partial(self._recovery.begin, (raw_requests.MKDIR, SAVEPOINTS, ctx.pid))
        return past_entry_of(*await self._past.take_savepoint(ctx, name, mode, answering), can_move=True)

    async def _open_generated(self, ctx: RequestContext, inode: int, flags: int) -> FileInfo:
        answering = functools.partial(self._recovery.begin, (raw_requests.OPEN, inode, ctx.pid))
        handle, is_direct = await self._past.generated.open(ctx, inode, flags, answering)
        return FileInfo(handle, direct_io=is_direct)

    async def _read_past_directory(self, handle: int, start: int, token: ReaddirToken) -> None:
        def emit(name: bytes, number: int, attributes: Attributes, can_move: bool, position: int) -> bool:
            return pyfuse3.readdir_reply(token, name, past_entry_of(number, attributes, can_move), position)

        await self._past.read_directory(handle, start, emit)

    @_answering
    def lookup(self, parent_inode: int, name: bytes, ctx: RequestContext) -> EntryAttributes | Later[EntryAttributes]:
        parent_inode = self._inode(parent_inode)
        if ctx.pid == self._event_replies.pid and self._event_replies.concerns(parent_inode, name):
            self._gate.require_open()
            return self._event_replies.lookup(parent_inode, name)
        if parent_inode >= FIRST_PAST or (parent_inode == ROOT and name == PAST_DIRECTORY):
            return self._look_up_past(ctx, parent_inode, name)
        if name == PROBED_NAME and self._stale.is_probing:
            return absence()
        self._gate.require_open()
        found = self._namespace.lookup(ctx, parent_inode, name)
        # A program that has just taken a lock could see a cached absence before its notice arrives.
        return self._entry(found) if found else absence(self._stale.drops_absences and not self._lease.is_shared)

    async def forget(self, inode_list: Sequence[tuple[int, int]]) -> None:
        for inode, lookups in inode_list:
            if inode >= FIRST_PAST:
                self._past.forget_lookups(inode, lookups)
            else:
                self._state.known.forget(self._inode(inode), lookups)
        self.save_changes()

    @_answering
    def getattr(self, inode: int, ctx: RequestContext) -> EntryAttributes | Later[EntryAttributes]:
        shown = self._past.generated.nodes.shown_number(inode) if inode >= FIRST_PAST else inode
        return self._with_attributes(inode, functools.partial(entry_of, shown))

    @_answering
    def setattr(
        self, inode: int, attr: EntryAttributes, fields: SetattrFields, fh: int | None, ctx: RequestContext
    ) -> EntryAttributes:
        if ctx.pid == self._event_replies.pid:
            self._gate.require_open()
            return self._event_replies.unchanged(inode)
        wanted = AttributeChanges(
            attr.st_mode if fields.update_mode else None,
            attr.st_uid if fields.update_uid else None,
            attr.st_gid if fields.update_gid else None,
            attr.st_size if fields.update_size else None,
            attr.st_atime_ns if fields.update_atime else None,
            attr.st_mtime_ns if fields.update_mtime else None,
        )
        self._begin((raw_requests.SETATTR, inode, ctx.pid))
        return entry_of(inode, self._metadata.set_attributes(ctx, self._inode(inode), wanted, fh))

    @_answering
    def readlink(self, inode: int, ctx: RequestContext) -> bytes | Later[bytes]:
        return self._with_attributes(inode, lambda attributes: attributes.target or b"")

    @_answering
    def mknod(self, parent_inode: int, name: bytes, mode: int, rdev: int, ctx: RequestContext) -> EntryAttributes:
        if ctx.pid == self._event_replies.pid:
            return self._event_replies.change_names((self._inode(parent_inode), name))
        return self._make(raw_requests.MKNOD, "mknod", ctx, parent_inode, name, mode, rdev)

    @_answering
    def mkdir(
        self, parent_inode: int, name: bytes, mode: int, ctx: RequestContext
    ) -> EntryAttributes | Later[EntryAttributes]:
        if parent_inode == SAVEPOINTS:
            return self._take_savepoint(ctx, name, mode)
        if ctx.pid == self._event_replies.pid:
            return self._event_replies.change_names((self._inode(parent_inode), name))
        return self._make(raw_requests.MKDIR, "mkdir", ctx, parent_inode, name, mode)

    @_answering
    def symlink(self, parent_inode: int, name: bytes, target: bytes, ctx: RequestContext) -> EntryAttributes:
        return self._make(raw_requests.SYMLINK, "symlink", ctx, parent_inode, name, stat.S_IFLNK | 0o777, 0, target)

    @_answering
    def link(self, inode: int, new_parent_inode: int, new_name: bytes, ctx: RequestContext) -> EntryAttributes:
        self._begin((raw_requests.LINK, new_parent_inode, ctx.pid))
        return self._entry(self._namespace.link(ctx, self._inode(inode), (self._inode(new_parent_inode), new_name)))

    @_answering
    def unlink(self, parent_inode: int, name: bytes, ctx: RequestContext) -> None:
        self._remove(raw_requests.UNLINK, ctx, parent_inode, name)

    @_answering
    def rmdir(self, parent_inode: int, name: bytes, ctx: RequestContext) -> None:
        self._remove(raw_requests.RMDIR, ctx, parent_inode, name)

    @_answering
    def rename(
        self, parent_inode_old: int, name_old: bytes, parent_inode_new: int, name_new: bytes, flags: int,
        ctx: RequestContext,
    ) -> None:  # fmt: skip
        source, destination = (self._inode(parent_inode_old), name_old), (self._inode(parent_inode_new), name_new)
        if ctx.pid == self._event_replies.pid:
            self._event_replies.change_names(source, destination)
        else:
            self._begin((raw_requests.RENAME, parent_inode_old, ctx.pid))
            self._namespace.rename(ctx, source, destination, flags)

    @_answering
    def create(
        self, parent_inode: int, name: bytes, mode: int, flags: int, ctx: RequestContext
    ) -> tuple[FileInfo, EntryAttributes]:
        self._begin((raw_requests.CREATE, parent_inode, ctx.pid))
        handle, found = self._files.create(ctx, (self._inode(parent_inode), name), mode, flags)
        return FileInfo(handle), entry_of(*found)

    @_answering
    def open(self, inode: int, flags: int, ctx: RequestContext) -> FileInfo | Later[FileInfo]:
        if inode >= FIRST_PAST:
            if inode in GENERATED:
                return self._open_generated(ctx, inode, flags)
            self._begin((raw_requests.OPEN, inode, ctx.pid))
            return FileInfo(self._past.open(ctx, inode, flags))
        if ctx.pid == self._event_replies.pid:
            return FileInfo(HANDLE)
        self._begin((raw_requests.OPEN, inode, ctx.pid))
        return FileInfo(self._files.open(ctx, self._inode(inode), flags))

    @_answering
    def read(self, fh: int, off: int, size: int) -> bytes | Later[bytes]:
        if fh >= FIRST_PAST:
            return self._past.read(fh, off, size)
        self._gate.require_open()
        return self._files.read(fh, off, size)  # type: ignore[return-value]  # any buffer will do

    @_answering
    def write(self, fh: int, off: int, buf: bytes) -> int | Later[int]:
        if fh >= FIRST_PAST:
            answering = functools.partial(self._recovery.begin, (raw_requests.WRITE, fh, off))
            return self._past.generated.write(fh, off, buf, answering)
        self._begin((raw_requests.WRITE, fh, off))
        return self._files.write(fh, off, buf)

    @_answering
    def release(self, fh: int) -> Later[None] | None:
        self._recovery.begin((raw_requests.RELEASE, fh, 0))
        if fh >= FIRST_PAST:
            self._past.release(fh)
        elif fh != HANDLE:
            handle = self._state.handles[fh]
            handle.appending_until = 0
            if handle.written:
                try:
                    self._finish_version(handle)
                except NotYet as lack:
                    return self._release_later(handle, lack)
                except Exception:
                    self._filesystem.release(fh)
                    raise
            self._filesystem.release(fh)
        return None

    def _finish_version(self, handle: Handle) -> None:
        self._gate.require_open()
        self._state.finish_version(handle, "close")

    async def _release_later(self, handle: Handle, lack: NotYet) -> None:
        """The kernel has closed the file, so its handle goes even if the wait fails."""

        def attempt() -> None:
            self._recovery.begin(request)
            self._finish_version(handle)

        request = raw_requests.RELEASE, handle.number, 0
        try:
            await self.retry(lack, attempt)
        finally:
            self._recovery.begin(request)
            self._filesystem.release(handle.number)

    @_answering
    def fsync(self, fh: int, datasync: bool) -> Later[None] | None:
        return self._filesystem.fsync(fh) if fh < FIRST_PAST else None

    @_answering
    def fsyncdir(self, fh: int, datasync: bool) -> Later[None]:
        return self._filesystem.fsync(fh)

    @_answering
    def opendir(self, inode: int, ctx: RequestContext) -> int:
        self._recovery.begin((raw_requests.OPENDIR, inode, ctx.pid))
        if inode >= FIRST_PAST:
            return self._past.open_directory(inode)
        handle, is_unchanged = self._directories.open(self._inode(inode), ctx.pid)
        self._poller.cache_listing(is_unchanged)
        return handle

    @_answering
    def readdir(self, fh: int, start_id: int, token: ReaddirToken) -> Later[None] | None:
        if fh >= FIRST_PAST:
            return self._read_past_directory(fh, start_id, token)

        def emit(name: bytes, inode: int, attributes: Attributes, incarnation: int, position: int) -> bool:
            return pyfuse3.readdir_reply(token, name, entry_of(self._node(inode), attributes, incarnation), position)

        self._gate.require_open()
        self._directories.read(fh, start_id, emit)
        return None

    @_answering
    def releasedir(self, fh: int) -> None:
        self._recovery.begin((raw_requests.RELEASEDIR, fh, 0))
        if fh >= FIRST_PAST:
            self._past.release_directory(fh)
        else:
            self._directories.release(fh)

    async def getxattr(self, inode: int, name: bytes, ctx: RequestContext) -> bytes:
        if name in _ASKED_OFTEN and (found := self._tree.cached_attributes(self._inode(inode))) and not found.xattrs:
            raise FUSEError(errno.ENODATA)
        return await self._get_xattr(inode, name)

    @_answering
    def _get_xattr(self, inode: int, name: bytes) -> bytes | Later[bytes]:
        def value_in(attributes: Attributes) -> bytes:
            if (value := get_xattr(attributes, name)) is None:
                raise FUSEError(errno.ENODATA)
            return value

        return self._with_attributes(inode, value_in)

    @_answering
    def listxattr(self, inode: int, ctx: RequestContext) -> Sequence[bytes] | Later[Sequence[bytes]]:
        def names_in(attributes: Attributes) -> Sequence[bytes]:
            return [name for name in attributes.xattrs_by_name() if ctx.uid == 0 or not name.startswith(b"trusted.")]

        return self._with_attributes(inode, names_in)

    @_answering
    def setxattr(self, inode: int, name: bytes, value: bytes, ctx: RequestContext) -> None:
        self._begin((raw_requests.SETXATTR, inode, ctx.pid))
        self._metadata.set_xattr(ctx, self._inode(inode), name, value)

    @_answering
    def removexattr(self, inode: int, name: bytes, ctx: RequestContext) -> None:
        self._begin((raw_requests.REMOVEXATTR, inode, ctx.pid))
        self._metadata.set_xattr(ctx, self._inode(inode), name, None)

    @_answering
    async def statfs(self, ctx: RequestContext) -> StatvfsData:
        size, free, usable = await self._filesystem.space()
        data = StatvfsData()
        data.f_bsize = data.f_frsize = PAGE
        data.f_blocks = size // PAGE
        data.f_bfree = free // PAGE
        data.f_bavail = usable // PAGE
        # Inodes are limited only by space.
        data.f_files, data.f_ffree, data.f_favail = data.f_blocks, data.f_bfree, data.f_bavail
        data.f_namemax = MAX_NAME_BYTES
        return data
