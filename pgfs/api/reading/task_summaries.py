"""Lists tasks, each with a summary of its changes."""

from msgspec.structs import replace

from pgfs.api.databases import summaries
from pgfs.api.history import History
from pgfs.api.reading import overview
from pgfs.api.steps.task_journal import listed
from pgfs.errors import ThinnedError
from pgfs.model.tasks import Task
from pgfs.model.versions import tip_of

_MOST_FOLDS = 8


def tasks(history: History, *numbers: int | str, actor: str | None = None, limit: int | None = None) -> list[Task]:
    """The tasks with these numbers, from any branch, or else this branch's latest. Oldest first.

    A number may also be "last".
    """
    found, allowance = listed(history, *numbers, actor=actor, limit=limit), None if numbers else summaries.for_listing()
    return [summarised(history, task, allowance) for task in reversed(found)][::-1]


def summarised(history: History, task: Task, allowance: summaries.Allowance) -> Task:
    try:
        compared = history.compare(None, "now", (), True, False, task.task)
        differences = history.connection.call(compared.differences())
        found = overview.of(history, differences, tip_of(compared.old), tip_of(compared.new))
    except ThinnedError:
        return task
    return replace(
        task, changes=found.shown, generated=sum(sum(fold.changes.values()) for fold in found.folds),
        folded=list(found.folded_lines(_MOST_FOLDS)), repositories=found.repositories,
        databases=summaries.of_task(history, task.task, allowance),
    )  # fmt: skip
