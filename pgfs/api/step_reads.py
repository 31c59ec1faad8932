"""Records the files that a program reads through the Python API inside a step() block. A mount records all others."""

from collections.abc import Callable

from pgfs.api import identity
from pgfs.api.connection import ServerConnection
from pgfs.history.journal import reads
from pgfs.model import paths
from pgfs.model.branches import Branch
from pgfs.store.log import seals


def recorder(connection: ServerConnection, branch: Branch) -> Callable[[str], object]:
    """Returns a function that takes the path. Get it before the file is looked up, or a purged name might return."""
    if not (step := identity.open_step(branch)):
        return lambda _: None
    last_purge = connection.call(seals.last_purge(connection.database, branch.workspace_id))
    return lambda path: connection.call(
        reads.add(connection.database, branch, last_purge, [(step, paths.in_tree(path))])
    )
