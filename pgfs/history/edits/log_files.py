"""How edits treat log files that programs append to. Such a file never conflicts, and keeps its appended lines."""

import dataclasses
from collections.abc import Sequence

from msgspec.structs import replace

from pgfs.history.edits.draft import Draft
from pgfs.history.trees.nodes import Contents, Node, Tree
from pgfs.model import paths
from pgfs.model.git.similarity import is_binary
from pgfs.model.programs import OpenFile
from pgfs.store.content.file_content import FileContent
from pgfs.util import text

_LARGEST_READ = 32 << 20
_SAMPLED_BYTES = 8000
_NAMED = 5


async def among(draft: Draft, files: Sequence[OpenFile]) -> set[int]:
    """The inodes of the open files that are logs. Databases append to their journals too, but those are not text."""
    appended = {file.inode: file.path for file in files if file.is_log}
    named = {inode for inode, path in appended.items() if paths.looks_like_log(paths.spelled(path))}
    if not (others := list(appended.keys() - named)):
        return named
    nodes = [Node(*each, draft.view) for each in (await draft.trees.attributes(draft.view, others)).items()]
    starts = await Contents(FileContent(draft.database, draft.branch.workspace_id)).starts(nodes, _SAMPLED_BYTES)
    return named | {node.inode for node, start in starts.items() if not is_binary(start)}


async def has_grown(contents: Contents, path: bytes, base: Node | None, now: Node) -> bool:
    """Whether the file is named like a log, and has only been appended to.

    This finds logs that are not open at the moment: `date >> dev.log` has its file open only for an instant.
    """
    if not (path.endswith((b".log", b"/nohup.out")) and paths.looks_like_log(paths.spelled(path))):
        return False
    return not (base and await contents.same([(base, now)])) and await _extends(contents, now, base)


async def merged(contents: Contents, base: Node | None, ours: Node, theirs: Node, is_open: bool) -> Node:
    """Theirs, followed by the lines that ours has appended. An open log is not rewritten merely to remove lines."""
    if not theirs.is_file or (is_open and base and await _extends(contents, base, theirs)):
        return ours
    if base and await contents.same([(base, ours)]):
        return theirs
    if max(ours.attributes.size, theirs.attributes.size) > _LARGEST_READ or not await _extends(contents, ours, base):
        return ours
    if await contents.thinned([theirs]):
        return ours
    mine, other = await contents.read([ours, theirs])
    if mine.startswith(other) or is_binary(mine) or is_binary(other):
        return ours
    data = other + mine[base.attributes.size if base else 0 :]
    return dataclasses.replace(ours, attributes=replace(ours.attributes, size=len(data)), body=None, data=data)


async def spare(draft: Draft, contents: Contents, top: bytes, old: Tree, new: Tree) -> None:
    """Changes `new` so that it keeps each open log that has only grown since `new`, or that `new` lacks."""
    spared = []
    for path, node in old.items() if draft.open_logs else ():
        if path and node.inode in draft.open_logs and await _extends(contents, node, then := new.get(path)):
            parents = list(paths.upwards(path))[1:]
            if all(above not in new or new[above].is_directory for above in parents):
                new |= {above: new.get(above, old[above]) for above in reversed(parents)} | {path: node}
                spared += [top + path] * (not then or then.attributes.size < node.attributes.size)
    note_left(draft, spared)


def note_left(draft: Draft, left: list[bytes]) -> None:
    if left:
        draft.warnings.append(f"A log that a program appends to is left as it is: {listed(left)}.")


def listed(given: list[bytes]) -> str:
    names = [paths.spelled(path).lstrip("/") for path in sorted(set(given))]
    return text.listed(names, _NAMED)


async def _extends(contents: Contents, longer: Node, start: Node | None) -> bool:
    if start is None or not (longer.is_file and start.is_file):
        return start is None and longer.is_file
    return await contents.begins_with(longer, start)
