"""Starts a command in a mount namespace of its own, where another branch can appear at the workspace's usual path."""

import contextlib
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
from pgfs.daemon.control import protocol
from pgfs.daemon.control.client import Daemon
from pgfs.errors import PgfsError
from pgfs.model import names, paths
from pgfs.model.branches import Branch
from pgfs.model.limits import DATABASES
from pgfs.model.services import start_failure

Stream = int | IO[Any] | None


class SandboxOptions(NamedTuple):
    network: bool = True
    credentials: tuple[str, ...] = ()


class RunContext(NamedTuple):
    """Where a command starts: its branch, its directory, its environment, and the bind mounts of its namespace."""

    branch: Branch
    directory: Path
    binds: list[tuple[Path, Path]]
    """The source and the target of each bind mount."""
    environment: dict[str, str]
    daemon: Daemon | None = None
    """None for a read-only mount, such as a mount of the past."""
    place: str = "/"
    """The directory, from the tree's root."""
    places: Mapping[Path, str] = {}
    """Each path where the branch must appear, with the tree's directory that appears there."""
    sandbox: SandboxOptions | None = None
    ports: Mapping[str, int] = {}

    def with_ports(self, variables: Sequence[str]) -> "RunContext":
        """The same context, with a TCP port of the branch's own in each variable."""
        if not variables:
            return self
        from pgfs.daemon.services.endpoints import Endpoints

        ports = {variable: Endpoints(self.branch).port(variable) for variable in variables}
        return self._replace(ports=ports, environment=self.environment | {k: str(v) for k, v in ports.items()})

    def moved_to(self, place: str) -> "RunContext":
        """The same context in another directory, which is given from the tree's root."""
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
        """Returns once the command runs. The command is killed if the calling thread ends first.

        `prepare` is called with the pid before the command may begin.
        """
        require_words(command)
        ours, theirs = socket.socketpair()
        with ours, ours.makefile("rb") as failures:
            with theirs:
                writing = theirs.fileno()
                binds = [str(path) for bind in self.binds for path in bind]
                arguments = [str(writing), str(os.getpid()), str(self.directory), str(len(self.binds)), *binds]
                process = subprocess.Popen(
                    [*sandbox.command("plain_run"), *arguments, *command],
                    stdin=stdin, stdout=stdout, stderr=stderr, env=self.environment, cwd="/",
                    pass_fds=[writing, *_inheritable_descriptors()], start_new_session=new_session,
                )  # fmt: skip
            prepare(process.pid)
            with contextlib.suppress(ConnectionError):
                ours.send(b".")
            failure = failures.read1().decode()
        if failure:
            process.communicate()
            raise start_failure(failure, command[0], self.directory, self.branch)
        return process


@contextlib.contextmanager
def run_context(
    workspace: WorkspaceHandle,
    branch: str | None = None,
    environment: Mapping[str, str] | None = None,
    sandbox: SandboxOptions | None = None,
) -> Iterator[RunContext]:
    """Yields a context on `branch`, by default the workspace's own. The branch stays mounted during the block."""
    if not (here := _location(workspace)):
        with _mounted_privately(workspace, branch) as (shown, top, binds):
            variables = dict(os.environ if environment is None else environment) | {"PWD": str(top)}
            if sandbox and not binds:
                raise PgfsError(
                    f"{workspace.branch.workspace} is not mounted, so a sandbox has no directory to show it at.",
                    f"pgfs mount DIR -w {quote(workspace.branch.workspace)}",
                )
            places = {target: "/" for _, target in binds}
            daemon = writing_daemon(shown)
            variables |= _database_urls(daemon, binds[0][0] if binds else top, sandbox)
            yield RunContext(shown, top, binds, variables, daemon, "/", places, sandbox)
        return
    if branch is not None or here.record.writes:
        workspace.require_access("write")
    elif sandbox:
        workspace.require_writable()
    variables = dict(os.environ if environment is None else environment)
    place = tree_path(f"{here.root}/{here.directory.relative_to(here.top)}")
    if os.path.realpath(variables.get("PWD", "/")) != str(here.directory):
        variables["PWD"] = str(here.directory)
    if branch is None:
        if not (daemon := Daemon.reach(here.record)):
            raise PgfsError(f"{here.top} is not mounted.", f"pgfs mount {quote(str(here.top))}")
        places = dict.fromkeys(places_of_main(workspace.branch) if sandbox else (), "/") | {here.top: here.root}
        daemon = daemon if here.record.writes else None
        variables |= _database_urls(daemon, here.top if here.root == "/" else here.record.path, sandbox)
        yield RunContext(workspace.branch, here.directory, [], variables, daemon, place, places, sandbox)
        return
    names.validate(branch, "branch")
    with contextlib.ExitStack() as held:
        with private_mounts.expecting(workspace.branch, branch):
            shown = find(workspace.connection, f"{workspace.branch.workspace}/{branch}")
            source = held.enter_context(private_mounts.borrowed(workspace.connection, shown, here.record.options))
        places = dict.fromkeys(places_of_main(shown), "/") | {here.top: here.root}
        binds = [(source / root[1:], top) for top, root in places.items() if not _shows(top, shown)]
        variables |= _database_urls(daemon := writing_daemon(shown), source, sandbox)
        yield RunContext(shown, here.directory, binds, variables, daemon, place, places, sandbox)


def _database_urls(daemon: Daemon | None, top: Path, sandbox: SandboxOptions | None) -> dict[str, str]:
    """The variable of each of the branch's development databases. A server starts only when a client connects."""
    if not (daemon and (top / DATABASES[1:]).is_dir()):
        return {}
    from pgfs.daemon.services import postgres
    from pgfs.daemon.services.endpoints import Endpoints

    if defined := postgres.defined_in(top):
        daemon.ask(protocol.OpenDatabases(sandbox=bool(sandbox)), type(None))
    return {each.variable: Endpoints(daemon.record.branch).url(name) for name, each in defined.items()}


@contextlib.contextmanager
def _mounted_privately(
    workspace: WorkspaceHandle, branch: str | None
) -> Iterator[tuple[Branch, Path, list[tuple[Path, Path]]]]:
    """For a workspace that was opened by name. Yields the branch, the command's directory, and the bind mounts."""
    workspace.require_access("write")
    if branch is not None:
        names.validate(branch, "branch")
    shown = workspace.branch if branch is None else find(workspace.connection, f"{workspace.branch.workspace}/{branch}")
    with private_mounts.borrowed(workspace.connection, shown, ()) as source:
        places = list(places_of_main(shown))
        yield shown, next(iter(places), source), [(source, top) for top in places if not _shows(top, shown)]


def _location(workspace: WorkspaceHandle) -> Location | None:
    if workspace.location:
        return workspace.location
    if (daemon := workspace.daemon()) and not daemon.record.private:
        return Location(daemon.record, daemon.record.path, daemon.record.path)
    return None


def places_of_main(branch: Branch) -> Iterator[Path]:
    """The mount points of the workspace's main branch.

    Absolute paths in a fork's files lead there, so a run must show the fork there too, wherever the run starts.
    """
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
    """Descriptors that the command must inherit, such as a shell's `3<file`, or those of make's job server."""
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            found += [descriptor] * (descriptor > 2 and os.get_inheritable(descriptor))
    return found
