"""Lists tasks from the journal alone. api/reading/task_summaries.py adds their changes."""

from msgspec.structs import replace

from pgfs.agents import vendors
from pgfs.api.arguments import checked_limit, spelled_task
from pgfs.api.history import History
from pgfs.history.journal import tasks as journal
from pgfs.model import paths
from pgfs.model.tasks import Task


def listed(history: History, *numbers: int | str, actor: str | None = None, limit: int | None = None) -> list[Task]:
    """The tasks with these numbers, or else this branch's latest. Oldest first."""
    call, database, branch = history.connection.call, history.connection.database, history.branch
    if numbers:
        wanted = [call(journal.find(database, branch, spelled_task(number))) for number in numbers]
    else:
        wanted = call(journal.latest(database, branch, actor and paths.storable(actor), checked_limit(limit)))
    found = call(journal.numbered(database, branch, wanted))
    return [
        replace(task, resume=way[0]) if (way := vendors.way_back(task.agent, task.session)) else task for task in found
    ]
