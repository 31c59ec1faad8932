"""The processes of a sandbox, as the host's /proc shows them. Call these in a thread: a read may wait for the mount."""

import contextlib
import os
import signal
import time
from collections.abc import Container, Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from pgfs import processes

_PATIENCE_SECONDS, _PARENTS_SECONDS, _AGAIN_SECONDS = 3, 0.05, 0.5


class SandboxProcess(NamedTuple):
    host_pid: int
    parent: int
    pid: int
    """Inside the sandbox."""
    tag: int | None
    """The tag of its job."""
    ticks: int
    state: bytes

    @property
    def started_at(self) -> datetime:
        return started_at(self.ticks)

    def signal(self, number: int) -> None:
        processes.send_signal((self.ticks, self.host_pid), number)


def started_at(ticks: int) -> datetime:
    """Up to a clock tick early."""
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / processes.TICKS_PER_SECOND
    return datetime.fromtimestamp(time.time() - age, UTC)


def of(keeper: int) -> list[SandboxProcess]:
    """The keeper's living descendants, parents first."""
    found, waiting = [], [keeper]
    for parent in waiting:  # it grows as it is read
        for pid in processes.children(parent):
            if member := _member(pid, parent):
                found += [member] * (member.state != b"Z" or _threads(pid) > 1)
                waiting.append(pid)
    return found


def freeze(keeper: int, leaders: set[int], waiting: Container[int]) -> list[SandboxProcess]:
    """Stops all processes but the leaders, and returns those that were running.

    Parents go first, or a shell would report that its job was stopped. Those in `waiting` are blocked on a file in
    .pgfs, perhaps for this very work. They get the signal, but can stop only once they are answered.
    """
    stopped: dict[int, SandboxProcess] = {}
    sent: dict[int, float] = {}
    began = time.monotonic()
    while time.monotonic() < began + _PATIENCE_SECONDS:
        running = {each.host_pid: each for each in of(keeper) if each.state not in b"TtZ" and each.pid not in leaders}
        running = {pid: each for pid, each in running.items() if not (pid in waiting and pid in stopped)}
        if not running:
            break
        for member in running.values():
            now = time.monotonic()
            # A second signal would stay pending, and CRIU fails on that.
            is_due = now > sent.get(member.host_pid, 0) + _AGAIN_SECONDS
            if is_due and (member.parent not in running or now > began + _PARENTS_SECONDS):
                sent[member.host_pid] = now
                stopped.setdefault(member.host_pid, member).signal(signal.SIGSTOP)
        time.sleep(0.0005)
    return list(stopped.values())


def thaw(frozen: list[SandboxProcess]) -> None:
    for member in reversed(frozen):
        member.signal(signal.SIGCONT)


def kill(keeper: int, doomed: Iterable[SandboxProcess]) -> None:
    """Returns when the processes are gone, or after a timeout."""
    births = set()
    for member in doomed:
        member.signal(signal.SIGKILL)
        births.add((member.host_pid, member.ticks))
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while births & {(each.host_pid, each.ticks) for each in of(keeper)} and time.monotonic() < deadline:
        time.sleep(0.001)


def descriptor_targets(member: SandboxProcess) -> set[str]:
    """What the process's descriptors link to, such as pipe:[1234]."""
    found = set()
    with contextlib.suppress(OSError):
        for name in os.listdir(directory := f"/proc/{member.host_pid}/fd"):
            with contextlib.suppress(OSError):
                found.add(os.readlink(f"{directory}/{name}"))
    return found


def open_files(found: Iterable[SandboxProcess], names: Container[str]) -> dict[str, tuple[int, int]]:
    """The size and mode of each named file that one of the processes has open."""
    files = {}
    for member in found:
        with contextlib.suppress(OSError):
            for descriptor in os.listdir(f"/proc/{member.host_pid}/fd"):
                if (name := file_name(member.host_pid, int(descriptor))) in names:
                    status = os.stat(f"/proc/{member.host_pid}/fd/{descriptor}")
                    files[name] = status.st_size, status.st_mode & 0o777
    return files


def file_name(pid: int, descriptor: int) -> str:
    """CRIU's name for an open file."""
    lines = (processes.read(pid, f"fdinfo/{descriptor}") or b"").splitlines()
    fields = dict(line.partition(b":")[::2] for line in lines)
    return f"file[{int(fields.get(b'mnt_id', 0)):x}:{int(fields.get(b'ino', 0)):x}]"


def last_thread(found: Iterable[SandboxProcess]) -> int:
    """The highest thread id, inside the sandbox, of any of the processes."""
    numbers = [0]
    for member in found:
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{member.host_pid}/task"):
                numbers.append(_inner_pid(processes.read(member.host_pid, f"task/{thread}/status") or b"\nNSpid: 0"))
    return max(numbers)


def listening_ports(pid: int | str) -> dict[str, int]:
    """The listening ports in the process's network namespace, by the socket's name, such as socket:[1234]."""
    found: dict[str, int] = {}
    for table, state in (("tcp", "0A"), ("tcp6", "0A"), ("udp", "07"), ("udp6", "07")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/net/{table}") as file:
            rows = (line.split() for line in file)
            found |= {f"socket:[{row[9]}]": int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == state}
    return found


def _threads(pid: int) -> int:
    with contextlib.suppress(OSError):
        return len(os.listdir(f"/proc/{pid}/task"))
    return 0


def _member(pid: int, parent: int) -> SandboxProcess | None:
    stat, status = processes.read(pid, "stat"), processes.read(pid, "status")
    if not (stat and status):
        return None
    fields = stat.rpartition(b") ")[2].split(None, 20)
    return SandboxProcess(pid, parent, _inner_pid(status), processes.job_tag(pid), int(fields[19]), fields[0])


def _inner_pid(status: bytes) -> int:
    return int(status.partition(b"\nNSpid:")[2].partition(b"\n")[0].split()[-1])
