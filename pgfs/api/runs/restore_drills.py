"""Rehearses a restore: restores a tree where it harms nothing, reads all of it, and records the outcome."""

import contextlib
import os
import shlex
import subprocess
import time
import uuid
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import msgspec

from pgfs.api import identity, read_checks
from pgfs.api.arguments import checked_limit, require_words
from pgfs.api.connection import ServerConnection
from pgfs.api.handle import WorkspaceHandle, find
from pgfs.api.mounts import encryption_keys, private_mounts
from pgfs.api.reading import hashes
from pgfs.api.runs.scratch import ScratchBranch, scratch_branch
from pgfs.api.steps.run_namespace import Stream, places_of_main
from pgfs.api.transfer import backups
from pgfs.api.transfer.backups import Source
from pgfs.errors import DamageError, PgfsError, RefusedError, UsageError
from pgfs.history import savepoints
from pgfs.history.journal import drills as log
from pgfs.model import names, paths
from pgfs.model.backups import Drill, lacking
from pgfs.model.branches import Branch
from pgfs.model.progress import Show, unseen
from pgfs.model.versions import first_version, spell
from pgfs.policy.redaction import redact, secret_values
from pgfs.store import soft_delete, workspaces
from pgfs.store.log import writers
from pgfs.transfer import tree_hash
from pgfs.transfer.backup import locations
from pgfs.transfer.mounted_tree import MountedTree
from pgfs.transfer.tally import Tally


class DrillOptions(NamedTuple):
    command: Sequence[str]
    output: Stream
    timeout: float | None
    progress: Show


def drill(
    workspace: WorkspaceHandle,
    ref: str | None = None,
    *,
    backups: Sequence[Source] = (),
    command: Sequence[str] = (),
    output: Stream = subprocess.DEVNULL,
    timeout: float | None = None,
    progress: Show = unseen,
) -> Drill:
    """Restores a ref into a scratch fork, or from backups, reads all of it through a mount, and runs the command there.

    The ref defaults to the latest savepoint, or else to now. A drill that fails is returned, not raised.
    """
    read_checks.require_all(workspace.connection, workspace.branch, workspace.caller, "run a drill")
    options = DrillOptions(command, output, timeout, progress)
    if backups:
        return of_backups(workspace.connection, workspace.branch, ref, backups, options)
    workspace.flush()
    run = _DrillRun(workspace.connection, workspace.branch, workspace.caller().actor, options)
    version = run.choose(workspace, ref)
    with run.noting_failure():
        run.exercise(workspace, version)
    return run.recorded(workspace.branch)


def of_backups(
    connection: ServerConnection, here: Branch | None, ref: str | None, sources: Sequence[Source], options: DrillOptions
) -> Drill:
    """The drill is recorded in the backups' own workspace, or in `here` if they are too damaged to name it."""
    if isinstance(sources, str):
        raise UsageError("`backups` must be a list of files.", "put the one file in a list")
    run, owner = _DrillRun(connection, here, identity.caller(here, None).actor, options), here
    with run.noting_failure(), locations.reading(sources) as readers:
        header, name = readers[-1].header, f"drill-{uuid.uuid4().hex[:8]}"
        known = connection.call(workspaces.branches(connection.database))
        owner = next((each for each in known if each.workspace_uuid == str(header.uuid)), None)
        branch = here.name if here and owner and here.workspace_id == owner.workspace_id else names.MAIN
        run.note(backup=str(header.id), branch=branch)
        if owner:
            encryption_keys.use_remembered_key(connection, owner)
        restored = backups.load(connection, readers, name, options.progress, is_scratch=True)
        try:
            if restored.damaged:
                raise DamageError(f"The backup {lacking(restored.damaged)}.", "")
            copy = WorkspaceHandle(connection, find(connection, f"{name}/{branch}"))
            # The copy must cover main's mounts, or an absolute path would lead the command to the live tree.
            run.exercise(copy, run.choose(copy, ref), list(places_of_main(owner)) if owner else [])
        finally:
            _erase(connection, find(connection, name))
    return run.recorded(owner)


def drills(workspace: WorkspaceHandle, *, limit: int | None = None) -> list[Drill]:
    """The latest drills, of any branch, oldest first."""
    connection = workspace.connection
    return connection.call(log.latest(connection.database, workspace.branch.workspace_id, checked_limit(limit)))


class _DrillRun:
    def __init__(
        self, connection: ServerConnection, branch: Branch | None, actor: str | None, options: DrillOptions
    ) -> None:
        self._connection, self._options, self._began = connection, options, time.monotonic()
        self._drill = Drill(at=datetime.now(UTC), actor=actor, branch=branch.name if branch else names.MAIN)
        if options.command:
            require_words(options.command)
            self.note(command=paths.storable(redact(shlex.join(options.command), secret_values(os.environ))))

    def note(self, **facts: object) -> None:
        self._drill = msgspec.structs.replace(self._drill, **facts)

    @contextlib.contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (UsageError, RefusedError):  # these say nothing about the data
            raise
        except PgfsError as error:
            self.note(problem=paths.storable(error.cause))
        else:
            self.note(passed=True)

    def choose(self, workspace: WorkspaceHandle, ref: str | None) -> int:
        if ref is None:
            latest = self._connection.call(savepoints.latest(self._connection.database, workspace.branch))
            ref = latest.name if latest else "now"
            version = workspace.history().version(spell(latest.version) if latest else ref)
        else:
            version = workspace.history().version(ref)
        self.note(ref=paths.storable(ref), version=str(version))
        return version

    def exercise(self, workspace: WorkspaceHandle, version: int, places: Sequence[Path] = ()) -> None:
        progress = self._options.progress
        with scratch_branch(workspace, "drill", version, places) as scratch:
            version = first_version(scratch.workspace.branch.id)  # the same tree, without the files that gc has thinned
            with private_mounts.borrowed(self._connection, scratch.workspace.branch, ()) as top:
                tree, tally = MountedTree(top), Tally("Reading", progress)
                seen = tree_hash.of_tree(tree, tally).hex()
            self.note(entries=tally.entries - 1, bytes=tally.bytes, hash=seen)
            if seen != (stored := hashes.tree_hash(workspace.history(), spell(version), progress=progress).hash):
                raise DamageError(f"The mount gave a tree with hash {seen}, but the stored one has {stored}.", "")
            if self._options.command:
                if tree.has_changed_modes:
                    scratch.show(version)
                self._run_command(scratch)

    def recorded(self, owner: Branch | None) -> Drill:
        self.note(seconds=round(time.monotonic() - self._began, 3))
        if owner is None:
            return self._drill
        return self._connection.call(log.record(self._connection.database, owner.workspace_id, self._drill))

    def _run_command(self, scratch: ScratchBranch) -> None:
        command, output, timeout, progress = self._options
        progress("")
        status = scratch.run(command, output, timeout)
        self.note(exit_status=status)
        if status != 0:
            raise PgfsError(f"The command {f'exited with status {status}' if status else 'ran out of time'}.", "")


def _erase(connection: ServerConnection, branch: Branch) -> None:
    branches = connection.call(workspaces.branches(connection.database, branch.workspace_id))
    connection.call(soft_delete.erase_scratch(connection.database, branch.workspace_id))
    for each in branches:
        writers.erase_spools(each)
