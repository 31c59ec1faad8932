"""POSIX access control lists, which are stored as Linux's two extended attributes.

A mode's permission bits repeat three entries of the access ACL: the owner's, the mask and the others'. So the group
bits of a file with an ACL are not its group's rights, and whatever changes one of the two must change the other.
"""

import re
import stat
import struct
from collections.abc import Container, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from pgfs.model.operations import Attributes, flat_xattrs

ACCESS, DEFAULT = NAMES = b"system.posix_acl_access", b"system.posix_acl_default"
OWNER, USER, OWNING_GROUP, GROUP, MASK, OTHER = 1, 2, 4, 8, 16, 32
NO_ID = 2**32 - 1
MAX_ENTRIES = 511
"""FUSE passes an ACL in one page."""

_HEADER, _ENTRY = struct.pack("<I", 2), struct.Struct("<HHI")
_WELL_FORMED = re.compile(rb"\x01(\x04|\x02*\x04\x08*\x10)\x20")  # the tags in turn; named entries need a mask


class AclEntry(NamedTuple):
    tag: int
    rights: int
    id: int = NO_ID


def decode(value: bytes) -> list[AclEntry]:
    """Raises ValueError unless it is well formed."""
    if not value.startswith(_HEADER) or (len(value) - len(_HEADER)) % _ENTRY.size:
        raise ValueError("not an ACL")
    entries = [AclEntry(*fields) for fields in _ENTRY.iter_unpack(value[len(_HEADER) :])]
    if any(e.tag > OTHER or e.rights > 7 for e in entries) or not _WELL_FORMED.fullmatch(bytes(e.tag for e in entries)):
        raise ValueError("not a valid ACL")
    return entries


def encode(entries: Iterable[AclEntry]) -> bytes:
    return _HEADER + b"".join(_ENTRY.pack(*entry) for entry in entries)


def fits_a_mount(value: bytes) -> bool:
    """False if the ACL is too long for FUSE, or names a user or group that has no id on this machine."""
    entries = decode(value)
    return len(entries) <= MAX_ENTRIES and not any(e.id == NO_ID for e in entries if e.tag in (USER, GROUP))


def allows(a: Attributes, uid: int, groups: Container[int], rights: int) -> bool:
    """Whether a user other than root has these rights, which are a sum of os.R_OK, os.W_OK and os.X_OK."""
    if uid == a.uid:
        return a.mode >> 6 & rights == rights
    access, group_bits = a.xattrs_by_name().get(ACCESS), a.mode >> 3
    entries = decode(access) if access else [AclEntry(OWNING_GROUP, group_bits)]
    matching = [each for each in entries if (each.tag, each.id) == (USER, uid)] or [
        each
        for each in entries
        if each.tag in (OWNING_GROUP, GROUP) and (each.id if each.tag == GROUP else a.gid) in groups
    ]
    return any(granted & rights == rights for granted in [each.rights & group_bits for each in matching] or [a.mode])


def with_mode(a: Attributes, mode: int) -> Attributes:
    """The attributes after a chmod, which also updates the access ACL."""
    mode = stat.S_IFMT(a.mode) | stat.S_IMODE(mode)
    if not a.xattrs or ACCESS not in (xattrs := a.xattrs_by_name()):
        return replace(a, mode=mode)
    xattrs[ACCESS] = encode(_showing(decode(xattrs[ACCESS]), mode))
    return replace(a, mode=mode, xattrs=flat_xattrs(xattrs.items()))


def split(mode: int, access: bytes) -> tuple[int, bytes | None]:
    """The mode that goes with an access ACL, and the ACL itself, or None if the mode alone expresses it."""
    entries = decode(access)
    return mode & ~0o777 | _permissions(entries), access if len(entries) > 3 else None


def inheriting(new: Attributes, directory: Attributes, umask: int) -> Attributes:
    """The attributes of a file created in `directory` with the mode of `new`. A default ACL replaces the umask."""
    if stat.S_ISLNK(new.mode):
        return new
    if not directory.xattrs or not (default := directory.xattrs_by_name().get(DEFAULT)):
        return replace(new, mode=new.mode & ~umask) if new.mode & umask else new
    entries = decode(default)
    mode, access = split(new.mode, encode(_showing(entries, new.mode & _permissions(entries))))
    xattrs = {ACCESS: access, DEFAULT: default if stat.S_ISDIR(mode) else None}
    return replace(new, mode=mode, xattrs=flat_xattrs((name, value) for name, value in xattrs.items() if value))


def mode_without(mode: int, access: bytes) -> int:
    """For a copy that cannot have the ACL: the widest mode that gives nobody a right that the ACL denies.

    A user whom the ACL names would count as one of the group or of the others, and a named group as others.
    """
    entries = decode(access)
    mask = _permissions(entries) >> 3 & 7
    group, other = mask, entries[-1].rights
    for tag, rights, _ in entries:
        if tag in (USER, OWNING_GROUP):
            group &= rights
        if tag in (USER, GROUP):
            other &= rights & mask
    return mode & ~0o077 | group << 3 | other


def _permissions(entries: list[AclEntry]) -> int:
    """The last entry but one is the mask, or without one the group's."""
    return entries[0].rights << 6 | entries[-2].rights << 3 | entries[-1].rights


def _showing(entries: list[AclEntry], mode: int) -> list[AclEntry]:
    owner, *named, mask, other = entries
    return [
        AclEntry(owner.tag, mode >> 6 & 7),
        *named,
        AclEntry(mask.tag, mode >> 3 & 7),
        AclEntry(other.tag, mode & 7),
    ]
