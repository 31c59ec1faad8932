"""Compares by content the files that SQL reports as different.

SQL cannot read chunks that are encrypted or in object storage, so it compares only their lists of slices. Equal bytes
that were cut into other chunks then look different.
"""

from collections.abc import Sequence

from pgfs.history.trees.nodes import Contents, Node
from pgfs.model.versions import View
from pgfs.store.content import keyring
from pgfs.store.content.file_content import FileContent
from pgfs.store.objects import buckets
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees

Pair = tuple[int, int]
"""An inode of the old tree, and one of the new."""


async def equal_after_all(
    database: Database, workspace: int, old: View, new: View, pairs: Sequence[Pair], in_mode_too: bool = True
) -> set[Pair]:
    """The pairs of regular files whose bytes are equal. Empty if the workspace is encrypted and the key is missing."""
    if not (pairs and await _can_tell_more(database, workspace)):
        return set()
    trees = Trees(database, workspace)
    before = await trees.attributes(old, [a for a, _ in pairs])
    after = await trees.attributes(new, [b for _, b in pairs])
    nodes = [(Node(a, before[a], old), Node(b, after[b], new)) for a, b in pairs]
    files = [(a, b) for a, b in nodes if a.is_file and (a.attributes.mode == b.attributes.mode or not in_mode_too)]
    return {(a.inode, b.inode) for a, b in await Contents(FileContent(database, workspace)).same(files)}


async def was_kept(database: Database, workspace: int, path: str, replaced: int, base: int) -> bool:
    """Whether a rollback left a file's content unchanged, although SQL reports the file as modified."""
    if not await _can_tell_more(database, workspace):
        return False
    trees = Trees(database, workspace)
    old, new = await trees.view(replaced), await trees.view(base)
    inode = await trees.find(old, path)
    if inode is None or inode != await trees.find(new, path):
        return False
    return bool(await equal_after_all(database, workspace, old, new, [(inode, inode)], in_mode_too=False))


async def _can_tell_more(database: Database, workspace: int) -> bool:
    cipher = await keyring.if_unlocked(database, workspace)
    return bool(cipher and (cipher.is_encrypted or await buckets.load(database, workspace)))
