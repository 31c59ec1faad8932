"""A list of changes as people and models should read it: the sources first, and what is generated in a few lines."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, TypeVar

import msgspec

from pgfs.model.changes import Difference, RepositoryChange
from pgfs.model.databases import described
from pgfs.model.history import Removal
from pgfs.util.text import listed

E = TypeVar("E")

LISTED_FOLDS = 20
_MOST_EVENTS = 6


class Fold(msgspec.Struct, frozen=True):
    """The changes to generated files in one directory."""

    path: str
    is_whole: bool
    """The directory itself is generated. Otherwise it is a directory of sources, with some generated files in it."""
    differences: list[Difference]

    @property
    def changes(self) -> dict[str, int]:
        """How many files were added, modified, renamed and deleted. Directories count only if there is no file."""
        counts: dict[str, int] = {}
        for each in [each for each in self.differences if each.kind != "directory"] or self.differences:
            counts[each.change] = counts.get(each.change, 0) + 1
        return counts

    def describe(self) -> str:
        """As in "node_modules/: 1,030 added"."""
        directory = f"{self.path[1:] or '.'}/"
        if not self.is_whole:
            names = [each.path.rpartition("/")[2] for each in self.differences]
            return f"{directory}: {counted(self.changes)} ({listed(names, 3)})"
        return f"{directory}: {counted(self.changes)}"


class Folded(msgspec.Struct, Generic[E], frozen=True):
    """A line of a log: what one actor did in one generated directory, with no change to a source in between."""

    entries: list[E]
    """Newest first."""
    path: str
    summary: str


class Overview(msgspec.Struct, frozen=True):
    sources: list[Difference] = []
    valuable: list[Difference] = []
    """Ignored files that no build can make again, such as .env and databases. They are never folded."""
    folds: list[Fold] = []
    repositories: list[RepositoryChange] = []
    databases: list[Difference] = []

    @property
    def shown(self) -> list[Difference]:
        """The changes to list one by one, in order."""
        return self.sources + self.valuable

    def first(self, differences: Sequence[Difference]) -> list[Difference]:
        """All of the differences, with the shown ones in front."""
        return list(dict.fromkeys([*self.shown, *differences]))

    def folded_lines(self, most: int | None = None, opener: str = "") -> Iterator[str]:
        """A line for each database and repository, and for the `most` largest folds. Paths are not escaped.

        `opener` ends the line of each fold, and says how to see its files.
        """
        ending = f"; {opener}" * bool(opener)
        yield from (described(each.path.rpartition("/")[2], each.change) for each in self.databases)
        for repository in self.repositories:
            yield describe_repository(repository)
        folds = self.folds
        if most is not None and len(folds) > most + 1:
            largest = {fold.path for fold in sorted(folds, key=lambda fold: -len(fold.differences))[:most]}
            folds = [fold for fold in folds if fold.path in largest]
        yield from (fold.describe() + ending for fold in folds)
        if len(folds) < len(self.folds):
            rest = Fold("/", True, [each for f in self.folds if f.path not in largest for each in f.differences])
            yield f"{len(self.folds) - len(folds):,} more directories: {counted(rest.changes)}{ending}"


def describe_repository(repository: RepositoryChange) -> str:
    """As in ".git/: main moved from a1b2c3d to c3d4e5f"."""
    return f"{repository.path[1:]}/: {summary_of(repository)}"


def summary_of(repository: RepositoryChange) -> str:
    events = repository.events
    more = [f"and {len(events) - _MOST_EVENTS:,} more"] * (len(events) > _MOST_EVENTS)
    return "; ".join(events[:_MOST_EVENTS] + more)


def counted(changes: Mapping[str, int]) -> str:
    return ", ".join(f"{number:,} {change}" for change, number in sorted(changes.items()))


def ref_before(removals: Folded[Removal]) -> str:
    """A ref from before them all. A directory's own also has a .env in it, whose removal is a line by itself."""
    return min((each.ref for each in removals.entries), key=lambda ref: int(ref.removeprefix("v")))
