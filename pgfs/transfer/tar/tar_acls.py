"""Converts ACLs to and from the text form of acl(5), which GNU tar, bsdtar and star use in their pax headers."""

import functools
import grp
import os
import pwd
import re

from pgfs.model import acls

HEADERS = {acls.ACCESS: "SCHILY.acl.access", acls.DEFAULT: "SCHILY.acl.default"}
NFS4_HEADER = "SCHILY.acl.ace"

_WORDS = {
    acls.OWNER: b"user", acls.USER: b"user", acls.OWNING_GROUP: b"group", acls.GROUP: b"group", acls.MASK: b"mask",
    acls.OTHER: b"other",
}  # fmt: skip
_PLAIN = {b"u": acls.OWNER, b"g": acls.OWNING_GROUP, b"m": acls.MASK, b"o": acls.OTHER}
_NAMED = {b"u": acls.USER, b"g": acls.GROUP}
_LETTERS = {ord("r"): 4, ord("w"): 2, ord("x"): 1}
_ENTRY = re.compile(rb"(u(?:ser)?|g(?:roup)?|m(?:ask)?|o(?:ther)?):(?:([^:]*):)?([-rwx]{1,3})(?::(\d{1,10}))?")


def as_text(value: bytes) -> bytes:
    """Users and groups are written as numbers, like the owners in the archive."""
    lines = []
    for tag, rights, number in acls.decode(value):
        letters = bytes(letter if rights & bit else ord("-") for letter, bit in _LETTERS.items())
        lines.append(b"%s:%s:%s\n" % (_WORDS[tag], b"%d" % number if tag in _NAMED.values() else b"", letters))
    return b"".join(lines)


def from_text(text: bytes) -> bytes:
    """Raises ValueError if the text is not an ACL. A user or group that this machine does not know gets NO_ID."""
    entries = []
    for line in filter(None, map(bytes.strip, re.split(rb"[,\n]", re.sub(rb"\s#.*", b"", text)))):
        if not (match := _ENTRY.fullmatch(line)) or (match[2] and line[:1] not in _NAMED):
            raise ValueError("not an ACL")
        tag = (_NAMED if match[2] else _PLAIN)[line[:1]]
        rights = sum(bit for letter, bit in _LETTERS.items() if letter in match[3])
        entries.append(acls.AclEntry(tag, rights, _number(tag, match[4] or match[2]) if match[2] else acls.NO_ID))
    return acls.encode(sorted(entries, key=lambda entry: (entry.tag, entry.id)))


@functools.lru_cache(1024)
def _number(tag: int, name: bytes) -> int:
    if name.isdigit():
        return min(int(name), acls.NO_ID)
    plain = os.fsdecode(re.sub(rb"\\([0-3][0-7]{2})", lambda match: bytes([int(match[1], 8)]), name))
    try:
        return pwd.getpwnam(plain).pw_uid if tag == acls.USER else grp.getgrnam(plain).gr_gid
    except KeyError:
        return acls.NO_ID
