"""Treats each .git directory as one unit, since a partly reverted repository may be corrupt.

A repository is either reverted whole or left alone. git's objects are never removed.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from pgfs.history.merge.git_directories import NAME, index_entries
from pgfs.history.revert.file_lineage import ChangeRun, FileLineage, Link, path_of
from pgfs.history.revert.file_states import FileState, FileStates
from pgfs.history.trees.nodes import Contents


class Repositories:
    def __init__(self, lineages: list[FileLineage]) -> None:
        self._repository_of = cache(self._find_repository)
        self.members: defaultdict[FileLineage, list[FileLineage]] = defaultdict(list)
        """Maps each .git directory to the lineages in it, including itself."""
        self._linked_outside: set[FileLineage] = set()
        """Files with hard links both inside and outside a repository, as after a local clone. confine()
        handles them.
        """
        self._unreverted: set[FileLineage] = set()
        self.left: list[bytes] = []
        """The paths of the repositories that keep some of the chosen work."""
        for lineage in lineages:
            links = {*lineage.links, *(link for run in lineage.runs for link in run.links)}
            parents = (
                [lineage]
                if lineage.is_directory
                else [parent for parent, _ in filter(None, links or [lineage.last_link])]
            )
            if len(homes := set(map(self._repository_of, parents))) > 1:
                self._linked_outside.add(lineage)
            elif home := next(iter(homes), None):
                self.members[home].append(lineage)

    async def settle(self, states: FileStates, contents: Contents, may_change: Callable[[FileLineage], bool]) -> None:
        """Rewrites the runs of each repository's members, so that Outcomes reverts all of them or none.

        A repository is left alone if someone else has changed it since the chosen work first did.
        """
        for repository, members in self.members.items():
            objects = {
                lineage for lineage in members if lineage.last_link and _is_object(lineage.last_link, repository)
            }
            others, changes = [lineage for lineage in members if lineage not in objects], []
            if is_touched := any(run.is_chosen for lineage in members for run in lineage.runs):
                changes = await _changes(others, repository, states, contents)
            start = min((run.version for run in changes if run.is_chosen), default=None)
            is_shared = start is not None and any(not run.is_chosen and run.latest > start for run in changes)
            may = is_touched and may_change(repository)
            if may and repository.is_gone and repository.runs[-1].is_chosen and is_shared:
                _undelete(members)
                self.left.append(repository.path)
                continue
            is_reverted = may and not is_shared and not self._is_new_with_objects(repository, objects)
            if not is_reverted:
                self._unreverted.add(repository)
                self.left += [repository.path] * (start is not None)
            occupied = {link for lineage in (*objects, *self._linked_outside) for link in lineage.links}
            for lineage in objects:  # objects that the work removed come back, since extra objects are harmless
                is_lost = lineage.is_gone and lineage.runs[-1].is_chosen and occupied.isdisjoint(lineage.runs[-1].links)
                _revert_from(
                    lineage, lineage.runs[-1].version if is_lost and may and (is_reverted or repository.links) else None
                )
            for lineage in others:
                _revert_from(lineage, start if is_reverted else None)

    def confine(self, outcomes: dict[FileLineage, FileState]) -> None:
        """Keeps each hard link that lies in a repository which is left alone, or among a repository's objects."""
        for lineage in self._linked_outside & outcomes.keys():
            wanted = {link for link in outcomes[lineage].links if self._repository_of(link[0]) not in self._unreverted}
            for link in lineage.links:
                if (home := self._repository_of(link[0])) and (home in self._unreverted or _is_object(link, home)):
                    wanted.add(link)
            outcomes[lineage] = outcomes[lineage]._replace(links=frozenset(wanted))

    def _is_new_with_objects(self, repository: FileLineage, objects: set[FileLineage]) -> bool:
        """Whether the work created the repository, and it holds objects that a revert would lose."""
        if not any(run.is_chosen and not run.links for run in repository.runs[:1]):
            return False
        links = (
            link for lineage in (*objects, *self._linked_outside) if not lineage.is_directory for link in lineage.links
        )
        return any(self._repository_of(link[0]) is repository and _is_object(link, repository) for link in links)

    def _find_repository(self, directory: FileLineage) -> FileLineage | None:
        """The outermost .git directory at or above this one."""
        found = None
        while directory.last_link:
            links = [directory.last_link, *(directory.runs[0].links if directory.runs else ())]
            found = directory if any(name == NAME for _, name in links) else found
            directory = directory.last_link[0]
        return found


def _revert_from(lineage: FileLineage, start: int | None) -> None:
    """Makes the revert return the file to its state before the first chosen run that reaches `start`.

    Without such a run, or without `start`, the file is left alone.
    """
    for index, run in enumerate(lineage.runs if start else ()):
        if start and run.is_chosen and run.latest >= start:
            lineage.runs = [*(replace(earlier, is_chosen=False) for earlier in lineage.runs[:index]), run]
            return
    lineage.runs = []


def _undelete(members: list[FileLineage]) -> None:
    """For a deleted repository in which others had worked too: brings it back as it was when its deletion began."""
    built = max(lineage.arrived for lineage in members)
    for lineage in members:
        lineage.runs = []
        if lineage.is_gone and lineage.last_link and lineage.ended > built:
            links = frozenset([lineage.last_link])
            lineage.runs = [ChangeRun(lineage.ended, is_chosen, lineage.inode, links) for is_chosen in (False, True)]


def _is_object(link: Link, repository: FileLineage) -> bool:
    names = path_of(link)[len(repository.path) :].split(b"/")
    return b"objects" in names and b"refs" not in names[: names.index(b"objects")]


async def _changes(
    members: list[FileLineage], repository: FileLineage, states: FileStates, contents: Contents
) -> list[ChangeRun]:
    """The runs that changed the repository. Even `git status` rewrites the index, so only its staged entries count."""
    files = [lineage for lineage in members if lineage is repository or not lineage.is_directory]
    found = []
    for lineage, run, before, after in await states.changes(files, contents):
        staged = None
        if before.node and after.node and lineage.path.endswith(b"/index"):
            staged = await index_entries(contents, before.node)
        if staged is None or (after.node and staged != await index_entries(contents, after.node)):
            found.append(run)
    return found
