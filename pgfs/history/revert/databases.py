"""Finds the SQLite and DuckDB databases that a revert may touch. Each is reverted as one with its side files."""

import stat
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from pgfs.history.trees.nodes import Contents, Node
from pgfs.model import database_files
from pgfs.model.operations import Attributes
from pgfs.model.versions import View
from pgfs.store import name_history
from pgfs.store.content.file_content import FileContent
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees


class FoundDatabase(NamedTuple):
    directory: int
    name: bytes
    at_start: dict[bytes, int]
    """The inodes of its files before the work, by suffix. The main file's suffix is empty."""


async def find(
    database: Database, workspace: int, directories: Collection[int], start: View, now: View
) -> list[FoundDatabase]:
    """The databases in these directories that have ever had a side file. Any other counts as a plain binary file."""
    names = await name_history.ending_with(database, workspace, directories, database_files.SUFFIXES)
    if not (places := {(directory, main) for directory, name in names if (main := database_files.main_of(name))}):
        return []
    rows = await name_history.first_and_last(database, workspace, places, database_files.files_of(b""), start, now)
    trees, contents = Trees(database, workspace), Contents(FileContent(database, workspace))
    at_start = await trees.attributes(start, [row[3] for row in rows if row[3]])
    at_end = await trees.attributes(now, [row[4] or row[3] for row in rows if row[4] or row[3]])
    found = {place: FoundDatabase(*place, {}) for place in places}
    samples: defaultdict[tuple[int, bytes], list[Node]] = defaultdict(list)
    for directory, name, suffix, first, last in rows:
        if first in at_start and stat.S_ISREG(at_start[first].mode):
            found[directory, name].at_start[suffix] = first
            samples[directory, name].append(Node(first, at_start[first], start))
        if (inode := last or first) in at_end:
            samples[directory, name].append(Node(inode, at_end[inode], now))
    signed = await contents.of_databases([node for nodes in samples.values() for node in nodes])
    return [found[place] for place, nodes in samples.items() if not signed.isdisjoint(nodes)]


async def side_files(database: Database, workspace: int, view: View, inode: int) -> dict[bytes, Node]:
    """The side files of the database with this inode, by suffix."""
    rows = await database.fetch(
        "select suffix, e.inode, a.* from pgfs_data.places_at($1, $2, $3) p(directory, name),"
        " unnest($4::bytea[]) suffix, pgfs_data.entry_at($1, p.directory, p.name || suffix, $3) e,"
        " pgfs_data.inode_at($1, e.inode, $3) a",
        workspace, inode, view, database_files.SUFFIXES,
    )  # fmt: skip
    nodes = {row[0]: Node(row[1], Attributes(*row[2:]), view) for row in rows}
    return {suffix: nodes[suffix] for suffix in database_files.SUFFIXES if suffix in nodes and nodes[suffix].is_file}
