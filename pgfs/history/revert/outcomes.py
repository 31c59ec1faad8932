"""Decides each file's content and names, by taking back its chosen runs one at a time, latest first."""

import dataclasses
from collections.abc import Container

from pgfs.history.merge import items
from pgfs.history.merge.drivers import Drivers
from pgfs.history.merge.file_merge import FileMerger
from pgfs.history.merge.text_merge import TextMerger
from pgfs.history.revert.file_lineage import FileLineage, FileLineages, Link
from pgfs.history.revert.file_states import FileState, FileStates
from pgfs.history.trees.changed_subtrees import ChangedSubtrees
from pgfs.history.trees.nodes import Node
from pgfs.model import database_files
from pgfs.model.changes import Conflict
from pgfs.model.conflict_choices import BRINGS_BACK, DELETES, KEEPS, LEAVES_DELETED
from pgfs.model.edits import Side
from pgfs.model.paths import looks_like_log, spelled

_GONE = FileState(frozenset(), None)


class Outcomes:
    """Takes back a run with a three-way merge of one file.

    The base is the file `after` the run, ours is the file `now`, and theirs is the file `before` the run.
    """

    def __init__(
        self,
        subtrees: ChangedSubtrees,
        lineages: FileLineages,
        states: FileStates,
        texts: TextMerger,
        preferred: Side | None,
        open_logs: Container[int],
    ) -> None:
        self._states, self._preferred, self._open_logs = states, preferred, open_logs
        self._lineages, self._contents = lineages, subtrees.contents
        self._files = FileMerger(subtrees, texts, Drivers({}), preferred)
        self._conflicts: list[Conflict] = []

    @property
    def conflicts(self) -> list[Conflict]:
        return self._conflicts + self._files.conflicts

    @property
    def logs_left(self) -> list[bytes]:
        return self._files.logs_left

    async def decide(self, lineages: list[FileLineage]) -> dict[FileLineage, FileState]:
        waiting = {lineage: [index for index, run in enumerate(lineage.runs) if run.is_chosen] for lineage in lineages}
        await self._states.load((lineage, len(lineage.runs)) for lineage in lineages)
        outcomes = {lineage: self._states.now(lineage) for lineage in lineages}
        while waiting := {lineage: indexes for lineage, indexes in waiting.items() if indexes}:
            runs = [(lineage, indexes.pop()) for lineage, indexes in waiting.items()]
            await self._states.load((lineage, index + step) for lineage, index in runs for step in (0, 1))
            sides = {
                lineage: (self._states.at(lineage, i + 1), outcomes[lineage], await self._state_before(lineage, i))
                for lineage, i in runs
            }
            merged = {lineage: _item(lineage, *states) for lineage, states in sides.items() if _is_contested(*states)}
            open_logs = {item for lineage, item in merged.items() if lineage.inode in self._open_logs}
            await self._files.mark_logs(merged.values(), open_logs.__contains__, by_name=True)
            await self._files.decide(list(merged.values()))
            for lineage, states in sides.items():
                outcomes[lineage] = self._outcome(lineage, *states, merged.get(lineage))
        return outcomes

    async def _state_before(self, lineage: FileLineage, index: int) -> FileState:
        """The file before a run. If the run deleted or replaced it, this includes others' later writes to the old
        inode.
        """
        before, after = self._states.at(lineage, index), self._states.at(lineage, index + 1)
        if not (node := before.node) or not self._lineages.is_written_while_unlinked(inodes := _inodes(node)):
            return before
        if after.node and inodes <= _inodes(after.node):
            return before
        log = self._lineages.orphaned_logs.get(node.inode)
        last = await self._states.as_last_written(node, {database_files.DUCKDB_WAL: log} if log else {})
        if not self._lineages.is_written_by_work(inodes, lineage.runs[index].version):
            return FileState(before.links, last)
        is_log = node.inode in self._open_logs or looks_like_log(spelled(lineage.path))
        if is_log or await self._contents.same([(node, last)]):
            return before
        reason = "this work changed and then removed it, and someone else went on writing to the removed copy"
        return self._either(lineage, after, before, reason)

    def _outcome(
        self, lineage: FileLineage, after: FileState, now: FileState, before: FileState, item: items.MergeItem | None
    ) -> FileState:
        if item is None:
            is_as_left = (now.node is None) == (after.node is None)
            return before if is_as_left else now
        if item.stays_ours:
            return now
        if not before.node:
            is_used_since = now.links != after.links or ("ours" in item.changed_by and not lineage.is_directory)
            if lineage.is_directory or not is_used_since:
                return now if is_used_since else _GONE
            return self._either(lineage, now, _GONE, "this work made it, and someone else has changed it since")
        if not now.node:
            if "theirs" not in item.changed_by or lineage.is_directory or lineage.inode in self._open_logs:
                return now
            return self._either(lineage, now, before, "this work changed it, and someone else has deleted it since")
        node = item.content
        if item.attributes != node.attributes:
            node = dataclasses.replace(node, attributes=item.attributes)
        return FileState(self._links(lineage, after.links, now.links, before.links) if after.node else now.links, node)

    def _links(
        self, lineage: FileLineage, after: frozenset[Link], now: frozenset[Link], before: frozenset[Link]
    ) -> frozenset[Link]:
        added, removed = after - before, before - after
        links = now - added | removed
        if after == before or (links and (added <= now or not removed or removed <= now)):
            return links
        if self._preferred is None and lineage.inode not in self._open_logs:
            reason = "this work moved or linked it, and someone else has changed its name since"
            self._conflicts.append(Conflict(spelled(lineage.path), "rename", reason))
        return before if self._preferred == "theirs" else now

    def _either(self, lineage: FileLineage, ours: FileState, theirs: FileState, reason: str) -> FileState:
        """Records a conflict unless a side is preferred, and returns that side's state."""
        if self._preferred is None:
            choices = (KEEPS if ours.node else LEAVES_DELETED), (BRINGS_BACK if theirs.node else DELETES)
            self._conflicts.append(Conflict(spelled(lineage.path), "deletion", reason, *choices))
        return theirs if self._preferred == "theirs" else ours


def _inodes(node: Node) -> set[int]:
    sides = (node.side_files or {}).items()
    return {node.inode, *(side.inode for suffix, side in sides if suffix != database_files.SHM)}


def _is_contested(after: FileState, now: FileState, before: FileState) -> bool:
    """Whether there is anything to merge: the file exists in at least two of the three states."""
    return sum(state.node is not None for state in (after, now, before)) > 1


def _item(lineage: FileLineage, after: FileState, now: FileState, before: FileState) -> items.MergeItem:
    path, nowhere = lineage.path, items.ItemPlace(None, b"")
    base, ours, theirs = (items.ItemState(s.node, path, nowhere) if s.node else None for s in (after, now, before))
    return items.MergeItem(base, ours, theirs)
