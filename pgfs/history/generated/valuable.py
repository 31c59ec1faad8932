"""Recognises the ignored files that no build can make again: settings with secrets, and databases."""

import re
from collections.abc import Collection, Sequence

from pgfs.errors import LockedError
from pgfs.history.generated.classifier import Generated
from pgfs.history.trees.changed_subtrees import ChangedSubtrees
from pgfs.history.trees.nodes import Node
from pgfs.model.versions import View
from pgfs.store.pg.database import Database

_NAME = re.compile(
    rb"(/\.env(rc|[.-][^/]*)?|\.env|/\.dev\.vars"
    rb"|\.(db3?|sqlite3?|duckdb|ddb|mdb|rdb|aof|ibd|wt)(-wal|\.wal)?|/(PG_VERSION|pg_control|ibdata1))\Z",
    re.IGNORECASE,
)
_NO_DATABASE = re.compile(rb"(\.([cm]?[jt]sx?|json|map|md|py[ci]?|[acdho]|so|rlib|class|css|html|txt)|-shm|-journal)\Z")
_SMALLEST_PAGE = 512


def has_valuable_name(path: bytes) -> bool:
    return bool(_NAME.search(path))


def stands_out(path: bytes, generated: Generated) -> bool:
    """Where only the name is known: whether it is valuable, and not inside a generated directory."""
    return generated == ("ignored", path) and has_valuable_name(path)


async def databases(database: Database, workspace: int, view: View, wanted: Collection[bytes]) -> Sequence[bytes]:
    """The paths that hold a database or its WAL, whatever their names."""
    subtrees = ChangedSubtrees(database, workspace)
    found = await subtrees.trees.find_siblings(view, [path for path in wanted if not _NO_DATABASE.search(path)])
    nodes = {
        Node(inode, attributes, view): path
        for path, (inode, attributes) in found.items()
        if attributes.size and (attributes.size % _SMALLEST_PAGE == 0 or path.endswith(b"-wal"))
    }
    try:
        return [nodes[node] for node in await subtrees.contents.of_databases(list(nodes))] if nodes else []
    except LockedError:
        return []
