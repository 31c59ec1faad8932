"""Drops a mount's caches after a purge. It asks the database what is gone, so the mount is never told the secret."""

import stat
from collections.abc import Callable

from pgfs.model.branches import Branch
from pgfs.model.operations import ROOT
from pgfs.store.content import disk_cache
from pgfs.store.pg.database import Database, persist
from pgfs.store.pg.trio_bridge import Bridge
from pgfs.store.trees import Trees
from pgfs.vfs.inode_table import Place
from pgfs.vfs.past.requests import Past
from pgfs.vfs.staleness import Notices
from pgfs.vfs.state import MountState

_INODES_PER_QUERY = 10_000


class PurgeInvalidation:
    def __init__(
        self,
        branch: Branch,
        state: MountState,
        past: Past,
        bridge: Bridge,
        database: Database,
        on_forgotten: Callable[[], None] = lambda: None,
    ) -> None:
        self._branch, self._state, self._past = branch, state, past
        self._bridge, self._database, self._trees = bridge, database, Trees(database, branch.workspace_id)
        self._on_forgotten = on_forgotten

    async def forget(self) -> Notices:
        """Call while the queue is empty and writers are held back. The caller sends the notices to the kernel."""
        state, view = self._state, self._state.loader.view
        await self._bridge.run(persist(lambda: disk_cache.drop_outdated(self._database, self._branch)))
        state.gate.close()
        try:
            known = dict(state.known.by_inode)
            places = {i: [*filter(None, (k.place, *k.other_places))] for i, k in known.items() if i != ROOT}
            gone, lost = await self._bridge.run(persist(lambda: self._what_went(places)))
            renamed = {
                inode: await self._bridge.run(persist(lambda: self._trees.places(view, inode)))  # noqa: B023
                for inode in lost.keys() - gone
            }
            found = await self._bridge.run(persist(lambda: self._trees.attributes(view, [ROOT, *renamed])))
            state.queue.erase_spool()
            state.loader.switch((*view,))
            state.tree.keep_only([])
            state.tree.replace(ROOT, found[ROOT], ())
            state.content.keep_only([])
            for inode in lost.keys() | gone:
                known[inode].place, known[inode].other_places = None, ()
                known[inode].is_purged = inode in gone
            names = {place for each in (*lost.values(), *renamed.values()) for place in each}
            past_names, past_files = self._past.forget()
        finally:
            state.gate.open()
        parents = {directory for each in places.values() for directory, _ in each}
        moved = [inode for inode in renamed if inode in found and stat.S_ISDIR(found[inode].mode)]
        notices = Notices([*names, *past_names], parents, [*known, *past_files], moved)
        state.stale.begin(notices, set())
        state.reads.forget_purged()
        self._on_forgotten()
        state.recovery.compact()  # the recovery log has the purged names too
        return notices

    async def _what_went(self, places: dict[int, list[Place]]) -> tuple[set[int], dict[int, list[Place]]]:
        """The inodes that are no longer in any version, and for each inode the names that it no longer has in any."""
        gone, lost, inodes = set[int](), {}, list(places)
        for first in range(0, len(inodes), _INODES_PER_QUERY):
            some = inodes[first : first + _INODES_PER_QUERY]
            gone |= await self._trees.unknown(some)
            stored = await self._trees.all_places(some)
            for inode in some:
                if missing := [place for place in places[inode] if (inode, *place) not in stored]:
                    lost[inode] = missing
        return gone, lost
