"""Reads tasks from the journal. The database gives each step its task: see schema/0024_tasks.sql."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from pgfs.history.clauses import CHANGES_TREE
from pgfs.history.timeline import in_effect
from pgfs.history.timeline.branch_segments import BranchSegments
from pgfs.model.branches import Branch
from pgfs.model.tasks import Task
from pgfs.model.timeline import Event, Fate
from pgfs.store.pg.database import Database


async def find(database: Database, branch: Branch, spelled: str) -> int:
    """The task that a number or "last" names."""
    number: int = await database.value(
        "select pgfs_data.find_task($1, $2, pgfs_data.short_ref($3))", branch.workspace_id, branch.id, spelled
    )
    return number


async def latest(database: Database, branch: Branch, actor: str | None, limit: int | None) -> list[int]:
    """The branch's latest tasks, including those from before it was forked. Oldest first."""
    rows = await database.fetch(
        "select task from pgfs_data.latest_tasks($1, $2) where $3::text is null or actor = $3 limit $4",
        branch.workspace_id, branch.id, actor, limit,
    )  # fmt: skip
    return [row[0] for row in reversed(rows)]


async def numbered(database: Database, branch: Branch, numbers: Collection[int]) -> list[Task]:
    """These tasks, of any branch, oldest first. Their `changes` are not filled in."""
    rows = await database.fetch(
        """
        select s.task, b.name, s.actor, s.agent, s.session, s.prompt,
               case when s.prompt is null then coalesce(s.command, s.tool) end, s.started_at, own.ended_at, own.steps
        from unnest($2::bigint[]) wanted,
             lateral (select array_agg(id order by id) as steps,
                             case when every(ended_at is not null) then max(ended_at) end as ended_at
                      from pgfs_data.step where task = wanted and workspace = $1) own
             join pgfs_data.step s on s.workspace = $1 and s.id = own.steps[1]
             join pgfs_data.branch b on b.workspace = $1 and b.id = s.branch
        order by 1
        """,
        branch.workspace_id, list(set(numbers)),
    )  # fmt: skip
    found = await fates(await BranchSegments.read(database, branch), {row[0]: row[-1] for row in rows})
    return [replace(Task(*row), fate=found.get(row[0], "standing")) for row in rows]


async def family(database: Database, workspace: int, task: int) -> frozenset[int]:
    """The task's steps, and all the steps nested in them."""
    return frozenset(await database.value("select pgfs_data.task_steps($1, $2)", workspace, task))


async def bounds(database: Database, branch: Branch, task: int) -> tuple[int, int]:
    """The versions just before the task and just after it."""
    row = await database.row("select * from pgfs_data.task_bounds($1, $2, $3)", branch.workspace_id, branch.id, task)
    assert row
    return row[0], row[1]


async def of_steps(database: Database, workspace: int, steps: Collection[int]) -> dict[int, int]:
    """The task of each step that is still in the journal."""
    query = "select id, task from pgfs_data.step where workspace = $1 and id = any($2)"
    return {row[0]: row[1] for row in await database.fetch(query, workspace, list(steps))}


async def fates(segments: BranchSegments, groups: Mapping[int, Collection[int]]) -> dict[int, Fate]:
    """For each group of steps that has written on the branch's timeline, whether its work is still in the tree."""
    group_of, branch = {step: key for key, steps in groups.items() for step in steps}, segments.branch
    own = f"where version <@ (select pgfs_data.timeline($1, $2)) and version <= $4 and {CHANGES_TREE} limit 1"
    rows = await segments.database.fetch(
        f"""
        select s.id, s.started_at, s.actor, first.version, last.version
        from unnest($3::bigint[]) wanted,
             lateral (select * from pgfs_data.step where workspace = $1 and id = wanted offset 0) s,
             lateral (select version from pgfs_data.log_of_step_forwards($1, s.id) o {own}) first,
             lateral (select version from pgfs_data.log_of_step_backwards($1, s.id) o {own}) last
        where s.tool <> 'inverse'
        """,
        branch.workspace_id, branch.id, list(group_of), segments.versions[-1][1],
    )  # fmt: skip
    events: dict[int, Event] = {}
    for step, at, actor, first, last in rows:
        event = events.setdefault(group_of[step], Event("step", at, actor))
        event.parts[step] = first, last
        event.first, event.last = min(first, event.first or first), max(last, event.last or last)
    await in_effect.set_fates(segments, list(events.values()))
    return {key: event.fate for key, event in events.items()}
