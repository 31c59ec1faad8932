"""Puts another tree under a live mount, and works out what the kernel has to be told."""

import stat
import time
from collections.abc import Sequence
from typing import NamedTuple

from pgfs.model.versions import View, segment_of, tip_of
from pgfs.store.trees import InodeChange
from pgfs.vfs.filesystem import Filesystem
from pgfs.vfs.known import Known, Origin, Place
from pgfs.vfs.state import Staleness, State

_LATE_OPEN_SECONDS = 5


class Notices(NamedTuple):
    names: list[Place]
    parents: list[int]
    """Of the changed inodes. A reply that describes one of those may still be on its way there."""
    inodes: list[int]
    moved_directories: list[int]


def swap(
    filesystem: Filesystem, view: View, head_at: int, changes: Sequence[InodeChange], among: list[int] | None
) -> Notices:
    """Call with the gate closed and the queue empty. With `among`, `changes` covers only those inodes."""
    state = filesystem.state
    old_view, known_inodes = state.loader.view, state.known.by_inode
    # An edit continues the segment, and changes no inode's bytes.
    is_rollback = segment_of(tip_of(view)) != segment_of(tip_of(old_view))
    state.queue.continue_at(tip_of(view), head_at)
    state.loader.switch(view)
    if among is not None:
        state.tree.keep_only(among)
        state.content.keep_only(among)

    stale = state.stale = Staleness()
    stale.being_listed = filesystem.directories.open_inodes()
    parents: set[int] = set()
    renamed = {inode for change in changes for _, *inodes in change.entries for inode in inodes}
    moved = []
    for inode, attributes, entries in changes:
        state.tree.replace(inode, attributes, ((name, new) for name, _, new in entries))
        state.content.discard(inode)
        if not (known := known_inodes.get(inode)):
            continue
        stale.inodes.add(inode)
        stale.names.update((inode, name) for name, _, _ in entries)
        parents.update(place[0] for place in (known.place, *known.other_places) if place)
        if attributes and attributes.nlink:
            if stat.S_ISDIR(attributes.mode) and (inode in renamed or known.origins):
                moved.append(inode)
            _revive(known)
        elif is_rollback and attributes:
            known.origins = tuple(origin for origin in known.origins if tip_of(origin.view) < view[-2][1])
        elif is_rollback:
            known.origins = (*known.origins, Origin(old_view))

    for handle in state.handles.values() if is_rollback else ():
        if handle.inode in stale.inodes:
            handle.kernel_size_is_stale, handle.stand_in = True, None
            if not known_inodes[handle.inode].origins:
                stale.handles.add(handle)
    return Notices(list(stale.names), list(parents), list(stale.inodes), moved)


def settle(state: State) -> list[int]:
    """Call when the kernel has been told. Returns the inodes that it must be told of once more."""
    stale, state.stale = state.stale, None
    if not stale:
        return []
    unsure_until = time.monotonic() + _LATE_OPEN_SECONDS
    for inode in stale.inodes & state.known.by_inode.keys():
        state.known.by_inode[inode].unsure_until = unsure_until
    return list(stale.written_late)


def _revive(known: Known) -> None:
    known.place, known.other_places, known.origins = None, (), ()
    if known.removed_by_kernel:
        known.incarnation += 1
        known.removed_by_kernel = False
