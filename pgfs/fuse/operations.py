"""Translates each of the kernel's requests into a call of the vfs."""

import errno
import functools
import logging
import stat
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, ParamSpec, TypeVar

import pyfuse3
from pyfuse3 import EntryAttributes, FileInfo, FUSEError, ReaddirToken, RequestContext, SetattrFields, StatvfsData

from pgfs.errors import PgfsError
from pgfs.model.clock import NANOSECONDS
from pgfs.model.operations import Attributes
from pgfs.vfs.filesystem import Filesystem
from pgfs.vfs.metadata import Wanted
from pgfs.vfs.namespace import MAX_NAME_BYTES, Found

log = logging.getLogger(__name__)
P = ParamSpec("P")
T = TypeVar("T")

_FOREVER = 365 * 86400  # the kernel is told of every change that it did not make itself
_PAGE = 4096
_FILE_BUFFER = 128 << 10  # programs size their reads and writes by it, and each one is a round trip


def _answering(handler: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Anything but a FUSEError would end the mount."""

    @functools.wraps(handler)
    async def answer(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return await handler(*arguments, **keywords)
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
        raise FUSEError(number)

    return answer


def _entry(inode: int, a: Attributes, incarnation: int = 0) -> EntryAttributes:
    entry = EntryAttributes()
    entry.st_ino = inode
    entry.generation = incarnation
    entry.entry_timeout = entry.attr_timeout = _FOREVER
    entry.st_mode = a.mode
    entry.st_nlink = a.nlink
    entry.st_uid = a.uid
    entry.st_gid = a.gid
    entry.st_rdev = a.rdev
    entry.st_size = a.size
    entry.st_blksize = _FILE_BUFFER if stat.S_ISREG(a.mode) else _PAGE
    entry.st_blocks = (a.allocated + _PAGE - 1) // _PAGE * (_PAGE // 512)
    entry.st_atime_ns = a.atime * NANOSECONDS + a.atime_ns
    entry.st_mtime_ns = a.mtime * NANOSECONDS + a.mtime_ns
    entry.st_ctime_ns = a.ctime * NANOSECONDS + a.ctime_ns
    return entry


def _absence() -> EntryAttributes:
    entry = EntryAttributes()
    entry.entry_timeout = _FOREVER
    return entry


class Operations(pyfuse3.Operations):
    """flush is left unimplemented: every write is in the spool already, and the kernel then stops asking."""

    supports_dot_lookup = False

    def __init__(self, filesystem: Filesystem) -> None:
        self._filesystem = filesystem
        self._perform = filesystem.state.gate.perform
        self._attributes = filesystem.state.tree.attributes
        self._namespace = filesystem.namespace
        self._directories = filesystem.directories
        self._files = filesystem.files
        self._metadata = filesystem.metadata

    @_answering
    async def lookup(self, parent_inode: int, name: bytes, ctx: RequestContext) -> EntryAttributes:
        found: Found | None = await self._perform(self._namespace.lookup, ctx, parent_inode, name)
        return _entry(*found) if found else _absence()

    async def forget(self, inode_list: Sequence[tuple[int, int]]) -> None:
        for inode, lookups in inode_list:
            self._filesystem.state.known.forget(inode, lookups)

    @_answering
    async def getattr(self, inode: int, ctx: RequestContext) -> EntryAttributes:
        return _entry(inode, await self._perform(self._attributes, inode))

    @_answering
    async def setattr(
        self, inode: int, attr: EntryAttributes, fields: SetattrFields, fh: int | None, ctx: RequestContext
    ) -> EntryAttributes:
        wanted = Wanted(
            attr.st_mode if fields.update_mode else None,
            attr.st_uid if fields.update_uid else None,
            attr.st_gid if fields.update_gid else None,
            attr.st_size if fields.update_size else None,
            attr.st_atime_ns if fields.update_atime else None,
            attr.st_mtime_ns if fields.update_mtime else None,
        )
        return _entry(inode, await self._perform(self._metadata.set_attributes, ctx, inode, wanted, fh))

    @_answering
    async def readlink(self, inode: int, ctx: RequestContext) -> bytes:
        return (await self._perform(self._attributes, inode)).target or b""

    @_answering
    async def mknod(self, parent_inode: int, name: bytes, mode: int, rdev: int, ctx: RequestContext) -> EntryAttributes:
        return _entry(*await self._perform(self._namespace.make, ctx, "mknod", (parent_inode, name), mode, rdev))

    @_answering
    async def mkdir(self, parent_inode: int, name: bytes, mode: int, ctx: RequestContext) -> EntryAttributes:
        return _entry(*await self._perform(self._namespace.make, ctx, "mkdir", (parent_inode, name), mode))

    @_answering
    async def symlink(self, parent_inode: int, name: bytes, target: bytes, ctx: RequestContext) -> EntryAttributes:
        place, mode = (parent_inode, name), stat.S_IFLNK | 0o777
        return _entry(*await self._perform(self._namespace.make, ctx, "symlink", place, mode, 0, target))

    @_answering
    async def link(self, inode: int, new_parent_inode: int, new_name: bytes, ctx: RequestContext) -> EntryAttributes:
        return _entry(*await self._perform(self._namespace.link, ctx, inode, (new_parent_inode, new_name)))

    @_answering
    async def unlink(self, parent_inode: int, name: bytes, ctx: RequestContext) -> None:
        await self._perform(self._namespace.remove, ctx, (parent_inode, name), False)

    @_answering
    async def rmdir(self, parent_inode: int, name: bytes, ctx: RequestContext) -> None:
        await self._perform(self._namespace.remove, ctx, (parent_inode, name), True)

    @_answering
    async def rename(
        self, parent_inode_old: int, name_old: bytes, parent_inode_new: int, name_new: bytes, flags: int,
        ctx: RequestContext,
    ) -> None:  # fmt: skip
        source, destination = (parent_inode_old, name_old), (parent_inode_new, name_new)
        await self._perform(self._namespace.rename, ctx, source, destination, flags)

    @_answering
    async def create(
        self, parent_inode: int, name: bytes, mode: int, flags: int, ctx: RequestContext
    ) -> tuple[FileInfo, EntryAttributes]:
        handle, found = await self._perform(self._files.create, ctx, (parent_inode, name), mode, flags)
        return FileInfo(handle), _entry(*found)

    @_answering
    async def open(self, inode: int, flags: int, ctx: RequestContext) -> FileInfo:
        return FileInfo(await self._perform(self._files.open, ctx, inode, flags))

    @_answering
    async def read(self, fh: int, off: int, size: int) -> bytes:
        return await self._perform(self._files.read, fh, off, size)  # type: ignore[arg-type]  # any buffer will do

    @_answering
    async def write(self, fh: int, off: int, buf: bytes) -> int:
        return await self._perform(self._files.write, fh, off, buf)

    @_answering
    async def release(self, fh: int) -> None:
        await self._filesystem.release(fh)

    @_answering
    async def fsync(self, fh: int, datasync: bool) -> None:
        await self._filesystem.fsync()

    @_answering
    async def fsyncdir(self, fh: int, datasync: bool) -> None:
        await self._filesystem.fsync()

    @_answering
    async def opendir(self, inode: int, ctx: RequestContext) -> int:
        return self._directories.open(inode)

    @_answering
    async def readdir(self, fh: int, start_id: int, token: ReaddirToken) -> None:
        def emit(name: bytes, inode: int, attributes: Attributes, incarnation: int, position: int) -> bool:
            return pyfuse3.readdir_reply(token, name, _entry(inode, attributes, incarnation), position)

        await self._perform(self._directories.read, fh, start_id, emit)

    @_answering
    async def releasedir(self, fh: int) -> None:
        self._directories.release(fh)

    @_answering
    async def getxattr(self, inode: int, name: bytes, ctx: RequestContext) -> bytes:
        value = await self._perform(self._metadata.get_xattr, inode, name)
        if value is None:
            raise FUSEError(errno.ENODATA)
        return value

    @_answering
    async def listxattr(self, inode: int, ctx: RequestContext) -> Sequence[bytes]:
        names = await self._perform(self._metadata.xattrs, inode)
        return [name for name in names if ctx.uid == 0 or not name.startswith(b"trusted.")]

    @_answering
    async def setxattr(self, inode: int, name: bytes, value: bytes, ctx: RequestContext) -> None:
        await self._perform(self._metadata.set_xattr, ctx, inode, name, value)

    @_answering
    async def removexattr(self, inode: int, name: bytes, ctx: RequestContext) -> None:
        await self._perform(self._metadata.set_xattr, ctx, inode, name, None)

    @_answering
    async def statfs(self, ctx: RequestContext) -> StatvfsData:
        disk, usable = self._filesystem.space()
        data = StatvfsData()
        data.f_bsize = data.f_frsize = _PAGE
        data.f_blocks = disk.f_blocks * disk.f_frsize // _PAGE
        data.f_bfree = disk.f_bavail * disk.f_frsize // _PAGE
        data.f_bavail = usable // _PAGE
        # Inodes are limited only by space.
        data.f_files, data.f_ffree, data.f_favail = data.f_blocks, data.f_bfree, data.f_bavail
        data.f_namemax = MAX_NAME_BYTES
        return data
