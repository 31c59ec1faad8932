"""Answers the pretended system calls by which the notifier raises inotify events. It changes nothing, and logs nothing.

The kernel raises an event only for a call that passes through it. So the notifier deletes a name that is gone already,
or creates one that is there. To the notifier alone, the name looks the way that call needs it. The kernel may not cache
those answers, so every other program asks again, and gets the true one.
"""

import errno
import itertools
import os
import stat

from msgspec.structs import replace
from pyfuse3 import EntryAttributes

from pgfs.fuse.entries import entry_of
from pgfs.fuse.event_calls import STAGE, SUBJECT
from pgfs.model.operations import ROOT, Attributes
from pgfs.model.watcher_events import WatcherEvent
from pgfs.vfs.gate import refusal
from pgfs.vfs.inode_numbers import STAND_INS
from pgfs.vfs.inode_table import Place
from pgfs.vfs.state import MountState

HANDLE = 0
"""The handle of every file that the notifier opens."""


class EventReplies:
    def __init__(self, state: MountState) -> None:
        self._state = state
        self.pid: int | None = None
        """The notifier's. None of its requests ever reaches the tree."""
        self._event: WatcherEvent | None = None
        self._pretended: set[Place] = set()
        self._stages: set[int] = set()
        self._numbers = itertools.count()

    def expect(self, pid: int | None) -> None:
        self.pid = pid

    def begin(self, event: WatcherEvent | None) -> None:
        self._event, self._pretended, self._stages = event, set(), set()

    def concerns(self, directory: int, name: bytes) -> bool:
        event = self._event
        is_scripted = event and event.changes_name and (directory, name) in event.places
        return bool(name == STAGE or directory in STAND_INS or is_scripted)

    def lookup(self, directory: int, name: bytes) -> EntryAttributes:
        if not (event := self._event):
            raise refusal(errno.ENOENT)
        if name == STAGE:
            reached = {ROOT} if event.is_subject_needed else set()
            if directory not in reached | {place[0] for place in event.places}:
                raise refusal(errno.EXDEV)
            self._stages.add((stage := self._stand_in(True)).st_ino)
            return stage
        if directory in STAND_INS:
            if name != SUBJECT or directory not in self._stages:
                raise refusal(errno.ENOENT)
            return self._subject(event)
        self._pretended.add((directory, name))
        if event.call == "create" or (directory, name) != event.places[0]:
            raise refusal(errno.ENOENT)
        return self._stand_in(event.is_directory)

    def change_names(self, *places: Place) -> EntryAttributes:
        """Acknowledges the event's call, and gives what a creation returns."""
        if not (event := self._event):
            raise refusal(errno.EPERM)
        if not event.places and places[0][0] in self._stages:
            known = self._state.known.by_inode.get(event.inode)
            if event.call == "delete" and known:
                self._require_removed(event.inode)
                known.removed_by_kernel |= event.is_directory
                self._state.known.by_inode.touch(event.inode)
        elif places != event.places:
            raise refusal(errno.EPERM)
        elif not self._pretended.issuperset(places):
            raise refusal(errno.ESTALE)  # the kernel has the real inode in hand, and would count it as removed
        self._event = None
        return self._stand_in(event.is_directory)

    def unchanged(self, node: int) -> EntryAttributes:
        return _uncached(entry_of(node, self._state.tree.attributes(self._state.nodes.inode(node))))

    def _stand_in(self, is_directory: bool) -> EntryAttributes:
        node = STAND_INS[2 * next(self._numbers) % len(STAND_INS) + is_directory]
        return _uncached(entry_of(node, stand_in_attributes(node)))

    def _subject(self, event: WatcherEvent) -> EntryAttributes:
        """The real inode of the event. It shows one link, so that a pretended unlink ends the watches on it."""
        inode = event.places[0][0] if event.places else event.inode
        if not (known := self._state.known.by_inode.get(inode)) or known.removed_by_kernel:
            raise refusal(errno.ECANCELED)
        if event.call == "delete":
            self._require_removed(inode)
        attributes = replace(self._state.tree.attributes(inode), nlink=1)
        known.lookups += 1
        self._state.known.by_inode.touch(inode)
        return _uncached(entry_of(self._state.nodes.node(inode), attributes, known.incarnation))

    def _require_removed(self, inode: int) -> None:
        if self._state.tree.attributes(inode).nlink:  # a later swap has brought it back
            raise refusal(errno.ECANCELED)


def stand_in_attributes(node: int) -> Attributes:
    return Attributes.new((stat.S_IFDIR if node % 2 else stat.S_IFREG) | 0o777, os.geteuid(), os.getegid())


def _uncached(entry: EntryAttributes) -> EntryAttributes:
    entry.entry_timeout = entry.attr_timeout = 0
    return entry
