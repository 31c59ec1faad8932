"""Compares two trees, or a tree and a draft. File content is read only for the differences that are shown."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from pgfs.api import read_checks
from pgfs.api.edits.blocking_programs import list_open_files
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.history import History
from pgfs.api.path_filter import PathFilter
from pgfs.history.edits import draft_patches, log_files, previews
from pgfs.history.edits.draft import Draft
from pgfs.history.edits.work_choice import WorkChoice
from pgfs.history.git import events
from pgfs.history.journal import steps
from pgfs.history.trees import authors
from pgfs.history.trees.diff import Comparison
from pgfs.model.changes import Difference, RepositoryChange
from pgfs.model.git.patches import Patch
from pgfs.model.limits import LAYER_FILES
from pgfs.model.operations import Caller
from pgfs.model.paths import PathLike, in_tree, spelled
from pgfs.model.previews import Reviewed
from pgfs.model.versions import not_in_all, tip_of
from pgfs.store.trees import Trees

_IN_LAYER = f"{LAYER_FILES}/".encode()


class Changes(NamedTuple):
    """A list of differences, and a function that makes the patches for some of them."""

    differences: list[Difference]
    patches: Callable[[Sequence[Difference]], Iterator[Patch]]
    old: int
    new: int | None
    """None for a tree that is only drafted."""
    hidden: int = 0
    """How many differences are left out because other actors made them."""
    shared: frozenset[str] = frozenset()
    """The listed paths that others changed too."""
    in_sandbox: bool = False
    """The chosen work also changed a sandbox's layer."""
    source: int | None = None
    """The tree that a draft takes from."""
    repositories: list[RepositoryChange] | None = None
    """For a draft, what it does in git repositories."""


def between(
    history: History,
    old: str | None,
    new: str,
    within: Sequence[PathLike] = (),
    *,
    step: int | None = None,
    actor: str | None = None,
    outside_steps: bool = False,
    sandbox: bool = False,
) -> Changes:
    """Compares two refs. With a step or an actor, lists only the paths that this step or actor changed."""
    connection, workspace = history.connection, history.branch.workspace_id
    comparison = history.compare(old, new, within, True, sandbox)
    changes = _of(history, comparison)
    if sandbox or (step is None and actor is None):
        return changes
    family = connection.call(steps.family(connection.database, workspace, [step])) if step else frozenset()
    versions = not_in_all([comparison.old, comparison.new])
    choice = WorkChoice(family, actor, outside_steps=outside_steps)
    who = connection.call(authors.among(connection.database, workspace, versions, choice))
    own = [each for each in changes.differences if any(map(who.is_own, filter(None, (each.path, each.old_path))))]
    shared = frozenset(each.path for each in own if who.is_others(each.path))
    hidden, in_sandbox = len(changes.differences) - len(own), any(p.startswith(_IN_LAYER) for p in who.own)
    return changes._replace(differences=own, hidden=hidden, shared=shared, in_sandbox=in_sandbox)


def of_task(history: History, task: int | str, within: Sequence[PathLike] = ()) -> Changes:
    """The task's own changes, without what others wrote meanwhile."""
    return _of(history, history.compare(None, "now", within, True, False, task))


def filtered(history: History, comparison: Comparison, chosen: PathFilter) -> Changes:
    changes = _of(history, comparison)
    return changes._replace(differences=chosen.of_comparison(comparison, changes.differences))


def of_draft(workspace: WorkspaceHandle, draft: Draft) -> Changes:
    call, check = workspace.connection.call, read_checks.of(workspace.connection, workspace.branch, workspace.caller)
    if draft.returns_to_source and draft.source:
        target = call(draft.trees.view(draft.source))
        comparison = Comparison(
            draft.database, draft.branch.workspace_id, draft.view, target, renames=True, check=check
        )
        return _of(workspace, comparison)

    def patches(chosen: Sequence[Difference]) -> Iterator[Patch]:
        if check:
            call(check.refuse("preview an edit's content"))
        return (call(draft_patches.patch(draft, difference)) for difference in chosen)

    changes, content = draft.changes(), partial(draft_patches.new_content, draft)
    in_git = call(events.between(draft.database, draft.branch.workspace_id, changes, draft.view, content))
    return Changes(changes, patches, tip_of(draft.view), None, source=draft.source, repositories=in_git)


def digest(workspace: WorkspaceHandle, draft: Draft, seen: Reviewed) -> str:
    """Two drafts have the same digest only if they put the same content at the same paths."""
    return workspace.connection.call(draft_patches.digest(draft, seen))


def reviewed(workspace: WorkspaceHandle, head: int, source: int | None = None, waived: Sequence[str] = ()) -> Reviewed:
    """Records which trees a preview shows, and which log files programs are appending to in them."""
    connection, held = workspace.connection, list(open_logs(workspace, head).values())
    active = previews.active_logs(connection.database, workspace.branch.workspace_id, [head, source or head], held)
    return Reviewed(head, source, connection.call(active), tuple(waived))


def open_logs(workspace: WorkspaceHandle, head: int) -> dict[int, str]:
    """The inode and the path of each log that a program holds open."""
    call, database, branch = workspace.connection.call, workspace.connection.database, workspace.branch
    files, view = list_open_files(workspace), call(Trees(database, branch.workspace_id).view(head))
    inodes = call(log_files.among(Draft(database, branch, view, "rollback", Caller()), files))
    return {file.inode: spelled(file.path) for file in files if file.inode in inodes}


def active_logs(workspace: WorkspaceHandle) -> frozenset[int]:
    """The inodes of the log files that are being written, even by a program that reopens its log for each line."""
    workspace.flush()
    view, trees = workspace.history().view("now"), Trees(workspace.connection.database, workspace.branch.workspace_id)
    wanted = [in_tree(path) for path in reviewed(workspace, tip_of(view)).logs]
    return frozenset(inode for inode, _ in workspace.connection.call(trees.find_all(view, wanted)).values())


def changed_since(workspace: WorkspaceHandle, seen: Reviewed, head: int, source: int | None = None) -> list[str]:
    """The paths that are no longer as they were reviewed."""
    connection, number = workspace.connection, workspace.branch.workspace_id
    return connection.call(previews.changed_since(connection.database, number, seen, head, source))


def _of(owner: History | WorkspaceHandle, comparison: Comparison) -> Changes:
    connection = owner.connection
    found = {change.difference: change for change in connection.call(comparison.changes())}

    def patches(chosen: Sequence[Difference]) -> Iterator[Patch]:
        return connection.iterate_pages(comparison.patches(connection.iterate, [found[each] for each in chosen]))

    return Changes(list(found), patches, tip_of(comparison.old), tip_of(comparison.new))
