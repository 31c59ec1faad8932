"""Merges text line by line, with git's algorithm from libgit2."""

import tempfile
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pgfs.history.trees.line_diff import merge_adjacent

if TYPE_CHECKING:
    from pgfs.model.git.libgit2 import pygit2

_NAME = "file"


class TextMerger:
    conflict_reason = "in the same or adjacent lines"

    def merge(
        self, base: bytes, ours: bytes, theirs: bytes, preferred: Literal["ours", "theirs", "union"] | None = None
    ) -> bytes | None:
        """None for a conflict."""
        from pgfs.model.git.libgit2 import pygit2

        repository, trees = self._repository, []
        for content in (base, ours, theirs):
            builder = repository.TreeBuilder()
            builder.insert(_NAME, repository.create_blob(content), pygit2.enums.FileMode.BLOB)
            trees.append(builder.write())
        index = repository.merge_trees(
            trees[0], trees[1], trees[2], pygit2.enums.MergeFavor[(preferred or "normal").upper()]
        )
        return None if index.conflicts else repository[index[_NAME].id].read_raw()

    def close(self) -> None:
        if "_directory" in vars(self):
            self._directory.cleanup()

    @cached_property
    def _directory(self) -> "tempfile.TemporaryDirectory[str]":
        return tempfile.TemporaryDirectory(prefix="pgfs-merge-")

    @cached_property
    def _repository(self) -> "pygit2.Repository":
        """A temporary repository. pygit2 can prefer one side only when it merges trees, which needs one."""
        from pgfs.model.git.libgit2 import pygit2

        repository = pygit2.init_repository(self._directory.name, bare=True)
        attributes = Path(self._directory.name, "info", "attributes")
        attributes.parent.mkdir(exist_ok=True)
        attributes.write_text("* merge\n")  # overrides the user's global git attributes
        return repository


class AdjacentLineMerger(TextMerger):
    """Also merges changes to adjacent lines, which git refuses.

    Revert, undo and replay use it, since later work often touches the line next to the change that they take back.
    """

    conflict_reason = "in the same lines"

    def merge(
        self, base: bytes, ours: bytes, theirs: bytes, preferred: Literal["ours", "theirs", "union"] | None = None
    ) -> bytes | None:
        merged = merge_adjacent(base, ours, theirs)
        return super().merge(base, ours, theirs, preferred) if merged is None else merged
