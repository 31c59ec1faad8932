"""Finds the paths that a merge must not enter: .git directories, and paths that git would ignore after the merge."""

import os
import posixpath
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from pgfs.history.git import git_files
from pgfs.history.git.git_files import Tracked
from pgfs.history.merge.text_merge import TextMerger
from pgfs.history.trees.changed_subtrees import ChangedSubtrees, Listing
from pgfs.history.trees.nodes import Node
from pgfs.model import paths
from pgfs.model.git import config
from pgfs.model.versions import View
from pgfs.policy.globs import IgnoreRule, ignore_rules

RULES = b".gitignore"
_LARGEST_RULES = 4 << 20


class GitPruner:
    """A Pruner that stops at each .git directory, and at each bare repository."""

    def __init__(self, subtrees: ChangedSubtrees) -> None:
        self._subtrees = subtrees
        self._bare_inodes: set[int] = set()
        self.repositories: set[bytes] = set()
        """The paths at which it has stopped for a repository."""

    async def enter(self, directories: dict[bytes, list[Listing | None]]) -> None:
        for listing in (listing for listings in directories.values() for listing in listings if listing):
            for node in (node for name, node in listing.items() if git_files.may_be_bare(name) and node.is_directory):
                if await git_files.looks_like_repository(self._subtrees.trees, node.view, node.inode):
                    self._bare_inodes.add(node.inode)

    async def prunes(self, path: bytes, node: Node) -> bool:
        is_bare = node.inode in self._bare_inodes and not await self.is_tracked(path)
        if found := is_bare or git_files.is_repository(paths.split(path)[1], node):
            self.repositories.add(path)
        return found

    async def is_tracked(self, path: bytes) -> bool:
        return False


class IgnoredPaths(GitPruner):
    """A Pruner that also stops at ignored paths. The trees must be loaded in the order ours, theirs, bases."""

    def __init__(self, subtrees: ChangedSubtrees, texts: TextMerger, is_personal: bool = True) -> None:
        """`is_personal` adds the rules in the user's own git settings."""
        super().__init__(subtrees)
        self._is_personal = is_personal
        self._texts = texts
        self._rules: dict[bytes, list[IgnoreRule]] = {}
        self._repositories: dict[bytes, list[Node]] = {}
        self._tracked: dict[bytes, list[Tracked]] = {}
        self._ignoring_case: set[bytes] = set()
        self._ignored_but_listed: set[bytes] = set()
        """Ignored directories that hold a tracked file, and so must be entered."""

    async def enter(self, directories: dict[bytes, list[Listing | None]]) -> None:
        await super().enter(directories)
        for path, listings in directories.items():
            text: list[bytes] = []
            if found := [listing[git_files.NAME] for listing in listings[:2] if listing and git_files.NAME in listing]:
                self._repositories[path] = found
                text = await self._excludes(path, found[0].view)
            if any(listing and RULES in listing for listing in listings):
                text.append(await self._merged_rules(listings))
            ignores_case = paths.is_within(path, self._ignoring_case)
            if rules := [rule for each in text for rule in ignore_rules(each, ignores_case)]:
                self._rules[path] = rules

    async def _excludes(self, top: bytes, view: View) -> list[bytes]:
        """The rules that a repository has besides its .gitignore files."""
        wanted = [top + b"/.git/info/exclude", top + b"/.git/config"]
        found = await self._subtrees.find(view, wanted)
        excludes, text = [await self._text(found.get(path)) for path in wanted]
        settings = dict(config.settings(text) or ()) if re.search(rb"(?i)excludesfile|ignorecase", text) else {}
        if settings.get("core.ignorecase", "").lower() in ("true", "yes", "on", "1"):
            self._ignoring_case.add(top)
        if (file := settings.get("core.excludesfile")) and not file.startswith(("/", "~", "../")):
            path = posixpath.normpath(top + b"/" + os.fsencode(file))
            return [await self._text((await self._subtrees.find(view, [path])).get(path)), excludes]
        return [_read(self._personal_file if file is None else file) if self._is_personal else b"", excludes]

    async def prunes(self, path: bytes, node: Node) -> bool:
        return await self.excludes(path, node.is_directory) or await super().prunes(path, node)

    async def excludes(self, path: bytes, is_directory: bool) -> bool:
        """Whether git ignores the path and does not track it. Call this for the directories above the path first."""
        if not self._is_ignored(path, is_directory):
            return False
        if not await self.is_tracked(path):
            return True
        if is_directory:
            self._ignored_but_listed.add(path)
        return False

    def ignores_all_in(self, directory: bytes) -> bool:
        """Whether the directory's own rules end with `*`, as those of a virtual environment do."""
        return directory not in self._repositories and self._rules.get(directory, [])[-1:] == ignore_rules(b"*")

    def _is_ignored(self, path: bytes, is_directory: bool) -> bool:
        parent, name = paths.split(path)
        if name == git_files.NAME:
            return False
        if parent in self._ignored_but_listed and parent not in self._repositories:
            return True
        for above in paths.upwards(parent):
            if above in self._rules:
                relative = path[len(above) + 1 :]
                for rule in reversed(self._rules[above]):
                    if rule.matches(relative, is_directory):
                        return rule.ignores
            if above in self._repositories:
                break
        return False

    async def is_tracked(self, path: bytes) -> bool:
        """Whether either side's index lists the path, or a file below it."""
        top = next((above for above in paths.upwards(paths.split(path)[0]) if above in self._repositories), None)
        if top is None:
            return False
        if top not in self._tracked:
            self._tracked[top] = [await Tracked.load(self._subtrees, top, git) for git in self._repositories[top]]
        for index in self._tracked[top]:
            if await index.has(path[len(top) :]):
                return True
        return False

    async def _merged_rules(self, listings: list[Listing | None]) -> bytes:
        """The directory's .gitignore after the merge. A side that lacks the directory does not count."""
        ours, theirs, base = [None if each is None else await self._text(each.get(RULES)) for each in listings[:3]]
        if ours is None or theirs is None:
            return next((text for text in (ours, theirs, base) if text is not None), b"")
        if theirs in (ours, base):
            return ours
        return theirs if ours == base else self._texts.merge(base or b"", ours, theirs, "union") or b""

    async def _text(self, node: Node | None) -> bytes:
        if node is None or not node.is_file or node.attributes.size > _LARGEST_RULES:
            return b""
        return (await self._subtrees.contents.read([node]))[0]

    @cached_property
    def _personal_file(self) -> str:
        from pgfs.model.git.libgit2 import pygit2

        home = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git")
        chosen = os.environ.get("GIT_CONFIG_GLOBAL")
        file = str(home / "ignore")
        for each in [chosen] if chosen else [str(home / "config"), os.path.expanduser("~/.gitconfig")]:
            with suppress(KeyError, OSError, ValueError, pygit2.GitError):
                file = pygit2.Config(each)["core.excludesFile"] or file
        return file


def _read(file: str) -> bytes:
    """Only a regular file, since the name may be an agent's choice."""
    try:
        path = Path(os.path.expanduser(file))
        return path.read_bytes() if path.is_file() and path.stat().st_size <= _LARGEST_RULES else b""
    except OSError:
        return b""
