"""Takes back the chosen work in git repositories. history/git/ merges their parts, so their files need no lineages."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Self

from pgfs.history.edits.draft import Draft
from pgfs.history.git.git_files import NAME, GitFiles, Reader, looks_like_repository, may_be_bare
from pgfs.history.git.repository_merge import RepositoryMerge
from pgfs.history.revert.file_lineage import FileLineage, FileLineages, Link, path_of
from pgfs.history.revert.file_states import FileStates
from pgfs.history.revert.layout import Links
from pgfs.history.trees.changed_subtrees import ChangedSubtrees
from pgfs.history.trees.nodes import Node
from pgfs.model.git import locks
from pgfs.model.versions import View, tip_of, view_within

_OBJECT = re.compile(rb".*/objects(/(?!tmp_|\.tmp)[^/]+)*(?<!\.lock)", re.DOTALL)


class Repositories:
    """Takes the files inside each `.git` out of `lineages`. The `.git` itself stays, and may be moved or removed."""

    @classmethod
    async def find(cls, draft: Draft, lineages: FileLineages, view: View, subtrees: ChangedSubtrees) -> Self:
        bare = set()
        for lineage in lineages.all:
            if lineage.is_directory and any(may_be_bare(name) for _, name in _all_links(lineage)):
                for then in filter(None, (lineages.start, view)):
                    if await looks_like_repository(draft.trees, then, lineage.inode_at(tip_of(then))):
                        bare.add(lineage)
        return cls(draft, lineages, view, subtrees, bare)

    def __init__(
        self, draft: Draft, lineages: FileLineages, view: View, subtrees: ChangedSubtrees, bare: set[FileLineage]
    ) -> None:
        self._bare = bare
        self._draft, self._lineages, self._view, self._reader = draft, lineages, view, Reader(subtrees)
        self._repository_of = cache(self._find_repository)
        self._members: defaultdict[FileLineage, list[FileLineage]] = defaultdict(list)
        self._merges: dict[FileLineage, RepositoryMerge] = {}
        self.left: list[bytes] = []
        """The paths of the git directories that keep all of the chosen work."""
        staying = set[FileLineage]()
        for lineage in lineages.all:
            homes = {self._repository_of(parent) for parent, _ in _all_links(lineage)} or {None}
            if self._repository_of(lineage) is lineage:
                self._members.setdefault(lineage, [])
            elif None not in homes and not _is_lock_left_by_work(lineage):
                for home in filter(None, homes):
                    self._members[home].append(lineage)
                continue
            waiting = [lineage]
            for each in waiting:  # a file that was moved into a .git needs the directories above it
                staying.add(each)
                waiting += [parent for parent, _ in _all_links(each) if parent not in staying]
        for lineage in (each for members in self._members.values() for each in members if each in staying):
            lineage.runs = []
        lineages.all = [lineage for lineage in lineages.all if lineage in staying]

    async def decide(self, states: FileStates, may_change: Callable[[FileLineage], bool]) -> None:
        for repository, members in self._members.items():
            if not any(run.is_chosen for lineage in (repository, *members) for run in lineage.runs):
                continue
            merge = await self._without_work(repository, members)
            self.left += [repository.path + directory for directory in merge.kept]
            if may_change(repository):
                self._merges[repository] = merge
                await self._keep_git_files(states, [NAME + directory for directory in merge.kept if directory])
            else:
                self.left += [repository.path] * merge.has_changes
            if repository not in self._merges or b"" in merge.kept:
                repository.runs = []

    async def draft(self, links: Links) -> None:
        """Call once the rest of the tree is drafted. `links` are the final names."""
        for repository, merge in self._merges.items():
            names, lineage = [], repository
            while links[lineage]:
                ((lineage, name),) = links[lineage]
                names.append(b"/" + name)
            if links[repository]:
                await merge.draft(b"".join(reversed(names)))

    async def _without_work(self, repository: FileLineage, members: list[FileLineage]) -> RepositoryMerge:
        """Takes back each stretch of the work, the latest first."""
        now = tip_of(self._view)
        merge = RepositoryMerge(self._draft, await self._files(repository, now), is_merge=False)
        turns = [*self._lineages.turns_in_git({repository, *members}), (now + 1, False)]
        losses = sorted(version for member in members for version in _losses(member))
        later, befores = now + 1, []
        for (first, is_chosen), (end, _) in reversed(list(pairwise(turns))):
            if is_chosen:
                before = await self._files(repository, first - 1)
                await merge.apply(await self._files(repository, end - 1), before)
                following = next(iter(losses[bisect_left(losses, first) :]), now + 1)
                befores.append((before, following < end, following < later))
                later = first
        merge.finish()
        for before, is_lost_by_work, is_lost in befores:
            if is_lost_by_work or (is_lost and merge.has_changes):
                merge.needs_objects_of(before)
        return merge

    async def _files(self, repository: FileLineage, version: int) -> GitFiles:
        inode = repository.inode_at(version)
        view, top = view_within(self._view, version), None
        if inode and view and (a := (await self._draft.trees.attributes(view, [inode])).get(inode)) and a.nlink:
            top = Node(inode, a, view)
        return await GitFiles.load(self._reader, top)

    async def _keep_git_files(self, states: FileStates, directories: list[bytes]) -> None:
        """A worktree or a submodule in which others have worked keeps the file that leads to its git directory."""
        files = [f for f in self._lineages.all if directories and f.links and f.runs and f.path.endswith(b"/" + NAME)]
        for lineage, text in zip(files, await self._reader.read(await states.latest(files)), strict=True):
            if text.strip().endswith(tuple(directories)):
                lineage.runs = []

    def _find_repository(self, directory: FileLineage) -> FileLineage | None:
        """The innermost directory at or above this one that is a bare repository, or is or was named .git."""
        while directory.last_link:
            if directory in self._bare:
                return directory
            if directory.is_directory and any(name == NAME for _, name in _all_links(directory)):
                return directory
            directory = directory.last_link[0]
        return None


def _all_links(lineage: FileLineage) -> set[Link]:
    return {*lineage.links, *(link for run in lineage.runs for link in run.links), *filter(None, [lineage.last_link])}


def _is_lock_left_by_work(lineage: FileLineage) -> bool:
    """It goes like any other file that the work made. A git that was killed leaves one."""
    is_made = bool(lineage.runs) and not lineage.runs[0].links and all(run.is_chosen for run in lineage.runs)
    return is_made and not lineage.is_gone and locks.is_lock(lineage.path)


def _losses(lineage: FileLineage) -> list[int]:
    """If it is an object or a directory of them, the versions at which it may have been removed, moved or damaged."""
    names = [link for run in lineage.runs for link in run.links] + [
        *filter(None, [lineage.last_link])
    ] * lineage.is_gone
    if not any(_OBJECT.fullmatch(path_of(link)) for link in names):
        return []
    return [lineage.ended, *(run.version for run in lineage.runs if run.links and not lineage.is_directory)]
