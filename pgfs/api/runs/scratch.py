"""A temporary branch on which commands are tried, and which is deleted afterwards."""

import contextlib
import os
import signal
import subprocess
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pgfs.agents import sessions
from pgfs.api import identity, read_checks
from pgfs.api.branches import rollbacks
from pgfs.api.edits import atomic_edit
from pgfs.api.handle import WorkspaceHandle, find
from pgfs.api.mounts import private_mounts
from pgfs.api.steps.command_step import shell_status
from pgfs.api.steps.run_namespace import RunContext, Stream, run_context
from pgfs.errors import PgfsError
from pgfs.history import branches
from pgfs.history.merge import tree_merge
from pgfs.model.operations import Caller
from pgfs.model.versions import spell
from pgfs.store import soft_delete


class ScratchBranch(NamedTuple):
    workspace: WorkspaceHandle
    context: RunContext

    def show(self, version: int) -> None:
        """Rolls the branch back to this version, which also discards the last command's writes."""
        with self._without_policy():
            rollbacks.rollback(self.workspace, spell(version))

    def merge(self, version: int, include_ignored: bool) -> None:
        with self._without_policy():
            atomic_edit.apply(
                self.workspace,
                "merge",
                lambda draft: tree_merge.merge(
                    draft, version, tree_merge.MergeOptions(includes_ignored=include_ignored)
                ),
                checks_policy=False,
            )

    def _without_policy(self) -> contextlib.AbstractContextManager[None]:
        """Nobody's work is at stake on a scratch branch, so an agent needs no rights to change it."""
        return identity.as_caller(self.workspace.branch, Caller("pgfs", "pgfs", os.getpid()))

    def run(self, command: Sequence[str], output: Stream, seconds: float | None) -> int | None:
        """Returns the exit status, or None after a timeout. Processes that the command leaves running are killed."""
        process = self.context.start(command, subprocess.DEVNULL, output, output, new_session=True)
        try:
            return shell_status(process.wait(seconds))
        except subprocess.TimeoutExpired:
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextlib.contextmanager
def scratch_branch(
    workspace: WorkspaceHandle, purpose: str, version: int, places: Sequence[Path] = ()
) -> Iterator[ScratchBranch]:
    """Forks at `version`. Commands see the fork at the workspace's own path if that is mounted, and otherwise at
    `places`.
    """
    connection, name = workspace.connection, f"{purpose}-{uuid.uuid4().hex[:8]}"
    check = read_checks.of(connection, workspace.branch, workspace.caller)
    connection.call(branches.fork(connection.database, workspace.branch, name, version, workspace.caller()))
    branch = find(connection, f"{workspace.branch.workspace}/{name}")
    environment = {key: value for key, value in os.environ.items() if key != sessions.STEP}
    if check and check.caller.actor:  # the scratch mount knows nothing of the caller's step
        environment[sessions.ACTOR] = check.caller.actor
    try:
        if workspace.location or workspace.daemon():
            with run_context(workspace, name, environment) as context:
                yield ScratchBranch(workspace.for_branch(branch), context)
        else:
            with private_mounts.borrowed(connection, branch, ()) as path:
                top, binds = places[0] if places else path, [(path, place) for place in places]
                yield ScratchBranch(
                    workspace.for_branch(branch), RunContext(branch, top, binds, environment | {"PWD": str(top)})
                )
    finally:
        with contextlib.suppress(PgfsError):
            connection.call(soft_delete.delete_branch(connection.database, branch))
