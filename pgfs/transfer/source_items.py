"""The files of an import's source, with their attributes reduced to those that a tree can store."""

import os
import stat

import msgspec

from pgfs.model import acls, limits
from pgfs.model.clock import NANOSECONDS
from pgfs.model.operations import Attributes, flat_xattrs
from pgfs.store.content.file_content import Body
from pgfs.transfer.tally import Tally


class SourceItem(msgspec.Struct, frozen=True, gc=False):
    """One name in a source: a file, a directory, a symlink or a special file."""

    identity: object
    """Equal for hard links to the same file."""
    attributes: Attributes
    body: Body | None = None
    """The content of a regular file."""


Items = dict[bytes, SourceItem]
"""By path."""


class AttributeFilter:
    """Reduces a file's attributes to those that this user could set on a disk, and reports the rest as omissions.

    Otherwise an import could create files in the tree that the importing user cannot access.
    """

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._uid, self._gid = os.geteuid(), os.getegid()
        self._groups = {self._gid, *os.getgroups()}
        self._namespaces = limits.XATTR_NAMESPACES if self._uid == 0 else (b"user.",)

    def attributes(
        self,
        path: bytes,
        mode: int,
        owner: tuple[int, int],
        size: int,
        times: tuple[int, int],
        rdev: int = 0,
        target: bytes | None = None,
        xattrs: dict[bytes, bytes] | None = None,
    ) -> Attributes:
        """`times` is (atime, mtime), in nanoseconds."""
        uid, gid = owner
        if self._uid and (uid != self._uid or gid not in self._groups):
            self._tally.omit("an owner or a group that is not yours", path)
            uid, gid = self._uid, gid if gid in self._groups else self._gid
            mode = without_unintended_setid(mode, owner, (uid, gid))
        flat = None
        if xattrs:
            mode, kept = self._acls(path, mode, xattrs)
            flat = self._xattrs(path, xattrs, kept)
        return Attributes(
            mode, uid, gid, 1, size, 0, 0, rdev, *divmod(times[0], NANOSECONDS), *divmod(times[1], NANOSECONDS), 0, 0,
            target, flat,
        )  # fmt: skip

    def _acls(self, path: bytes, mode: int, xattrs: dict[bytes, bytes]) -> tuple[int, dict[bytes, bytes]]:
        """Returns the file's mode, adjusted to its access ACL, and the ACLs that a tree can store."""
        access, default = xattrs.get(acls.ACCESS), xattrs.get(acls.DEFAULT) if stat.S_ISDIR(mode) else None
        if access:
            mode, access = (mode, None) if stat.S_ISLNK(mode) else acls.split(mode, access)
        kept = {}
        for name, value in ((acls.ACCESS, access), (acls.DEFAULT, default)):
            if value and acls.fits_a_mount(value):
                kept[name] = value
            elif value:
                self._tally.omit("an ACL that is too long, or names an unknown user or group", path)
                mode = acls.mode_without(mode, value) if name == acls.ACCESS else mode
        return mode, kept

    def _xattrs(self, path: bytes, xattrs: dict[bytes, bytes], kept: dict[bytes, bytes]) -> list[bytes] | None:
        """Returns the ACLs in `kept`, and as many of the other extended attributes as the limits allow."""
        name_bytes, all_bytes = sum(len(name) + 1 for name in kept), sum(map(len, [*kept, *kept.values()]))
        for name, value in sorted(xattrs.items()):
            if name in acls.NAMES:
                continue
            if not name.startswith(self._namespaces) or name in self._namespaces or b"\0" in name:
                self._tally.omit("an extended attribute that you could not set in a mount", path)
            elif (
                len(name) > limits.MAX_NAME_BYTES
                or len(value) > limits.MAX_XATTR_VALUE_BYTES
                or name_bytes + len(name) + 1 > limits.MAX_XATTR_LIST_BYTES
                or all_bytes + len(name) + len(value) > limits.MAX_XATTR_BYTES
            ):
                self._tally.omit("an extended attribute beyond the limits", path)
            else:
                kept[name] = value
                name_bytes, all_bytes = name_bytes + len(name) + 1, all_bytes + len(name) + len(value)
        return flat_xattrs(sorted(kept.items()))


def without_unintended_setid(mode: int, intended: tuple[int, int], actual: tuple[int, int]) -> int:
    """Clears the setuid or setgid bit of a file whose actual (uid, gid) is not the intended one.

    The program would otherwise run with the rights of the wrong user or group.
    """
    if stat.S_ISDIR(mode):
        return mode
    return mode & ~(stat.S_ISUID * (intended[0] != actual[0]) | stat.S_ISGID * (intended[1] != actual[1]))


def settable_attributes(a: Attributes) -> tuple[object, ...]:
    """The attributes that can be changed on an existing inode, except atime, which changes when a source is read."""
    return a.mode, a.uid, a.gid, a.mtime, a.mtime_ns, a.xattrs or None


def fixed_attributes(a: Attributes) -> tuple[object, ...]:
    """The type, size, symlink target and device number. If any of these differs, an import creates a new inode."""
    return stat.S_IFMT(a.mode), a.size if stat.S_ISREG(a.mode) else 0, a.target, a.rdev


def xattr_pairs(a: Attributes) -> list[tuple[bytes, bytes]]:
    return sorted(a.xattrs_by_name().items()) if a.xattrs else []


def depth_first(path: bytes) -> bytes:
    """A sort key that puts a directory's contents right after the directory."""
    return path.replace(b"/", b"\0")
