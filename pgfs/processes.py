"""Reads facts about processes from /proc.

Reading a process's environment or arguments can block while that process waits for a mount, so a daemon must read those
in a thread.
"""

import _signal  # type: ignore[import-not-found]  # hooks import this module, and `signal` is slow to import
import os
import time
from contextlib import suppress
from typing import NamedTuple

_DEEPEST = 128
_RIGHTS = (b"Uid:", b"Gid:", b"Groups:", b"Cap", b"NoNewPrivs:", b"Seccomp")
_CAP_FSETID = 1 << 4
TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")

Birth = tuple[int, int]
"""(start time in clock ticks, pid). Unlike a pid it is never reused, and it sorts processes by their start."""


class ProcessInfo(NamedTuple):
    pid: int
    parent: int
    group: int
    session: int
    birth: Birth
    name: bytes
    is_dead: bool


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def find(pid: int) -> ProcessInfo | None:
    if not (stat := read(pid, "stat")):
        return None
    name, _, rest = stat.partition(b"(")[2].rpartition(b") ")
    fields = rest.split(None, 20)
    parent, group, session = map(int, fields[1:4])
    return ProcessInfo(pid, parent, group, session, (int(fields[19]), pid), name, fields[0] == b"Z")


def birth_of(pid: int) -> Birth | None:
    return process.birth if (process := find(pid)) else None


def pid_of(thread: int) -> int | None:
    status = read(thread, "status")
    return int(status.partition(b"\nTgid:")[2].split(None, 1)[0]) if status else None


def groups(thread: int) -> list[int]:
    """The thread's supplementary groups."""
    return list(map(int, (read(thread, "status") or b"").partition(b"\nGroups:")[2].partition(b"\n")[0].split()))


def umask(pid: int | str = "self") -> int:
    """Unlike os.umask(), this does not briefly change it for every thread."""
    return int((read(pid, "status") or b"").partition(b"\nUmask:")[2].split()[0], 8)


def has_same_rights(pid: int) -> bool:
    """Whether a process sees the same files as this one, and has the same user, privileges and restrictions."""
    with suppress(OSError):
        return _rights(pid) == _rights("self")
    return False


def has_same_limits(pid: int) -> bool:
    """Whether a process has the same control groups and resource limits as this one."""
    return all(read(pid, name) == read("self", name) for name in ("cgroup", "limits", "oom_score_adj"))


def _rights(pid: int | str) -> list[object]:
    status = [line for line in (read(pid, "status") or b"").splitlines() if line.startswith(_RIGHTS)]
    links = ["root", *(f"ns/{name}" for name in os.listdir("/proc/self/ns"))]
    places = [os.readlink(f"/proc/{pid}/{link}") for link in links]
    return [status, places, read(pid, "attr/current")]


def lacks_fsetid(thread: int) -> bool:
    """Whether the thread is known to lack CAP_FSETID, which keeps a file's setuid bit through a change."""
    effective = (read(thread, "status") or b"").partition(b"\nCapEff:")[2].partition(b"\n")[0]
    return bool(effective) and not int(effective, 16) & _CAP_FSETID


def lineage(pid: int) -> list[ProcessInfo]:
    """The process, its parent, and so on."""
    found: list[ProcessInfo] = []
    while pid and len(found) < _DEEPEST and (process := find(pid)):
        found.append(process)
        pid = process.parent
    return found


def children(pid: int) -> list[int]:
    with suppress(OSError):
        threads = os.listdir(f"/proc/{pid}/task")
        return [int(child) for tid in threads for child in (read(pid, f"task/{tid}/children") or b"").split()]
    return []


def descendants(birth: Birth) -> list[Birth]:
    """Parents first."""
    found = [birth] * is_alive(birth)
    for _, parent in found:  # it grows as it is read
        found += filter(None, map(birth_of, children(parent)))
    return found[1:]


def send_signal(birth: Birth, number: int) -> None:
    """Never signals a later process with the same pid."""
    with suppress(OSError):
        handle = os.pidfd_open(birth[1])
        try:
            if birth_of(birth[1]) == birth:
                _signal.pidfd_send_signal(handle, number)
        finally:
            os.close(handle)


def was_started_by(lineage: list[ProcessInfo], birth: Birth) -> bool:
    """A process that was left in the background has lost its ancestors, so its process group counts too."""
    with suppress(OSError):
        is_descendant = any(process.birth == birth for process in lineage)
        return is_descendant or (lineage[0].birth > birth and os.getpgid(lineage[0].pid) == os.getpgid(birth[1]))
    return False


def is_alive(birth: Birth) -> bool:
    process = find(birth[1])
    return process is not None and process.birth == birth and not process.is_dead


def present() -> Birth:
    """A Birth later than that of every existing process, and earlier than that of the next one."""
    with open("/proc/loadavg", "rb", buffering=0) as file:
        last_pid = int(file.read().split()[-1])
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) * TICKS_PER_SECOND // 1_000_000_000, last_pid


def environment(pid: int) -> dict[str, str] | None:
    """The environment that the process was started with, or None if that cannot be read."""
    if (raw := read(pid, "environ")) is None:
        return None
    return dict(entry.partition("=")[::2] for entry in reversed(os.fsdecode(raw).split("\0")) if entry)


def job_tag(pid: int) -> int | None:
    """The id of the process's UTS namespace, by which a sandbox tells its jobs apart."""
    with suppress(OSError):
        return os.stat(f"/proc/{pid}/ns/uts").st_ino
    return None


def arguments(pid: int) -> list[str]:
    return os.fsdecode(read(pid, "cmdline") or b"").split("\0")[:-1]


def read(pid: int | str, name: str) -> bytes | None:
    with suppress(OSError), open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.readall()
    return None
