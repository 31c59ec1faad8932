"""WorkspaceHandle, which the service functions take, and the functions that find a branch and its server."""

import os
import shlex
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Self, TypeVar

from pgfs.api import discovery, identity
from pgfs.api.connection import ServerConnection, chosen_dsn
from pgfs.daemon import registry
from pgfs.daemon.control import protocol
from pgfs.daemon.control.client import Daemon
from pgfs.errors import PgfsError, UsageError
from pgfs.model import names
from pgfs.model.branches import Branch
from pgfs.model.operations import Caller
from pgfs.model.paths import PathLike

if TYPE_CHECKING:
    from pgfs.api.history import History
    from pgfs.history.edits.draft import Draft
    from pgfs.model.tokens import Access
    from pgfs.store.log.appender import Base
    from pgfs.store.log.command_lease import CommandLease

T = TypeVar("T")


class WorkspaceHandle:
    """One branch of one workspace, with the connection to its database and its daemon, if it is mounted here.

    The service functions take a handle as their first argument. A handle knows none of them, so they can all import it.
    A change must go through the daemon if there is one, and otherwise takes the lease and writes to the database.
    Opening a handle inside a mount does not connect to the database.
    """

    def __init__(
        self,
        connection: ServerConnection,
        branch: Branch,
        daemon: Daemon | None = None,
        location: discovery.Location | None = None,
    ) -> None:
        self.connection = connection
        self.branch = branch
        self.location = location
        self._daemon = daemon
        self.on_draft: Callable[[Draft], object] = lambda _: None
        """Called with each edit once it is drafted. It may refuse the edit by raising."""
        self.known_logs: frozenset[int] = frozenset()
        """Inodes that edits treat as open logs even while no program has them open."""
        self.last_edit: deque[tuple[Draft, Base]] = deque(maxlen=1)
        """The draft that edit() committed last, with the branch as it left it. The next edit takes it."""

    @classmethod
    def open(cls, directory: PathLike = ".", name: str | None = None, dsn: str | None = None) -> Self:
        """The workspace called `name`, or else the one that the directory is in."""
        if name is not None or dsn is not None:
            identity.forbid_in_sandbox("name a workspace or a server")
        if name is not None:
            return cls._named(name, server_here(directory, dsn))
        location = discovery.locate(discovery.absolute(directory))
        if location is None:
            raise discovery.not_in_a_mount(
                discovery.absolute(directory),
                "change into one, or name a workspace with -w; pgfs workspaces lists them",
            )
        record = location.record
        daemon = Daemon.reach(record)
        connection = ServerConnection(discovery.dsn_of(record, daemon, dsn))
        if daemon and dsn:
            with ServerConnection(chosen_dsn(dsn)) as given:
                if find_again(given, record.branch, location.top).key != record.branch.key:
                    raise UsageError(
                        f"{location.top} is mounted from another database than {given.server}.",
                        "leave out --dsn, or name the workspace there with -w",
                    )
            connection = ServerConnection(chosen_dsn(dsn))
        connection.reusing()
        if daemon and record.writes:
            return cls(connection, record.branch, daemon, location)
        with closing_on_failure(connection):
            branch = record.branch if daemon else find_again(connection, record.branch, location.top)
            return cls(connection, branch, writing_daemon(branch), location)

    @classmethod
    def _named(cls, name: str, connection: ServerConnection) -> Self:
        with closing_on_failure(connection.reusing()):
            branch = find(connection, name)
            return cls(connection, branch, writing_daemon(branch), None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connection to the database. The mount keeps running."""
        self.connection.close()

    def path(self, path: PathLike) -> str:
        """Converts a path that the user gave to the form that history stores, which starts at the tree's root."""
        return self.location.inside(path) if self.location else discovery.tree_path(path)

    def root(self) -> str | None:
        """The directory in which the caller sees this branch's tree, if it is inside a mount of it."""
        location = self.location
        is_whole = location and location.root == "/" and location.record.branch.key == self.branch.key
        return str(location.top) if location and is_whole and location.record.at is None else None

    def history(self, only_now: bool = False) -> "History":
        """A reader that sees everything that this machine has written up to this call."""
        from pgfs.api.history import History

        return History(self.connection, self.branch, self.path, self.caller, only_now)

    def find_daemon(self) -> None:
        """Looks for the daemon again, since the branch may have been mounted or unmounted in the meantime."""
        if not (self._daemon and self._daemon.is_still_there()):
            self._daemon = writing_daemon(self.branch)

    def caller(self) -> Caller:
        return identity.caller(self.branch, self._daemon)

    def for_branch(self, branch: Branch) -> "WorkspaceHandle":
        """A handle on another branch, which shares this connection."""
        return WorkspaceHandle(self.connection, branch, writing_daemon(branch), None)

    def daemon(self) -> Daemon | None:
        return self._daemon

    def ask(self, request: protocol.Request, answer: type[T]) -> T | None:
        """Asks the branch's daemon. None if it has none, as when its mount has ended since the handle was opened."""
        while self._daemon:
            if (answered := self._daemon.ask_if_running(request, answer)) is not None:
                return answered
            self._daemon = writing_daemon(self.branch)
        return None

    def flush(self) -> None:
        """Commits everything that this machine has written to the workspace, including writes to shared mappings."""
        from pgfs.api.history import catch_up

        for daemon in discovery.daemons(lambda record: record.branch.workspace_key == self.branch.workspace_key):
            daemon.ask_if_running(protocol.Drain(write_back=True), type(None))
        catch_up(self.connection, self.branch.workspace_id)

    def require_writable(self) -> None:
        """Refuses if the handle was opened in a read-only mount or a mount of the past, or its token cannot write."""
        self.require_writable_place()
        self.require_access("write")

    def require_writable_place(self) -> None:
        if self.location and not (record := self.location.record).writes:
            why = "is read-only" if record.read_only else "shows the past"
            raise PgfsError(
                f"{self.location.top} {why}, and cannot be changed.",
                f"name the branch that you mean: pgfs -w {shlex.quote(str(self.branch))} ...",
            )

    def require_access(self, access: "Access") -> None:
        """Refuses if the connection's token lacks this access.

        The database checks the token too. But a daemon on this machine might otherwise do the work with its own rights.
        """
        server = self.connection.server
        if server is None or (access == "write" and self._daemon and self._daemon.record.server == server):
            return
        from pgfs.store.pg import tokens

        self.connection.call(tokens.require(self.connection.database, self.branch.workspace_id, access))

    @contextmanager
    def holding_lease(self, purpose: str) -> Iterator["CommandLease"]:
        """Holds the branch's lease, so that this process can write to the database. Other writers wait meanwhile."""
        from pgfs.daemon.control import siblings
        from pgfs.store.log.command_lease import CommandLease

        lease = CommandLease(self.connection.database, self.branch, purpose)
        self.connection.call(lease.begin())
        try:
            yield lease
        finally:
            self.connection.call(lease.end())
        siblings.catch_up(self.branch)


def server_here(directory: PathLike, dsn: str | None) -> ServerConnection:
    """The server that `dsn` names, or else that of the mount that the directory is in, or else the default one."""
    try:
        may_be_in_mount = not dsn and registry.records()
        location = discovery.locate(discovery.absolute(directory)) if may_be_in_mount else None
    except PgfsError:
        location = None
    if location:
        return ServerConnection(discovery.dsn_of(location.record, Daemon.reach(location.record), None))
    return ServerConnection(chosen_dsn(dsn))


def find(connection: ServerConnection, spelled: str) -> Branch:
    """The branch that is named as WORKSPACE or WORKSPACE/BRANCH."""
    from pgfs.store import workspaces

    workspace, branch = names.split(spelled)
    if connection.is_uncreated:
        raise PgfsError(f'There is no workspace named "{workspace}".', "pgfs mount DIR creates one")
    return _drop_outdated_cache(connection, connection.call(workspaces.find(connection.database, workspace, branch)))


def find_again(connection: ServerConnection, remembered: Branch, directory: os.PathLike[str]) -> Branch:
    """The branch that the directory was last mounted with, as the database has it now."""
    from pgfs.store import workspaces

    branch = (
        None if connection.is_uncreated else connection.call(workspaces.find_again(connection.database, remembered))
    )
    if branch is None:
        if not connection.is_uncreated:
            _drop_outdated_cache(connection, remembered)
        raise PgfsError(
            f"{directory} belongs to {remembered}, which is not on {connection.server or 'the private server'}.",
            "set PGFS_DSN to its server, or give the directory another workspace: pgfs mount DIR -w NAME",
        )
    return _drop_outdated_cache(connection, branch)


def _drop_outdated_cache(connection: ServerConnection, branch: Branch) -> Branch:
    """Drops an outdated disk cache: another machine may have purged or deleted the workspace in the meantime."""
    from pgfs.store.content import disk_cache

    connection.call(disk_cache.drop_outdated(connection.database, branch))
    return branch


def writing_daemon(branch: Branch) -> Daemon | None:
    """The daemon of a writable mount of the branch on this machine, if there is one."""
    found = discovery.daemons(lambda record: record.writes and record.branch.key == branch.key)
    return found[0] if found else None


@contextmanager
def closing_on_failure(connection: ServerConnection) -> Iterator[None]:
    try:
        yield
    except BaseException:
        connection.close()
        raise
