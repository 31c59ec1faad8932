"""Forks and lists branches."""

import contextlib
import shlex
from typing import TYPE_CHECKING

import msgspec

from pgfs.api import discovery
from pgfs.api.handle import WorkspaceHandle, find
from pgfs.api.history import catch_up
from pgfs.api.mounts import mounting
from pgfs.api.steps import sandbox_jobs
from pgfs.daemon.control import protocol
from pgfs.errors import PgfsError
from pgfs.history import branches, process_images, refs
from pgfs.model import names
from pgfs.model.branches import BranchSummary, Fork
from pgfs.model.operations import Caller
from pgfs.model.paths import PathLike
from pgfs.model.refs import Ref
from pgfs.store import soft_delete

if TYPE_CHECKING:
    from pgfs.history.edits.draft import Draft


def fork(workspace: WorkspaceHandle, name: str, *, at: str | None = None, mount: PathLike | None = None) -> Fork:
    """Starts a new branch from the ref `at`, by default from the present tree. It copies nothing."""
    names.validate(name, "branch")
    connection, origin = workspace.connection, workspace.branch
    workspace.flush()
    base = workspace.location.record.at if workspace.location and at is None else None
    base = base or connection.call(refs.resolve(connection.database, origin, Ref.here("now" if at is None else at)))
    made, has_ties = connection.call(branches.fork(connection.database, origin, name, base, workspace.caller()))
    spelled = f"{origin.workspace}/{name}"
    if has_ties:
        made = msgspec.structs.replace(made, warnings=made.warnings + _untie_git(workspace, spelled))
    if workspace.ask(protocol.HasAttached(), bool):
        copy = shlex.join(["pgfs", "-w", spelled, "db", "create", "NAME", "--from", "ATTACHED"])
        warning = f"The fork shares each attached database with {origin.name}. To give it a copy: {copy}"
        made = msgspec.structs.replace(made, warnings=[*made.warnings, warning])
    if mount is not None:
        made = msgspec.structs.replace(made, mount=_mounted(workspace, spelled, mount))
    if at is not None and connection.call(process_images.find(connection.database, origin.workspace_id, at, base)):
        made = msgspec.structs.replace(
            made, processes=sandbox_jobs.resume(workspace, find(connection, spelled), at, base)
        )
    return made


def _untie_git(workspace: WorkspaceHandle, spelled: str) -> list[str]:
    """Gives the fork of a linked worktree a repository of its own. Returns the warnings."""
    from pgfs.api.edits import atomic_edit
    from pgfs.history.git import forked_worktrees

    async def build(draft: "Draft") -> None:
        draft.caller, draft.mount = Caller("pgfs", "pgfs"), workspace.root()  # so that no undo takes it for the user's
        await forked_worktrees.untie(draft)

    made = workspace.for_branch(find(workspace.connection, spelled))
    return atomic_edit.apply(made, "import", build, checks_policy=False).warnings


def _mounted(workspace: WorkspaceHandle, spelled: str, mount: PathLike) -> str:
    """Mounts the new fork, and deletes the fork if that fails."""
    connection = workspace.connection
    try:
        mounted = mounting.mount(mount, spelled, connection=connection)
    except BaseException:
        with contextlib.suppress(PgfsError):
            connection.call(soft_delete.delete_branch(connection.database, find(connection, spelled)))
        raise
    return mounted.path


def list_branches(workspace: WorkspaceHandle) -> list[BranchSummary]:
    """The workspace's branches, oldest first."""
    connection, branch = workspace.connection, workspace.branch
    catch_up(connection, branch.workspace_id)
    mounts = discovery.mount_statuses(
        lambda record: record.at is None and record.branch.workspace_key == branch.workspace_key
    )
    return [
        msgspec.structs.replace(summary, mounts=[m.path for m in mounts if m.pid and m.branch == summary.name])
        for summary in connection.call(branches.summaries(connection.database, branch.workspace_id))
    ]
