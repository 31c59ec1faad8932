"""Starts a command on a branch that it sees at the original's path."""

import contextlib
import errno
import os
import socket
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from shlex import quote
from typing import IO, Any, NamedTuple

from pgfs import sandbox
from pgfs.api.arguments import require_words
from pgfs.api.discovery import Location, tree_path
from pgfs.api.handle import WorkspaceHandle, find, writing_daemon
from pgfs.api.mounts import private_mounts
from pgfs.daemon import mount_table, registry
from pgfs.daemon.control.client import Daemon
from pgfs.errors import CommandNotExecutableError, CommandNotFoundError, PgfsError
from pgfs.model import names, paths
from pgfs.model.branches import Branch

Stream = int | IO[Any] | None


class Sandboxing(NamedTuple):
    network: bool = True
    is_service: bool = False
    credentials: tuple[str, ...] = ()


class Stage(NamedTuple):
    """Where a command can start, and what it will see."""

    branch: Branch
    directory: Path
    binds: list[tuple[Path, Path]]
    """What shows, and where."""
    environment: dict[str, str]
    daemon: Daemon | None = None
    """None where it shows the past."""
    place: str = "/"
    """The directory, from the tree's root."""
    places: Mapping[Path, str] = {}
    """Wherever the branch is to show, and which part of it."""
    sandbox: Sandboxing | None = None

    def moved_to(self, place: str) -> "Stage":
        way = os.path.relpath(paths.as_bytes(place), paths.as_bytes(self.place))
        directory = os.path.normpath(self.directory / os.fsdecode(way))
        return self._replace(directory=Path(directory), place=place, environment=self.environment | {"PWD": directory})

    def start(
        self,
        command: Sequence[str],
        stdin: Stream = None,
        stdout: Stream = None,
        stderr: Stream = None,
        prepare: Callable[[int], None] = lambda _: None,
        new_session: bool = False,
    ) -> "subprocess.Popen[bytes]":
        """Returns when the command runs. It is killed if the calling thread ends first. `prepare` gets its pid."""
        require_words(command)
        ours, theirs = socket.socketpair()
        with ours, ours.makefile("rb") as failures:
            with theirs:
                writing = theirs.fileno()
                binds = [str(path) for bind in self.binds for path in bind]
                orders = [str(writing), str(os.getpid()), str(self.directory), str(len(self.binds)), *binds]
                process = subprocess.Popen(
                    [*sandbox.command("plain_run"), *orders, *command],
                    stdin=stdin, stdout=stdout, stderr=stderr, env=self.environment, cwd="/",
                    pass_fds=[writing, *_inheritable_descriptors()], start_new_session=new_session,
                )  # fmt: skip
            prepare(process.pid)
            with contextlib.suppress(ConnectionError):
                ours.send(b".")
            failure = failures.read1().decode()
        if failure:
            process.communicate()
            stage, number = failure.split()
            raise self._failure(stage, int(number), command[0])
        return process

    def _failure(self, stage: str, number: int, program: str) -> PgfsError:
        reason = os.strerror(number)
        if stage == "namespace":
            return PgfsError(
                f"This machine does not let you make a mount namespace: {reason}.",
                "pgfs doctor says how to allow it; or mount the branch, and work there",
            )
        if stage == "bind":
            return PgfsError(f"Cannot show {self.branch} at {self.binds[0][1]}: {reason}.", "pgfs status")
        if stage == "directory":
            cause = f"Cannot enter {self.directory} on {self.branch}: {reason}."
            return PgfsError(cause, "start in a directory that the branch has")
        if number == errno.ENOENT:
            cause = f"There is no command {quote(program)} on {self.branch}, or no interpreter for it."
            return CommandNotFoundError(cause, "check its name and PATH; for shell syntax, use sh -c")
        return CommandNotExecutableError(f"Cannot run {quote(program)}: {reason}.", "check that it is executable")


@contextlib.contextmanager
def staged(
    workspace: WorkspaceHandle,
    branch: str | None = None,
    environment: Mapping[str, str] | None = None,
    sandbox: Sandboxing | None = None,
) -> Iterator[Stage]:
    """Keeps the branch mounted, for commands that start and end within the block."""
    here = _location(workspace)
    if branch is not None or here.record.writes:
        workspace.require_access("write")
    elif sandbox:
        workspace.require_present()
    variables = dict(os.environ if environment is None else environment)
    place = tree_path(f"{here.root}/{here.directory.relative_to(here.top)}")
    if os.path.realpath(variables.get("PWD", "/")) != str(here.directory):
        variables["PWD"] = str(here.directory)
    if branch is None:
        if not (daemon := Daemon.reach(here.record)):
            raise PgfsError(f"{here.top} is not mounted.", f"pgfs mount {quote(str(here.top))}")
        places = dict.fromkeys(places_of_main(workspace.branch) if sandbox else (), "/") | {here.top: here.root}
        daemon = daemon if here.record.writes else None
        yield Stage(workspace.branch, here.directory, [], variables, daemon, place, places, sandbox)
        return
    names.validate(branch, "branch")
    shown = find(workspace.connection, f"{workspace.branch.workspace}/{branch}")
    with private_mounts.borrowed(workspace.connection, shown, here.record.options) as source:
        places = dict.fromkeys(places_of_main(shown), "/") | {here.top: here.root}
        binds = [(source / root[1:], top) for top, root in places.items() if not _shows(top, shown)]
        yield Stage(shown, here.directory, binds, variables, writing_daemon(shown), place, places, sandbox)


def _location(workspace: WorkspaceHandle) -> Location:
    if workspace.location:
        return workspace.location
    if (daemon := workspace.daemon()) and not daemon.record.private:
        return Location(daemon.record, daemon.record.path, daemon.record.path)
    raise PgfsError(
        f"{workspace.branch} is not mounted, so a command has no directory to run in.",
        f"pgfs mount DIR -w {quote(str(workspace.branch))}",
    )


def places_of_main(branch: Branch) -> Iterator[Path]:
    """Absolute paths in a fork lead there, even if the run starts in another fork's mount."""
    for record in registry.records():
        is_main = record.branch.workspace_key == branch.workspace_key and record.branch.name == names.MAIN
        if is_main and record.at is None and not record.private:
            mounted = mount_table.at(record.path)
            if mounted.key == record.key if mounted else _is_empty(record.path):
                yield record.path


def _is_empty(directory: Path) -> bool:
    try:
        return not directory.is_symlink() and not any(directory.iterdir())
    except OSError:
        return False


def _shows(path: Path, branch: Branch) -> bool:
    mounted = mount_table.at(path)
    record = registry.read(mounted.key) if mounted and mounted.key else None
    return record is not None and record.writes and record.branch.key == branch.key


def _inheritable_descriptors() -> list[int]:
    """Such as those of a shell's `3<file`, or of make's job server."""
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            found += [descriptor] * (descriptor > 2 and os.get_inheritable(descriptor))
    return found
