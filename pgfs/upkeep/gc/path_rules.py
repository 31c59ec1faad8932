"""Decides whether a retention rule for paths thins a file's old content.

The rules spare each path that git tracks in any tree that can still be read.
"""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from pgfs.errors import PgfsError
from pgfs.history.builds.outputs import BUILD_TOOLS
from pgfs.model import paths
from pgfs.model.git import git_index
from pgfs.model.operations import ROOT
from pgfs.model.retention import OBJECT_FILES
from pgfs.policy.globs import Globs
from pgfs.store.content.file_content import FileContent
from pgfs.store.log import scans
from pgfs.store.pg.database import Database, Row
from pgfs.store.trees import Trees
from pgfs.upkeep.gc.reachability import Reachability
from pgfs.util.ranges import Ranges

_GIT = b".git"
_LARGEST_INDEX = 256 << 20


class Tracked:
    """The paths that any git index in the workspace's readable history lists."""

    def __init__(self) -> None:
        self._names: set[bytes] = set()
        self.unknown: set[bytes] = set()
        """The roots of repositories whose index cannot be read. Everything below them counts as tracked."""

    def __contains__(self, path: bytes) -> bool:
        """A name in any index counts, relative to any directory above the path. That covers moved repositories too."""
        return any(path[len(top) + 1 :] in self._names or top in self.unknown for top in paths.upwards(path))

    def add_enclosing(self, mount_points: Iterable[Path]) -> None:
        """Adds the indexes of repositories that contain a mount point."""
        for mount_point, top in ((each, top) for each in mount_points for top in each.parents):
            if not os.path.exists(git := top / ".git"):
                continue
            try:
                if git.is_file():
                    git = top / os.fsdecode(git.read_bytes().removeprefix(b"gitdir:").strip())
                indexes = [file.read_bytes() for file in (*git.glob("index"), *git.glob("sharedindex.*"))]
            except (OSError, ValueError):
                indexes = [b""]
            for index in indexes:
                self._add(b"", index, os.fsencode(mount_point.relative_to(top)) + b"/")

    async def add_stored(self, database: Database, workspace: int, reach: Reachability) -> None:
        rows = await database.fetch(
            scans.ENTRY_ROWS_BY_NAME, workspace, git_index.NAME, git_index.SHARED_PREFIX, ROOT, _GIT
        )
        lasts = {}
        for _, run in groupby(rows, lambda row: (row["directory"], row["name"])):
            own = list(run)
            for row, ranks in zip(own, reach.newest_in([row["version"] for row in own]), strict=True):
                if row["inode"] and ranks:  # in the last tree that has it, it is written to its end
                    ((lasts[row["inode"]], _),) = reach.versions([(ranks[-1][1] - 1, ranks[-1][1])])
        trees = Trees(database, workspace)
        for inode, version in lasts.items():
            top, view = b"", await trees.view(version)
            try:
                attributes = (await trees.attributes(view, [inode]))[inode]
                path = await database.value("select pgfs_data.paths_at($1, $2, $3)", workspace, inode, view) or b""
                top, is_in_git, rest = (path + b"/").partition(b"/.git/")
                if not is_in_git or stat.S_ISDIR(attributes.mode) or b"refs/" in rest:  # a branch may be named index
                    continue
                if not rest or attributes.size > _LARGEST_INDEX:  # a .git that is a file leads out of the tree
                    self.unknown.add(top)
                elif attributes.size:
                    bodies = FileContent(database, workspace)
                    (body,) = await bodies.load(view, [(inode, attributes)])
                    self._add(top, (await bodies.read([(body, attributes.size)]))[0])
            except PgfsError:
                self.unknown.add(top)

    def _add(self, top: bytes, index: bytes, prefix: bytes = b"") -> None:
        if (names := git_index.names_in(index)) is None:
            self.unknown.add(top)
        else:
            self._names.update([name[len(prefix) :] for name in names if name.startswith(prefix)] if prefix else names)


class PathRule(NamedTuple):
    glob: str
    kept: Ranges
    """The trees in which its files keep their content."""


class PathRules:
    def __init__(self, rules: Iterable[PathRule], tracked: Tracked | None) -> None:
        """Without `tracked`, the rules apply to everything that they match."""
        self._latest_first = [(Globs([rule.glob]), rule) for rule in rules][::-1]
        self._tracked = tracked
        self._moves: defaultdict[bytes, dict[bytes, int]] = defaultdict(dict)
        """For a directory's path, each path that it was moved to, with the last version that moved it there."""

    async def load_moves(self, database: Database, workspace: int) -> None:
        for version, kind, *names in await database.fetch(
            "select version, kind, old_path, path from pgfs_data.log_directory_moves($1) order by version", workspace
        ):
            old, new = map(paths.in_tree, names)
            self._moves[old][new] = version
            if kind == "exchange":
                self._moves[new][old] = version

    def kept(self, changes: list[Row]) -> Ranges | None:
        """The trees in which a file keeps its content, or None unless a rule matches every name that it has had.

        The temporary name of an atomic save does not count.
        """
        is_moved = len(changes) > 1 and changes[1]["old_path"] == changes[0]["path"]
        is_saved = is_moved and paths.looks_temporary(changes[0]["path"], changes[1]["path"])
        names = {paths.in_tree(change["path"]): change["version"] for change in reversed(changes[is_saved:])}
        found: dict[str, Ranges] = {}
        waiting = list(names)
        for path in waiting:  # it grows as it is read
            text = paths.as_text(path)
            rule = next((rule for globs, rule in self._latest_first if globs.matches(text)), None)
            if rule is None or self._is_spared(path, rule, changes):
                return None
            found[rule.glob] = rule.kept
            for above in paths.upwards(path):
                for new, version in self._moves.get(above, {}).items():
                    if version > names[path] and (moved := new + path[len(above) :]) not in names:
                        names[moved] = version
                        waiting.append(moved)
        if len(found) > 1:
            return Ranges(span for kept in found.values() for span in kept)
        return next(iter(found.values()), None)

    def _is_spared(self, path: bytes, rule: PathRule, changes: list[Row]) -> bool:
        if self._tracked is None:
            return False
        return path in self._tracked or (rule.glob == OBJECT_FILES and not _is_compiled(changes))


def _is_compiled(changes: list[Row]) -> bool:
    """Whether only build tools wrote the file. An object file that was copied here may have no source."""
    writers = [change["process"] or "" for change in changes if change["change"] in ("created", "modified")]
    return bool(writers) and all(re.match(BUILD_TOOLS, writer) for writer in writers)
