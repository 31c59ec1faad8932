"""The kernel's table of mounts. Reading it touches no mount, which might be dead or stuck."""

import contextlib
import errno
import os
import re
from pathlib import Path
from typing import NamedTuple

from pgfs import processes
from pgfs.daemon.registry import source_prefix
from pgfs.errors import PgfsError
from pgfs.util.text import listed


class Mounted(NamedTuple):
    path: Path
    root: str
    """The directory of the filesystem that shows at `path`. It is / except for a bind mount."""
    device: str
    kind: str
    source: str
    number: int
    parent: int

    @property
    def device_number(self) -> int:
        return os.makedev(*map(int, self.device.split(":")))

    @property
    def key(self) -> str | None:
        """Its key in the registry, or None if it is not a pgfs mount.

        The key of another PGFS_HOME's mount is not found there.
        """
        return self.source.removeprefix(source_prefix()) if self.kind == "fuse.pgfs" else None


def table(pid: int | str = "self") -> list[Mounted]:
    mounts = []
    for line in Path(f"/proc/{pid}/mountinfo").read_bytes().split(b"\n")[:-1]:
        own, _, shared = line.partition(b" - ")
        (number, parent, device, root, path, *_), (kind, source, *_) = own.split(b" "), shared.split(b" ")
        described = map(_unescape, (root, device, kind, source))
        mounts.append(Mounted._make((Path(_unescape(path)), *described, int(number), int(parent))))
    return mounts


def uppermost() -> list[Mounted]:
    """The mounts that no other mount at the same path covers, newest first.

    The newest need not be on top: a mount that propagates from another namespace goes beneath the existing one.
    """
    mounts = table()
    covered = {(mounted.parent, mounted.path) for mounted in mounts if mounted.parent != mounted.number}
    return [mounted for mounted in reversed(mounts) if (mounted.number, mounted.path) not in covered]


def at(path: Path) -> Mounted | None:
    return next((mounted for mounted in uppermost() if mounted.path == path), None)


def containing(path: Path) -> Mounted | None:
    """The innermost pgfs mount that the path is in."""
    around = [mounted for mounted in uppermost() if mounted.key and path.is_relative_to(mounted.path)]
    return max(around, key=lambda mounted: len(mounted.path.parts), default=None)


def inside(path: Path) -> list[bytes]:
    """The mount points of other filesystems inside the mount at `path`, as paths from its root."""
    mounts = table()
    own = {mounted.number for mounted in mounts if mounted.path == path}
    return [os.fsencode(m.path)[len(os.fsencode(path)) :] for m in mounts if m.parent in own and m.path != path]


def unmount(path: Path, lazily: bool = False) -> None:
    import shutil  # every command needs this module, and few need these
    import subprocess

    from pgfs.daemon import apparmor
    from pgfs.sandbox import syscalls

    mounted = at(path)
    program = shutil.which("fusermount3") or "fusermount3"
    command = [program, "-u", *["-z"] * lazily, "--", str(path)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env={"LC_ALL": "C"}, cwd="/")
    if not (done.returncode and mounted):
        return None
    reason = done.stderr.strip().partition(": ")[2]
    if os.geteuid() == 0 and "Permission denied" in reason:  # AppArmor confines fusermount3 even for root
        try:
            return syscalls.unmount(str(path), lazily)
        except OSError as error:
            reason = os.strerror(error.errno or errno.EIO)
    if "busy" in reason:
        raise PgfsError(
            f"{path} is in use{_users(path)}.",
            "leave the directory and end those processes, or cut them off with pgfs unmount --force",
        )
    with apparmor.explaining(path):
        raise PgfsError(f"Cannot unmount {path}: {reason}.", "pgfs doctor")


def is_dead(path: Path) -> bool:
    """Whether the mount has lost its daemon. Unlike the rest of this module, this touches the mount."""
    try:
        os.statvfs(path)
    except OSError as error:
        return error.errno == errno.ENOTCONN
    return False


def clear_stale(mounted: Mounted) -> None:
    """Removes the mount of a daemon that has died, and fails the calls that hang in it."""
    with contextlib.suppress(OSError):
        Path(f"/sys/fs/fuse/connections/{mounted.device.partition(':')[2]}/abort").write_text("1")
    unmount(mounted.path, lazily=True)


def _users(path: Path) -> str:
    users = []
    for pid in processes.pids():
        with contextlib.suppress(OSError):
            links = [f"/proc/{pid}/cwd", f"/proc/{pid}/exe", *(e.path for e in os.scandir(f"/proc/{pid}/fd"))]
            if any(_leads_into(link, path) for link in links):
                users.append(f"{Path(f'/proc/{pid}/comm').read_text(errors='replace').strip()} (pid {pid})")
    return f" by {listed(users, 5)}" if users else ""


def _leads_into(link: str, path: Path) -> bool:
    try:
        return Path(os.readlink(link)).is_relative_to(path)
    except OSError:
        return False


def _unescape(field: bytes) -> str:
    if b"\\" in field:
        field = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field)
    return os.fsdecode(field)
