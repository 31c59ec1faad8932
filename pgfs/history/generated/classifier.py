"""Finds out which paths are generated."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from pgfs.errors import LockedError, ThinnedError
from pgfs.history.git import git_files
from pgfs.history.merge.gitignore import RULES, IgnoredPaths
from pgfs.history.merge.text_merge import TextMerger
from pgfs.history.trees.changed_subtrees import ChangedSubtrees, Listing
from pgfs.history.trees.nodes import Node
from pgfs.model import paths
from pgfs.model.versions import View
from pgfs.store.pg.database import Database

_EDITOR_FILE = re.compile(
    rb"\..+\.sw[a-px]|4913|.+~"  # Vim, and many editors' backups
    rb"|\.#.+|#.+#"  # Emacs
    rb"|.+___jb_(tmp|old|bak)___|\..+\.kate-swp|\.goutputstream-\w+|.+\.crswap|\.~lock\..+#"
    rb"|.+\.tmp\.\d+\.[0-9a-f]+",  # Claude Code
    re.DOTALL,
)


class Generated(NamedTuple):
    reason: Literal["repository", "ignored", "temporary"]
    top: bytes
    """The topmost generated directory above the path, or else the path itself."""


class GeneratedPaths:
    """Classifies paths by the ignore rules and the indexes of one or two trees. It remembers what it has read.

    Each directory's `.gitignore` comes from the first tree that has one there. A file that either tree tracks is a
    source. The cost goes by the directories of the given paths, and nothing inside an ignored directory is read.
    """

    def __init__(self, database: Database, workspace: int, views: Sequence[View]) -> None:
        self._views = list(dict.fromkeys(views))
        self._subtrees = ChangedSubtrees(database, workspace)
        self._ignored = IgnoredPaths(self._subtrees, TextMerger())
        self._directories: dict[bytes, Generated | None] = {}

    async def classify(self, wanted: Iterable[tuple[bytes, bool]]) -> dict[bytes, Generated]:
        """Takes paths, each with whether it is a directory. Sources are not in the result."""
        wanted = list(wanted)
        await self._enter({path if is_directory else paths.split(path)[0] for path, is_directory in wanted})
        found = {}
        for path, is_directory in wanted:
            above = self._directories[path if is_directory else paths.split(path)[0]]
            if generated := above if above or is_directory else await self._of_entry(path, False):
                found[path] = generated
        return found

    async def _enter(self, directories: set[bytes]) -> None:
        levels: dict[int, set[bytes]] = {}
        for directory in directories:
            for above in paths.upwards(directory):
                level = levels.setdefault(above.count(b"/"), set())
                if above in self._directories or above in level:
                    break
                level.add(above)
        for _, level in sorted(levels.items()):
            found = {
                path: (self._directories[paths.split(path)[0]] or await self._of_entry(path, True)) if path else None
                for path in level
            }
            await self._read_rules(sources := [path for path in level if not found[path]])
            for path in sources:
                if path and self._ignored.ignores_all_in(path) and not await self._is_tracked(path):
                    found[path] = Generated("ignored", path)
            self._directories |= found

    async def _read_rules(self, directories: list[bytes]) -> None:
        wanted = [path + b"/" + name for path in directories for name in (RULES, git_files.NAME)]
        listings: dict[bytes, Listing] = {}
        others: dict[bytes, Listing] = {}
        for view in self._views:
            for path, (inode, attributes) in (await self._subtrees.trees.find_siblings(view, wanted)).items():
                directory, name = paths.split(path)
                node = Node(inode, attributes, view)
                if listings.setdefault(directory, {}).setdefault(name, node) is not node and name == git_files.NAME:
                    others[directory] = {name: node}
        for path, listing in listings.items():
            other = others.get(path)
            try:  # with `other` as the base too, the rules are those of `listing`
                await self._ignored.enter({path: [listing, other, other]})
            except (LockedError, ThinnedError):  # without the rules, everything is shown
                continue

    async def _of_entry(self, path: bytes, is_directory: bool) -> Generated | None:
        name = paths.split(path)[1]
        if name == git_files.NAME:
            return Generated("repository" if is_directory else "ignored", path)
        try:
            if await self._ignored.excludes(path, is_directory):
                return Generated("ignored", path)
        except (LockedError, ThinnedError):
            return None
        if not is_directory and _EDITOR_FILE.fullmatch(name) and not await self._is_tracked(path):
            return Generated("temporary", path)
        return None

    async def _is_tracked(self, path: bytes) -> bool:
        """An index that cannot be read may list anything."""
        try:
            return await self._ignored.is_tracked(path)
        except (LockedError, ThinnedError):
            return True
