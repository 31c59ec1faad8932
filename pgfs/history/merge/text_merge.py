"""Merges text by lines, with git's own algorithm as libgit2 has it."""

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
        """pygit2 lets one side win only in a merge of trees, and those need a repository."""
        from pgfs.model.git.libgit2 import pygit2

        repository = pygit2.init_repository(self._directory.name, bare=True)
        attributes = Path(self._directory.name, "info", "attributes")
        attributes.parent.mkdir(exist_ok=True)
        attributes.write_text("* merge\n")  # whatever the user's own attributes say
        return repository


class AdjacentLineMerger(TextMerger):
    """For taking work back: whoever writes next often writes on the very next line."""

    conflict_reason = "in the same lines"

    def merge(
        self, base: bytes, ours: bytes, theirs: bytes, preferred: Literal["ours", "theirs", "union"] | None = None
    ) -> bytes | None:
        merged = merge_adjacent(base, ours, theirs)
        return super().merge(base, ours, theirs, preferred) if merged is None else merged
