"""Finds the files whose content gc has removed, and the files that are useless without them.

An edit or an export leaves these files out. A rollback or a fork removes them: see edits/removals.py.
"""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from pgfs.errors import PgfsError
from pgfs.history import thinning
from pgfs.history.git import git_files
from pgfs.history.trees.changed_subtrees import ChangedSubtrees
from pgfs.history.trees.nodes import Node
from pgfs.model import database_files, databases, installers, paths
from pgfs.model.left_out import LeftOut
from pgfs.model.versions import View, first_version, segment_of
from pgfs.store.log import segments
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees

_BY_PRODUCTS = (b".pyc", b".o", b".log")
"""An installed package works without these."""
_CACHES = (
    b"/.next", b"/target/debug", b"/target/release", b"/node_modules/.cache", b"/.mypy_cache", b"/.pytest_cache"
)  # fmt: skip


async def of_tree(database: Database, workspace: int, view: View, top: bytes = b"") -> LeftOut:
    """What must be left out of a tree, at or below `top`."""
    if not await thinning.is_partial(database, workspace, view):
        return LeftOut()
    rows = await database.fetch(
        "select pgfs_data.paths_at($1, inode, $2) from pgfs_data.lost_files($1, $2) inode"
        " where pgfs_data.readable($1, $2)",
        workspace, view,
    )  # fmt: skip
    return await around(
        ChangedSubtrees(database, workspace), [view], [row[0] for row in rows if paths.is_within(row[0], [top])]
    )


async def at_starts(database: Database, workspace: int, versions: View) -> LeftOut:
    """What the rollbacks and forks among these versions have left out."""
    left, trees = LeftOut(), Trees(database, workspace)
    starts = [first for first, _ in versions if first == first_version(segment_of(first))]
    for base in await segments.bases_with_removals(database, workspace, starts) if starts else ():
        left.add(await of_tree(database, workspace, await trees.view(base)))
    return left


async def around(subtrees: ChangedSubtrees, views: Sequence[View], lost: Collection[bytes]) -> LeftOut:
    """The lost files with all that is useless without them: a database's other files, or a whole cache or environment.

    It looks in `views` to recognise such directories, and to find the command that rebuilds each.
    """
    left = LeftOut(set(lost))

    async def existing(wanted: Iterable[bytes]) -> dict[bytes, Node]:
        asked = list(set(wanted))
        return {path: node for view in views if asked for path, node in (await subtrees.find(view, asked)).items()}

    mains = {database_files.main_of(path) or path for path in lost if not path.endswith(database_files.SHM)}
    sides = await existing(each for main in mains for each in database_files.files_of(main) if each not in left.files)
    left.files.update(sides)
    essential = {paths.split(path)[0] for path in lost if not path.endswith(_BY_PRODUCTS)}
    environments = await existing(above + b"/pyvenv.cfg" for each in essential for above in paths.upwards(each))
    left_databases = {}
    for directory in {paths.split(path)[0] for path in lost}:
        way = list(paths.upwards(directory))[-2::-1]
        top = next((above for above in way if above.endswith(_CACHES)), None)
        if owner := databases.name_in(directory):
            left_databases[paths.in_tree(databases.directory_of(owner))] = f"pgfs db restore {owner} SAVEPOINT"
        elif top is None and directory in essential:
            top = next((a for a in way if a.endswith(b"/node_modules") or a + b"/pyvenv.cfg" in environments), None)
        if top:
            left.directories[top] = "build again"
    left.directories = {top: left.directories[top] for top in paths.topmost(left.directories)}
    for top in left.directories:
        if not top.endswith(_CACHES):
            is_node, parent = top.endswith(b"/node_modules"), paths.split(top)[0] + b"/"
            commands = installers.NODE if is_node else installers.PYTHON
            locks = await existing(parent + name for name in commands)
            usual = "npm install" if is_node else "python -m venv, and then pip install"
            left.directories[top] = next((how for name, how in commands.items() if parent + name in locks), usual)
    repositories = await existing(above + b"/.git" for top in left.directories for above in paths.upwards(top))
    for path, repository in repositories.items():
        for name in await _tracked_by(subtrees, path, repository):
            if paths.is_within(tracked := paths.split(path)[0] + b"/" + name, left.directories):
                left.tracked.update(paths.upwards(tracked))
    left.directories |= left_databases
    return left


async def _tracked_by(subtrees: ChangedSubtrees, path: bytes, repository: Node) -> list[bytes]:
    with suppress(PgfsError):  # a rollback must work without any content
        return await (await git_files.Tracked.load(subtrees, paths.split(path)[0], repository)).names()
    return []
