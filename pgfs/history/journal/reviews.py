"""Stores which trees have passed `pgfs review`, and finds who did the work in them."""

from pgfs.history.clauses import CHANGES_TREE
from pgfs.model.branches import Branch
from pgfs.model.versions import View, same_trees, tip_of
from pgfs.store.pg.database import Database


async def record(database: Database, target: Branch, source: View, policy: int, passed: bool) -> None:
    await database.fetch(
        "insert into pgfs_data.review values ($1, pgfs_data.next_entry($1), $2, $3, $4, $5)",
        target.workspace_id, same_trees(source)[0], target.id, policy, passed,
    )  # fmt: skip


async def unreviewed(database: Database, target: Branch, source: View, policy: int) -> str | None:
    """The source's branch name if it still needs a review.

    None if the source lies in the target's own past, or if its latest review under this policy passed.
    """
    name: str | None = await database.value(
        """
        select pgfs_data.branch_name_of($1, $5)
        where not $3::bigint <@ pgfs_data.timeline($1, $2)
          and (select passed from pgfs_data.review where workspace = $1 and target = $2 and source = $3 and policy = $4
               order by id desc limit 1) is not true
        """,
        target.workspace_id, target.id, same_trees(source)[0], policy, tip_of(source),
    )  # fmt: skip
    return name


async def authors(database: Database, workspace: int, versions: View) -> list[tuple[str, str | None, int | None]]:
    """Each path with an actor and a step that changed it."""
    rows = await database.fetch(
        "select distinct touched, o.actor, o.step"
        " from pgfs_data.log_in($1, $2) o, unnest(array[o.path, o.old_path]) touched"
        f" where {CHANGES_TREE} and o.span is null and touched is not null",
        workspace, versions,
    )  # fmt: skip
    return [(row[0], row[1], row[2]) for row in rows]
