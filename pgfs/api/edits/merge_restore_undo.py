"""Merge, restore, undo, redo and atomic blocks. pgfs.history drafts each edit, and atomic_edit commits it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from pgfs.api import policy_checks, read_checks
from pgfs.api.edits import atomic_edit, pending_commits, revert_replay
from pgfs.api.edits.revert_replay import RevertOptions, ShowEffects
from pgfs.api.handle import WorkspaceHandle
from pgfs.daemon.control import protocol
from pgfs.errors import UsageError
from pgfs.history import refs
from pgfs.history.edits.actions import Actions, Direction, Target
from pgfs.history.edits.restore import restore as draft_restore
from pgfs.history.edits.undo import reverse, take_back
from pgfs.history.merge import tree_merge
from pgfs.history.merge.drivers import BUILT_IN, Drivers
from pgfs.model.changes import Edit
from pgfs.model.edits import Driver, Inverses, Side, checked_side, programs_option
from pgfs.model.paths import PathLike, in_tree, storable
from pgfs.model.refs import Ref


def merge(
    workspace: WorkspaceHandle,
    ref: str,
    *paths: PathLike,
    prefer: Side | None = None,
    choices: Mapping[str, Side] | None = None,
    include_ignored: bool = False,
    drivers: Mapping[str, str | Driver] | None = None,
    stop_programs: bool = False,
    force: bool = False,
    dry_run: bool = False,
    expect: str | None = None,
) -> Edit:
    """Merges the changes of a branch or any other ref into this tree, or only its changes to these paths.

    A conflict raises EditConflictError and changes nothing, unless a side is picked: `choices` maps the `path`
    of a conflict to its side, and `prefer` settles all others. `drivers` maps globs to built-in drivers, commands or
    functions. `expect` comes from a dry run, as for rollback().
    """
    programs = programs_option(stop_programs, force)
    chosen = {"/" + path.lstrip("/"): side for path, side in (choices or {}).items() if checked_side(side)}
    options = tree_merge.MergeOptions(
        checked_side(prefer), include_ignored, _in_tree(workspace, paths), Drivers(drivers or {}), choices=chosen
    )
    if not all(driver in BUILT_IN for driver in (drivers or {}).values()):
        read_checks.require_all(workspace.connection, workspace.branch, workspace.caller, "run a merge driver")
    source = _version(workspace, ref)
    return atomic_edit.apply(
        workspace, "merge", lambda draft: tree_merge.merge(draft, source, options), dry_run, expect, programs=programs
    )


def restore(
    workspace: WorkspaceHandle,
    ref: str,
    *paths: PathLike,
    skip_thinned: bool = False,
    stop_programs: bool = False,
    force: bool = False,
    dry_run: bool = False,
    expect: str | None = None,
) -> Edit:
    """Makes these paths as they were at a ref of any branch, and removes the files that they did not contain then.

    Files whose old content gc has thinned stay as they are, and the result names them. If that leaves nothing to
    restore, it raises an error, unless `skip_thinned` is set.
    """
    programs = programs_option(stop_programs, force)
    if not (wanted := _in_tree(workspace, paths)):
        raise UsageError("There is no path to restore.", "name one, or take the whole tree back with pgfs rollback")
    source = _version(workspace, ref)
    return atomic_edit.apply(
        workspace,
        "restore",
        lambda d: draft_restore(d, source, wanted, ref, skip_thinned),
        dry_run,
        expect,
        programs=programs,
    )


def undo(
    workspace: WorkspaceHandle,
    ref: str | None = None,
    *,
    prefer: Side | None = None,
    include_late: bool = False,
    inverses: Inverses = "run",
    show: ShowEffects | None = None,
    stop_programs: bool = False,
    force: bool = False,
    dry_run: bool = False,
    expect: str | None = None,
) -> Edit:
    """Takes back "step:N", or the rollback or edit that has this version. Later writes stay.

    Without a ref, it takes back this actor's latest action, but raises ConflictError if another actor's step is newer.
    """
    options = RevertOptions(inverses, show, dry_run, expect, programs_option(stop_programs, force))
    return _reverse(workspace, "undo", ref, prefer, options, include_late)


def redo(
    workspace: WorkspaceHandle,
    ref: str | None = None,
    *,
    prefer: Side | None = None,
    stop_programs: bool = False,
    force: bool = False,
    dry_run: bool = False,
    expect: str | None = None,
) -> Edit:
    """Takes back an undo: by default this actor's latest. `ref` is the undo's version, or the ref that it took back."""
    options = RevertOptions(dry_run=dry_run, expect=expect, programs=programs_option(stop_programs, force))
    return _reverse(workspace, "redo", ref, prefer, options)


def _reverse(
    workspace: WorkspaceHandle,
    direction: Direction,
    ref: str | None,
    prefer: Side | None,
    options: RevertOptions,
    include_late: bool = False,
) -> Edit:
    preferred = checked_side(prefer)
    if ref is not None:
        ref = storable(ref)
        direction = _permitted(workspace, ref, direction).direction
    return revert_replay.take_back(
        workspace, direction, lambda draft: reverse(draft, direction, ref, preferred, include_late), options
    )


@contextmanager
def atomic(workspace: WorkspaceHandle) -> Iterator[None]:
    """If the block raises, the writes of this program and its child processes during the block are taken back.

    Other actors' work stays. If one of them has changed the same lines, ConflictError is raised instead, and nothing is
    taken back.
    """
    workspace.require_writable()
    _unrelated_writers(workspace)  # the first request makes the mount start recording them
    pending_commits.write_out(workspace)
    start = _version(workspace, "now")
    try:
        yield
    except BaseException:
        pending_commits.write_out(workspace)
        workspace.flush()
        atomic_edit.apply(workspace, "revert", partial(take_back, start=start, spared=_unrelated_writers(workspace)))
        raise


def _unrelated_writers(workspace: WorkspaceHandle) -> list[int]:
    """The processes that write under the caller's actor, but that it did not start.

    A program that is not an agent shares its actor with the user's editor, whose saves must not be taken back.
    """
    daemon = None if workspace.caller().is_agent else workspace.daemon()
    return daemon.ask(protocol.ListStrangers(), list[int]) if daemon else []


def _permitted(workspace: WorkspaceHandle, ref: str, direction: Direction) -> Target:
    """The action that the ref names. Refuses if that is another actor's, and the caller may not take it back."""
    workspace.flush()
    connection, view = workspace.connection, workspace.history().view("now")
    actions = connection.call(Actions.load(connection.database, workspace.branch, view))
    target = connection.call(actions.named(ref, direction))
    if (entry := target.entry).actor != workspace.caller().actor:
        what = target.action.name if entry.kind == "step" else f"the {entry.kind}"
        policy_checks.require(workspace, "take-back-others", f"take back {what} of {entry.actor}")
    return target


def _version(workspace: WorkspaceHandle, ref: str) -> int:
    wanted, connection = Ref.here(ref), workspace.connection
    workspace.flush()
    return connection.call(refs.resolve(connection.database, workspace.branch, wanted))


def _in_tree(workspace: WorkspaceHandle, paths: Sequence[PathLike]) -> set[bytes]:
    if "" in paths:
        raise UsageError("A path is empty.", "write . for the whole directory")
    return {in_tree(workspace.path(path)) for path in paths}
