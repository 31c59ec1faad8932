"""Finds out whether the policy's unreadable paths apply to the caller of a command."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from pgfs.api import identity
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
    if not (policy.unreadable and policy.binds(caller := who())):
        return None
    from pgfs.history.unreadable import ReadCheck
    from pgfs.policy.unreadable import Unreadable

    return ReadCheck(connection.database, branch, caller, Unreadable(policy))


def require_all(connection: ServerConnection, branch: Branch, who: Callable[[], Caller], action: str) -> None:
    """For an action that could show any file of the workspace."""
    if check := of(connection, branch, who):
        connection.call(check.refuse(action))


def require_whole_database(connection: ServerConnection, action: str) -> None:
    """For an action that could show any file of any workspace."""
    for workspace in connection.call(policies.workspaces_with_one(connection.database)):
        for branch in connection.call(workspaces.branches(connection.database, workspace))[:1]:
            require_all(connection, branch, partial(identity.caller, branch), action)
