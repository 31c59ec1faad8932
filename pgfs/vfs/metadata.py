"""Requests that change modes, owners, times, sizes and extended attributes."""

import errno
import stat

import msgspec
from msgspec.structs import replace

from pgfs.model import acls
from pgfs.model.clock import NANOSECONDS, file_time
from pgfs.model.limits import MAX_XATTR_BYTES, MAX_XATTR_LIST_BYTES, XATTR_NAMESPACES
from pgfs.model.operations import Attributes, Kind, Operation, flat_xattrs
from pgfs.vfs import privileges
from pgfs.vfs.callers import Credentials
from pgfs.vfs.file_io import FileIo, stamped
from pgfs.vfs.gate import refusal
from pgfs.vfs.inode_numbers import refuse_past
from pgfs.vfs.state import MountState


class AttributeChanges(msgspec.Struct):
    """What a request sets. Times are in nanoseconds."""

    mode: int | None = None
    uid: int | None = None
    gid: int | None = None
    size: int | None = None
    atime: int | None = None
    mtime: int | None = None


class Metadata:
    def __init__(self, state: MountState, files: FileIo) -> None:
        self._state = state
        self._files = files
        self._tree = state.tree

    def set_attributes(
        self, credentials: Credentials, inode: int, wanted: AttributeChanges, handle: int | None
    ) -> Attributes:
        refuse_past(inode)
        self._state.queue.require_writable()
        old, kind = self._tree.attributes(inode), _kind(wanted)
        if wanted.size is not None and handle is None:
            self._state.stale.require_unswapped(credentials.pid, inode, old)
        new = _changed(old) if wanted.size is None else replace(stamped(old), size=wanted.size)
        if kind == "truncate":
            new = privileges.after_truncation(new, credentials)
        elif kind == "chown":  # or an empty request, which the kernel sends before a write that must drop privileges
            new = privileges.after_chown(new, credentials)
            kind = "chmod" if new.mode != old.mode and wanted.uid is None and wanted.gid is None else kind
        if wanted.mode is not None:
            new = acls.with_mode(new, wanted.mode)
        if wanted.uid is not None:
            new = replace(new, uid=wanted.uid)
        if wanted.gid is not None:
            new = replace(new, gid=wanted.gid)
        if wanted.atime is not None:
            new = replace(new, atime=wanted.atime // NANOSECONDS, atime_ns=wanted.atime % NANOSECONDS)
        if wanted.mtime is not None:
            new = replace(new, mtime=wanted.mtime // NANOSECONDS, mtime_ns=wanted.mtime % NANOSECONDS)
        if kind == "truncate":
            caller = self._state.callers.identify(credentials, self._state.known.path(inode))
            self._files.truncate(caller, inode, new, None if handle is None else self._state.handles[handle])
        else:
            self._record(credentials, kind, inode, new)
        return self._tree.attributes(inode)

    def set_xattr(self, credentials: Credentials, inode: int, name: bytes, value: bytes | None) -> None:
        """None removes it."""
        refuse_past(inode)
        _require_namespace(name)
        self._state.queue.require_writable()
        old = self._tree.attributes(inode)
        mode, xattrs = old.mode, old.xattrs_by_name()
        kind: Kind = "removexattr" if value is None else "setxattr"
        if name == acls.ACCESS and value is not None:
            mode, value = acls.split(mode, value)
            # The kernel decides this for chmod, but for an ACL it has no way to tell libfuse.
            if mode & stat.S_ISGID and not privileges.may_keep_setgid(credentials, old.gid):
                mode &= ~stat.S_ISGID
            if value is None:  # this is how cp and install set a plain mode
                kind = "chmod"
        if value is not None:
            xattrs[name] = value
        elif xattrs.pop(name, None) is None and kind == "removexattr":
            if name in acls.NAMES:
                return
            raise refusal(errno.ENODATA)
        flat = flat_xattrs(sorted(xattrs.items()))
        if sum(map(len, flat or ())) > MAX_XATTR_BYTES or sum(len(key) + 1 for key in xattrs) > MAX_XATTR_LIST_BYTES:
            raise refusal(errno.ENOSPC)
        self._record(credentials, kind, inode, replace(_changed(old), mode=mode, xattrs=flat))

    def _record(self, credentials: Credentials, kind: Kind, inode: int, new: Attributes) -> None:
        caller = self._state.callers.identify(credentials, path := self._state.known.path(inode))
        self._state.record(Operation(kind, caller, inode, path, new, ((inode, new),)))


def get_xattr(attributes: Attributes, name: bytes) -> bytes | None:
    _require_namespace(name)
    return attributes.xattrs_by_name().get(name)


def _kind(wanted: AttributeChanges) -> Kind:
    if wanted.size is not None:
        return "truncate"
    if wanted.uid is None and wanted.gid is None:
        if wanted.mode is not None:
            return "chmod"
        if wanted.atime is not None or wanted.mtime is not None:
            return "utimes"
    return "chown"


def _changed(attributes: Attributes) -> Attributes:
    seconds, nanoseconds = file_time()
    return replace(attributes, ctime=seconds, ctime_ns=nanoseconds)


def _require_namespace(name: bytes) -> None:
    if not name.startswith(XATTR_NAMESPACES) and name not in acls.NAMES:
        raise refusal(errno.EOPNOTSUPP)
    if name in XATTR_NAMESPACES:
        raise refusal(errno.EINVAL)
