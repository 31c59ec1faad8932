"""Merges, restores, undoes and redoes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from pgfs.api.edits import atomic_edit, revert_replay
from pgfs.api.steps import policy_checks
from pgfs.daemon.control import protocol
from pgfs.errors import UsageError
from pgfs.history import refs
from pgfs.history.edits import restore as restoring
from pgfs.history.edits import undo
from pgfs.history.edits.actions import Actions, Direction, Target
from pgfs.history.merge import tree_merge
from pgfs.history.merge.drivers import Drivers
from pgfs.model.edits import Driver, Programs, Side, checked_side
from pgfs.model.paths import PathLike, in_tree, storable
from pgfs.model.refs import Ref
from pgfs.model.reports import Edit

if TYPE_CHECKING:
    from pgfs.api.workspace import Workspace


def merge(
    workspace: "Workspace",
    ref: str,
    paths: Sequence[PathLike],
    prefer: Side | None,
    include_ignored: bool,
    drivers: Mapping[str, str | Driver],
    dry_run: bool,
    expect: str | None,
    programs: Programs,
) -> Edit:
    options = tree_merge.MergeOptions(
        checked_side(prefer), include_ignored, _in_tree(workspace, paths), Drivers(drivers)
    )
    source = _version(workspace, ref)
    return atomic_edit.apply(
        workspace, "merge", lambda draft: tree_merge.merge(draft, source, options), dry_run, expect, programs=programs
    )


def restore(
    workspace: "Workspace",
    ref: str,
    paths: Sequence[PathLike],
    skip_thinned: bool,
    dry_run: bool,
    expect: str | None,
    programs: Programs,
) -> Edit:
    if not (wanted := _in_tree(workspace, paths)):
        raise UsageError("There is no path to restore.", "name one, or take the whole tree back with pgfs rollback")
    source = _version(workspace, ref)
    return atomic_edit.apply(
        workspace,
        "restore",
        lambda d: restoring.restore(d, source, wanted, ref, skip_thinned),
        dry_run,
        expect,
        programs=programs,
    )


def reverse(
    workspace: "Workspace",
    direction: Direction,
    ref: str | None,
    prefer: Side | None,
    manner: revert_replay.RevertOptions,
    include_late: bool = False,
) -> Edit:
    preferred = checked_side(prefer)
    if ref is not None:
        ref = storable(ref)
        direction = _permitted(workspace, ref, direction).direction
    return revert_replay.take_back(
        workspace, direction, lambda draft: undo.reverse(draft, direction, ref, preferred, include_late), manner
    )


@contextmanager
def atomic(workspace: "Workspace") -> Iterator[None]:
    workspace.require_present()
    _strangers(workspace)  # the mount notes them from now on
    start = _version(workspace, "now")
    try:
        yield
    except BaseException:
        workspace.settle()
        atomic_edit.apply(workspace, "revert", partial(undo.take_back, start=start, spared=_strangers(workspace)))
        raise


def _strangers(workspace: "Workspace") -> list[int]:
    """A program without a name of its own shares its actor with the user's editor, whose saves must stay."""
    daemon = None if workspace.caller().is_agent else workspace.daemon()
    return daemon.ask(protocol.ListStrangers(), list[int]) if daemon else []


def _permitted(workspace: "Workspace", ref: str, direction: Direction) -> Target:
    workspace.settle()
    connection, view = workspace.connection, workspace.history().view("now")
    actions = connection.call(Actions.load(connection.database, workspace.branch, view))
    target = connection.call(actions.named(ref, direction))
    if (entry := target.entry).actor != workspace.caller().actor:
        what = target.action.name if entry.kind == "step" else f"the {entry.kind}"
        policy_checks.require(workspace, "take-back-others", f"take back {what} of {entry.actor}")
    return target


def _version(workspace: "Workspace", ref: str) -> int:
    wanted, connection = Ref.here(ref), workspace.connection
    workspace.settle()
    return connection.call(refs.resolve(connection.database, workspace.branch, wanted))


def _in_tree(workspace: "Workspace", paths: Sequence[PathLike]) -> set[bytes]:
    if "" in paths:
        raise UsageError("A path is empty.", "write . for the whole directory")
    return {in_tree(workspace.path(path)) for path in paths}
