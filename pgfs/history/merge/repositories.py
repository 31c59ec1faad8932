"""Merges the `.git` directories among a merge's items. history/git/ has the rules for their parts."""

from collections.abc import Mapping, Sequence

from pgfs.history.edits.draft import Draft
from pgfs.history.git import worktrees
from pgfs.history.git.git_files import NAME, GitFiles, Reader
from pgfs.history.git.repository_merge import RepositoryMerge
from pgfs.history.merge.items import MergeItem
from pgfs.history.trees.changed_subtrees import ChangedSubtrees
from pgfs.model.versions import spell


class Repositories:
    def __init__(self, draft: Draft, subtrees: ChangedSubtrees) -> None:
        self._draft, self._reader = draft, Reader(subtrees)
        self._merges: dict[MergeItem, RepositoryMerge] = {}
        self.left: set[bytes] = set()
        """The paths of the git directories that stay as in ours, although theirs has changed or deleted them."""

    async def decide(self, items: Sequence[MergeItem]) -> None:
        """Call before the items are placed."""
        draft = self._draft
        if draft.kind == "merge":
            self._keep_our_kind(items)
        for item in items:
            if item.stays_ours or not item.any_state.node.is_pruned or not (item.base or item.theirs):
                continue
            if item.base and item.theirs and item.base.node.is_known_same(item.theirs.node):
                continue
            base, ours, theirs = [
                await GitFiles.load(self._reader, state and state.node) for state in (item.base, item.ours, item.theirs)
            ]
            merge = RepositoryMerge(draft, ours, draft.kind == "merge")
            merge.advice.source = spell(draft.source or "")
            await merge.apply(base, theirs)
            merge.finish()
            if merge.has_changes:
                merge.needs_objects_of(theirs)
            self.left.update((item.theirs or item.any_state).path + directory for directory in merge.kept)
            item.stays_ours = b"" in merge.kept and not (item.ours and item.theirs)
            self._merges[item] = merge

    def _keep_our_kind(self, items: Sequence[MergeItem]) -> None:
        """A `.git` file leads to a repository elsewhere, so it neither replaces our directory nor gives way to one."""
        named = [item for item in items if item.any_state.place.name == NAME]
        ours = {item.ours.place: item.ours.node for item in named if item.ours}
        for theirs, is_new in ((item.theirs, not item.base) for item in named if item.theirs):
            if theirs.place in ours and ours[theirs.place].is_directory != theirs.node.is_directory:
                if theirs.node.is_directory or is_new:  # as after `git submodule absorbgitdirs`
                    self.left.add(theirs.path)
                for item in named:
                    item.stays_ours |= item.any_state.place == theirs.place

    async def draft(self, final: Mapping[MergeItem, bytes]) -> None:
        """Call once the rest of the tree is drafted."""
        for item, merge in self._merges.items():
            if item in final:
                if self._draft.kind == "merge":
                    await worktrees.adopt(self._draft, final[item], merge)
                await merge.draft(final[item])
