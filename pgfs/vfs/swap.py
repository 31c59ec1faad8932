"""Swaps the tree under a running mount for another, and works out which of its caches the kernel must drop."""

import os
import stat
from itertools import product

from pgfs.model.versions import View, tip_of
from pgfs.model.watcher_events import DirectoryReplacement
from pgfs.vfs.filesystem import Filesystem
from pgfs.vfs.inode_table import KnownInode, Origin
from pgfs.vfs.staleness import Notices
from pgfs.vfs.state import MountState
from pgfs.vfs.swap_plan import Detached, Handover, TreeDifference


def swap(filesystem: Filesystem, difference: TreeDifference, handover: Handover, head_at: int, is_own: bool) -> Notices:
    """Call with the queue empty, and Staleness.settle() once the notices are sent. `is_own`: this mount made it."""
    state, (old_view, view, changes, among) = filesystem.state, difference
    known_inodes = state.known.by_inode
    is_rollback = difference.is_rollback
    filesystem.before_swap([change.inode for change in changes], is_rollback)
    state.queue.continue_at(tip_of(view), head_at, is_own)
    state.loader.switch(view)
    state.read_guard.forget()
    state.reads.forget_paths()
    state.tree.count_all_as_stored()
    if among is not None:
        state.tree.keep_only(among)
        state.content.keep_only(among)

    inodes, names, parents, moved = set[int](), set(handover.successor_places), set[int](), []
    for inode, detached in handover.detached.items():
        if inode in known_inodes:
            _detach(state, inode, detached, old_view)
            inodes.add(detached.inode)
            names.update(detached.places)
    for inode, successor in handover.successors.items():
        if inode in known_inodes:
            _revive(_exchange_nodes(state, inode, successor))
            inodes.update(each for each in (inode, successor) if each in known_inodes)
    for each in _pass_on_directories(filesystem, handover.directories):
        inodes.update(pair := [inode for inode in (each.removed, each.successor) if inode in known_inodes])
        names.update(product(pair, {*each.removed_held, *each.successor_held, *each.successor_holds}))
        moved.append(each.successor)
    renamed = {inode for change in changes for _, *both in change.entries for inode in both}
    for inode, attributes, entries in changes:
        state.tree.replace(inode, attributes, ((name, new) for name, _, new in entries))
        state.content.discard(inode)
        if not (known := known_inodes.get(inode)) or inode in handover.kept:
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

    logs = handover.logs | set(handover.successors.values())
    for handle in state.handles.values():
        if handle.inode in inodes:
            handle.kernel_size_is_stale, handle.stand_in = True, None
            state.handles.touch(handle.number)
            if handle.inode in logs and not handle.can_dirty_pages:  # or it would leave a hole, at its old offset
                handle.flags |= os.O_APPEND
            # A write that comes after another mount's rollback has returned must count, unless it is a writeback.
            may_be_earlier = is_own or (handle.can_dirty_pages and not handle.flags & os.O_APPEND)
            is_rewritten = handover.rewritten is None or handle.inode in handover.rewritten
            if is_rollback and may_be_earlier and is_rewritten and not known_inodes[handle.inode].origins:
                state.stale.handles.put(handle.number, handle.inode)
    notices = Notices(names, parents, inodes, moved)
    state.stale.begin(notices, filesystem.directories.open_inodes())
    filesystem.on_swap(difference, handover, notices, is_own)
    state.recovery.save()
    return notices


def _pass_on_directories(filesystem: Filesystem, successions: list[DirectoryReplacement]) -> list[DirectoryReplacement]:
    """Gives each watched directory's node to its successor. Returns the pairs that the kernel still knew."""
    state, by_inode = filesystem.state, filesystem.state.known.by_inode
    done = [each for each in successions if each.removed in by_inode]
    for removed, successor, *_ in done:
        filesystem.directories.exchange(removed, successor)
        _revive(_exchange_nodes(state, removed, successor))
    successors = {each.removed: each.successor for each in done}
    for inode, known in by_inode.items() if done else ():  # a deleted file that is open keeps its path
        if known.place and known.place[0] in successors:
            known.place = (successors[known.place[0]], known.place[1])
            by_inode.touch(inode)
    return done


def _detach(state: MountState, inode: int, detached: Detached, old_view: View) -> None:
    known = _exchange_nodes(state, inode, detached.inode)
    known.origins = tuple(each._replace(inode=each.inode or inode) for each in (*known.origins, Origin(old_view)))
    known.place = known.place or next(iter(detached.places), None)
    for handle in state.handles.values():
        if detached.database is not None and handle.inode == detached.inode:
            handle.is_cut_off = True
            state.swapped_databases.put(handle.number, detached.database)


def _exchange_nodes(state: MountState, inode: int, other: int) -> KnownInode:
    """The kernel's node for `inode`, with its handles, now stands for `other`, and the reverse."""
    state.nodes.exchange(inode, other)
    by_inode, opposite = state.known.by_inode, {inode: other, other: inode}
    by_inode.update({opposite[each]: by_inode.pop(each) for each in opposite if each in by_inode})
    by_inode.touched.update(opposite)
    for handle in state.handles.values():
        if handle.inode in opposite:
            handle.inode = opposite[handle.inode]
            state.handles.touch(handle.number)
            if handle.number in state.stale.handles:
                state.stale.handles.put(handle.number, handle.inode)
    return by_inode[other]


def _revive(known: KnownInode) -> None:
    known.place, known.other_places, known.origins = None, (), ()
    if known.removed_by_kernel:
        known.incarnation += 1
        known.removed_by_kernel = False
