"""The other processes that use a directory, as far as this user may see them."""

import contextlib
import os
import stat
from pathlib import Path
from typing import Literal, NamedTuple

from pgfs.model import paths
from pgfs.model.reports import Holder

_MOST_NAMED = 5


class Occupant(NamedTuple):
    holder: Holder
    use: Literal["inside", "reading", "writing"]
    is_caller: bool
    """It started this process, or is in the same pipeline."""


def of(directory: Path) -> list[Occupant]:
    """This looks at no file in the directory, so a dead mount does no harm."""
    top, found, ancestors = os.fspath(directory), [], {os.getpid()}
    with contextlib.suppress(OSError):
        pid = os.getppid()
        while pid:
            ancestors.add(pid)
            pid = _status(pid)[1]
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            for link in (
                () if pid == os.getpid() else ("cwd", "exe", *(f"fd/{n}" for n in os.listdir(f"/proc/{pid}/fd")))
            ):
                with contextlib.suppress(OSError):
                    if (target := os.readlink(f"/proc/{pid}/{link}")) == top or target.startswith(top + "/"):
                        found.append(_occupant(pid, link, target, ancestors))
    return found


def inside(directory: Path) -> list[Holder]:
    return [occupant.holder for occupant in of(directory) if occupant.use == "inside"]


def named(occupants: list[Occupant]) -> str:
    names = list(dict.fromkeys(f"{o.holder.process} (pid {o.holder.pid})" for o in occupants))
    return ", ".join(names[:_MOST_NAMED]) + " and others" * (len(names) > _MOST_NAMED)


def _occupant(pid: int, link: str, target: str, ancestors: set[int]) -> Occupant:
    process, _, group = _status(pid)
    # Without job control, the group is that of whatever else the caller has started.
    is_caller = pid in ancestors or group == os.getpgrp() != _status(os.getppid() or os.getpid())[2]
    holder = Holder(pid, process, paths.as_text(os.fsencode(target)))
    if link == "cwd":
        return Occupant(holder, "inside", is_caller)
    is_writing = link != "exe" and os.lstat(f"/proc/{pid}/{link}").st_mode & stat.S_IWUSR
    return Occupant(holder, "writing" if is_writing and not target.endswith(" (deleted)") else "reading", is_caller)


def _status(pid: int) -> tuple[str, int, int]:
    """Its name, its parent and its group."""
    name, _, rest = Path(f"/proc/{pid}/stat").read_bytes().partition(b" (")[2].rpartition(b") ")
    return paths.as_text(name), int(rest.split()[1]), int(rest.split()[2])
