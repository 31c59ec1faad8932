"""Stores and lists steps. A step's *family* is the step and all the steps nested in it."""

from collections.abc import Collection, Mapping
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

import msgspec

from pgfs.errors import PgfsError
from pgfs.model.branches import Branch
from pgfs.model.databases import DATA, DEFINITION
from pgfs.model.limits import DATABASES
from pgfs.model.steps import Step, without_content
from pgfs.model.versions import View
from pgfs.store.content import keyring
from pgfs.store.content.ciphers import CLEAR
from pgfs.store.pg.database import Database, Row

_WITH_FILES = f"""
    select s.id, b.name, s.parent, s.actor, s.agent, s.session, s.delegate, s.call, s.tool, s.command, s.arguments,
           s.arguments_hash, s.prompt, s.model, s.trace_id, s.risk, s.rule, s.savepoint, s.status, s.exit_status,
           s.result, s.started_at, s.ended_at, ({{}}), s.task,
           array(select distinct split_part(path, '/', 4) from pgfs_data.log_of_step($1, s.id)
                 where exists (select from pgfs_data.log_edits($1) where detail -> 'databases' is not null)
                   and path ^@ '{DATABASES}/' and split_part(path, '/', 5) in ('{DATA}', '{DEFINITION}') order by 1)
    from pgfs_data.step s join pgfs_data.branch b on b.workspace = $1 and b.id = s.branch
    where s.workspace = $1
"""
_FILES = f"""
    with own as (select path, old_path from pgfs_data.log_of_step($1, s.id)
                 where change is not null and not path ^@ '{DATABASES}/')
    select path from own except select old_path from own
"""
_ON_BRANCH = """(s.branch = $2 or s.branch < $2 and exists (
    select from pgfs_data.log_of_step($1, s.id) where version <@ (select pgfs_data.timeline($1, $2))))
"""
_LISTED = _WITH_FILES.format(f"select count(*) from ({_FILES}) kept having not s.thinned")
_UNCOUNTED = _WITH_FILES.format("select 0 where not s.thinned")
_ARGUMENTS = Step.__struct_fields__.index("arguments")


async def add(database: Database, branch: Branch, columns: Mapping[str, object], action: str) -> int:
    """Returns the step's number. A step that starts as running is logged as allowed, in the same transaction."""
    if await _is_encrypted(database, branch):
        arguments = without_content(columns.get("tool"), columns.get("arguments"))
        columns = {**columns, "arguments": arguments, "arguments_hash": ""}
    step: int = await database.value(
        """
        with numbered as (
            update pgfs_data.workspace set next_step = next_step + 1, next_entry = next_entry + 1 where id = $1
            returning next_step - 1 as step, next_entry - 1 as entry
        ), added as (
            insert into pgfs_data.step
            select given.* from numbered n, jsonb_populate_record(
                null::pgfs_data.step, $3::jsonb || jsonb_build_object('workspace', $1::integer, 'id', n.step,
                                                                      'branch', $2::integer, 'thinned', false)) given
            returning *
        ), decided as (
            insert into pgfs_data.decision (workspace, id, branch, at, kind, actor, step, action, risk, reason, verdict)
            select $1, n.entry, $2, a.started_at, 'step', a.actor, a.id, $4, a.risk, a.rule, 'allowed'
            from numbered n, added a where a.status = 'running'
        )
        select id from added
        """,
        branch.workspace_id, branch.id, msgspec.json.encode(columns).decode(), action,
    )  # fmt: skip
    return step


async def _is_encrypted(database: Database, branch: Branch) -> bool:
    """The journal is never encrypted, so in an encrypted workspace it must not hold what tools read and write."""
    return await keyring.cipher(database, branch.workspace_id) is not CLEAR


async def start(database: Database, branch: Branch, step: int, savepoint: str | None, at: datetime) -> None:
    await database.fetch(
        "update pgfs_data.step set status = 'running', savepoint = $3, started_at = $4"
        " where workspace = $1 and id = $2 and ended_at is null",
        branch.workspace_id, step, savepoint, at,
    )  # fmt: skip


async def finish(
    database: Database,
    branch: Branch,
    step: int,
    status: str,
    exit_status: int | None,
    result: str | None,
    at: datetime,
) -> None:
    """Records how a step ended. A real result may still replace the status `interrupted`."""
    if result and await _is_encrypted(database, branch):
        result = None
    await database.fetch(
        "with dropped as (update pgfs_data.decision set verdict = 'abandoned', decided_at = clock_timestamp()"
        "  where workspace = $1 and kind in ('approval', 'supervision') and verdict = 'waiting' and step = $2)"
        " update pgfs_data.step set status = $3, exit_status = $4, result = $5, ended_at = $6"
        " where workspace = $1 and id = $2 and (ended_at is null or status = 'interrupted' and $3 <> 'interrupted')",
        branch.workspace_id, step, status, exit_status, result, at,
    )  # fmt: skip


async def abandon(database: Database, branch: Branch, newcomer: UUID, running: Collection[int]) -> None:
    """Marks as interrupted the unfinished steps whose mount is gone, except `running`, which were taken over.

    `newcomer` is the mount that is starting. It does not keep alive the steps of an earlier mount at its directory.
    """
    await database.fetch(
        """
        with ended as (
            update pgfs_data.step s set status = 'interrupted', ended_at = greatest(
                s.started_at, (select max(at) from pgfs_data.log_of_step($1, s.id)))
            where branch = $2 and workspace = $1 and ended_at is null and id <> all($4) and not exists (
                select from pgfs_data.member m
                where m.workspace = $1 and m.branch = $2 and m.mount = s.mount and m.id <> $3
                  and pgfs_data.is_recent(m.seen_at, 60))
            returning id
        )
        update pgfs_data.decision set verdict = 'abandoned', decided_at = clock_timestamp()
        where workspace = $1 and verdict = 'waiting' and kind <> 'brake' and step in (select id from ended)
        """,
        branch.workspace_id, branch.id, newcomer, list(running),
    )  # fmt: skip


async def put_within(database: Database, branch: Branch, children: Collection[int], parent: int) -> None:
    await database.fetch(
        "update pgfs_data.step set parent = $3 where workspace = $1 and id = any($2) and id > $3",
        branch.workspace_id, list(children), parent,
    )  # fmt: skip


async def latest(database: Database, branch: Branch, actor: str | None, limit: int | None) -> list[Step]:
    """The branch's latest steps, including those from before it was forked. Oldest first."""
    rows = await database.fetch(
        f"""
        {_LISTED} and s.actor is not distinct from coalesce($3, s.actor)
        and {_ON_BRANCH}
        order by s.id desc limit $4
        """,
        branch.workspace_id, branch.id, actor, limit,
    )  # fmt: skip
    return [_step(row) for row in reversed(rows)]


async def numbers(database: Database, branch: Branch) -> list[int]:
    """The numbers of all the steps that latest() can list."""
    query = f"select array(select id from pgfs_data.step s where s.workspace = $1 and {_ON_BRANCH} order by id)"
    found: list[int] = await database.value(query, branch.workspace_id, branch.id)
    return found


class Progress(NamedTuple):
    """Stays equal for as long as a step's entry and its changes do."""

    is_thinned: bool
    entry: str
    reach: int | None


async def progress(database: Database, workspace: int, step: int) -> Progress | None:
    """None if there is no such step."""
    row = await database.row(
        "select thinned, encode(sha256(convert_to(s::text, 'UTF8')), 'hex') from pgfs_data.step s"
        " where workspace = $1 and id = $2",
        workspace, step,
    )  # fmt: skip
    return Progress(row[0], row[1], await reach(database, workspace, step)) if row else None


async def started_before(
    database: Database, branch: Branch, numbers: range, moment: datetime | None, actor: str | None, limit: int
) -> list[Step]:
    """The branch's own steps, newest first. Their files are not counted: `files` is 0, or None if the
    step is thinned.
    """
    rows = await database.fetch(
        f"{_UNCOUNTED} and s.branch = $2"
        " and s.started_at < coalesce($3::timestamptz, 'infinity') and ($4::text is null or s.actor = $4)"
        " and s.id >= $6 and s.id < $7 order by s.started_at desc limit $5",
        branch.workspace_id, branch.id, moment, actor, limit, numbers.start, numbers.stop,
    )  # fmt: skip
    return [_step(row) for row in rows]


async def among(database: Database, branch: Branch, numbers: list[int], before: datetime, limit: int) -> list[Step]:
    """Like started_before(), but only among these steps."""
    rows = await database.fetch(
        f"{_UNCOUNTED} and s.id = any($2) and s.started_at < $3 order by s.started_at desc limit $4",
        branch.workspace_id, numbers, before, limit,
    )  # fmt: skip
    return [_step(row) for row in rows]


async def numbered(database: Database, workspace: int, numbers: Collection[int]) -> list[Step]:
    """These steps, of any branch, oldest first."""
    found = await by_number(database, workspace, numbers)
    if missing := set(numbers) - found.keys():
        raise PgfsError(f"There is no step {min(missing)}.", "pgfs steps")
    return list(found.values())


async def by_number(database: Database, workspace: int, numbers: Collection[int]) -> dict[int, Step]:
    rows = await database.fetch(f"{_LISTED} and s.id = any($2) order by s.id", workspace, list(numbers))
    return {row[0]: _step(row) for row in rows}


async def files(database: Database, workspace: int, numbers: Collection[int]) -> dict[int, list[str]]:
    """The paths that each step's `files` counts."""
    rows = await database.fetch(f"select s.id, array({_FILES}) from unnest($2::bigint[]) s(id)", workspace, numbers)
    return {row[0]: row[1] for row in rows}


async def behind(database: Database, workspace: int, versions: View, writers: Collection[int]) -> list[Step]:
    """The steps in `writers`, and all others that ran on branches which begin in these versions. Omits
    refused steps.
    """
    rows = await database.fetch(
        f"{_LISTED} and s.status <> 'refused'"
        " and (s.id = any($3) or pgfs_data.first_version(s.branch) <@ $2::int8multirange) order by s.id",
        workspace, versions, list(writers),
    )  # fmt: skip
    return [_step(row) for row in rows]


async def after(database: Database, branch: Branch, last: int, also: Collection[int], any_branch: bool) -> list[Step]:
    """The steps with a number above `last`, and those in `also`, oldest first."""
    rows = await database.fetch(
        f"{_LISTED} and (s.id > $3 or s.id = any($4)) and (s.branch = $2 or $5)"
        " order by s.id limit 1000 + cardinality($4)",
        branch.workspace_id, branch.id, last, list(also), any_branch,
    )  # fmt: skip
    return [_step(row) for row in rows]


async def last_number(database: Database, workspace: int) -> int:
    number: int = await database.value("select next_step - 1 from pgfs_data.workspace where id = $1", workspace)
    return number


async def family(database: Database, workspace: int, numbers: Collection[int]) -> frozenset[int]:
    """These steps and all the steps nested in them."""
    return frozenset(await database.value("select pgfs_data.step_family($1, $2)", workspace, list(numbers)))


async def reach(database: Database, workspace: int, step: int) -> int | None:
    """The last version that the step's family wrote on the step's own branch."""
    query = """
        select max(o.version + coalesce(o.span, 0))
        from unnest(pgfs_data.step_family($1, array[$2::bigint])) member,
             lateral (select version, span from pgfs_data.log_of_step_backwards($1, member)
                      where version <@ (
                          select pgfs_data.timeline($1, branch) from pgfs_data.step where workspace = $1 and id = $2)
                      limit 1) o
    """
    last: int | None = await database.value(query, workspace, step)
    return last


async def of_actor(
    database: Database,
    branch: Branch,
    actor: str,
    since: tuple[int, datetime] | None,
    until: tuple[int, datetime] | None,
) -> list[int]:
    """The actor's steps that began between two refs. Each ref is given as a version and a time."""
    rows = await database.fetch(
        "select id from pgfs_data.step where actor = $3 and workspace = $1 and branch = $2"
        " and coalesce(pgfs_data.is_step_after($1, $2, id, $4), started_at > $5, true)"
        " and not coalesce(pgfs_data.is_step_after($1, $2, id, $6), started_at > $7, false)",
        branch.workspace_id, branch.id, actor, *(since or (None, None)), *(until or (None, None)),
    )  # fmt: skip
    return [row[0] for row in rows]


async def inverses_of(database: Database, workspace: int, numbers: Collection[int]) -> frozenset[int]:
    """The steps that ran the inverses of these steps' effects."""
    rows = await database.fetch(
        "select id from pgfs_data.step where parent = any($2) and workspace = $1 and tool = 'inverse'",
        workspace, list(numbers),
    )  # fmt: skip
    return frozenset(row[0] for row in rows)


async def unfinished(database: Database, workspace: int) -> dict[int, str]:
    rows = await database.fetch(
        "select id, status from pgfs_data.step where workspace = $1 and ended_at is null", workspace
    )
    return {row[0]: row[1] for row in rows}


async def knows_actor(database: Database, workspace: int, actor: str) -> bool:
    known: bool = await database.value(
        "select exists (select from pgfs_data.step where actor = $2 and workspace = $1)"
        " or exists (select from pgfs_data.log_all($1) where actor = $2)",
        workspace, actor,
    )  # fmt: skip
    return known


def _step(row: Row) -> Step:
    values = list(row)
    values[_ARGUMENTS] = msgspec.json.decode(values[_ARGUMENTS] or "null")
    return Step(*values)
