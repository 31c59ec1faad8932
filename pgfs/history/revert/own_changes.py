"""Compares the trees before and after some steps, and leaves out what others wrote in between."""

import stat
from collections.abc import AsyncIterator, Sequence
from contextlib import closing

import msgspec
from msgspec.structs import replace

from pgfs.history.edits.work_choice import WorkChoice, any_of_another
from pgfs.history.merge.text_merge import AdjacentLineMerger, TextMerger
from pgfs.history.revert.chosen_work import ChosenWork
from pgfs.history.revert.file_lineage import FileLineage, FileLineages, path_of
from pgfs.history.revert.file_states import FileState, FileStates
from pgfs.history.trees import authors, tree_reader
from pgfs.history.trees.compared_files import ComparedFile, ComparedFiles
from pgfs.history.trees.diff import Change, Comparison, Iterate
from pgfs.model import paths
from pgfs.model.changes import Difference
from pgfs.model.git import similarity
from pgfs.model.git.patches import Patch
from pgfs.model.limits import LAYER
from pgfs.model.versions import not_in_all

_Ends = tuple[ComparedFile | None, ComparedFile | None]


class OwnChanges(Comparison, frozen=True):
    """A file that others changed too is shown as the steps found it, and then with only their changes applied."""

    steps: frozenset[int] = frozenset()
    merged: dict[str, bytes] = msgspec.field(default_factory=dict)
    """The new content of such files, where no tree has it. changes() fills this in."""

    async def differences(self) -> list[Difference]:
        if self.part == "layer":
            return await self._of_own_paths(await super().differences())
        return [change.difference for change in await self.changes()]

    async def changes(self) -> list[Change]:
        found = await super().changes()
        if not await any_of_another(self.database, self.workspace, not_in_all([self.old, self.new]), self._choice):
            return found
        own = set(await self._of_own_paths([change.difference for change in found]))
        taken, added = await self._shared_files() if self.part != "layer" else (set(), [])
        kept = [c for c in found if c.difference in own and taken.isdisjoint(f.path for f in (c.old, c.new) if f)]
        return sorted(kept + added, key=lambda change: paths.in_tree(change.difference.path))

    async def patches(self, iterate: Iterate, chosen: Sequence[Change] | None = None) -> AsyncIterator[list[Patch]]:
        async for page in super().patches(iterate, chosen):
            yield [self._with_merged_content(patch) for patch in page]

    @property
    def _choice(self) -> WorkChoice:
        return WorkChoice(self.steps)

    async def _of_own_paths(self, found: list[Difference]) -> list[Difference]:
        who = await authors.among(self.database, self.workspace, not_in_all([self.old, self.new]), self._choice)
        top = self._top.decode()
        return [d for d in found if any(who.is_own(top + path) for path in (d.path, d.old_path) if path)]

    def _with_merged_content(self, patch: Patch) -> Patch:
        if patch.new is None or patch.is_withheld or (content := self.merged.get(patch.difference.path)) is None:
            return patch
        return replace(patch, new=replace(patch.new, size=len(content), content=content), keeps_content=False)

    async def _shared_files(self) -> tuple[set[bytes], list[Change]]:
        """Every path of the files that both sides changed, and the steps' own changes to those files."""
        if not (work := await ChosenWork.find(self.database, self.workspace, self.new, self._choice)):
            return set(), []
        lineages = await FileLineages.follow(self.database, self.workspace, work)
        shared = [each for each in lineages.all if _is_shared(each) and not each.path.startswith(LAYER.encode())]
        states = FileStates(self.database, self.workspace, lineages.start, self.new)
        await states.load((lineage, index) for lineage in shared for index in range(len(lineage.runs) + 1))
        taken, changes = set[bytes](), list[Change]()
        with closing(AdjacentLineMerger()) as texts:
            for lineage in shared:
                files = [_file(states.at(lineage, index)) for index in range(len(lineage.runs) + 1)]
                taken.update(file.path for file in files if file)
                ends = [(files[index], files[index + 1]) for index, run in enumerate(lineage.runs) if run.is_chosen]
                changes += await self._change(ends, texts)
        tops = [paths.in_tree(path) for path in self.within or "/"]
        return taken, [c for c in changes if any(f and paths.is_within(f.path, tops) for f in (c.old, c.new))]

    async def _change(self, runs: list[_Ends], texts: TextMerger) -> list[Change]:
        """The net change of one file's runs, each of which is given as the file before it and after it."""
        old, new = runs[0][0], runs[-1][1]
        if not (old and new):
            changes = _one_sided(old, new)
            if new and (content := await self._replayed(runs, texts)) is not None:
                self.merged[paths.spelled(new.path)] = content
            return changes
        if all(before and after and before.path == after.path for before, after in runs):
            old = old._replace(path=new.path)  # any move was someone else's
        if all(before and after and before.attributes.mode == after.attributes.mode for before, after in runs):
            new = new._replace(attributes=replace(new.attributes, mode=old.attributes.mode))
        sides, path = ComparedFiles(self.database, self.workspace), paths.spelled(new.path)
        if (content := await self._replayed(runs, texts)) is not None:
            self.merged[path] = content
        if old.is_large or new.is_large:
            percent = 100 if await sides.are_equal(old, new) else None
        else:
            before, after = await sides.contents([old, new])
            after = after if content is None else content
            percent = 100 if before == after else min(similarity.similarity(before, after), 99)
        kind = tree_reader.kind_of(new.attributes.mode)
        if old.path == new.path:
            is_same = percent == 100 and old.attributes.mode == new.attributes.mode
            return [] if is_same else [Change(Difference(path, "modified", kind), old, new)]
        if not self.renames:
            return _one_sided(old, None) + _one_sided(None, new)
        return [Change(Difference(path, "renamed", kind, paths.spelled(old.path), percent), old, new)]

    async def _replayed(self, runs: list[_Ends], texts: TextMerger) -> bytes | None:
        """The content after the first run, with each later run applied. None if the last run's own content will do."""
        files = [file for run in runs for file in run][1:]
        if len(runs) == 1 or not all(file and file.is_regular and not file.is_large for file in files):
            return None
        sides, content = ComparedFiles(self.database, self.workspace), None
        for run in runs:
            before, after = ([b""] + await sides.contents([file for file in run if file]))[-2:]
            if similarity.is_binary(before) or similarity.is_binary(after):
                return None
            content = after if content in (None, before) else texts.merge(before, content or b"", after, "theirs")
        return content


def _is_shared(lineage: FileLineage) -> bool:
    return not lineage.is_directory and len({run.is_chosen for run in lineage.runs}) > 1


def _file(state: FileState) -> ComparedFile | None:
    if not state.node or stat.S_ISDIR(state.node.attributes.mode):
        return None
    return ComparedFile(state.node.view, min(map(path_of, state.links)), state.node.inode, state.node.attributes)


def _one_sided(old: ComparedFile | None, new: ComparedFile | None) -> list[Change]:
    if not (file := old or new):
        return []
    kind = tree_reader.kind_of(file.attributes.mode)
    return [Change(Difference(paths.spelled(file.path), "deleted" if old else "added", kind), old, new)]
