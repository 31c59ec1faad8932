"""Finds files by their paths, present or deleted. What is generated is counted, and not listed."""

import stat
from collections import Counter
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from pgfs.history.generated import valuable
from pgfs.history.generated.classifier import Generated, GeneratedPaths
from pgfs.history.search import deleted_files
from pgfs.history.search.deleted_files import Candidate
from pgfs.history.search.log_selection import LogSelection
from pgfs.model import paths
from pgfs.model.branches import Branch
from pgfs.model.history import Removal
from pgfs.model.versions import View
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees

T = TypeVar("T")


@dataclass
class Deleted:
    removal: Removal
    inside: int = 0
    """For a directory, how many paths went with it."""


@dataclass
class Matches(Generic[T]):
    rows: list[T] = field(default_factory=list)
    has_more: bool = False
    """The search stopped early, so the counts below may be short too."""
    generated: Counter[str] = field(default_factory=Counter)
    """How many more lie in each generated directory."""
    temporary: int = 0
    """How many more are editors' temporary files."""


@dataclass(frozen=True)
class PathQuery:
    within: str
    text: str
    """Each of its words must be in the path, in any case."""
    most: int
    lists_temporary: bool = False

    def matches(self, path: str) -> bool:
        return all(word in path.casefold() for word in self.text.casefold().split())

    def is_folded(self, path: str, generated: Generated | None, found: Matches[T]) -> bool:
        """If so, it counts the path in `found`."""
        if not generated or valuable.has_valuable_name(paths.in_tree(path)):
            return False
        if generated.reason == "temporary":
            found.temporary += not self.lists_temporary
            return not self.lists_temporary
        top = paths.spelled(generated.top)
        if is_folded := top != path and not f"{self.within}/".startswith(f"{top}/"):
            found.generated[top] += 1
        return is_folded


async def present(database: Database, branch: Branch, view: View, query: PathQuery) -> Matches[str]:
    """A directory ends in a slash, and stands for all that is in it. The paths nearest to the top come first."""
    trees = Trees(database, branch.workspace_id, lists_layer=False)
    known, found = GeneratedPaths(database, branch.workspace_id, [view]), Matches[str]()
    if (top := await trees.find(view, query.within)) is None:
        return found
    async for page in trees.walk(view, top, paths.in_tree(query.within)):
        wanted = [
            (path, stat.S_ISDIR(attributes.mode))
            for path, _, attributes in page
            if query.matches(paths.spelled(path))
            if (parent := paths.spelled(paths.split(path)[0])) == query.within or not query.matches(parent)
        ]
        generated = await known.classify(wanted)
        for path, is_directory in sorted(wanted):
            if not query.is_folded(paths.spelled(path), generated.get(path), found):
                found.rows.append(paths.spelled(path) + "/" * is_directory)
        if len(found.rows) > query.most:
            return _cut(found, query.most)
    return found


async def deleted(database: Database, branch: Branch, view: View, query: PathQuery) -> Matches[Deleted]:
    """Newest first. A directory stands for all that went with it. `view` has the ignore rules."""
    known, found = GeneratedPaths(database, branch.workspace_id, [view]), Matches[Deleted]()
    reader = await deleted_files.Reader.open(database, branch, LogSelection(query.within))
    directories: dict[bytes, Deleted] = {}
    waiting: list[Candidate] = []

    async def list_waiting() -> None:
        for removal in await reader.described(waiting):
            found.rows.append(row := Deleted(removal))
            if removal.file_kind == "directory" and removal.path != query.within:
                directories[paths.in_tree(removal.path)] = row
        waiting.clear()

    async for page in reader.candidates():
        wanted = [(paths.in_tree(each.path), each) for each in page if query.matches(each.path)]
        generated = await known.classify((path, each.is_directory) for path, each in wanted)
        for path, each in wanted:
            above = filter(None, map(directories.get, paths.upwards(paths.split(path)[0])))
            if row := next((row for row in above if each.version > int(row.removal.ref[1:])), None):
                row.inside += 1
            elif not query.is_folded(each.path, generated.get(path), found):
                waiting.append(each)
                if each.is_directory or len(found.rows) + len(waiting) > query.most:
                    await list_waiting()
                if len(found.rows) > query.most:
                    return _cut(found, query.most)
        await list_waiting()
    return found


def _cut(found: Matches[T], most: int) -> Matches[T]:
    found.rows, found.has_more = found.rows[:most], True
    return found
