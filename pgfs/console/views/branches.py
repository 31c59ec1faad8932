"""The workspace's branches, and how they fork and merge."""

from pgfs.api.branches import forks
from pgfs.api.reading import timeline
from pgfs.console import graph_layout
from pgfs.console.views import Page
from pgfs.console.visit import Visit
from pgfs.model.branches import BranchSummary

_DRAWN = 40


def branches(visit: Visit) -> Page:
    listed = forks.list_branches(visit.workspace)
    return Page("branches", branches=listed, graph=_graph(visit, listed, _DRAWN))


def graph_around(visit: Visit, most: int) -> graph_layout.Graph | None:
    return _graph(visit, forks.list_branches(visit.workspace), most)


def _graph(visit: Visit, listed: list[BranchSummary], most: int) -> graph_layout.Graph | None:
    """This branch, its parent, and those that changed last."""
    if len(listed) < 2:
        return None
    near = {visit.branch_name, *(branch.parent for branch in listed if branch.name == visit.branch_name)}
    chosen = {b.name for b in sorted(listed, key=lambda b: (b.name in near, b.changed_at), reverse=True)[:most]}
    return graph_layout.graph([branch for branch in listed if branch.name in chosen], timeline.merges(visit.history))
