"""Gives file watchers the events of each swap.

The kernel raises events only for calls that pass through it. So the notifier repeats each change as a system call,
which the daemon acknowledges without applying it.
"""

import contextlib
import logging
import os
import stat
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import trio

from pgfs.daemon.live.kernel_invalidation import KernelInvalidation
from pgfs.daemon.live.open_files import OpenFiles, Watches
from pgfs.errors import DamageError, PgfsError
from pgfs.fuse.event_calls import Spot
from pgfs.fuse.event_replies import EventReplies
from pgfs.history.trees.watcher_events import Transition
from pgfs.model.limits import LAYER
from pgfs.model.versions import View, distance
from pgfs.model.watcher_events import WatcherEvent
from pgfs.store.pg.database import persist
from pgfs.store.pg.trio_bridge import Bridge
from pgfs.store.trees import Trees
from pgfs.vfs.filesystem import Filesystem
from pgfs.vfs.recovery_log import RecoveryTable
from pgfs.vfs.staleness import Notices
from pgfs.vfs.swap_plan import Handover, TreeDifference

log = logging.getLogger(__name__)

_FEW_INODES, _FEW_OPERATIONS = 4, 100
"""For so small a change, raising all events costs less than finding out whether anybody watches."""
_LARGE_OPERATIONS, _WAITING_SECONDS = 2000, 2
"""A command waits for its events up to these seconds, unless its change has at least this many operations."""
_PAUSES = (0.05, 0.1, 0.2, 0.5, 1)
"""Between checks whether a watcher has begun to watch a new directory."""
_SETTLING_SECONDS = _LONGEST_REST = 1


class _Swap(NamedTuple):
    difference: TreeDifference
    handover: Handover


class Watchers:
    def __init__(
        self,
        top: Path,
        filesystem: Filesystem,
        files: OpenFiles,
        invalidation: KernelInvalidation,
        event_replies: EventReplies,
        bridge: Bridge,
        trees: Trees,
    ) -> None:
        state, filesystem.on_swap = filesystem.state, self._announce
        self._top, self._state, self._files, self._invalidation = os.fsencode(top), state, files, invalidation
        self._event_replies, self._bridge, self._trees = event_replies, bridge, trees
        self._unraised: RecoveryTable[tuple[View, View]] = state.recovery.table("events", tuple[View, View])
        """The swaps that have yet to get all their events, in order."""
        self._waiting = [
            _Swap(TreeDifference(*views, (), []), Handover()) for _, views in sorted(self._unraised.items())
        ]
        self._latest = Notices()
        self._filled, self._hurried, self._done = trio.Event(), trio.Event(), trio.Event()
        if self._waiting:
            self._filled.set()
        self._awaited: trio.Event | None = None
        self._running = trio.CancelScope()
        self._rest = 0.0
        self.turn = trio.Lock()
        """Held while an event is raised. The notifier is then inside the mount, and would make an unmount fail."""

    def _announce(self, difference: TreeDifference, handover: Handover, notices: Notices, is_own: bool) -> None:
        """Called as the trees are swapped. The events follow once the kernel has had the notices."""
        self._latest = notices
        last = self._waiting[-1] if self._waiting else None
        moves_nodes = any(each.detached or each.directories for each in (handover, last.handover if last else handover))
        if last and last.difference.new == difference.old and not moves_nodes:
            difference = TreeDifference(self._waiting.pop().difference.old, difference.new, (), [])
            self._unraised.remove(max(self._unraised))
        self._unraised.put(max(self._unraised, default=0) + 1, (difference.old, difference.new))
        self._waiting.append(_Swap(difference, handover))
        self._filled.set()
        if is_own:
            self._hurried.set()
            self._awaited = self._done if distance(difference.old, difference.new) < _LARGE_OPERATIONS else None

    async def announced(self) -> None:
        """Waits briefly for the events of the change that a command has just made."""
        if (awaited := self._awaited) is not None:
            with trio.move_on_after(_WAITING_SECONDS):
                await awaited.wait()
            self._awaited = None if awaited is self._awaited else self._awaited

    def stop(self) -> None:
        self._running.cancel()

    async def run(self) -> None:
        with self._running:
            async with trio.open_nursery() as nursery:
                while True:
                    await self._filled.wait()
                    waiting, is_own, done = self._waiting, self._hurried.is_set(), self._done
                    self._waiting, self._filled, self._hurried, self._done = [], *(trio.Event() for _ in range(3))
                    is_awaited = done is self._awaited
                    await self._state.stale.told_of(self._latest)
                    if is_own and not is_awaited:
                        await trio.sleep(_PAUSES[0])  # or the look at /proc would slow the command's answer
                    try:
                        await self._raise_all(waiting, is_own, nursery)
                    except (PgfsError, OSError) as error:
                        log.warning("file watchers may have missed a change: %s", error)
                    except Exception:  # which must not end the mount
                        log.exception("raising events failed")
                    for number in sorted(self._unraised)[: len(waiting)]:
                        self._unraised.remove(number)
                    self._state.recovery.save()
                    done.set()
                    with trio.move_on_after(self._rest):  # other mounts may never stop writing
                        await self._hurried.wait()

    async def _raise_all(self, waiting: list[_Swap], is_own: bool, nursery: trio.Nursery) -> None:
        first, known = waiting[0], self._state.known.by_inode
        transitions: list[Transition] = []
        watched: Collection[int] | None = None
        if is_own and len(waiting) == 1 and distance(first.difference.old, first.difference.new) < _FEW_OPERATIONS:
            transitions = [transition := await self._transition(first)]
            if len(transition) <= _FEW_INODES:
                await self._bridge.run(persist(lambda: transition.load(known)))
                # Two events need real watches. A removed directory stays dead for programs that are inside it.
                # And the kernel knows a new directory as soon as anyone looks at it, which may be before it is watched.
                watched = None if transition.removes_directory() or transition.new_directories() else known
        if not (watched := watched or (await self._watches()).inodes):
            return
        for detached in (each for swap in waiting for each in swap.handover.detached.values()):
            if detached.inode in watched:
                await self._raise(WatcherEvent("delete", (), detached.inode))
        for transition in transitions or [await self._transition(each) for each in waiting]:
            carried = self._carried(watched, moved := transition.moved_directories())
            events = await self._bridge.run(persist(lambda: transition.events(watched, carried)))  # noqa: B023
            for event in events:
                await self._raise(event)
            if moved and (repeated := [each for each in events if self._may_be_missed(each, moved)]):
                nursery.start_soon(self._raise_later, repeated)
            if directories := {each for each in transition.new_directories() if each not in watched}:
                nursery.start_soon(self._follow_into, transition, directories)

    async def _transition(self, swap: _Swap) -> Transition:
        old, new, changes, among = swap.difference
        if among is not None:  # a watched directory hears of files that the kernel does not know, too
            changes = await self._bridge.run(persist(lambda: self._trees.changes(old, new, None)))
        return Transition(self._trees, old, new, changes, swap.handover.directories)

    async def _follow_into(self, transition: Transition, directories: set[int]) -> None:
        """Raises events for the files of a new directory once it is watched.

        Some watchers do not list a new directory, since they expect events for its files, as when git fills it.
        Others find the files themselves, and events that straddle the start of their reaction harm them: vitest then
        ignores a source until its next run. So if both kinds watch, the events wait until that reaction is under way.
        """
        with contextlib.suppress(PgfsError, OSError):
            pauses, deferred = iter(_PAUSES), list[WatcherEvent]()
            while directories and (pause := next(pauses, None)):
                await trio.sleep(pause)
                if not (watches := await self._watches()).inodes:
                    return
                if entered := directories & watches.inodes:
                    directories, pauses = directories - entered, iter(_PAUSES)
                    for event in transition.files_in(entered):
                        found = watches.have_found(event.places[0][0], event.inode)
                        if not any(found):
                            await self._raise(event)
                        elif not all(found):
                            deferred.append(event)
            await self._raise_later(deferred)

    def _may_be_missed(self, event: WatcherEvent, moved: set[int]) -> bool:
        """Some watchers set up their watches anew when a directory moves. Meanwhile they lose or misplace events."""
        is_about_file = event.call in ("write", "delete") and not event.is_directory
        is_within = self._state.known.is_known_within
        return is_about_file and any(is_within(directory, moved) for directory, _ in event.places)

    async def _raise_later(self, events: list[WatcherEvent]) -> None:
        await trio.sleep(_SETTLING_SECONDS)
        with contextlib.suppress(PgfsError, OSError):
            for event in events:
                await self._raise(event)

    async def _watches(self) -> Watches:
        began, watches = time.monotonic(), await self._files.watches()
        self._rest = min((time.monotonic() - began) * (5 if watches.inodes else 100), _LONGEST_REST)
        return watches

    def _carried(self, watched: Collection[int], moved: set[int]) -> list[int]:
        """The watched files below these moved directories, as far as the caches know."""
        cached = self._state.tree.cached_attributes
        files = (i for i in (watched if moved else ()) if (a := cached(i)) and a.nlink and stat.S_ISREG(a.mode))
        return [inode for inode in files if self._state.known.is_known_within(inode, moved)]

    async def _raise(self, event: WatcherEvent) -> None:
        async with self.turn:
            try:
                spots = await self._state.gate.perform(self._spots, event)
            except DamageError:  # a later rollback has left nothing of its directory
                return
            if spots is None:
                return
            self._event_replies.begin(event)
            try:
                await self._invalidation.notifier.simulate(event.call, self._top, spots, event.is_directory)
            finally:
                self._event_replies.begin(None)
            if event.changes_name and event.is_directory:
                # getcwd fails in a directory whose name the kernel has dropped.
                await self._invalidation.notifier.look_up(
                    self._top + p + b"/" + name for p, _, name in spots if p is not None
                )

    def _spots(self, event: WatcherEvent) -> list[Spot] | None:
        """The names on which to make the event's call. None if the event is out of date, or would do harm."""
        state = self._state
        if event.in_removed_directory:
            return [(None, *event.places[0])]
        if not event.places:
            return [] if event.inode in state.known.by_inode else None
        if not all(state.tree.attributes(directory).nlink for directory, _ in event.places):
            return None
        directory, name = event.places[-1]
        present = state.tree.listing(directory).get(name, 0)
        if present != event.inode and (present or event.call != "delete"):
            return None
        # Once the kernel has dropped its name, a program that asks for its own path is told that it was deleted.
        if event.changes_name and any(h.inode == present and h.is_executing for h in state.handles.values()):
            return None
        paths = [state.known.path(directory) for directory, _ in event.places]
        if any(f"{LAYER}/".encode() in path + b"/" for path in paths):  # overlayfs holds on to these names
            return None
        return [(path, *place) for path, place in zip(paths, event.places, strict=True)]
