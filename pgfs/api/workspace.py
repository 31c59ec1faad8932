"""One branch of one workspace: what every command acts on."""

import os
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import datetime
from typing import TYPE_CHECKING, Self

from pgfs.api import discovery, identity
from pgfs.api.connection import Connection, chosen_dsn
from pgfs.daemon.control import protocol, siblings
from pgfs.daemon.control.client import Daemon
from pgfs.daemon.registry import Record
from pgfs.errors import PgfsError, UsageError
from pgfs.model import names, paths, previews
from pgfs.model.edits import programs_option
from pgfs.model.operations import Caller
from pgfs.model.paths import PathLike
from pgfs.model.refs import Ref
from pgfs.model.reports import Branch, BranchSummary, Deletion, Edit, Extras, Fork, Rollback, Savepoint

if TYPE_CHECKING:
    from pgfs.api.edits.revert_replay import ShowEffects
    from pgfs.api.reading.history import History
    from pgfs.history.edits.draft import Draft
    from pgfs.model.edits import Driver, Inverses, Side
    from pgfs.model.tokens import Access
    from pgfs.store.log.command_lease import CommandLease


class Workspace:
    """Changes go through the branch's daemon if it is mounted here, and else straight to the database."""

    def __init__(
        self, connection: Connection, branch: Branch, daemon: Daemon | None, location: discovery.Location | None
    ) -> None:
        self.connection = connection
        self.branch = branch
        self.location = location
        self._daemon = daemon
        self.on_draft: Callable[[Draft], None] = lambda _: None
        """Sees each edit once it is drafted, and may refuse it by raising."""
        self.known_logs: frozenset[int] = frozenset()
        """Inodes that edits treat as open logs even while no program has them open."""

    @classmethod
    def open(cls, directory: PathLike = ".", name: str | None = None, dsn: str | None = None) -> Self:
        """The workspace called `name`, or else the one that the directory is in."""
        if name is not None or dsn is not None:
            identity.forbid("name a workspace or a server")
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
        connection = Connection(discovery.dsn_of(record, daemon, dsn))
        if daemon and dsn:
            with Connection(chosen_dsn(dsn)) as given:
                if find_again(given, record.branch, location.top).key != record.branch.key:
                    raise UsageError(
                        f"{location.top} is mounted from another database than {given.server}.",
                        "leave out --dsn, or name the workspace there with -w",
                    )
            connection = Connection(chosen_dsn(dsn))
        if daemon and record.writes:
            return cls(connection, record.branch, daemon, location)
        with closing_on_failure(connection):
            branch = record.branch if daemon else find_again(connection, record.branch, location.top)
            return cls(connection, branch, writing_daemon(branch), location)

    @classmethod
    def _named(cls, name: str, connection: Connection) -> Self:
        with closing_on_failure(connection):
            branch = find(connection, name)
            return cls(connection, branch, writing_daemon(branch), None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Lets go of the database. The mount stays."""
        self.connection.close()

    def path(self, path: PathLike) -> str:
        """From the tree's root, as history spells it."""
        return self.location.inside(path) if self.location else discovery.tree_path(path)

    def history(self) -> "History":
        """For reading. It sees all that has been written up to this call."""
        from pgfs.api.reading.history import History

        return History(self.connection, self.branch, self.path)

    def savepoint(
        self,
        name: str | None = None,
        message: str | None = None,
        *,
        metadata: Mapping[str, object] | None = None,
        expires: datetime | str | None = None,
        attachments: Mapping[str, bytes] | None = None,
        processes: bool = False,
    ) -> Savepoint:
        """Names the present. It copies nothing. `expires` is a time, or a duration such as "7d".

        With `processes`, it also holds those of the sandbox, which a rollback or a fork brings back. That needs CRIU.
        """
        self.require_present()
        if processes and not self._daemon:
            raise PgfsError(f"{self.branch} is not mounted here, so it has no processes.", "leave out --processes")
        if name is not None:
            names.validate(name, "savepoint")
        message = None if message is None else paths.storable(message)
        if not (metadata or expires is not None or attachments):
            return self._save(name, message, Extras(), processes)
        from pgfs.api.branches import savepoint_data

        with self.connection.pinning(self.branch.workspace_id, None) if attachments else nullcontext():
            return self._save(
                name, message, savepoint_data.extras(self, metadata or {}, expires, attachments or {}), processes
            )

    def savepoint_as_seen(self, expect: str, name: str | None, message: str | None) -> Savepoint:
        """Only if the tree is still at the version that a person has looked at."""
        self.require_present()
        if name is not None:
            names.validate(name, "savepoint")
        return self._save(name, message and paths.storable(message), Extras(), False, previews.checked(expect))

    def _save(
        self, name: str | None, message: str | None, extras: Extras, processes: bool, expect: str | None = None
    ) -> Savepoint:
        caller = self.caller()
        if self._daemon:
            return self._daemon.ask(protocol.Save(name, message, caller, extras, processes, expect), Savepoint)
        from pgfs.history import savepoints
        from pgfs.history.edits.previews import require_current

        with self.writing("a savepoint") as tenure:
            database, head = self.connection.database, tenure.head.version
            self.connection.call(require_current(database, self.branch.workspace_id, expect, head))
            return self.connection.call(
                savepoints.create(database, self.branch, head, name, message, caller.actor, extras)
            )

    def rollback(
        self,
        ref: str | None = None,
        *,
        stop_programs: bool = False,
        force: bool = False,
        dry_run: bool = False,
        expect: str | None = None,
    ) -> Rollback:
        """By default to the latest savepoint that was not automatic. `expect` is that of a dry run.

        If a running program has a database open that would change, it raises ConflictError and changes nothing.
        `stop_programs` ends such programs first, and `force` goes ahead. Every call that rewrites the tree has both.
        """
        self.require_present()
        expect, programs = previews.checked(expect), programs_option(stop_programs, force)
        wanted = None if ref is None else Ref.here(ref)
        if dry_run:
            from pgfs.api.edits.blocking_programs import add_to_preview

            self.settle()
            return add_to_preview(self, self.history().preview_rollback(ref), wanted, programs)
        if self._daemon:
            for other in discovery.daemons(self._is_other_branch) if ref else ():
                other.ask(protocol.Drain(), type(None))
            return self._daemon.ask(protocol.RollBack(wanted, self.caller(), expect, programs), Rollback)
        from pgfs.api.reading.history import catch_up
        from pgfs.api.steps import policy_checks
        from pgfs.history.builds.rollback_times import stamps_for
        from pgfs.history.edits import rollback
        from pgfs.history.edits.previews import require_current
        from pgfs.history.edits.rollback import summarised
        from pgfs.model.clock import as_microseconds
        from pgfs.model.versions import tip_of
        from pgfs.store.log import operation_clock

        catch_up(self.connection, self.branch.workspace_id)
        with self.writing("a rollback") as tenure:
            database, call = self.connection.database, self.connection.call
            plan = call(rollback.plan(database, self.branch, tenure.head.version, wanted))
            call(require_current(database, self.branch.workspace_id, expect, tenure.head.version, tip_of(plan.new)))
            caller = self.caller()
            order = rollback.RollbackRequest(
                wanted, caller, not policy_checks.in_force(self).policy.allows(caller, "take-back-others")
            )
            effects = call(rollback.vet(database, self.branch, plan, order))
            if not plan.distance:
                return plan.report(None, effects)
            dated = operation_clock.stamp(as_microseconds(tenure.head.at))
            plan = call(rollback.with_removals(database, self.branch, plan))
            stamps = call(stamps_for(database, self.branch, plan.old, plan.new))
            head = call(rollback.commit(database, self.branch, tenure.writer, plan, caller, dated, stamps.states()))
        stamps.wait()
        report = plan.report(head, effects)
        with suppress(PgfsError):  # it is made, whether or not it can be counted
            return report if ref else call(summarised(database, self.branch, report))
        return report

    def fork(self, name: str, *, at: str | None = None, mount: PathLike | None = None) -> Fork:
        """Starts a branch from a ref, by default from this tree as it is now. It copies nothing."""
        from pgfs.api.branches import forks

        return forks.fork(self, name, at, mount)

    def branches(self) -> list[BranchSummary]:
        """Oldest first."""
        from pgfs.api.branches import forks

        return forks.summaries(self)

    def merge(
        self,
        ref: str,
        *paths: PathLike,
        prefer: "Side | None" = None,
        include_ignored: bool = False,
        drivers: "Mapping[str, str | Driver] | None" = None,
        stop_programs: bool = False,
        force: bool = False,
        dry_run: bool = False,
        expect: str | None = None,
    ) -> Edit:
        """Takes in the work of a branch or any other ref, or only its work on these paths.

        A conflict raises EditConflictError and changes nothing, unless one side is preferred. `drivers` maps
        globs to built-in drivers, commands or functions. `expect` is that of a dry run.
        """
        from pgfs.api.edits import merge_restore_undo

        programs = programs_option(stop_programs, force)
        return merge_restore_undo.merge(
            self, ref, paths, prefer, include_ignored, drivers or {}, dry_run, expect, programs
        )

    def restore(
        self,
        ref: str,
        *paths: PathLike,
        skip_thinned: bool = False,
        stop_programs: bool = False,
        force: bool = False,
        dry_run: bool = False,
        expect: str | None = None,
    ) -> Edit:
        """Makes these paths as they were at a ref of any branch, and removes what they did not hold then.

        What gc has thinned is left as it is, and named. If that is all of it, it is an error unless `skip_thinned`.
        """
        from pgfs.api.edits import merge_restore_undo

        return merge_restore_undo.restore(
            self, ref, paths, skip_thinned, dry_run, expect, programs_option(stop_programs, force)
        )

    def undo(
        self,
        ref: str | None = None,
        *,
        prefer: "Side | None" = None,
        include_late: bool = False,
        inverses: "Inverses" = "run",
        show: "ShowEffects | None" = None,
        stop_programs: bool = False,
        force: bool = False,
        dry_run: bool = False,
        expect: str | None = None,
    ) -> Edit:
        """Takes back "step:N", or the rollback or edit with this version. What was written since then stays.

        Without a ref it is this actor's latest action, but if someone else's step is newer, ConflictError is raised.
        """
        from pgfs.api.edits import merge_restore_undo, revert_replay

        manner = revert_replay.RevertOptions(inverses, show, dry_run, expect, programs_option(stop_programs, force))
        return merge_restore_undo.reverse(self, "undo", ref, prefer, manner, include_late)

    def redo(
        self,
        ref: str | None = None,
        *,
        prefer: "Side | None" = None,
        stop_programs: bool = False,
        force: bool = False,
        dry_run: bool = False,
        expect: str | None = None,
    ) -> Edit:
        """Takes back an undo: by default this actor's latest, or else that with this version, or of this ref."""
        from pgfs.api.edits import merge_restore_undo, revert_replay

        manner = revert_replay.RevertOptions(
            dry_run=dry_run, expect=expect, programs=programs_option(stop_programs, force)
        )
        return merge_restore_undo.reverse(self, "redo", ref, prefer, manner)

    def atomic(self) -> AbstractContextManager[None]:
        """If the block raises, what this program and its processes wrote during it is taken back. Others' work stays.

        If another actor has changed the same lines, ConflictError is raised instead, and nothing is taken back.
        """
        from pgfs.api.edits import merge_restore_undo

        return merge_restore_undo.atomic(self)

    def delete_savepoint(self, name: str, *, dry_run: bool = False) -> Deletion:
        """The forks that could name it still can."""
        from pgfs.api.branches import deletion

        return deletion.delete_savepoint(self, name, dry_run)

    def delete_branch(self, name: str, *, dry_run: bool = False) -> Deletion:
        """It must not be mounted. Its forks stay as they are."""
        from pgfs.api.branches import deletion

        return deletion.delete_branch(self, name, dry_run)

    def delete(self, *, now: bool = False, dry_run: bool = False) -> Deletion:
        """With all its branches, none of which may be mounted. It can be brought back for a while, unless `now`."""
        from pgfs.api.branches import deletion

        return deletion.delete_workspace(self, now, dry_run)

    def find_daemon(self) -> None:
        """The branch may have been mounted or unmounted since this was opened."""
        if not (self._daemon and self._daemon.is_still_there()):
            self._daemon = writing_daemon(self.branch)

    def caller(self) -> Caller:
        return identity.caller(self.branch, self._daemon)

    def on(self, branch: Branch) -> "Workspace":
        """Another branch, over this connection."""
        return Workspace(self.connection, branch, writing_daemon(branch), None)

    def daemon(self) -> Daemon | None:
        return self._daemon

    def settle(self) -> None:
        """Commits all that this machine has written to the workspace, through shared mappings too."""
        from pgfs.api.reading.history import catch_up

        for daemon in discovery.daemons(lambda record: record.branch.workspace_key == self.branch.workspace_key):
            daemon.ask(protocol.Drain(write_back=True), type(None))
        catch_up(self.connection, self.branch.workspace_id)

    def _is_other_branch(self, record: Record) -> bool:
        return record.branch.workspace_key == self.branch.workspace_key and record.branch.id != self.branch.id

    def require_present(self) -> None:
        if self.location and not (record := self.location.record).writes:
            why = "is read-only" if record.read_only else "shows the past"
            raise PgfsError(
                f"{self.location.top} {why}, and cannot be changed.",
                f"name the branch that you mean: pgfs -w {shlex.quote(str(self.branch))} ...",
            )
        self.require_access("write")

    def require_access(self, access: "Access") -> None:
        """The database enforces a token. This refuses early, and before a mount here lends its own rights."""
        server = self.connection.server
        if server is None or (access == "write" and self._daemon and self._daemon.record.server == server):
            return
        from pgfs.store.pg import tokens

        self.connection.call(tokens.require(self.connection.database, self.branch.workspace_id, access))

    @contextmanager
    def writing(self, purpose: str) -> Iterator["CommandLease"]:
        from pgfs.store.log.command_lease import CommandLease

        tenure = CommandLease(self.connection.database, self.branch, purpose)
        self.connection.call(tenure.begin())
        try:
            yield tenure
        finally:
            self.connection.call(tenure.end())
        siblings.rouse(self.branch)


def server_here(directory: PathLike, dsn: str | None) -> Connection:
    """The server given, or else that of the mount that the directory is in, or else the default one."""
    try:
        location = None if dsn else discovery.locate(discovery.absolute(directory))
    except PgfsError:
        location = None
    if location:
        return Connection(discovery.dsn_of(location.record, Daemon.reach(location.record), None))
    return Connection(chosen_dsn(dsn))


def find(connection: Connection, spelled: str) -> Branch:
    from pgfs.store import workspaces

    workspace, branch = names.split(spelled)
    if connection.is_unborn:
        raise PgfsError(f'There is no workspace named "{workspace}".', "pgfs mount DIR creates one")
    return _in_use(connection, connection.call(workspaces.find(connection.database, workspace, branch)))


def find_again(connection: Connection, remembered: Branch, directory: os.PathLike[str]) -> Branch:
    from pgfs.store import workspaces

    branch = None if connection.is_unborn else connection.call(workspaces.find_again(connection.database, remembered))
    if branch is None:
        if not connection.is_unborn:
            _in_use(connection, remembered)
        raise PgfsError(
            f"{directory} belongs to {remembered}, which is not on {connection.server or 'the private server'}.",
            "set PGFS_DSN to its server, or give the directory another workspace: pgfs mount DIR -w NAME",
        )
    return _in_use(connection, branch)


def _in_use(connection: Connection, branch: Branch) -> Branch:
    """Another machine may have purged or deleted the workspace since this one last used it."""
    from pgfs.store.content import disk_cache

    connection.call(disk_cache.drop_outdated(connection.database, branch))
    return branch


def writing_daemon(branch: Branch) -> Daemon | None:
    found = discovery.daemons(lambda record: record.writes and record.branch.key == branch.key)
    return found[0] if found else None


@contextmanager
def closing_on_failure(connection: Connection) -> Iterator[None]:
    try:
        yield
    except BaseException:
        connection.close()
        raise
