"""The other processes that use a directory, as far as this user may see them."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from pgfs import chdir, config, processes
from pgfs.model import paths
from pgfs.model.reports import Holder
from pgfs.model.text import listed

Use = Literal["inside", "reading", "writing"]

_MOST_NAMED = 5


class DirectoryUser(NamedTuple):
    holder: Holder
    use: Use
    is_caller: bool
    """It started this process, or is in the same pipeline."""


def of(directory: Path) -> list[DirectoryUser]:
    """This looks at no file in the directory, so a dead mount does no harm."""
    top, found = os.fspath(directory), []
    ancestors = {process.pid for process in processes.lineage(os.getpid())}
    for pid in _others():
        with contextlib.suppress(OSError):
            for target, use in _uses(pid):
                if target == top or target.startswith(top + "/"):
                    found.append(_occupant(pid, target, use, ancestors))
    return found


def left_behind(directory: Path) -> list[Holder]:
    """One for each process that is inside, or writes there."""
    return list({o.holder.pid: o.holder for o in of(directory) if o.use != "reading"}.values())


def is_running(arguments: list[str]) -> bool:
    """Whether a process was started with these, whatever its program is called."""
    return any(processes.arguments(pid)[1:][-len(arguments) :] == arguments for pid in _others())


def named(occupants: list[DirectoryUser]) -> str:
    names = list(dict.fromkeys(f"{o.holder.process} (pid {o.holder.pid})" for o in occupants))
    return listed(names, _MOST_NAMED)


def _others() -> list[int]:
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


def _occupant(pid: int, target: str, use: Use, ancestors: set[int]) -> DirectoryUser:
    info = _find(pid)
    process = paths.as_text(info.name)
    if process.endswith("MainThread"):  # what Node.js 24 calls itself
        with contextlib.suppress(OSError):
            process = paths.as_text(os.path.basename(os.readlink(b"/proc/%d/exe" % pid)))
    # Without job control, the group is that of whatever else the caller has started.
    is_caller = pid in ancestors or info.group == os.getpgrp() != _find(os.getppid() or os.getpid()).group
    is_lost_anyway = use == "writing" and target.endswith(" (deleted)")
    holder = Holder(pid, process, paths.from_disk(target))
    return DirectoryUser(holder, "reading" if is_lost_anyway else use, is_caller)


def _find(pid: int) -> processes.ProcessInfo:
    if not (process := processes.find(pid)):
        raise ProcessLookupError(pid)
    return process


@contextlib.contextmanager
def outside_of(directory: Path) -> Iterator[None]:
    """If this process is inside, it leaves, and afterwards enters whatever has its path then."""
    current = Path(config.current_directory())
    if is_inside := current.is_relative_to(directory):
        chdir.leave_directory()
    try:
        yield
    finally:
        if is_inside:
            with contextlib.suppress(OSError):
                os.chdir(current)
