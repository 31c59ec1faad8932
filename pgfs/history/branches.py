"""Forks, lists and deletes branches. None of it reads or copies a tree."""

import stat
import uuid

from pgfs.errors import PgfsError, UsageError
from pgfs.history.edits import removals
from pgfs.model import names
from pgfs.model.branches import Branch, BranchSummary, Fork
from pgfs.model.clock import as_microseconds
from pgfs.model.operations import ROOT, Caller, Operation
from pgfs.model.timeline import Merged
from pgfs.model.versions import View, first_version, segment_of
from pgfs.store.log import operation_clock, segments
from pgfs.store.log.segments import SEGMENT_END
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees

_ENVIRONMENTS = (".venv", "venv")


async def has_part(database: Database, workspace: int, branch: int, view: View) -> bool:
    """Whether a tree has any version that was made on the branch."""
    segments = [segment_of(first) for first, _ in view]
    query = "select exists (select from pgfs_data.segment where workspace = $1 and branch = $2 and number = any($3))"
    return bool(await database.value(query, workspace, branch, segments))


async def fork(database: Database, origin: Branch, name: str, base: int, caller: Caller) -> tuple[Fork, bool]:
    """Also returns whether git may lead from the fork to the original: see git/forked_worktrees.py."""
    workspace, trees = origin.workspace_id, Trees(database, origin.workspace_id)
    view = await trees.view(base)
    ((_, root),) = await trees.follow(view, ROOT, [])
    doomed = await removals.for_tree(database, origin, view, None)
    async with database.transaction() as connection:
        # This lock keeps two forks from taking the same name.
        await connection.execute("select from pgfs_data.workspace where id = $1 for no key update", workspace)
        row = await connection.fetchrow(
            """
            select b.name, o.at, pgfs_data.is_reserved_name($3),
                   exists (select from pgfs_data.branch where workspace = $1 and name = $3),
                   exists (select from pgfs_data.savepoints_of($1, $4) where name = $3)
            from pgfs_data.log_at($1, $2) o
            join pgfs_data.segment s on s.workspace = $1 and s.number = pgfs_data.segment_of(o.version)
            join pgfs_data.branch b on b.workspace = $1 and b.id = s.branch
            """,
            workspace, base, name, origin.id,
        )  # fmt: skip
        assert row is not None
        parent, base_at, is_reserved, is_branch, is_savepoint = row
        if is_branch:
            raise PgfsError(f'{origin.workspace} has a branch named "{name}" already.', "pgfs branches")
        if is_reserved or is_savepoint:
            meaning = "a savepoint" if is_savepoint else "a time, a version or a step"
            raise UsageError(f'"{name}" would read as {meaning}.', f"use a name such as {names.derive('try-' + name)}")
        operation = Operation("fork", caller, ROOT, b"/", root)
        operation_clock.stamp(as_microseconds(base_at)).apply(operation)
        branch = await segments.start_branch(connection, workspace, name, base, doomed.add_to(operation), uuid.uuid4())
    warnings, has_ties = await _ties_to_original(trees, first_version(branch))
    left = doomed.left_out
    made = Fork(origin.workspace, name, parent, str(base), warnings=left.warnings() + warnings, left_out=left.spelled())
    return made, has_ties


async def summaries(database: Database, workspace: int) -> list[BranchSummary]:
    """Oldest first."""
    rows = await database.fetch(
        f"""
        select b.name, parent.name, fork.base::text,
               (select at from pgfs_data.log_at($1, pgfs_data.first_version(b.id))),
               b.head::text, b.head_at,
               (select sum({SEGMENT_END} - pgfs_data.first_version(s.number) + 1)::bigint - 1
                from pgfs_data.segment s where s.workspace = $1 and s.branch = b.id)
        from pgfs_data.branch b
        join pgfs_data.segment fork on fork.workspace = $1 and fork.number = b.id
        left join pgfs_data.segment source on source.workspace = $1 and source.number = pgfs_data.segment_of(fork.base)
        left join pgfs_data.branch parent on parent.workspace = $1 and parent.id = source.branch
        where b.workspace = $1 and b.deleted_at is null order by b.id
        """,
        workspace,
    )
    return [BranchSummary(*row) for row in rows]


async def other_than(database: Database, branch: Branch, version: int) -> str | None:
    name: str | None = await database.value(
        "select pgfs_data.branch_name_of($1, $3) where not $3::bigint <@ pgfs_data.timeline($1, $2)",
        branch.workspace_id, branch.id, version,
    )  # fmt: skip
    return name


async def merges(database: Database, workspace: int, limit: int) -> list[Merged]:
    """The latest merges from one branch into another."""
    rows = await database.fetch(
        """
        select pgfs_data.branch_name_of($1, source), pgfs_data.branch_name_of($1, version), at
        from pgfs_data.log_edits($1) where kind = 'merge' order by at desc limit $2
        """,
        workspace, limit,
    )  # fmt: skip
    return [Merged(*row) for row in rows if row[0] != row[1]]


async def _ties_to_original(trees: Trees, base: int) -> tuple[list[str], bool]:
    """Absolute paths lead from a fork back to the original. Returns warnings of venvs, and whether git has any."""
    environments = {f"/{name}/pyvenv.cfg".encode(): name for name in _ENVIRONMENTS}
    found = await trees.find_all(await trees.view(base), [b"/.git", b"/.git/worktrees", *environments])
    warnings = [
        f"{name} holds absolute paths, so elsewhere it runs and installs into the original; use pgfs run --branch."
        for path, name in environments.items()
        if path in found
    ]
    return warnings, b"/.git/worktrees" in found or (b"/.git" in found and not stat.S_ISDIR(found[b"/.git"][1].mode))
