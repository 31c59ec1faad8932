"""Who wrote each line of a file."""

from msgspec.structs import replace

from pgfs.api.history import History
from pgfs.errors import UsageError
from pgfs.history.journal import tasks
from pgfs.history.search import blame as blaming
from pgfs.model.history import BlameLine
from pgfs.model.paths import PathLike
from pgfs.model.versions import spell, tip_of


def blame(
    history: History,
    path: PathLike,
    at: str = "now",
    *,
    first: int | None = None,
    last: int | None = None,
) -> list[BlameLine]:
    """The lines of a text file, or those from `first` to `last` counted from 1, each with the write that made it.

    A line keeps its writer through renames, saves, merges and restores. Rolled-back writes do not count.
    """
    first = 1 if first is None else first
    if first < 1 or (last is not None and last < first):
        raise UsageError(
            "Lines count from 1, and the last cannot come before the first.", "ask for lines such as 10,20"
        )
    connection, view, workspace = history.connection, history.view(at), history.branch.workspace_id
    if history.read_check:
        history.open(spell(tip_of(view)), path)
    lines = connection.call(
        blaming.blame(connection.database, workspace, view, history.tree_path(path), at, first, last)
    )
    task_of = connection.call(tasks.of_steps(connection.database, workspace, {each.step or 0 for each in lines}))
    return [replace(each, task=task_of.get(each.step)) if each.step else each for each in lines]
