"""Finds in /proc which processes open, map, lock or watch the files of one filesystem.

Call these in a thread, since they may be slow. They never touch the filesystem itself.
"""

import contextlib
import os
from collections.abc import Collection, Iterator
from typing import NamedTuple

from pgfs import processes

_KERNEL_MINOR_BITS = 20


class Use(NamedTuple):
    pid: int
    node: int
    writes: bool
    end: int = 0
    """For a mapping, the offset in the file at which it ends."""


def locked(device: int) -> set[int]:
    """The nodes that some process holds a lock on, of any kind. The kernel's file leases do not count."""
    prefix = b"%02x:%02x:" % (os.major(device), os.minor(device))
    with open("/proc/locks", "rb") as file:
        rows = [line.split() for line in file]
    return {
        int(row[5].removeprefix(prefix))
        for row in rows
        if row[1] in (b"POSIX", b"FLOCK", b"OFDLCK") and row[5].startswith(prefix)
    }


def mappings(device: int, nodes: Collection[int]) -> list[Use]:
    return [use for pid in processes.pids() for use in _mappings(pid, device, nodes)]


def uses(device: int, nodes: Collection[int]) -> list[Use]:
    """The open descriptors and the mappings of these nodes, in the processes that this one may inspect."""
    return [use for pid in processes.pids() for use in (*_openings(pid, device, nodes), *_mappings(pid, device, nodes))]


def may_inspect(pid: int) -> bool:
    """False for another user's process, or a privileged one. True for one that has ended, since it hides nothing."""
    try:
        os.close(os.open(f"/proc/{pid}/maps", os.O_RDONLY))
    except OSError as error:
        return not isinstance(error, PermissionError)
    return True


def watches(device: int) -> list[set[int]]:
    """For each inotify or fanotify instance, the nodes that it watches."""
    ours, found = b"sdev:%x" % (os.major(device) << _KERNEL_MINOR_BITS | os.minor(device)), []
    for pid in processes.pids():
        for info in _infos(pid, ("anon_inode:inotify", "anon_inode:[fanotify]")):
            rows = (fields for line in info.splitlines() if ours in line and ours in (fields := line.split()))
            found.append({int(field[4:], 16) for fields in rows for field in fields if field.startswith(b"ino:")})
    return found


def has_threads(birth: processes.Birth) -> bool:
    """A process shows as dead once its first thread has ended, but its files stay open until the last has."""
    process = processes.find(birth[1])
    if not process or process.birth != birth:
        return False
    return not process.is_dead or b"\nThreads:\t1\n" not in (
        processes.read(process.pid, "status") or b"\nThreads:\t1\n"
    )


def _infos(pid: int, prefixes: tuple[str, ...]) -> Iterator[bytes]:
    """The fdinfo of the descriptors whose link starts with a prefix. Unlike stat, this never calls the filesystem."""
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/fd/{name}").startswith(prefixes):
                    yield processes.read(pid, f"fdinfo/{name}") or b""


def _openings(pid: int, device: int, nodes: Collection[int]) -> Iterator[Use]:
    for info in _infos(pid, ("/",)):
        fields = dict(line.partition(b":")[::2] for line in info.splitlines())
        node, flags = int(fields.get(b"ino", 0)), int(fields.get(b"flags", b"0"), 8)
        if node in nodes and not flags & os.O_PATH and _is_mount_of(pid, int(fields[b"mnt_id"]), device):
            yield Use(pid, node, flags & os.O_ACCMODE != os.O_RDONLY)


def _is_mount_of(pid: int, mount: int, device: int) -> bool:
    wanted = [b"%d" % mount, b"%d:%d" % (os.major(device), os.minor(device))]
    return any(line.split()[:3:2] == wanted for line in (processes.read(pid, "mountinfo") or b"").splitlines())


def _mappings(pid: int, device: int, nodes: Collection[int]) -> Iterator[Use]:
    ours = b"%02x:%02x" % (os.major(device), os.minor(device))
    if ours in (maps := processes.read(pid, "maps") or b""):
        for addresses, access, offset, where, node, *_ in (line.split() for line in maps.split(b"\n") if ours in line):
            if where == ours and int(node) in nodes:
                first, last = (int(address, 16) for address in addresses.split(b"-"))
                yield Use(pid, int(node), access[1::2] == b"ws", int(offset, 16) + last - first)
