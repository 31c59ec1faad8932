"""A job is one command in a sandbox, with all that descends from it."""

import contextlib
import os
import shlex
import stat
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import trio

from pgfs import processes
from pgfs.daemon.sandbox.process_table import SandboxProcess, file_name
from pgfs.daemon.takeover.holder import HolderClient
from pgfs.model import paths
from pgfs.model.sandboxes import CommandSpec, Process
from pgfs.processes import Birth
from pgfs.store import local_files

_OUTPUT = "output "


@dataclass(eq=False)
class Job:
    recipe: CommandSpec
    tag: int
    """The inode number of the job's UTS namespace, which identifies its processes."""
    leader: int | None = None
    """The pid, inside the sandbox, of pgfs's own session leader, which ends with the command."""
    ended: trio.Event = field(default_factory=trio.Event)
    returncode: int = 0
    streams: dict[str, bool] = field(default_factory=dict)
    """CRIU's name for each stream that came from outside, and whether the stream is only standard input."""
    log: Path | None = None
    is_displaced: bool = False
    """It was restored into a network of its own, only because its ports were taken."""
    is_starting: bool = True
    command: SandboxProcess | None = None
    """Its first process."""
    client: Birth | None = None
    """The process that waits for its end."""

    def note_streams(self, descriptors: list[int]) -> None:
        self.streams = {name: not number for number, each in enumerate(descriptors) if (name := outside_name(each))}

    def describe(self, member: SandboxProcess | None) -> Process:
        """Call in a thread. Without `member`, it describes a service that has ended."""
        return describe(self.recipe, self.log, member and (member.pid, member.host_pid, member.started_at))


def describe(recipe: CommandSpec, log: Path | None, running: tuple[int, int, datetime] | None) -> Process:
    """Call in a thread. `running` has a process's pid, its pid on the host, and its start."""
    pid, host_pid, started_at = running or (None, None, None)
    words = (processes.arguments(host_pid) if host_pid else []) or list(map(os.fsdecode, recipe.command))
    title = words[0] if words[1:] and not any(words[1:]) else None  # as Redis sets one, padded with zeros
    return Process(
        pid, host_pid, paths.storable(title or shlex.join(words)), started_at,
        recipe.caller.actor, recipe.caller.step, recipe.caller.step if recipe.is_service else None,
        not recipe.is_offline, paths.storable(str(log)) if log else None,
        recipe.is_sandboxed, tuple(map(paths.spelled, recipe.data)), recipe.ports,
    )  # fmt: skip


class OutputCopier:
    """Copies output from pipes and terminals to log files. The holder keeps them open across a takeover."""

    def __init__(self, holder: HolderClient, directory: Path, nursery: trio.Nursery) -> None:
        self._holder, self.directory, self._nursery = holder, directory, nursery

    def resume(self) -> None:
        """Goes on with the copying that the last daemon left."""
        for name, descriptor in self._holder.inherited.items():
            if name.startswith(_OUTPUT):
                self._nursery.start_soon(self._copy, os.dup(descriptor), name)

    def log_of(self, recipe: CommandSpec) -> Path:
        self.directory.mkdir(exist_ok=True)
        return self.directory / f"{recipe.caller.step}.log"

    def add(self, descriptor: int, log: Path) -> None:
        """Closes the descriptor when its output ends."""
        self._holder.keep(name := f"{_OUTPUT}{os.urandom(8).hex()} {log.name}", descriptor)
        self._nursery.start_soon(self._copy, descriptor, name)

    async def _copy(self, descriptor: int, name: str) -> None:
        await _drain(descriptor, self.directory / name.rpartition(" ")[2])
        self._holder.drop(name)


async def _drain(descriptor: int, log: Path) -> None:
    """Copies until the other end is closed, and then closes the descriptor."""
    try:
        os.set_blocking(descriptor, False)
        while True:
            await trio.lowlevel.wait_readable(descriptor)
            try:
                if not (data := os.read(descriptor, 1 << 16)):
                    return
            except BlockingIOError:
                continue
            except OSError:
                return
            with contextlib.suppress(OSError), log.open("ab") as file:  # a full disk must not stop the program
                file.write(data)
            local_files.rotate_log(log)
    finally:
        os.close(descriptor)


def outside_name(descriptor: int) -> str | None:
    """CRIU's name for a stream that leads out of the sandbox. None for a device that is not a terminal."""
    found = os.fstat(descriptor)
    if stat.S_ISCHR(found.st_mode):
        return f"tty[{found.st_rdev:x}:{found.st_dev:x}]" if os.isatty(descriptor) else None
    if (link := os.readlink(f"/proc/self/fd/{descriptor}")).startswith(("pipe:", "socket:")):
        return link
    return file_name(os.getpid(), descriptor)
