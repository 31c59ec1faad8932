"""Which paths git tracks, in any tree that can still be read. The retention's rules for paths spare those."""

import os
import stat
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

from pgfs.errors import PgfsError
from pgfs.model import git_index, paths
from pgfs.model.operations import ROOT
from pgfs.store.bodies import Bodies
from pgfs.store.database import Database
from pgfs.store.trees import Trees
from pgfs.upkeep.reach import Reach

_GIT = b".git"
_LARGEST_INDEX = 256 << 20


class Tracked:
    def __init__(self) -> None:
        self._names: set[bytes] = set()
        self.unknown: set[bytes] = set()
        """The tops of repositories whose index cannot be read. All in them counts as tracked."""

    def __contains__(self, path: bytes) -> bool:
        """Any index may name it, from any directory above it. So submodules and moved repositories count too."""
        return any(path[len(top) + 1 :] in self._names or top in self.unknown for top in paths.upwards(path))

    def add_enclosing(self, mount_points: Iterable[Path]) -> None:
        """A tree may be a part of a repository that lies around its mount."""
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

    async def add_stored(self, database: Database, workspace: int, reach: Reach) -> None:
        rows = await database.fetch(
            "select directory, name, version, inode from pgfs_data.entry_version where workspace = $1"
            " and (name = $2 or position($3 in name) = 1 or (directory, name) = ($4, $5)) order by 1, 2, 3",
            workspace, git_index.NAME, git_index.SHARED_PREFIX, ROOT, _GIT,
        )  # fmt: skip
        lasts = {}
        for _, run in groupby(rows, lambda row: (row["directory"], row["name"])):
            own = list(run)
            for row, sight in zip(own, reach.sights([row["version"] for row in own]), strict=True):
                if row["inode"] and sight:  # in the last tree that has it, it is written to its end
                    ((lasts[row["inode"]], _),) = reach.versions([(sight[-1][1] - 1, sight[-1][1])])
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
                    bodies = Bodies(database, workspace)
                    (body,) = await bodies.load(view, [(inode, attributes)])
                    self._add(top, (await bodies.read([(body, attributes.size)]))[0])
            except PgfsError:
                self.unknown.add(top)

    def _add(self, top: bytes, index: bytes, prefix: bytes = b"") -> None:
        if (names := git_index.names_in(index)) is None:
            self.unknown.add(top)
        else:
            self._names.update([name[len(prefix) :] for name in names if name.startswith(prefix)] if prefix else names)
