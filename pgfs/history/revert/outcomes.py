"""Decides what each file holds, and what it is called, once its own turns are taken back, the latest first."""

import dataclasses
from collections.abc import Container

from pgfs.history.merge import items
from pgfs.history.merge.drivers import Drivers
from pgfs.history.merge.file_merge import FileMerger
from pgfs.history.merge.text_merge import TextMerger
from pgfs.history.revert.file_lineage import FileLineage, FileLineages, Spot
from pgfs.history.revert.file_states import FileState, FileStates
from pgfs.history.trees.changed_subtrees import ChangedSubtrees
from pgfs.history.trees.nodes import Node
from pgfs.model import database_files
from pgfs.model.changes import Conflict
from pgfs.model.edits import Side
from pgfs.model.paths import looks_like_log, spelled

_GONE = FileState(frozenset(), None)


class Outcomes:
    """As in a merge, ours is the tree as it is, and theirs the change that comes in: here, the way back."""

    def __init__(
        self,
        survey: ChangedSubtrees,
        lives: FileLineages,
        states: FileStates,
        texts: TextMerger,
        preferred: Side | None,
        open_logs: Container[int],
    ) -> None:
        self._states, self._preferred, self._open_logs = states, preferred, open_logs
        self._lives, self._contents = lives, survey.contents
        self._files = FileMerger(survey, texts, Drivers({}), preferred)
        self._conflicts: list[Conflict] = []

    @property
    def conflicts(self) -> list[Conflict]:
        return self._conflicts + self._files.conflicts

    @property
    def logs_left(self) -> list[bytes]:
        return self._files.logs_left

    async def decide(self, lives: list[FileLineage]) -> dict[FileLineage, FileState]:
        waiting = {life: [index for index, turn in enumerate(life.turns) if turn.is_own] for life in lives}
        await self._states.load((life, len(life.turns)) for life in lives)
        outcomes = {life: self._states.now(life) for life in lives}
        while waiting := {life: indexes for life, indexes in waiting.items() if indexes}:
            turns = [(life, indexes.pop()) for life, indexes in waiting.items()]
            await self._states.load((life, index + step) for life, index in turns for step in (0, 1))
            sides = {
                life: (self._states.at(life, i + 1), outcomes[life], await self._way_back(life, i)) for life, i in turns
            }
            merged = {life: _item(life, *states) for life, states in sides.items() if _is_contested(*states)}
            open_logs = {item for life, item in merged.items() if life.inode in self._open_logs}
            await self._files.mark_logs(merged.values(), open_logs.__contains__, by_name=True)
            await self._files.decide(list(merged.values()))
            for life, states in sides.items():
                outcomes[life] = self._outcome(life, *states, merged.get(life))
        return outcomes

    async def _way_back(self, life: FileLineage, index: int) -> FileState:
        """The file before a turn. If that deleted or replaced it, with what others wrote to the old copy afterwards."""
        before, after = self._states.at(life, index), self._states.at(life, index + 1)
        if not (node := before.node) or not self._lives.has_outlived(inodes := _inodes(node)):
            return before
        if after.node and inodes <= _inodes(after.node):
            return before
        log = self._lives.orphaned_logs.get(node.inode)
        last = await self._states.as_last_written(node, {database_files.DUCKDB_WAL: log} if log else {})
        if not self._lives.is_written_by_work(inodes, life.turns[index].version):
            return FileState(before.spots, last)
        is_log = node.inode in self._open_logs or looks_like_log(spelled(life.path))
        if is_log or await self._contents.same([(node, last)]):
            return before
        reason = "this work changed and then removed it, and someone else went on writing to the removed copy"
        return self._either(life, after, before, reason)

    def _outcome(
        self, life: FileLineage, after: FileState, now: FileState, before: FileState, item: items.MergeItem | None
    ) -> FileState:
        if item is None:
            is_as_left = (now.node is None) == (after.node is None)
            return before if is_as_left else now
        if item.is_fixed:
            return now
        if not before.node:
            is_adopted = now.spots != after.spots or ("ours" in item.changed_by and not life.is_directory)
            if life.is_directory or not is_adopted:
                return now if is_adopted else _GONE
            return self._either(life, now, _GONE, "this work made it, and someone else has changed it since")
        if not now.node:
            if "theirs" not in item.changed_by or life.is_directory or life.inode in self._open_logs:
                return now
            return self._either(life, now, before, "this work changed it, and someone else has deleted it since")
        node = item.content
        if item.attributes != node.attributes:
            node = dataclasses.replace(node, attributes=item.attributes)
        return FileState(self._spots(life, after.spots, now.spots, before.spots) if after.node else now.spots, node)

    def _spots(
        self, life: FileLineage, after: frozenset[Spot], now: frozenset[Spot], before: frozenset[Spot]
    ) -> frozenset[Spot]:
        added, removed = after - before, before - after
        spots = now - added | removed
        if after == before or (spots and (added <= now or not removed or removed <= now)):
            return spots
        if self._preferred is None and life.inode not in self._open_logs:
            reason = "this work moved or linked it, and someone else has changed its name since"
            self._conflicts.append(Conflict(spelled(life.path), "rename", reason))
        return before if self._preferred == "theirs" else now

    def _either(self, life: FileLineage, ours: FileState, theirs: FileState, reason: str) -> FileState:
        if self._preferred is None:
            self._conflicts.append(Conflict(spelled(life.path), "deletion", reason))
        return theirs if self._preferred == "theirs" else ours


def _inodes(node: Node) -> set[int]:
    sides = (node.side_files or {}).items()
    return {node.inode, *(side.inode for suffix, side in sides if suffix != database_files.SHM)}


def _is_contested(after: FileState, now: FileState, before: FileState) -> bool:
    return sum(state.node is not None for state in (after, now, before)) > 1


def _item(life: FileLineage, after: FileState, now: FileState, before: FileState) -> items.MergeItem:
    path, nowhere = life.path, items.ItemPlace(None, b"")
    base, ours, theirs = (items.ItemState(s.node, path, nowhere) if s.node else None for s in (after, now, before))
    return items.MergeItem(base, ours, theirs)
