"""Shows all the host's mounts as one read-only filesystem, for the lowest layer of the overlay.

overlayfs does not cross mount points, and cannot copy up a file whose owner has no id in its user namespace. So a plain
user sees all files as their own here. fuse-overlayfs and bindfs can do that too, but they pass on the O_NOATIME with
which overlayfs opens its owner's files, and the host refuses that flag.
"""

import errno
import hashlib
import os
import stat

Entry = tuple[os.stat_result, int, tuple[int, int]]
"""A file's status, with the inode number and the owner to show for it."""

KIND = "fuse.host-of-pgfs"

_ROOT = 1
_CLOSED_KINDS = (b"fuse.pgfs", b"fuse.scratch-of-pgfs", KIND.encode(), b"proc")
_DEVICE_SHIFT = 48


class _Node:
    """A file that the kernel has looked up. A closed one cannot be read: it is a secret, or a pgfs mount, or /proc."""

    def __init__(self, key: tuple[bytes, int], status: os.stat_result, is_closed: bool) -> None:
        self.key, self.path, self.status, self.is_closed = key, key[0], status, is_closed
        self.lookups = 0


class HostFilesystem:
    def __init__(self, secrets: list[str]) -> None:
        """Secrets are recognised by their inodes, since a bind mount gives them a second path."""
        self._mounts = os.open("/proc/self/mountinfo", os.O_RDONLY)
        self._secrets = {(found.st_dev, found.st_ino) for found in map(os.lstat, filter(os.path.lexists, secrets))}
        self._owner = None if os.geteuid() == 0 else (os.geteuid(), os.getegid())
        top = os.stat("/")
        self._nodes = {_ROOT: _Node((b"", 0), top, is_closed=False)}
        self._devices = {top.st_dev: 0}

    def look_up(self, parent: int, name: bytes) -> tuple[int, Entry]:
        if (directory := self._nodes[parent]).is_closed:
            raise OSError(errno.ENOENT, "closed")
        found = os.lstat(path := directory.path + b"/" + name)
        key = _key(path, found)
        if (number := _number(key)) not in self._nodes:
            self._nodes[number] = _Node(key, found, is_closed=False)
        node = self._nodes[number]
        node.status, node.lookups = found, node.lookups + 1
        is_mount = found.st_dev != directory.status.st_dev
        node.is_closed = (found.st_dev, found.st_ino) in self._secrets or (is_mount and self._is_closed(found.st_dev))
        return number, self._entry(found)

    def forget(self, number: int, lookups: int) -> None:
        node = self._nodes[number]
        node.lookups -= lookups
        if not node.lookups:
            del self._nodes[number]

    def attributes(self, number: int) -> Entry:
        """A file that the host has replaced keeps its old attributes, for the programs that have it open."""
        node = self._nodes[number]
        try:
            if _key(node.path, found := os.lstat(node.path or b"/")) == node.key:
                node.status = found
        except (FileNotFoundError, NotADirectoryError):
            pass
        return self._entry(node.status)

    def target(self, number: int) -> bytes:
        return os.readlink(self._nodes[number].path)

    def open(self, number: int) -> int:
        if (node := self._nodes[number]).is_closed:
            raise OSError(errno.EACCES, "closed")
        descriptor = os.open(node.path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        if _key(node.path, os.fstat(descriptor)) != node.key:
            os.close(descriptor)
            raise OSError(errno.ESTALE, "replaced")  # on which the kernel looks it up again
        return descriptor

    def listing(self, number: int) -> list[tuple[bytes, int, int]]:
        """Names, inode numbers and file types."""
        node = self._nodes[number]
        device, own = node.status.st_dev, self._inode(node.status.st_dev, node.status.st_ino)
        found = [(b".", own, stat.S_IFDIR), (b"..", own, stat.S_IFDIR)]
        if not node.is_closed:
            with os.scandir(node.path or b"/") as entries:
                found += [(entry.name, self._inode(device, entry.inode()), _type_of(entry)) for entry in entries]
        return found

    def _entry(self, found: os.stat_result) -> Entry:
        return found, self._inode(found.st_dev, found.st_ino), self._owner or (found.st_uid, found.st_gid)

    def _inode(self, device: int, inode: int) -> int:
        return inode ^ (self._devices.setdefault(device, len(self._devices)) << _DEVICE_SHIFT)

    def _is_closed(self, device: int) -> bool:
        """Reads the mount table each time, so that a workspace that is mounted later is hidden too."""
        wanted = b"%d:%d" % (os.major(device), os.minor(device))
        os.lseek(self._mounts, 0, os.SEEK_SET)
        with open(self._mounts, "rb", closefd=False) as table:
            kinds = [line.partition(b" - ")[2].split()[0] for line in table if line.split()[2] == wanted]
        return any(kind in _CLOSED_KINDS for kind in kinds)


def _key(path: bytes, found: os.stat_result) -> tuple[bytes, int]:
    """Identifies a node. A directory keeps its node when the host replaces it, or the kernel would drop the mounts
    below it.
    """
    return path, 0 if stat.S_ISDIR(found.st_mode) else found.st_ino << 4 | stat.S_IFMT(found.st_mode) >> 12


def _number(key: tuple[bytes, int]) -> int:
    """The same in each sandbox: overlayfs stores it with a changed file, and later takes it for that file's origin."""
    return int.from_bytes(hashlib.blake2b(b"%s %d" % key, digest_size=8).digest())


def _type_of(entry: "os.DirEntry[bytes]") -> int:
    if entry.is_symlink():
        return stat.S_IFLNK
    return stat.S_IFDIR if entry.is_dir() else stat.S_IFREG if entry.is_file() else 0
