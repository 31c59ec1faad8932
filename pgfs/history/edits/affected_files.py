"""Finds the open files and the directories in use that a rollback or an edit would change."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from pgfs.history.trees.nodes import Contents, Node
from pgfs.model import database_files, paths
from pgfs.model.programs import OpenFile
from pgfs.model.versions import View
from pgfs.store.content.file_content import FileContent
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees

if TYPE_CHECKING:
    from pgfs.history.edits.draft import Draft

# A database changes when its journal does, even if nobody has that open.
_WITH_JOURNALS = (b"", b"-wal", b"-journal", b".wal")
_SHARED_MEMORY = (b"-shm", b"/lock.mdb", b"-lock")
_KEEPING_CONTENT = frozenset({"chmod", "chown", "utimes", "setxattr", "removexattr"})


def is_shared_memory(path: bytes) -> bool:
    """SQLite and LMDB track their readers in these files. They hold no data, and change with each query."""
    return path.endswith(_SHARED_MEMORY)


async def drop_stale_locks(draft: "Draft", files: Sequence[OpenFile]) -> None:
    """Removes the open lock file of each LMDB database that is replaced, since it names the old data's transaction."""
    if not (locks := {file.path: data for file in files if (data := database_files.guarded_by(file.path))}):
        return
    touched = {op.path for op in draft.operations if op.kind not in _KEEPING_CONTENT}
    contents = Contents(FileContent(draft.database, draft.branch.workspace_id))
    for path, data in locks.items():
        if data in touched and path not in touched and await has_lmdb_lock(draft, contents, path):
            await draft.remove(path)


async def has_lmdb_lock(draft: "Draft", contents: Contents, path: bytes) -> bool:
    nodes = [Node(*found, draft.view)] if (found := await draft.find(path)) else []
    starts = await contents.starts(nodes, database_files.SIGNATURE_BYTES)
    return any(map(database_files.is_lmdb_lock, starts.values()))


async def rewritten(database: Database, workspace: int, old: View, new: View, inodes: Collection[int]) -> set[int]:
    """The inodes that exist in the new tree with other content than in the old."""
    rows = await database.fetch(
        "select inode from unnest($4::bigint[]) inode, pgfs_data.inode_at($1, inode, $3) a"
        " where a.nlink > 0 and not pgfs_data.same_content($1, inode, $2, inode, $3)",
        workspace, old, new, list(inodes),
    )  # fmt: skip
    return {row[0] for row in rows}


async def affected_between(
    database: Database, workspace: int, old: View, new: View, files: Sequence[OpenFile], spared: Collection[int] = ()
) -> set[int]:
    """The inodes of the files that change, move, vanish or return. For the `spared`, new content alone
    does not count.
    """
    if not (wanted := {(file.inode, paths.as_text(file.path)) for file in files}):
        return set()
    rows = await database.fetch(
        """
        select f.inode from unnest($4::bigint[], $5::text[]) f(inode, path)
        left join pgfs_data.inode_at($1, f.inode, $2) a on true
        left join pgfs_data.inode_at($1, f.inode, $3) b on true
        where coalesce(a.nlink > 0, false) <> coalesce(b.nlink > 0, false)
           or exists (select from unnest($6::text[]) suffix,
                                  pgfs_data.rollback_effect($1, f.path || suffix, $2, $3, false) e
                      where (f.inode = any($7) and e.inode = f.inode and e.size = a.size) is not true)
        """,
        workspace, old, new, *zip(*wanted, strict=True), [each.decode() for each in _WITH_JOURNALS], list(spared),
    )  # fmt: skip
    return {row[0] for row in rows}


async def affected_by_return(
    database: Database, workspace: int, old: View, new: View, files: Sequence[OpenFile]
) -> set[int]:
    """The inodes of the files that a rollback affects. The mount that makes it keeps its shared memory files as they
    are.
    """
    spared = [file.inode for file in files if is_shared_memory(file.path) and file.is_here]
    return await affected_between(database, workspace, old, new, files, spared)


async def replaced_between(trees: Trees, old: View, new: View, places: Sequence[bytes]) -> list[bytes]:
    """The paths that lead to another inode in the new tree, or that lie below a directory which does."""
    if not places:
        return []
    ways = list({above for place in places for above in paths.upwards(place) if above})
    before, after = [{p: found[0] for p, found in (await trees.find_all(view, ways)).items()} for view in (old, new)]
    return [place for place in places if any(before.get(p) != after.get(p) for p in paths.upwards(place))]


async def replaced_by(draft: "Draft", places: Sequence[bytes]) -> list[bytes]:
    """The paths that the draft replaces, moves or removes, directly or through a directory above them."""
    if places and draft.returns_to_source and draft.source:
        return await replaced_between(draft.trees, draft.view, await draft.trees.view(draft.source), places)
    renamed = {path for op in draft.operations if places and op.entries for path in (op.path, op.old_path) if path}
    return [place for place in places if paths.is_within(place, renamed)]


async def affected_by(draft: "Draft", files: Sequence[OpenFile]) -> set[int]:
    """The inodes of the open files that the draft affects."""
    if draft.returns_to_source and draft.source:
        new = await draft.trees.view(draft.source)
        return await affected_by_return(draft.database, draft.branch.workspace_id, draft.view, new, files)
    if not files:
        return set()
    touched = {op.path for op in draft.operations if op.kind not in _KEEPING_CONTENT}
    moved = {path for op in draft.operations if op.old_path for path in (op.old_path, op.path)}
    displaced = draft.displaced()
    return {
        file.inode
        for file in files
        if file.inode in displaced
        or paths.is_within(file.path, moved)
        or any(file.path + suffix in touched for suffix in _WITH_JOURNALS)
    }
