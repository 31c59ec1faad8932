"""Works out what to tell an agent after someone else has taken back its work."""

import json
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from pgfs.history.journal import tasks
from pgfs.history.timeline.branch_segments import BranchSegments
from pgfs.history.trees.diff import Comparison
from pgfs.model.branches import Branch
from pgfs.model.timeline import Fate
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees
from pgfs.util.text import listed

_MOST_STEPS = 1000
"""Only a session's latest steps are looked at. The agent has hardly any memory of earlier ones."""
_NAMED_TASKS, _NAMED_STEPS, _NAMED_PATHS, _NAMED_FOLDS, _LONGEST_NAME = 5, 10, 15, 3, 200
_BACK, _PARTLY, _UNDONE = "Back in effect", "Partly undone", "Undone"
_STATES: dict[Fate, str] = {
    "standing": _BACK, "brought back": _BACK, "partly reverted": _PARTLY, "partly rolled back": _PARTLY,
}  # fmt: skip


class Reversal(NamedTuple):
    """A rollback, restore, revert, undo or redo."""

    kind: str
    actor: str | None
    before: int
    first: int
    last: int
    source: int | None
    is_own: bool


async def start_of(database: Database, branch: Branch, session: str, step: int | None) -> int:
    """The version up to which a session surely knows the tree: where its last step before this one began."""
    version: int = await database.value(
        """
        select coalesce((select pgfs_data.version_at($1, $2, started_at, started_at)
                         from (select started_at from pgfs_data.step
                               where session = $3 and workspace = $1 and branch = $2 and id is distinct from $4
                               order by id desc limit 1) latest), head)
        from pgfs_data.branch where workspace = $1 and id = $2
        """,
        branch.workspace_id, branch.id, session, step,
    )  # fmt: skip
    return version


async def reversals(database: Database, branch: Branch, session: str, actor: str, after: int) -> list[Reversal]:
    """Those on the branch after a version, oldest first."""
    rows = await database.fetch(
        """
        select kind, actor, before, version, last, source, actor is not distinct from $4 and not exists (
                   select from pgfs_data.step s where s.workspace = $1 and s.id = o.step and s.session <> $3)
        from (select kind, actor, step, version - 1 as before, version, version + span as last, source
              from pgfs_data.log_edits($1) e
              where version > $5 and kind in ('restore', 'revert', 'undo', 'redo')
                and (select branch from pgfs_data.segment
                     where workspace = $1 and number = pgfs_data.segment_of(e.version)) = $2
              union all
              select kind, actor, step, s.replaced, version, version, s.base
              from pgfs_data.segment s, pgfs_data.log_at($1, pgfs_data.first_version(s.number))
              where s.workspace = $1 and s.branch = $2 and s.number > pgfs_data.segment_of($5)
                and s.replaced is not null) o
        order by version
        """,
        branch.workspace_id, branch.id, session, actor, after,
    )  # fmt: skip
    return [Reversal(*row) for row in rows]


async def of_steps(database: Database, branch: Branch, session: str, found: list[Reversal]) -> str | None:
    """Says which of the session's steps the reversals changed the fate of. None if there is none."""
    rows = await database.fetch(
        "select id, task from pgfs_data.step where session = $3 and workspace = $1 and branch = $2"
        " order by id desc limit $4",
        branch.workspace_id, branch.id, session, _MOST_STEPS,
    )  # fmt: skip
    task_of: dict[int, int] = {row[0]: row[1] for row in rows}
    segments, groups = await BranchSegments.read(database, branch), {step: [step] for step in task_of}
    earlier = await tasks.fates(await segments.until(found[0].before), groups)
    states = {
        step: state
        for step, fate in (await tasks.fates(segments, groups)).items()
        if (state := _STATES.get(fate, _UNDONE)) != _STATES.get(earlier.get(step, "standing"), _UNDONE)
    }
    for restore in (each for each in found if each.kind == "restore"):
        states = dict.fromkeys(await _overwritten(segments, restore, task_of), "Overwritten by a restore") | states
    if not states:
        return None
    by_state: defaultdict[str, defaultdict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for step, state in sorted(states.items()):
        by_state[state][task_of[step]].append(step)
    actions = list(dict.fromkeys(f"{each.kind} by {_name(each.actor or 'someone')}" for each in found))
    lines = [f"pgfs: your earlier work in this project has changed ({listed(actions, _NAMED_TASKS)})."]
    for state, by_task in by_state.items():
        named = [
            f"step{'s' * (len(own) > 1)} {listed(own, _NAMED_STEPS)} (task {task})" for task, own in by_task.items()
        ]
        lines.append(f"{state}: {listed(named, _NAMED_TASKS)}.")
    return "\n".join(lines)


async def of_files(database: Database, branch: Branch, found: list[Reversal]) -> str:
    """Says which files the reversals changed."""
    from pgfs.history.databases import timeline
    from pgfs.history.generated import folding

    workspace, trees = branch.workspace_id, Trees(database, branch.workspace_id)
    changed, folded = dict[str, str](), list[str]()
    for each in found[-_NAMED_TASKS:]:
        old, new = await trees.view(each.before), await trees.view(each.last)
        differences = await Comparison(database, workspace, old, new, part="tree").differences()
        differences += await timeline.differences(database, workspace, old, new)
        overview = await folding.fold(database, workspace, differences, old, new)
        changed |= {one.path: one.change for one in overview.shown if one.kind != "directory"}
        folded += overview.folded_lines(_NAMED_FOLDS)
    names = [f"{_name(path[1:])} ({change})" for path, change in changed.items()]
    lines = [f"Files that changed: {listed(names, _NAMED_PATHS)}."] * bool(names)
    return "\n".join(lines + [_name(line) for line in list(dict.fromkeys(folded))[: _NAMED_FOLDS + 2]])


async def _overwritten(segments: BranchSegments, restore: Reversal, steps: Collection[int]) -> list[int]:
    """The steps that wrote one of the restored paths after the tree that the restore took it from."""
    rows = await segments.database.fetch(
        """
        select step from unnest($2::bigint[]) step where exists (
            select from pgfs_data.log_of_step($1, step) o
            where o.change is not null and o.version > $3 and o.version < $4 and o.version <@ $6::int8multirange
              and o.path in (select path from pgfs_data.log_forwards($1, $4, $5)))
        """,
        segments.branch.workspace_id, list(steps), restore.source, restore.first, restore.last, segments.view,
    )  # fmt: skip
    return [row[0] for row in rows]


def _name(text: str) -> str:
    """Keeps a name on one line, so that it cannot pass for a sentence of the message."""
    text = text if len(text) <= _LONGEST_NAME else text[:_LONGEST_NAME] + "..."
    return text if text.isprintable() else json.dumps(text)
