"""pyfuse3's handlers. Each translates one request of the kernel into a call of the vfs."""

import errno
import functools
import logging
import stat
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from time import perf_counter
from typing import Any, Concatenate, ParamSpec, TypeVar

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
from pgfs.vfs.inode_numbers import FIRST_PAST, STAND_INS
from pgfs.vfs.metadata import AttributeChanges, get_xattr
from pgfs.vfs.namespace import LookupResult
from pgfs.vfs.past.requests import REF_DIRECTORIES, Past
from pgfs.vfs.privileges import CAPABILITIES
from pgfs.vfs.recovery_log import Request

requests: dict[str, Histogram] = {}
"""How long each kind of request took. It is global, as a process has only one mount."""
errors: Counter[str] = Counter()
"""How often requests failed, by the name of the error."""

log = logging.getLogger(__name__)
P = ParamSpec("P")
T = TypeVar("T")

# The kernel asks for the first before a file's first write, and for the second whenever a non-owner enters the root.
_ASKED_OFTEN = (CAPABILITIES, acls.ACCESS)


def _answering(
    handler: Callable[Concatenate["Operations", P], Awaitable[T]],
) -> Callable[Concatenate["Operations", P], Coroutine[Any, Any, T]]:
    """Times a handler, and turns each failure into a FUSEError: any other exception would end the mount."""
    observe = requests.setdefault(handler.__name__.replace("_", ""), Histogram.up_to(REQUEST_BOUNDS)).observe

    @functools.wraps(handler)
    async def answer(self: "Operations", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        began = perf_counter()
        try:
            return await handler(self, *arguments, **keywords)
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
    """flush is left out on purpose: every write is in the spool already, and after ENOSYS the kernel stops asking."""

    supports_dot_lookup = False
    enable_acl = True  # the kernel asks for an ACL only when someone other than the owner uses a file

    def __init__(self, filesystem: Filesystem, past: Past, event_replies: EventReplies, poller: Poller) -> None:
        self._poller = poller
        self._past, self._event_replies = past, event_replies
        self._filesystem = filesystem
        self._perform = filesystem.state.gate.perform
        self._recovery = filesystem.state.recovery
        self.save_changes = self._recovery.flush
        self._lease = filesystem.state.queue.lease
        self._stale = filesystem.state.stale
        self._inode, self._node = filesystem.state.nodes.inode, filesystem.state.nodes.node
        self._attributes = filesystem.state.tree.attributes
        self._cached_attributes = filesystem.state.tree.cached_attributes
        self._namespace = filesystem.namespace
        self._directories = filesystem.directories
        self._files = filesystem.files
        self._metadata = filesystem.metadata

    def init(self) -> None:
        self._poller.ask_for_features()

    def _any_attributes(self, node: int) -> Awaitable[Attributes]:
        return self._past.attributes(node) if node >= FIRST_PAST else self._perform(self._node_attributes, node)

    def _node_attributes(self, node: int) -> Attributes:
        return stand_in_attributes(node) if node in STAND_INS else self._attributes(self._inode(node))

    def _on_node(self, request: Callable[..., T], ctx: RequestContext, node: int, *arguments: object) -> T:
        """A swap can give the node to another inode while its request waits, so each attempt translates anew."""
        return request(ctx, self._inode(node), *arguments)

    def _once(self, request: Request, change: Callable[..., T], *arguments: object) -> T:
        """Names the request in the recovery log first, so that after a crash the next daemon does not repeat it."""
        self._recovery.begin(request)
        try:
            return change(*arguments)
        except NotYet:
            self._recovery.end()
            raise

    def _change_node(
        self, opcode: int, change: Callable[..., T], ctx: RequestContext, node: int, *arguments: object
    ) -> Awaitable[T]:
        return self._perform(self._once, (opcode, node, ctx.pid), self._on_node, change, ctx, node, *arguments)

    async def _make(
        self, opcode: int, kind: Kind, ctx: RequestContext, parent: int, name: bytes, *details: object
    ) -> EntryAttributes:
        request, place = (opcode, parent, ctx.pid), (self._inode(parent), name)
        return entry_of(*await self._perform(self._once, request, self._namespace.make, ctx, kind, place, *details))

    def _entry(self, found: LookupResult) -> EntryAttributes:
        return entry_of(self._node(found.inode), found.attributes, found.incarnation)

    def _remove(self, opcode: int, ctx: RequestContext, parent: int, name: bytes) -> Awaitable[object]:
        request, place = (opcode, parent, ctx.pid), (self._inode(parent), name)
        if ctx.pid == self._event_replies.pid:
            return self._perform(self._event_replies.change_names, place)
        return self._perform(self._once, request, self._namespace.remove, ctx, place, opcode == raw_requests.RMDIR)

    async def _look_up_past(self, ctx: RequestContext, directory: int, name: bytes) -> EntryAttributes:
        can_move = directory in REF_DIRECTORIES
        if found := await self._past.lookup(ctx, directory, name):
            return past_entry_of(*found, can_move)
        if can_move:
            raise FUSEError(errno.ENOENT)  # unlike an absence, this is not cached
        return absence()

    async def _read_past_directory(self, handle: int, start: int, token: ReaddirToken) -> None:
        def emit(name: bytes, number: int, attributes: Attributes, can_move: bool, position: int) -> bool:
            return pyfuse3.readdir_reply(token, name, past_entry_of(number, attributes, can_move), position)

        await self._past.read_directory(handle, start, emit)

    @_answering
    async def lookup(self, parent_inode: int, name: bytes, ctx: RequestContext) -> EntryAttributes:
        parent_inode = self._inode(parent_inode)
        if ctx.pid == self._event_replies.pid and self._event_replies.concerns(parent_inode, name):
            return await self._perform(self._event_replies.lookup, parent_inode, name)
        if parent_inode >= FIRST_PAST or (parent_inode == ROOT and name == PAST_DIRECTORY):
            return await self._look_up_past(ctx, parent_inode, name)
        if name == PROBED_NAME and self._stale.is_probing:
            return absence()
        found: LookupResult | None = await self._perform(self._namespace.lookup, ctx, parent_inode, name)
        # A program that has just taken a lock could see a cached absence before its notice arrives.
        return self._entry(found) if found else absence(lasts=self._stale.drops_absences and not self._lease.is_shared)

    async def forget(self, inode_list: Sequence[tuple[int, int]]) -> None:
        for inode, lookups in inode_list:
            if inode >= FIRST_PAST:
                self._past.trees.forget(inode, lookups)
            else:
                self._filesystem.state.known.forget(self._inode(inode), lookups)
        self.save_changes()

    @_answering
    async def getattr(self, inode: int, ctx: RequestContext) -> EntryAttributes:
        return entry_of(inode, await self._any_attributes(inode))

    @_answering
    async def setattr(
        self, inode: int, attr: EntryAttributes, fields: SetattrFields, fh: int | None, ctx: RequestContext
    ) -> EntryAttributes:
        if ctx.pid == self._event_replies.pid:
            return await self._perform(self._event_replies.unchanged, inode)
        wanted = AttributeChanges(
            attr.st_mode if fields.update_mode else None,
            attr.st_uid if fields.update_uid else None,
            attr.st_gid if fields.update_gid else None,
            attr.st_size if fields.update_size else None,
            attr.st_atime_ns if fields.update_atime else None,
            attr.st_mtime_ns if fields.update_mtime else None,
        )
        return entry_of(
            inode, await self._change_node(raw_requests.SETATTR, self._metadata.set_attributes, ctx, inode, wanted, fh)
        )

    @_answering
    async def readlink(self, inode: int, ctx: RequestContext) -> bytes:
        return (await self._any_attributes(inode)).target or b""

    @_answering
    async def mknod(self, parent_inode: int, name: bytes, mode: int, rdev: int, ctx: RequestContext) -> EntryAttributes:
        if ctx.pid == self._event_replies.pid:
            return self._event_replies.change_names((self._inode(parent_inode), name))
        return await self._make(raw_requests.MKNOD, "mknod", ctx, parent_inode, name, mode, rdev)

    @_answering
    async def mkdir(self, parent_inode: int, name: bytes, mode: int, ctx: RequestContext) -> EntryAttributes:
        if ctx.pid == self._event_replies.pid:
            return self._event_replies.change_names((self._inode(parent_inode), name))
        return await self._make(raw_requests.MKDIR, "mkdir", ctx, parent_inode, name, mode)

    @_answering
    async def symlink(self, parent_inode: int, name: bytes, target: bytes, ctx: RequestContext) -> EntryAttributes:
        return await self._make(
            raw_requests.SYMLINK, "symlink", ctx, parent_inode, name, stat.S_IFLNK | 0o777, 0, target
        )

    @_answering
    async def link(self, inode: int, new_parent_inode: int, new_name: bytes, ctx: RequestContext) -> EntryAttributes:
        request, place = (raw_requests.LINK, new_parent_inode, ctx.pid), (self._inode(new_parent_inode), new_name)
        return self._entry(
            await self._perform(self._once, request, self._on_node, self._namespace.link, ctx, inode, place)
        )

    @_answering
    async def unlink(self, parent_inode: int, name: bytes, ctx: RequestContext) -> None:
        await self._remove(raw_requests.UNLINK, ctx, parent_inode, name)

    @_answering
    async def rmdir(self, parent_inode: int, name: bytes, ctx: RequestContext) -> None:
        await self._remove(raw_requests.RMDIR, ctx, parent_inode, name)

    @_answering
    async def rename(
        self, parent_inode_old: int, name_old: bytes, parent_inode_new: int, name_new: bytes, flags: int,
        ctx: RequestContext,
    ) -> None:  # fmt: skip
        source, destination = (self._inode(parent_inode_old), name_old), (self._inode(parent_inode_new), name_new)
        if ctx.pid == self._event_replies.pid:
            self._event_replies.change_names(source, destination)
        else:
            request = raw_requests.RENAME, parent_inode_old, ctx.pid
            await self._perform(self._once, request, self._namespace.rename, ctx, source, destination, flags)

    @_answering
    async def create(
        self, parent_inode: int, name: bytes, mode: int, flags: int, ctx: RequestContext
    ) -> tuple[FileInfo, EntryAttributes]:
        request, place = (raw_requests.CREATE, parent_inode, ctx.pid), (self._inode(parent_inode), name)
        handle, found = await self._perform(self._once, request, self._files.create, ctx, place, mode, flags)
        return FileInfo(handle), entry_of(*found)

    @_answering
    async def open(self, inode: int, flags: int, ctx: RequestContext) -> FileInfo:
        if inode >= FIRST_PAST:
            return FileInfo(self._once((raw_requests.OPEN, inode, ctx.pid), self._past.open, inode, flags))
        if ctx.pid == self._event_replies.pid:
            return FileInfo(HANDLE)
        return FileInfo(await self._change_node(raw_requests.OPEN, self._files.open, ctx, inode, flags))

    @_answering
    async def read(self, fh: int, off: int, size: int) -> bytes:
        if fh >= FIRST_PAST:
            return await self._past.read(fh, off, size)
        return await self._perform(self._files.read, fh, off, size)  # type: ignore[arg-type]  # any buffer will do

    @_answering
    async def write(self, fh: int, off: int, buf: bytes) -> int:
        return await self._perform(self._once, (raw_requests.WRITE, fh, off), self._files.write, fh, off, buf)

    @_answering
    async def release(self, fh: int) -> None:
        request, state = (raw_requests.RELEASE, fh, 0), self._filesystem.state
        if fh >= FIRST_PAST:
            self._once(request, self._past.release, fh)
        elif fh != HANDLE:
            handle = state.handles[fh]
            handle.appending_until = 0
            try:
                if handle.written:
                    await self._perform(self._once, request, state.finish_version, handle, "close")
            finally:
                self._once(request, self._filesystem.release, fh)

    @_answering
    async def fsync(self, fh: int, datasync: bool) -> None:
        if fh < FIRST_PAST:
            await self._filesystem.fsync(fh)

    @_answering
    async def fsyncdir(self, fh: int, datasync: bool) -> None:
        await self._filesystem.fsync(fh)

    @_answering
    async def opendir(self, inode: int, ctx: RequestContext) -> int:
        self._recovery.begin((raw_requests.OPENDIR, inode, ctx.pid))
        if inode >= FIRST_PAST:
            return self._past.open_directory(inode)
        handle, is_unchanged = self._directories.open(self._inode(inode), ctx.pid)
        self._poller.cache_listing(is_unchanged)
        return handle

    @_answering
    async def readdir(self, fh: int, start_id: int, token: ReaddirToken) -> None:
        if fh >= FIRST_PAST:
            return await self._read_past_directory(fh, start_id, token)

        def emit(name: bytes, inode: int, attributes: Attributes, incarnation: int, position: int) -> bool:
            return pyfuse3.readdir_reply(token, name, entry_of(self._node(inode), attributes, incarnation), position)

        return await self._perform(self._directories.read, fh, start_id, emit)

    @_answering
    async def releasedir(self, fh: int) -> None:
        self._recovery.begin((raw_requests.RELEASEDIR, fh, 0))
        if fh >= FIRST_PAST:
            self._past.release_directory(fh)
        else:
            self._directories.release(fh)

    async def getxattr(self, inode: int, name: bytes, ctx: RequestContext) -> bytes:
        if name in _ASKED_OFTEN and (found := self._cached_attributes(self._inode(inode))) and not found.xattrs:
            raise FUSEError(errno.ENODATA)
        return await self._get_xattr(inode, name)

    @_answering
    async def _get_xattr(self, inode: int, name: bytes) -> bytes:
        value = get_xattr(await self._any_attributes(inode), name)
        if value is None:
            raise FUSEError(errno.ENODATA)
        return value

    @_answering
    async def listxattr(self, inode: int, ctx: RequestContext) -> Sequence[bytes]:
        names = (await self._any_attributes(inode)).xattrs_by_name()
        return [name for name in names if ctx.uid == 0 or not name.startswith(b"trusted.")]

    @_answering
    async def setxattr(self, inode: int, name: bytes, value: bytes, ctx: RequestContext) -> None:
        await self._change_node(raw_requests.SETXATTR, self._metadata.set_xattr, ctx, inode, name, value)

    @_answering
    async def removexattr(self, inode: int, name: bytes, ctx: RequestContext) -> None:
        await self._change_node(raw_requests.REMOVEXATTR, self._metadata.set_xattr, ctx, inode, name, None)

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
