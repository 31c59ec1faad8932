"""Runs the stages of a revert or a replay, from the choice of work to the draft."""

import dataclasses
import shlex
from collections.abc import Awaitable, Callable, Collection
from contextlib import closing
from functools import partial
from typing import NamedTuple

from pgfs.errors import PgfsError, ThinnedError
from pgfs.history import thinning
from pgfs.history.databases import reversal
from pgfs.history.edits import log_files
from pgfs.history.edits.draft import Draft
from pgfs.history.edits.work_choice import WorkChoice
from pgfs.history.journal import steps
from pgfs.history.merge import tree_merge
from pgfs.history.merge.applier import Applier
from pgfs.history.merge.items import MergeItem
from pgfs.history.merge.text_merge import AdjacentLineMerger
from pgfs.history.revert import layout
from pgfs.history.revert.chosen_work import ChosenWork, merges_of, rollbacks_in
from pgfs.history.revert.file_lineage import FileLineage, FileLineages, path_of
from pgfs.history.revert.file_states import FileState, FileStates
from pgfs.history.revert.layout import Arrangement
from pgfs.history.revert.outcomes import Outcomes
from pgfs.history.revert.repositories import Repositories
from pgfs.history.trees import thinned_files
from pgfs.history.trees.changed_subtrees import ChangedSubtrees
from pgfs.history.trees.nodes import Tree
from pgfs.model import database_files, paths
from pgfs.model.changes import Conflict
from pgfs.model.edits import Detail, Side
from pgfs.model.versions import from_on, includes, spell

Exclusion = Callable[[str, bool], bool]
"""Given a path and whether it is a directory, says whether the revert must leave it alone."""
Chooser = Callable[[Draft], Awaitable[WorkChoice]]


class _Reverted(NamedTuple):
    arrangement: Arrangement
    links: layout.Links
    repositories: Repositories


async def choose_steps(draft: Draft, numbers: Collection[int], includes_late: bool = False) -> WorkChoice:
    """Chooses these steps and all the steps nested in them."""
    family = await steps.family(draft.database, draft.branch.workspace_id, numbers)
    draft.steps = sorted(family)
    return WorkChoice(family, includes_late=includes_late)


async def revert(draft: Draft, choice: WorkChoice, preferred: Side | None, excludes: Exclusion | None = None) -> None:
    database, workspace = draft.database, draft.branch.workspace_id
    draft.warnings += [
        f"This work includes a rollback, which is not reverted;"
        f" pgfs rollback {spell(replaced)} returns to the tree before it."
        for replaced in await rollbacks_in(database, workspace, draft.view, choice)
    ]
    whole, mixed = await merges_of(draft, choice)
    draft.warnings += [
        f"Some of this work stays, since the merge at {spell(version)} brought it in together with others' work."
        f" Revert it on {branch}, and merge again."
        for version, branch in mixed
    ]
    await _require_steps(draft, choice.steps if choice.actor is None else ())
    work = await ChosenWork.find(database, workspace, draft.view, choice, whole)
    if choice.actor and (since := await thinning.whole_since(database, workspace, from_on(draft.view, choice.after))):
        draft.warnings.append(f"Any work before {spell(since)} stays: gc has thinned its history.")
    if work and work.is_taken_already:
        return
    warnings, databases = len(draft.warnings), await reversal.of_work(draft, draft.view, choice, excludes)
    if not work:  # the server may have written its commits
        await reversal.apply(draft, databases, preferred)
        return
    draft.source = work.first - 1
    draft.may_cut_off = None if preferred == "theirs" else choice.includes
    subtrees = ChangedSubtrees(database, workspace)
    if reverted := await _without_work(draft, subtrees, work, preferred, excludes, in_repositories=True):
        await Applier(draft, subtrees, reverted.arrangement.items, reverted.arrangement.layout).apply()
        await reverted.repositories.draft(reverted.links)
    await reversal.apply(draft, databases, preferred)
    is_whole = preferred != "ours" and not (excludes or draft.left_out) and len(draft.warnings) == warnings
    draft.detail = Detail(taken=work.taken(is_whole and not choice.spared))


async def replay(draft: Draft, numbers: frozenset[int], preferred: Side | None) -> None:
    """Applies the steps' work to the draft. It merges the tree after the steps, with their revert as the base."""
    database, workspace = draft.database, draft.branch.workspace_id
    await _require_steps(draft, numbers)
    lasts = await database.fetch(
        "select step, o.version from unnest($2::bigint[]) step,"
        " lateral (select version from pgfs_data.log_of_step_backwards($1, step) limit 1) o",
        workspace, sorted(numbers),
    )  # fmt: skip
    if not lasts:
        return
    source = max(last for _, last in lasts)
    view = await draft.trees.view(source)
    choice = WorkChoice(numbers, includes_late=True)
    draft.warnings += [
        f"These steps changed database {name}, which a replay leaves alone. Run their commands again,"
        f" or take the whole database as they left it: pgfs db restore {name} step:{max(numbers)}"
        for name, _, _ in await reversal.of_work(draft, view, choice, None)
    ]
    work = await ChosenWork.find(database, workspace, view, choice)
    if not work:
        return
    if apart := [step for step, last in lasts if not includes(view, last)]:
        raise PgfsError(f"Step {min(apart)} is not in the history of the last step.", "replay them one at a time")
    subtrees = ChangedSubtrees(database, workspace)
    if reverted := await _without_work(draft, subtrees, work, preferred and "theirs", None, in_repositories=False):
        left, arrangement = draft.repositories_left, reverted.arrangement
        draft.spare_others(preferred)
        options = tree_merge.MergeOptions(
            preferred, True, reads_rules=False, reshape=partial(_reshape, arrangement), texts=AdjacentLineMerger
        )
        await tree_merge.merge_reshaped(draft, work.first - 1, source, options)
        draft.repositories_left, draft.is_worth_logging = left, False


async def _without_work(
    draft: Draft,
    subtrees: ChangedSubtrees,
    work: ChosenWork,
    preferred: Side | None,
    excludes: Exclusion | None,
    in_repositories: bool,
) -> _Reverted | None:
    """The work's tree as it would be without the work. None if there are conflicts, which it records in the draft."""
    await _require_whole(draft, work)
    lineages = await FileLineages.follow(draft.database, draft.branch.workspace_id, work)
    states = FileStates(draft.database, draft.branch.workspace_id, lineages.start, work.view)
    repositories = await Repositories.find(draft, lineages, work.view, subtrees)
    await repositories.decide(states, lambda top: in_repositories and not _is_excluded(top, excludes))
    for lineage in lineages.all:
        if lineage.runs and (
            _is_excluded(lineage, excludes) or await _has_excluded_side(draft, lineage, states, excludes)
        ):
            lineage.runs = []
    # A rollback or a fork removes thinned files without logging that, so their lineages cannot be followed.
    if left := await thinned_files.at_starts(draft.database, draft.branch.workspace_id, from_on(work.view, work.first)):
        for lineage in lineages.all:
            if lineage.runs and _is_excluded(lineage, lambda path, _: paths.in_tree(path) in left):
                lineage.runs = []
                draft.left_out = left
    outcomes, conflicts = await _decide(draft, subtrees, lineages, states, preferred, None if excludes else work.choice)
    links, faults = layout.settle(lineages, outcomes, preferred)
    shared = layout.uncover_host(links, outcomes, states)
    draft.repositories_left = [paths.spelled(path) for path in sorted(repositories.left)]
    draft.conflicts = sorted(
        {*conflicts, *faults, *(() if preferred else shared)}, key=lambda c: (c.path, c.kind, c.reason)
    )
    if draft.conflicts:
        return None
    arrangement = Arrangement()
    await arrangement.build(links, outcomes, states, subtrees.contents)
    await _require_whole(draft, work)  # gc may have begun meanwhile
    return _Reverted(arrangement, links, repositories)


async def _decide(
    draft: Draft,
    subtrees: ChangedSubtrees,
    lineages: FileLineages,
    states: FileStates,
    preferred: Side | None,
    choice: WorkChoice | None,
) -> tuple[dict[FileLineage, FileState], list[Conflict]]:
    """Each file's reverted state, and the conflicts.

    A file with late writes never conflicts. If it cannot be merged it stays as it is, whichever side is preferred.
    """
    open_logs = set() if draft.kind == "replay" else draft.open_logs
    lingering = [
        lineage for lineage in lineages.all if not lineage.is_directory and any(run.is_late for run in lineage.runs)
    ]
    late = {lineage for lineage, run, _, _ in await states.changes(lingering, subtrees.contents) if run.is_late}
    chosen = [lineage for lineage in lineages.all if any(run.is_chosen for run in lineage.runs)]
    with closing(AdjacentLineMerger()) as texts:
        plain, yielding = (Outcomes(subtrees, lineages, states, texts, side, open_logs) for side in (preferred, None))
        outcomes = await plain.decide([lineage for lineage in chosen if lineage not in late])
        contested = await yielding.decide([lineage for lineage in chosen if lineage in late])
    conflicting = {conflict.path for conflict in yielding.conflicts}
    kept = [lineage.path for lineage in contested if paths.spelled(lineage.path) in conflicting]
    outcomes |= {
        lineage: outcome for lineage, outcome in contested.items() if paths.spelled(lineage.path) not in conflicting
    }
    left = plain.logs_left + yielding.logs_left + [lineage.path for lineage in late if lineage.inode in open_logs]
    log_files.note_left(draft, left)
    draft.left_late = [
        lineage.path for lineage in late if lineage.inode not in open_logs and (lineage.links or lineage.runs[0].links)
    ]
    _note_late(draft, choice, kept)
    return outcomes, plain.conflicts


def _note_late(draft: Draft, choice: WorkChoice | None, kept: list[bytes]) -> None:
    """Warns of the late writes that stay. `choice` is None if paths are excluded, so that no exact
    command is offered.
    """
    if not draft.left_late:
        return
    words = _options_for(choice) if choice else []
    way = shlex.join(["pgfs", "revert", *words, "--include-late"]) if words else "repeat this with --include-late"
    also = f" So does the work's own change to {log_files.listed(kept)}." if kept else ""
    draft.warnings.append(
        "A program that this work started went on writing after its step had ended. That may be someone's data, so it"
        f" stays: {log_files.listed(draft.left_late)}.{also} To take it back too: {way}"
    )


def _options_for(choice: WorkChoice) -> list[str]:
    if choice.actor is None:
        return ["--step", ",".join(map(str, sorted(choice.steps)))] if choice.steps else []
    words = ["--actor", choice.actor, *["--outside-steps"] * choice.outside_steps]
    words += ["--since", spell(choice.after)] if choice.after else []
    return words + (["--until", spell(choice.until)] if choice.until != WorkChoice().until else [])


async def _has_excluded_side(
    draft: Draft, lineage: FileLineage, states: FileStates, excludes: Exclusion | None
) -> bool:
    """Whether one of a database's side files is excluded. The database is then left alone, or it would be corrupt."""
    if not (excludes and lineage.is_database):
        return False
    await states.load(moments := [(lineage, index) for index in range(len(lineage.runs) + 1)])
    suffixes = {suffix for each in moments if (node := states.at(*each).node) for suffix in node.side_files or ()}
    for suffix in suffixes - {database_files.SHM}:
        if excludes(side := paths.spelled(lineage.path + suffix), False):
            draft.warnings.append(f"{side[1:]} is excluded, so the whole database is left as it is.")
            return True
    return False


async def _require_whole(draft: Draft, work: ChosenWork) -> None:
    hint = "--since {since} takes only later work, and pgfs restore REF PATH brings back a kept version"
    versions = from_on(work.view, work.first - 1)
    await thinning.require_whole(draft.database, draft.branch.workspace_id, versions, f"this {draft.kind}", hint)


async def _require_steps(draft: Draft, numbers: Collection[int]) -> None:
    query = "select min(id) from pgfs_data.step where workspace = $1 and id = any($2) and thinned"
    if numbers and (step := await draft.database.value(query, draft.branch.workspace_id, list(numbers))):
        raise ThinnedError(
            f"gc has thinned the history of step {step}.", "pgfs restore REF PATH brings back a kept version"
        )


def _is_excluded(lineage: FileLineage, excludes: Exclusion | None) -> bool:
    if not excludes:
        return False
    names = [lineage.path, *(path_of(link) for run in lineage.runs[:1] for link in run.links)]
    return any(excludes(paths.spelled(path), lineage.is_directory) for path in names)


def _reshape(arrangement: Arrangement, ours: Tree, theirs: Tree) -> tuple[Tree, Tree]:
    """The base and theirs for a replay. The base is theirs without the steps' work.

    A directory that ours lacks is cut down to the steps' work and left out of the base, so that the merge creates it.
    """
    final = arrangement.paths()
    items = {item.ours.path: item for item in arrangement.items if item.ours}
    inodes = {node.inode for node in ours.values()}
    lacking = {p for p, node in theirs.items() if node.is_directory and p not in ours and node.inode not in inodes}
    lacking -= {p for p in lacking if _earlier(p, items, final) in ours}
    theirs = {path: node for path, node in theirs.items() if path in items or not paths.is_within(path, lacking)}
    base: Tree = {}
    for path, node in theirs.items():
        if path not in items and (earlier := _earlier(path, items, final)) is not None:
            base[earlier] = node
    for item, path in final.items():
        if not item.ours or item.ours.path in theirs:
            base[path] = dataclasses.replace(item.content, attributes=item.attributes)
    holding = {above for path, node in base.items() if not node.is_directory for above in paths.upwards(path)}
    for item, path in reversed(final.items()):
        if item.ours and item.ours.path in lacking and path not in holding:
            base.pop(path, None)
        elif path in base:
            holding.update(paths.upwards(path))
    return dict(sorted(base.items())), theirs


def _earlier(path: bytes, items: dict[bytes, MergeItem], final: dict[MergeItem, bytes]) -> bytes | None:
    """Where a path would be without the work. None if it would not exist."""
    top = next((above for above in paths.upwards(path) if above in items), None)
    if top is None:
        return path
    return final[items[top]] + path[len(top) :] if items[top] in final else None
