"""The queries behind the console's timeline: a branch's events, and whether anything has changed."""

from datetime import datetime

from pgfs.api.connection import ServerConnection
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.history import History
from pgfs.history import branches
from pgfs.history.edits.actions import Actions, Direction, UndoableAction
from pgfs.history.journal import steps
from pgfs.history.timeline import pages
from pgfs.model import paths
from pgfs.model.branches import Branch
from pgfs.model.steps import Step
from pgfs.model.timeline import Event, Merged, Pulse, Timeline
from pgfs.store.log import operations

_MERGES = 200


def timeline(
    history: History, before: datetime | None = None, actor: str | None = None, size: int = 50, era: int | None = None
) -> Timeline:
    connection = history.connection
    return connection.call(
        pages.page(connection.database, history.branch, before, actor and paths.storable(actor), size, era)
    )


def of_step(history: History, step: Step) -> Event:
    """The step's event on this branch, without its file changes. A step of another branch has no versions, and counts
    as in effect.
    """
    return history.connection.call(pages.of_step(history.connection.database, history.branch, step))


def reach(history: History, step: int) -> int | None:
    """The last version on the step's own branch that it wrote, counting nested steps and programs that they left
    running.
    """
    return history.connection.call(steps.reach(history.connection.database, history.branch.workspace_id, step))


def next_to_reverse(workspace: WorkspaceHandle, direction: Direction) -> tuple[UndoableAction | None, Step | None]:
    """The caller's action that an undo or redo without a ref would take back, and any newer step of another actor that
    prevents that.
    """
    workspace.flush()
    call, database, branch = workspace.connection.call, workspace.connection.database, workspace.branch
    actions, actor = call(Actions.load(database, branch, workspace.history().view("now"))), workspace.caller().actor
    own = actions.next_of(actor, direction)
    number = call(actions.newer_step(actor, own)) if direction == "undo" else None
    newer = call(steps.numbered(database, branch.workspace_id, [number]))[0] if number else None
    return own.action if own else None, newer


def moments(history: History, versions: list[int]) -> dict[int, datetime]:
    return history.connection.call(
        operations.times_of(history.connection.database, history.branch.workspace_id, versions)
    )


def other_branch_of(history: History, version: int) -> str | None:
    """The name of the version's branch, unless the version lies in this branch's own past."""
    return history.connection.call(branches.other_than(history.connection.database, history.branch, version))


def merges(history: History) -> list[Merged]:
    return history.connection.call(branches.merges(history.connection.database, history.branch.workspace_id, _MERGES))


def pulse(connection: ServerConnection, branch: Branch) -> Pulse:
    """Tells whether the branch has changed. It makes no mount commit its queue, so it is cheap to call often."""
    return connection.call(pages.pulse(connection.database, branch))
