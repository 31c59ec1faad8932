"""Finds the other processes that use a directory, by reading /proc. It sees only those that this user may inspect."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from pgfs import chdir, processes
from pgfs.model import paths
from pgfs.model.programs import Holder
from pgfs.util.text import listed

Use = Literal["inside", "reading", "writing"]
"""A process is "inside" a directory if its working directory is in there."""

_MOST_NAMED = 5


class DirectoryUser(NamedTuple):
    """One use of the directory by a process: its working directory, an open file or a mapped file."""

    holder: Holder
    use: Use
    is_caller: bool
    """Whether the process is an ancestor of this one, such as the user's shell, or is in the same pipeline."""


def of(directory: Path) -> list[DirectoryUser]:
    """Lists all uses of the directory. It touches no file in there, so a dead mount cannot make it hang."""
    top, found = os.fspath(directory), []
    ancestors = {process.pid for process in processes.lineage(os.getpid())}
    for pid in _other_pids():
        with contextlib.suppress(OSError):
            for target, use in _uses(pid):
                if target == top or target.startswith(top + "/"):
                    found.append(_user(pid, target, use, ancestors))
    return found


def left_behind(directory: Path) -> list[Holder]:
    """The processes that go on using a directory after it has been moved: those inside it, or writing to it."""
    return list({o.holder.pid: o.holder for o in of(directory) if o.use != "reading"}.values())


def is_running(arguments: list[str]) -> bool:
    """Whether another process has a command line that ends with these arguments."""
    return any(processes.arguments(pid)[1:][-len(arguments) :] == arguments for pid in _other_pids())


def named(users: list[DirectoryUser]) -> str:
    """Lists the processes for a message, as in "vim (pid 123)"."""
    names = list(dict.fromkeys(f"{o.holder.process} (pid {o.holder.pid})" for o in users))
    return listed(names, _MOST_NAMED)


def _other_pids() -> list[int]:
    return [pid for pid in processes.pids() if pid != os.getpid()]


def _uses(pid: int) -> Iterator[tuple[str, Use]]:
    yield os.readlink(f"/proc/{pid}/cwd"), "inside"
    for number in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            link = f"/proc/{pid}/fd/{number}"
            yield os.readlink(link), "writing" if os.lstat(link).st_mode & stat.S_IWUSR else "reading"
    for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines():
        if len(fields := line.split(maxsplit=5)) == 6:
            yield os.fsdecode(fields[5]), "writing" if fields[1][1::2] == b"ws" else "reading"


def _user(pid: int, target: str, use: Use, ancestors: set[int]) -> DirectoryUser:
    info = _find(pid)
    process = paths.as_text(info.name)
    if process.endswith("MainThread"):  # what Node.js 24 calls itself
        with contextlib.suppress(OSError):
            process = paths.as_text(os.path.basename(os.readlink(b"/proc/%d/exe" % pid)))
    # A shell with job control gives each pipeline its own process group. Without job control, this process shares
    # its parent's group with everything else that the parent has started, so the group proves nothing.
    is_caller = pid in ancestors or info.group == os.getpgrp() != _find(os.getppid() or os.getpid()).group
    holder = Holder(pid, process, paths.from_disk(target))
    # Writes to a deleted file are lost in any case, so they need not stop an init or an eject.
    is_deleted = use == "writing" and target.endswith(" (deleted)")
    return DirectoryUser(holder, "reading" if is_deleted else use, is_caller)


def _find(pid: int) -> processes.ProcessInfo:
    if not (process := processes.find(pid)):
        raise ProcessLookupError(pid)
    return process


@contextlib.contextmanager
def outside_of(directory: Path) -> Iterator[None]:
    """Moves this process out of the directory during the block, so that the directory can be replaced.

    Afterwards it returns to the same path, which then leads into the replacement.
    """
    current = Path(chdir.current_directory())
    if is_inside := current.is_relative_to(directory):
        chdir.leave_directory()
    try:
        yield
    finally:
        if is_inside:
            with contextlib.suppress(OSError):
                os.chdir(current)
