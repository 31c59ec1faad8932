"""Attributes as the kernel takes them, and how long it may keep them."""

import stat

from pyfuse3 import EntryAttributes

from pgfs.model.clock import NANOSECONDS
from pgfs.model.operations import Attributes
from pgfs.vfs.past.nodes import GENERATED

_FOREVER = 365 * 86400  # the kernel is told of every change that it did not make itself
PAGE = 4096
_FILE_BUFFER = 128 << 10  # programs size their reads and writes by it, and each one is a round trip


def entry_of(inode: int, a: Attributes, incarnation: int = 0) -> EntryAttributes:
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
    entry.st_blksize = _FILE_BUFFER if stat.S_ISREG(a.mode) else PAGE
    entry.st_blocks = (a.allocated + PAGE - 1) // PAGE * (PAGE // 512)
    entry.st_atime_ns = a.atime * NANOSECONDS + a.atime_ns
    entry.st_mtime_ns = a.mtime * NANOSECONDS + a.mtime_ns
    entry.st_ctime_ns = a.ctime * NANOSECONDS + a.ctime_ns
    return entry


def past_entry_of(number: int, attributes: Attributes, can_move: bool) -> EntryAttributes:
    entry = entry_of(number, attributes)
    if can_move:
        entry.entry_timeout = 0
    if number in GENERATED:
        entry.attr_timeout = 0
    return entry


def absence(lasts: bool = True) -> EntryAttributes:
    entry = EntryAttributes()
    entry.entry_timeout = _FOREVER if lasts else 0
    return entry
