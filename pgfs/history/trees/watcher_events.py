"""The events that file watchers would get if a program turned one tree into another."""

import stat
from collections.abc import Collection, Iterator, Sequence

from pgfs.model.limits import LAYER_DIRECTORY
from pgfs.model.operations import ROOT, Attributes
from pgfs.model.versions import View
from pgfs.model.watcher_events import Call, DirectoryReplacement, WatcherEvent
from pgfs.store.trees import InodeChange, Trees

Place = tuple[int, bytes]


class Transition:
    """The change from one tree to another, from which events() derives what each watcher must be told."""

    def __init__(
        self,
        trees: Trees,
        old: View,
        new: View,
        changes: Sequence[InodeChange],
        successions: Sequence[DirectoryReplacement],
    ) -> None:
        """`changes` must be complete. A directory and the one that replaces it count as one directory that stays."""
        self._trees, self._old_view, self._new_view = trees, old, new
        self._new = {inode: attributes for inode, attributes, _ in changes}
        self._old: dict[int, Attributes] = {}
        self._asked: set[int] = set()
        self._entries = {
            (directory, name): (before, after)
            for directory, _, entries in changes
            for name, before, after in entries
            if (directory, name) != (ROOT, LAYER_DIRECTORY)
        }
        self._formerly = {a: b for each in successions for a, b in (each[:2], each[1::-1])}
        if successions:
            self._join(successions)
        self._left = {before: place for place, (before, _) in self._entries.items() if before}
        self._arrived = {after: place for place, (_, after) in self._entries.items() if after}

    def __len__(self) -> int:
        return len(self._new)

    def removes_directory(self) -> bool:
        """Whether a directory is removed, among the inodes that load() has fetched."""
        return any(self._is_removed(inode) and stat.S_ISDIR(a.mode) for inode, a in self._old.items())

    def moved_directories(self) -> set[int]:
        return {inode for inode in self._left if not self._is_removed(inode) and self._is_directory(inode)}

    def new_directories(self) -> set[int]:
        return {inode for inode in self._arrived if inode not in self._left and self._is_directory(inode)}

    async def load(self, watched: Collection[int]) -> None:
        """Fetches the attributes in the old tree that events() needs."""
        leaving = {before for (directory, _), (before, _) in self._entries.items() if before and directory in watched}
        wanted = leaving | {inode for inode in self._new if inode in watched} | set(self._staying())
        if missing := list(wanted - self._asked):
            self._asked.update(missing)
            found = await self._trees.attributes(self._old_view, [self._formerly.get(i, i) for i in missing])
            self._old |= {self._formerly.get(inode, inode): attributes for inode, attributes in found.items()}

    async def events(self, watched: Collection[int], carried: Collection[int]) -> list[WatcherEvent]:
        """The events for the watched inodes, in order. `carried` holds the inodes that lie below a moved directory."""
        await self.load(watched)
        moves = self._moves()
        inner, outer, arrivals = list[WatcherEvent](), list[WatcherEvent](), list[WatcherEvent]()
        for place, (before, after) in self._entries.items():
            is_in_removed = self._is_removed(place[0])
            if before and before not in moves and place[0] in watched and before in self._old:
                event = WatcherEvent(
                    "delete", (place,), after or 0, stat.S_ISDIR(self._old[before].mode), is_in_removed
                )
                (inner if is_in_removed else outer).append(event)
            if after and after not in moves and (place[0] in watched or after in watched) and not is_in_removed:
                arrivals += self._arrival(place, after, "write")
        moving = [
            WatcherEvent("move", both, inode, True)
            for inode, both in moves.items()
            if any(d in watched for d, _ in both)
        ]
        own = [*self._own_events(watched), *(WatcherEvent("move", (), inode) for inode in carried)]
        return [*inner, *own, *outer, *moving, *arrivals, *await self._rewrites(watched)]

    def files_in(self, directories: Collection[int]) -> list[WatcherEvent]:
        """The events for the files in new directories that have just got a watch. Programs may be
        running them by now.
        """
        return [
            event
            for place, (_, after) in self._entries.items()
            if after and place[0] in directories and (a := self._new.get(after)) and not stat.S_ISDIR(a.mode)
            for event in self._arrival(place, after, "modify" if a.mode & 0o111 else "write")
        ]

    def _join(self, successions: Sequence[DirectoryReplacement]) -> None:
        """Swaps the inode numbers of each replaced directory and its successor in the old tree."""
        entries = {place: pair for place, pair in self._entries.items() if place[0] not in self._formerly}
        for removed, successor, removed_held, successor_held, holds in successions:
            self._new |= dict(holds.values())
            entries |= {(removed, name): (inode, None) for name, inode in successor_held.items()}
            entries |= {(successor, name): (inode, None) for name, inode in removed_held.items()}
            entries |= {(successor, name): (removed_held.get(name), inode) for name, (inode, _) in holds.items()}
        relabelled = {place: (was and self._formerly.get(was, was), now) for place, (was, now) in entries.items()}
        self._entries = {place: (was, now) for place, (was, now) in relabelled.items() if was != now}

    def _arrival(self, place: Place, inode: int, filling: Call) -> Iterator[WatcherEvent]:
        yield WatcherEvent("create", (place,), inode, is_directory := self._is_directory(inode))
        if not is_directory:
            yield WatcherEvent(filling, (place,), inode)

    def _moves(self) -> dict[int, tuple[Place, Place]]:
        """The directory moves to report as moves: a moved directory keeps its watches, so watchers need its new name.

        A move from or to the path of another move would mislead them, and is reported as a deletion and a creation.
        """
        moved = {i: (self._left[i], self._arrived[i]) for i in self.moved_directories() if i in self._arrived}
        sources, destinations = ({both[side] for both in moved.values()} for side in (0, 1))
        return {
            inode: (source, destination)
            for inode, (source, destination) in moved.items()
            if not (source in destinations or destination in sources or self._is_removed(source[0]))
        }

    def _own_events(self, watched: Collection[int]) -> Iterator[WatcherEvent]:
        """Events on the watched inodes themselves. A watcher must learn when its inode leaves the path
        that it watches.
        """
        was_there = [i for i in self._new if i in watched and i in self._old and self._old[i].nlink]
        for inode in sorted(was_there, key=lambda inode: stat.S_ISDIR(self._old[inode].mode)):
            is_directory = stat.S_ISDIR(self._old[inode].mode)
            if self._is_removed(inode):
                yield WatcherEvent("delete", (), inode, is_directory)
            elif inode in self._left and not is_directory:
                yield WatcherEvent("move", (), inode)

    async def _rewrites(self, watched: Collection[int]) -> list[WatcherEvent]:
        calls: dict[int, list[Call]] = {}
        for inode in self._staying():
            if (before := self._old.get(inode)) and (after := self._new[inode]) and before.nlink:
                calls[inode] = list(_calls(before, after))
        places = await self._trees.places_of(self._new_view, [inode for inode in calls if calls[inode]])
        return [
            WatcherEvent(call, ((directory, name),), inode)
            for inode, directory, name in places
            if (inode in watched or directory in watched) and (directory, name) not in self._entries
            for call in calls[inode]
        ]

    def _staying(self) -> Iterator[int]:
        """The inodes that may have the same name in both trees."""
        for inode, a in self._new.items():
            if a and a.nlink and (inode not in self._arrived or (a.nlink > 1 and not stat.S_ISDIR(a.mode))):
                yield inode

    def _is_removed(self, inode: int) -> bool:
        return inode in self._new and not ((attributes := self._new[inode]) and attributes.nlink)

    def _is_directory(self, inode: int) -> bool:
        attributes = self._new.get(inode)
        return bool(attributes and stat.S_ISDIR(attributes.mode))


def _calls(old: Attributes, new: Attributes) -> Iterator[Call]:
    """Content is not compared. A write still shows in the ctime, even if the mtime was set back afterwards."""
    has_other_attributes = (old.mode, old.uid, old.gid, old.xattrs) != (new.mode, new.uid, new.gid, new.xattrs)
    is_explained = has_other_attributes or old.nlink != new.nlink
    is_written = (old.size, old.generation, old.mtime, old.mtime_ns) != (
        new.size,
        new.generation,
        new.mtime,
        new.mtime_ns,
    )
    if stat.S_ISREG(new.mode) and (is_written or (old != new and not is_explained)):
        yield "write"
    if has_other_attributes:
        yield "attributes"
