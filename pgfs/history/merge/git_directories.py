"""Compares .git directories. Each is merged as one unit, since a mixture of two may not be a valid repository."""

import os
import tempfile

from pgfs.history.trees.changed_subtrees import ChangedSubtrees
from pgfs.history.trees.nodes import Contents, Node

NAME = b".git"

IndexEntry = tuple[bytes, str, int]

_LARGEST_INDEX = 256 << 20


def is_repository(name: bytes, node: Node) -> bool:
    return name == NAME and node.is_directory


async def are_same(subtrees: ChangedSubtrees, one: Node, other: Node) -> bool:
    """Whether two repositories are equal. Even `git status` rewrites the index, so only its staged entries count."""
    a, b = await subtrees.load([one, other])
    if a.keys() != b.keys():
        return False
    same = await subtrees.contents.same((a[path], b[path]) for path in a)
    for path in a:
        if (a[path], b[path]) not in same:
            staged = await index_entries(subtrees.contents, a[path]) if path.endswith(b"/index") else None
            if staged is None or staged != await index_entries(subtrees.contents, b[path]):
                return False
    return True


async def index_entries(contents: Contents, index: Node) -> list[IndexEntry] | None:
    """The path, object id and mode of each staged file. None if libgit2 cannot read the file as an index."""
    from pgfs.model.git.libgit2 import pygit2

    if not index.is_file or index.attributes.size > _LARGEST_INDEX:
        return None
    with tempfile.NamedTemporaryFile(prefix="pgfs-index-") as file:
        file.write((await contents.read([index]))[0])
        file.flush()
        try:
            return [(os.fsencode(entry.path), str(entry.id), entry.mode) for entry in pygit2.Index(file.name)]
        except (pygit2.GitError, OSError, ValueError):
            return None
