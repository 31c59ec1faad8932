"""Makes each .git one unit: taken back whole, but for its objects, or else left alone."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from pgfs.history.merge.git_directories import NAME, index_entries
from pgfs.history.revert.file_lineage import FileLineage, Spot, Turn, path_of
from pgfs.history.revert.file_states import FileState, FileStates
from pgfs.history.trees.nodes import Contents


class Repositories:
    def __init__(self, lives: list[FileLineage]) -> None:
        self._around = cache(self._find_around)
        self.members: defaultdict[FileLineage, list[FileLineage]] = defaultdict(list)
        self._straddlers: set[FileLineage] = set()
        """Files with a name in one and a name elsewhere, as after a local clone. They go by name."""
        self._untaken: set[FileLineage] = set()
        self.left: list[bytes] = []
        """Those that keep some of the work."""
        for life in lives:
            spots = {*life.spots, *(spot for turn in life.turns for spot in turn.spots)}
            parents = [life] if life.is_directory else [parent for parent, _ in filter(None, spots or [life.last_spot])]
            if len(homes := set(map(self._around, parents))) > 1:
                self._straddlers.add(life)
            elif home := next(iter(homes), None):
                self.members[home].append(life)

    async def settle(self, states: FileStates, contents: Contents, may_change: Callable[[FileLineage], bool]) -> None:
        """Rewrites the turns of all that lies in one."""
        for repository, members in self.members.items():
            objects = {life for life in members if life.last_spot and _is_object(life.last_spot, repository)}
            others, changes = [life for life in members if life not in objects], []
            if is_touched := any(turn.is_own for life in members for turn in life.turns):
                changes = await _changes(others, repository, states, contents)
            start = min((turn.version for turn in changes if turn.is_own), default=None)
            is_shared = start is not None and any(not turn.is_own and turn.latest > start for turn in changes)
            may = is_touched and may_change(repository)
            if may and repository.is_gone and repository.turns[-1].is_own and is_shared:
                _undelete(members)
                self.left.append(repository.path)
                continue
            is_taken = may and not is_shared and not self._is_new_with_objects(repository, objects)
            if not is_taken:
                self._untaken.add(repository)
                self.left += [repository.path] * (start is not None)
            occupied = {spot for life in (*objects, *self._straddlers) for spot in life.spots}
            for life in objects:  # those that the work removed come back in any case, and harm nothing
                is_lost = life.is_gone and life.turns[-1].is_own and occupied.isdisjoint(life.turns[-1].spots)
                _take_from(life, life.turns[-1].version if is_lost and may and (is_taken or repository.spots) else None)
            for life in others:
                _take_from(life, start if is_taken else None)

    def confine(self, outcomes: dict[FileLineage, FileState]) -> None:
        for life in self._straddlers & outcomes.keys():
            wanted = {spot for spot in outcomes[life].spots if self._around(spot[0]) not in self._untaken}
            for spot in life.spots:
                if (home := self._around(spot[0])) and (home in self._untaken or _is_object(spot, home)):
                    wanted.add(spot)
            outcomes[life] = outcomes[life]._replace(spots=frozenset(wanted))

    def _is_new_with_objects(self, repository: FileLineage, objects: set[FileLineage]) -> bool:
        if not any(turn.is_own and not turn.spots for turn in repository.turns[:1]):
            return False
        spots = (spot for life in (*objects, *self._straddlers) if not life.is_directory for spot in life.spots)
        return any(self._around(spot[0]) is repository and _is_object(spot, repository) for spot in spots)

    def _find_around(self, directory: FileLineage) -> FileLineage | None:
        """The outermost."""
        found = None
        while directory.last_spot:
            spots = [directory.last_spot, *(directory.turns[0].spots if directory.turns else ())]
            found = directory if any(name == NAME for _, name in spots) else found
            directory = directory.last_spot[0]
        return found


def _take_from(life: FileLineage, start: int | None) -> None:
    """Makes one own turn of all from the first own one that reaches a version."""
    for index, turn in enumerate(life.turns if start else ()):
        if start and turn.is_own and turn.latest >= start:
            life.turns = [*(replace(earlier, is_own=False) for earlier in life.turns[:index]), turn]
            return
    life.turns = []


def _undelete(members: list[FileLineage]) -> None:
    """Others had worked in it too, so it comes back just as it was when its removal began."""
    built = max(life.arrived for life in members)
    for life in members:
        life.turns = []
        if life.is_gone and life.last_spot and life.ended > built:
            spots = frozenset([life.last_spot])
            life.turns = [Turn(life.ended, is_own, life.inode, spots) for is_own in (False, True)]


def _is_object(spot: Spot, repository: FileLineage) -> bool:
    names = path_of(spot)[len(repository.path) :].split(b"/")
    return b"objects" in names and b"refs" not in names[: names.index(b"objects")]


async def _changes(
    members: list[FileLineage], repository: FileLineage, states: FileStates, contents: Contents
) -> list[Turn]:
    """The turns that changed it. Even `git status` rewrites the index, so only what is staged in it counts."""
    files = [life for life in members if life is repository or not life.is_directory]
    found = []
    for life, turn, before, after in await states.changes(files, contents):
        staged = None
        if before.node and after.node and life.path.endswith(b"/index"):
            staged = await index_entries(contents, before.node)
        if staged is None or (after.node and staged != await index_entries(contents, after.node)):
            found.append(turn)
    return found
