"""Decides what a swap does with each open file and watched directory.

Open files and watches belong to a node, the kernel's number for an inode. A swap may give a node to another inode, for
example so that a log's writer goes on in the restored file. docs/guides/rollback.md says what programs see.
"""

import contextlib
import logging
import mmap
import os
import stat
from collections.abc import Callable, Collection, Coroutine
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from pgfs import processes
from pgfs.daemon.live import procfs
from pgfs.daemon.live.open_files import LIBRARY_NAME, OpenFiles, scan
from pgfs.errors import PgfsError
from pgfs.history.edits import affected_files
from pgfs.model import paths
from pgfs.model.programs import Holder, HolderOutcome, OpenFile
from pgfs.model.watcher_events import DirectoryReplacement
from pgfs.store.pg.database import Database, persist
from pgfs.store.pg.trio_bridge import Bridge
from pgfs.store.trees import Trees
from pgfs.vfs.gate import patiently
from pgfs.vfs.handles import Handle
from pgfs.vfs.state import MountState
from pgfs.vfs.swap_plan import Detached, Handover, TreeDifference

log = logging.getLogger(__name__)
T = TypeVar("T")

_SHELLS = frozenset({b"sh", b"bash", b"dash", b"ash", b"ksh", b"mksh", b"zsh", b"fish"})


class HandoverPlanner:
    def __init__(self, state: MountState, files: OpenFiles, bridge: Bridge, database: Database, workspace: int) -> None:
        self._state, self._files, self._bridge = state, files, bridge
        self._database, self._workspace, self._trees = database, workspace, Trees(database, workspace)

    async def plan(self, difference: TreeDifference, is_own: bool) -> Handover:
        """Call just before the swap.

        If there is anything to decide, it closes the gate and queries without a timeout.
        """
        directories = await self._directories(difference)
        handover = await self._open_files(difference, is_own)
        if successors := [*handover.successors.values(), *(each.successor for each in directories)]:
            places = await self._ask(lambda: self._trees.places_of(difference.new, successors))
            handover.successor_places = [(directory, name) for _, directory, name in places]
        return replace(handover, directories=directories)

    async def _directories(self, difference: TreeDifference) -> list[DirectoryReplacement]:
        """Moves the watches of a replaced directory to the directory that takes its path.

        `git checkout` would have kept the directory, and many watchers never notice that one was replaced.
        """
        state, (old, new, changes, _) = self._state, difference

        def may_be_directory(inode: int) -> bool:
            attributes = state.tree.cached_attributes(inode)
            return inode in state.known.by_inode and (not attributes or stat.S_ISDIR(attributes.mode))

        dying = {inode for inode, a, _ in changes if not (a and a.nlink) and may_be_directory(inode)}
        if not (dying and any(was in dying and now for _, _, entries in changes for _, was, now in entries)):
            return []
        dying &= (await self._files.watches()).inodes
        if not dying:
            return []
        state.gate.close()
        then = {await patiently(state.known.path, inode): inode for inode in dying}
        before, after = [await self._ask(partial(self._trees.find_all, view, list(then))) for view in (old, new)]
        pairs = [
            (inode, after[path][0])
            for path, inode in then.items()
            if all(path in found and stat.S_ISDIR(found[path][1].mode) for found in (before, after))
            and before[path][0] == inode
        ]
        held = await self._ask(lambda: self._trees.listings(old, [inode for pair in pairs for inode in pair]))
        holds = await self._ask(lambda: self._trees.listings(new, [successor for _, successor in pairs]))
        names = {directory: {name: inode for name, inode, _ in entries} for directory, entries in held.items()}
        return [
            DirectoryReplacement(
                one, other, names[one], names[other], {name: (inode, a) for name, inode, a in holds[other]}
            )
            for one, other in pairs
        ]

    async def _open_files(self, difference: TreeDifference, is_own: bool) -> Handover:
        state, (old, new, changes, _) = self._state, difference
        handles, handover = self._files.by_inode(), Handover()
        after = {inode: attributes for inode, attributes, _ in changes if inode in handles}
        dying = {inode for inode, attributes in after.items() if not (attributes and attributes.nlink)}
        # Another mount's ordinary writes show in open files, as on a shared disk, unless this mount runs the file.
        is_undo = is_own or difference.is_rollback
        if not (
            handles if is_undo else dying or any(self._is_program(h, False) for inode in after for h in handles[inode])
        ):
            return handover
        state.gate.close()
        files, handles = await self._files.listing(), self._files.by_inode()
        after = {inode: attributes for inode, attributes, _ in changes if inode in handles}
        where = self._database, self._workspace, old, new
        rewritten = handover.rewritten = (
            await self._ask(lambda: affected_files.rewritten(*where, after)) if after else set()
        )
        shared = {file.inode for file in files if is_own and affected_files.is_shared_memory(file.path)}
        affected = await self._ask(lambda: affected_files.affected_between(*where, files, shared)) if is_undo else dying
        cut_off = await self._databases(files, affected, is_own)
        if kept := shared & rewritten - affected - cut_off.keys():
            for inode in kept & await self._files.locked():
                handover.kept[inode] = await patiently(self._files.read, inode)
        handover.logs = {file.inode for file in files if file.is_log} - cut_off.keys()
        sizes = {
            inode: a.size
            for inode, a in after.items()
            if a and inode in rewritten - handover.kept.keys() - handover.logs
        }

        async def detach(inodes: set[int]) -> None:
            for inode in inodes:
                places = await self._ask(partial(self._trees.places, old, inode))
                handover.detached[inode] = Detached(await patiently(state.numbers.take), places, cut_off.get(inode))

        await detach(cut_off.keys() | await self._running(sizes, is_undo))
        logs = {file.inode: file.path for file in files if file.inode in handover.logs}
        if dead := {path: inode for inode, path in logs.items() if inode in dying or await self._is_deleted(inode)}:
            before, found = [await self._ask(partial(self._trees.find_all, view, list(dead))) for view in (old, new)]
            taken = {*dead.values(), *handover.detached, *(file.inode for file in files if file.writes)}
            taken |= {inode for inode, _ in before.values()}  # a file that stays at its path replaces nothing
            handover.successors = {
                dead[path]: inode
                for path, (inode, a) in found.items()
                if stat.S_ISREG(a.mode) and a.nlink == 1 and inode not in taken
            }
            await detach(handles.keys() & handover.successors.values())  # or their readers would get the dead log
        return handover

    async def holders(self, changed: Collection[int], handover: Handover) -> list[Holder]:
        """Call after the swap. The programs that have a file open for writing which the swap rewrote or deleted."""
        files, outcomes = await self._files.listing(), dict[int, HolderOutcome]()
        for file in (each for each in files if each.writes and each.inode in changed):
            if await self._is_deleted(file.inode):
                outcomes[file.inode] = "deleted"
            elif file.inode in (handover.rewritten or ()) or file.inode in handover.successors.values():
                is_log = file.is_log and outcomes.get(file.inode) != "overwrites"
                outcomes[file.inode] = "appends" if is_log else "overwrites"
        found = await self._files.programs_with({f.inode: (f.path, "writing") for f in files if f.inode in outcomes})
        holders = [Holder(each.pid, each.process, each.path, each.command, outcomes[inode]) for inode, each in found]
        return sorted(set(holders), key=lambda holder: (holder.path, holder.pid or 0))

    async def _databases(self, files: list[OpenFile], affected: set[int], is_own: bool) -> dict[int, bytes]:
        """The open files of databases that the swap changes, each with its database's path.

        They are cut off from the new tree, since their program's next write would corrupt the restored database.
        """
        writable, found = {file.inode for file in files if file.writes}, dict[int, bytes]()
        for path, unit, reason in await self._files.guarded(files, affected):
            # When another mount rolls back, nobody warns this mount's readers, so they get the restored database.
            if reason == "database" and (is_own or writable & unit.keys()):
                found |= dict.fromkeys(unit, path)
                log.warning("the open database %s has changed, so its program's writes now fail", paths.spelled(path))
        return found

    async def _running(self, sizes: dict[int, int], is_undo: bool) -> set[int]:
        """The rewritten files whose change would crash a program that runs or maps them.

        `sizes` has their new sizes.
        """
        state, handles, running, doubtful = self._state, self._files.by_inode(), set(), {}
        for inode in sizes.keys() & handles.keys():
            if any(self._is_program(handle, is_undo) for handle in handles[inode]):
                running.add(inode)
            elif is_undo and any(handle.flags & os.O_ACCMODE != os.O_WRONLY for handle in handles[inode]):
                if not any(handle.can_write for handle in handles[inode]):
                    doubtful[state.nodes.node(inode)] = inode, 0
                elif sizes[inode] < (await patiently(state.tree.attributes, inode)).size:
                    # Programs that map it for writing keep sharing it, unless a mapped page would lie beyond its new
                    # end.
                    doubtful[state.nodes.node(inode)] = inode, sizes[inode] + mmap.PAGESIZE - 1
        found = await scan(lambda: procfs.mappings(self._files.device, doubtful)) if doubtful else []
        nodes = doubtful if found is None else [use.node for use in found if use.end > doubtful[use.node][1]]
        return running | {doubtful[node][0] for node in nodes}

    def _is_program(self, handle: Handle, with_scripts: bool) -> bool:
        """Whether the handle runs the file. A script can count too, since a shell reads it while it runs."""
        if handle.can_write or handle.is_executing:
            return handle.is_executing
        known = self._state.known.by_inode.get(handle.inode)
        is_library = bool(known and known.place and LIBRARY_NAME.search(known.place[1]))
        if is_library or not with_scripts:
            return is_library
        attributes, opener = self._state.tree.cached_attributes(handle.inode), processes.find(handle.thread)
        return bool((attributes and attributes.mode & 0o111) or (opener and opener.name in _SHELLS))

    async def _is_deleted(self, inode: int) -> bool:
        with contextlib.suppress(OSError, PgfsError):
            return not (await patiently(self._state.tree.attributes, inode)).nlink
        return False

    async def _ask(self, query: Callable[[], Coroutine[Any, Any, T]]) -> T:
        return await self._bridge.run(persist(query))
