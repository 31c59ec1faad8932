"""Says what a bare rollback took back, for someone who may not know which savepoint was the latest."""

from msgspec.structs import replace

from pgfs.history.clauses import CHANGES_TREE, IN_VERSIONS
from pgfs.model.reports import Branch, Rollback, RollbackSummary
from pgfs.model.versions import View, distance, missing_from, not_in_all
from pgfs.store.database import Database
from pgfs.store.trees import Trees

_MOST_COMPARED, _MOST_READ = 500, 5_000
"""In operations. They bound its cost, as a rollback's own does not grow with what it takes back."""


async def summarised(database: Database, branch: Branch, report: Rollback) -> Rollback:
    """Call after the rollback, so that nothing waits for this but its caller."""
    workspace, trees = branch.workspace_id, Trees(database, branch.workspace_id)
    old, new = await trees.view(int(report.before)), await trees.view(int(report.target))
    row = await database.row(
        f"""
        select (select created_at from pgfs_data.savepoints_of($1, $3) where name = $4),
               (select count(*) from pgfs_data.step s
                where s.workspace = $1 and not isempty($2::int8multirange)
                  and coalesce(s.ended_at, 'infinity') >= (select least(
                      (select at from pgfs_data.operation
                       where workspace = $1 and version >= lower($2::int8multirange) order by version limit 1),
                      (select min(at) from pgfs_data.clock_change
                       where workspace = $1 and version >= lower($2::int8multirange))))
                  and exists (select from pgfs_data.operation o
                              where o.step = s.id and o.workspace = $1 and o.version >= lower($2::int8multirange)
                                and o.version <@ $2::int8multirange and {CHANGES_TREE} offset 0)),
               exists (select from unnest($5::int8multirange) stretch, pgfs_data.operation
                       where workspace = $1 and version >= lower(stretch) and version < upper(stretch)
                         and old_path is not null and mode >> 12 = 4)
        """,
        workspace, missing_from(old, new), branch.id, report.ref, not_in_all([old, new]),
    )  # fmt: skip
    assert row
    saved_at, steps, moves_directory = row
    is_exact = distance(old, new) <= _MOST_COMPARED and not moves_directory
    paths = await (_differing if is_exact else _written)(database, workspace, old, new)
    return replace(report, summary=RollbackSummary(saved_at, steps, paths, is_exact))


async def _differing(database: Database, workspace: int, old: View, new: View) -> int:
    return int(await database.value("select count(*) from pgfs_data.changed_paths($1, $2, $3)", workspace, old, new))


async def _written(database: Database, workspace: int, old: View, new: View) -> int:
    """By the log alone, and only its first part. A directory counts only if it was moved, and then as one path."""
    count: int = await database.value(
        f"""
        select count(*) from (select distinct path from (select o.path, o.change from {IN_VERSIONS} limit $3) first
                              where change is not null) written
        """,
        workspace, not_in_all([old, new]), _MOST_READ,
    )  # fmt: skip
    return count
