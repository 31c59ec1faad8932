"""Brings a mount's tree up to what others have committed."""

import stat
from collections.abc import Callable

import trio

from pgfs.daemon.live.kernel_invalidation import KernelInvalidation
from pgfs.daemon.live.node_handover import HandoverPlanner
from pgfs.daemon.live.purge_invalidation import PurgeInvalidation
from pgfs.errors import ThinnedError, UnavailableError
from pgfs.model.clock import as_microseconds
from pgfs.model.operations import ROOT
from pgfs.model.versions import View, distance
from pgfs.store.pg.trio_bridge import Bridge
from pgfs.store.trees import InodeChange, Trees
from pgfs.store.workspaces import Head
from pgfs.vfs import swap
from pgfs.vfs.filesystem import Filesystem
from pgfs.vfs.swap_plan import Handover, TreeDifference

_FEW_OPERATIONS = 1000
_LOADING_SECONDS, _PLANNING_SECONDS = 2, 15


class TreeUpdater:
    def __init__(
        self,
        filesystem: Filesystem,
        invalidation: KernelInvalidation,
        purges: PurgeInvalidation,
        planner: HandoverPlanner,
        bridge: Bridge,
        trees: Trees,
        on_change: Callable[[int, int, bool], None] = lambda *_: None,
    ) -> None:
        """`on_change` is given the versions before and after each change, and whether it was a purge."""
        self._filesystem, self._state = filesystem, filesystem.state
        self._invalidation, self._purges = invalidation, purges
        self._planner, self._bridge, self._trees = planner, bridge, trees
        self._on_change = on_change
        self._state.loader.follows = True

    async def move_to(
        self, head: Head, shown: int | None = None, before_swap: Callable[[], None] = lambda: None
    ) -> None:
        """Swaps the tree to `head`. Call with the queue empty and without the lease.

        Give `shown` if the tree in memory is that version of a rescue branch.
        """
        state, gate = self._state, self._state.gate
        old = await self._bridge.run(self._trees.view(shown)) if shown else state.loader.view
        new = await self._bridge.run(self._trees.view(head.version))
        with trio.move_on_after(_LOADING_SECONDS):
            await state.loader.finish_running()
        try:
            among = None
            if distance(old, new) > max(len(state.known.by_inode), _FEW_OPERATIONS):
                gate.close()  # or the kernel would look up inodes that `among` lacks
                among = list(state.known.by_inode)
            try:
                difference = TreeDifference(
                    old, new, await self._bridge.run(self._trees.changes(old, new, among)), among
                )
                handover = Handover() if shown else await self._plan(difference)
            except ThinnedError:
                gate.close()
                difference, handover = await self._everything(old, new), Handover()
            before_swap()
            notices = swap.swap(self._filesystem, difference, handover, as_microseconds(head.at), is_own=False)
        finally:
            gate.open()
        self._invalidation.tell_soon(notices)
        self._on_change(old[-1][1], head.version, False)

    async def _plan(self, difference: TreeDifference) -> Handover:
        with trio.move_on_after(_PLANNING_SECONDS):
            return await self._planner.plan(difference, is_own=False)
        raise UnavailableError("The database did not answer.", "pgfs doctor")

    async def forget(self) -> None:
        """Drops the caches after a purge."""
        self._invalidation.tell_soon(await self._purges.forget())
        self._on_change(self._state.queue.head, self._state.queue.head, True)

    async def _everything(self, old: View, new: View) -> TreeDifference:
        """The difference when gc has thinned the old tree: every inode that the kernel knows counts as changed."""
        known = dict(self._state.known.by_inode)
        found = await self._bridge.run(self._trees.attributes(new, list(known)))
        directories = [inode for inode, attributes in found.items() if stat.S_ISDIR(attributes.mode)]
        listings = await self._bridge.run(self._trees.listings(new, directories))
        earlier: dict[int, dict[bytes, int]] = {inode: {} for inode in known}
        for inode, each in known.items():
            each.is_purged = each.is_purged or inode not in found
            for directory, name in filter(None, (each.place, *each.other_places)):
                earlier.get(directory, {})[name] = inode
        changes = []
        for inode in known:
            before = earlier[inode] | (self._state.tree.cached_listing(inode) or {})
            after = {name: child for name, child, _ in listings.get(inode, ())}
            entries = [(name, before.get(name), after.get(name)) for name in before.keys() | after.keys()]
            changes.append(InodeChange(inode, found.get(inode), entries))
        return TreeDifference(old, new, changes, [ROOT])
