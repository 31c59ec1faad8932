"""Lists tasks, each with a summary of its changes."""

from msgspec.structs import replace

from pgfs.api.arguments import checked_limit, spelled_task
from pgfs.api.history import History
from pgfs.errors import ThinnedError
from pgfs.history.journal import tasks as journal
from pgfs.model import paths
from pgfs.model.tasks import Task


def tasks(history: History, *numbers: int | str, actor: str | None = None, limit: int | None = None) -> list[Task]:
    """The tasks with these numbers, from any branch, or else this branch's latest. Oldest first.

    A number may also be "last".
    """
    return [summarised(history, task) for task in listed(history, *numbers, actor=actor, limit=limit)]


def listed(history: History, *numbers: int | str, actor: str | None = None, limit: int | None = None) -> list[Task]:
    """Like tasks(), but without their `changes`, which take most of the time."""
    call, database, branch = history.connection.call, history.connection.database, history.branch
    if numbers:
        wanted = [call(journal.find(database, branch, spelled_task(number))) for number in numbers]
    else:
        wanted = call(journal.latest(database, branch, actor and paths.storable(actor), checked_limit(limit)))
    return call(journal.numbered(database, branch, wanted))


def summarised(history: History, task: Task) -> Task:
    try:
        changes = history.diff(task=task.task)
    except ThinnedError:
        return task
    return replace(task, changes=changes)
