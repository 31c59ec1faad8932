"""The page that shows what takes space, as `pgfs du` does."""

from pgfs.api.admin import usage
from pgfs.api.limits import quotas
from pgfs.api.steps import step_journal
from pgfs.console.views import Page
from pgfs.console.visit import Visit
from pgfs.errors import UsageError
from pgfs.model.disk_usage import Grouping

_GROUPINGS: tuple[Grouping, ...] = ("path", "actor", "branch", "step")


def storage(visit: Visit) -> Page:
    by = next((each for each in _GROUPINGS if each == (visit.text("by") or "path")), None)
    if by is None:
        raise UsageError("Space cannot be grouped that way.", f"choose from {', '.join(_GROUPINGS)}")
    found = usage.du(visit.history, visit.os_path, by=by)
    largest = max([1, *(row.frees + row.shared for row in found.rows)])
    steps = step_journal.by_number(visit.history, (int(row.name) for row in found.rows if by == "step" and row.name))
    quota = quotas.quota(visit.workspace)
    return Page("storage", usage=found, largest=largest, groupings=_GROUPINGS, quota=quota, steps=steps)
