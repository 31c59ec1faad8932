"""Finds out whether the policy's unreadable paths apply to the caller of a command."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from pgfs.api import discovery, identity
from pgfs.api.connection import ServerConnection
from pgfs.history.journal import policies
from pgfs.model.branches import Branch
from pgfs.model.operations import Caller
from pgfs.store import workspaces

if TYPE_CHECKING:
    from pgfs.history.unreadable import ReadCheck


def of(connection: ServerConnection, branch: Branch, who: Callable[[], Caller]) -> "ReadCheck | None":
    """None if the caller may read every file."""
    policy = connection.call(policies.in_force(connection.database, branch.workspace_id)).policy
    if not (policy.unreadable and (caller := next(filter(policy.binds, _possible_callers(branch, who)), None))):
        return None
    from pgfs.history.unreadable import ReadCheck
    from pgfs.policy.unreadable import Unreadable

    return ReadCheck(connection.database, branch, caller, Unreadable(policy))


def _possible_callers(branch: Branch, who: Callable[[], Caller]) -> Iterator[Caller]:
    """A step's worker threads, and the processes that only its own mount knows, must not pass for a person's."""
    yield who()
    yield from identity.steps_elsewhere(branch)
    for daemon in discovery.daemons(lambda each: each.writes and each.branch.workspace_key == branch.workspace_key):
        yield identity.caller(branch, daemon)


def require_all(connection: ServerConnection, branch: Branch, who: Callable[[], Caller], action: str) -> None:
    """For an action that could show any file of the workspace."""
    if check := of(connection, branch, who):
        connection.call(check.refuse(action))


def require_whole_database(connection: ServerConnection, action: str) -> None:
    """For an action that could show any file of any workspace."""
    for workspace in connection.call(policies.workspaces_with_one(connection.database)):
        for branch in connection.call(workspaces.branches(connection.database, workspace))[:1]:
            require_all(connection, branch, partial(identity.caller, branch), action)
