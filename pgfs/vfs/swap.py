"""Puts another tree under a live mount, and works out what the kernel has to be told."""

import os
import stat
from collections.abc import Sequence
from typing import NamedTuple

from pgfs.model.versions import View, segment_of, tip_of
from pgfs.store.trees import InodeChange
from pgfs.vfs.filesystem import Filesystem
from pgfs.vfs.known import Known, Origin, Place
from pgfs.vfs.staleness import Notices


class Difference(NamedTuple):
    old: View
    new: View
    changes: Sequence[InodeChange]
    among: list[int] | None
    """If given, `changes` covers only these inodes."""


def swap(filesystem: Filesystem, difference: Difference, head_at: int, is_own: bool) -> Notices:
    """Call with the queue empty. `is_own` unless it was made elsewhere. Settle the notices when they are out."""
    state, (old_view, view, changes, among) = filesystem.state, difference
    known_inodes = state.known.by_inode
    is_rollback = segment_of(tip_of(view)) != segment_of(tip_of(old_view))
    state.queue.continue_at(tip_of(view), head_at)
    state.loader.switch(view)
    state.tree.count_all_as_stored()
    if among is not None:
        state.tree.keep_only(among)
        state.content.keep_only(among)

    inodes, names, parents, moved = set[int](), set[Place](), set[int](), []
    renamed = {inode for change in changes for _, *both in change.entries for inode in both}
    for inode, attributes, entries in changes:
        state.tree.replace(inode, attributes, ((name, new) for name, _, new in entries))
        state.content.discard(inode)
        if not (known := known_inodes.get(inode)):
            continue
        inodes.add(inode)
        names.update((inode, name) for name, _, _ in entries)
        parents.update(place[0] for place in (known.place, *known.other_places) if place)
        known.earlier_pages_end = 0 if is_rollback and is_own else max(known.earlier_pages_end, known.pages_end)
        known.pages_end = 0
        if inode in renamed and not is_own:
            known.found_by = set()
        if attributes and attributes.nlink:
            if stat.S_ISDIR(attributes.mode) and (inode in renamed or known.origins):
                moved.append(inode)
            if is_own or is_rollback or inode in renamed or known.origins:
                _revive(known)
        elif is_rollback and attributes:
            base = view[-2][1] if len(view) > 1 else 0
            known.origins = tuple(origin for origin in known.origins if tip_of(origin.view) < base)
        elif is_rollback:
            known.origins = (*known.origins, Origin(old_view))

    for handle in state.handles.values():
        if handle.inode in inodes:
            handle.kernel_size_is_stale, handle.stand_in = True, None
            # A write that comes after another mount's rollback has returned must count, unless it is a writeback.
            may_be_earlier = is_own or (handle.can_dirty_pages and not handle.flags & os.O_APPEND)
            if is_rollback and may_be_earlier and not known_inodes[handle.inode].origins:
                state.stale.handles.add(handle)
    notices = Notices(names, parents, inodes, moved)
    state.stale.begin(notices, filesystem.directories.open_inodes())
    return notices


def _revive(known: Known) -> None:
    known.place, known.other_places, known.origins = None, (), ()
    if known.removed_by_kernel:
        known.incarnation += 1
        known.removed_by_kernel = False
