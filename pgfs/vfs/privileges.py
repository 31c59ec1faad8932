"""Takes the setuid and setgid bits and the capabilities from a file that changes, as a disk would.

The kernel leaves this to the filesystem, which saves it a request before each write.
"""

import stat

from msgspec.structs import replace

from pgfs import processes
from pgfs.model.operations import Attributes, flat_xattrs
from pgfs.vfs.callers import Credentials

SET_ID = stat.S_ISUID | stat.S_ISGID
CAPABILITIES = b"security.capability"


def after_chown(a: Attributes, credentials: Credentials) -> Attributes:
    if stat.S_ISDIR(a.mode) or not (a.mode & SET_ID or a.xattrs):
        return a
    return _without(a, _set_id_bits(a) if may_keep_setgid(credentials, a.gid) else SET_ID)


def after_truncation(a: Attributes, credentials: Credentials) -> Attributes:
    return _without(a, 0) if not a.mode & SET_ID or _is_privileged(credentials) else after_chown(a, credentials)


def after_write(a: Attributes, opener: int) -> Attributes:
    """A write names no thread. If the writer has fewer rights than the opener, an empty setattr comes first."""
    return _without(a, _set_id_bits(a) if a.mode & SET_ID and processes.lacks_fsetid(opener) else 0)


def may_keep_setgid(credentials: Credentials, gid: int) -> bool:
    return credentials.gid == gid or _is_privileged(credentials) or gid in processes.groups(credentials.pid)


def _is_privileged(credentials: Credentials) -> bool:
    return credentials.uid == 0 and not processes.lacks_fsetid(credentials.pid)


def _set_id_bits(a: Attributes) -> int:
    """The setgid bit of a file that its group cannot run grants nothing."""
    return SET_ID if a.mode & stat.S_IXGRP else stat.S_ISUID


def _without(a: Attributes, bits: int) -> Attributes:
    xattrs = flat_xattrs(pair for pair in a.xattrs_by_name().items() if pair[0] != CAPABILITIES)
    return replace(a, mode=a.mode & ~bits, xattrs=xattrs)
