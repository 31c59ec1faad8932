"""Recognises the effects that were never outside the tree: changes to a database that lives in the branch."""

import re
import shlex
from collections.abc import Collection

from pgfs.model import databases, paths
from pgfs.model.changes import Effect
from pgfs.model.limits import DATABASES
from pgfs.model.versions import View
from pgfs.store.pg.database import Database

_MIGRATION = "migrate a database: "
"""How the effect of that default rule begins. The rule sees only the command, and cannot know where the database is."""
_DATABASE_RULES = (
    _MIGRATION, "drop a database: ", "drop or truncate in SQL: ", "drop or truncate through a tool: ",
    "change data in SQL: ", "change data through a tool: ",
)  # fmt: skip
_DATABASE_COMMAND = re.compile(r"^cd |\b(psql|pg_restore|alembic|prisma|knex|sequelize|db:\w+)\b|migrat", re.IGNORECASE)
_MOST_PATHS = 5000


async def without(
    database: Database,
    workspace: int,
    effects: list[Effect],
    present: View,
    undone: View,
    among: Collection[str] | None = None,
) -> list[Effect]:
    """Leaves out each database effect whose step wrote to a database in the `undone` versions, at a path in `among`."""
    kept = []
    for effect in effects:
        if _concerns_database(effect) and await _wrote_development_database(database, workspace, effect, undone, among):
            continue
        if not effect.inverse and effect.description.startswith(_MIGRATION):
            from pgfs.history.generated import valuable

            rows = await database.fetch(
                "select distinct path from unnest(pgfs_data.step_family($1, array[$2::bigint])) member,"
                " lateral (select * from pgfs_data.log_of_step($1, member) offset 0) o"
                " where kind = 'write' and version <@ $3::int8multirange limit $4",
                workspace, effect.step, undone, _MOST_PATHS,
            )  # fmt: skip
            written = [paths.in_tree(path) for (path,) in rows if among is None or path in among]
            if await valuable.databases(database, workspace, present, written):
                continue
        kept.append(effect)
    return kept


def _concerns_database(effect: Effect) -> bool:
    is_ruled = effect.description.startswith(_DATABASE_RULES)
    return is_ruled or _has_only_database_commands(effect.inverse or effect.description)


def _has_only_database_commands(line: str) -> bool:
    words = shlex.shlex(line, posix=True, punctuation_chars=";&|")
    words.whitespace_split = True
    try:
        commands = " ".join("\0" if word in (";", "&&", "||", "|", "&") else word for word in words).split(" \0 ")
    except ValueError:
        return False
    return all(map(_DATABASE_COMMAND.search, commands))


async def _wrote_development_database(
    database: Database, workspace: int, effect: Effect, undone: View, among: Collection[str] | None
) -> bool:
    tops = [DATABASES] if among is None else [path for path in among if databases.name_in(paths.in_tree(path))]
    return bool(
        tops
        and await database.value(
            "select true from unnest(pgfs_data.step_family($1, array[$2::bigint])) member,"
            " lateral (select * from pgfs_data.log_of_step($1, member) offset 0) o"
            " where kind = 'write' and version <@ $3::int8multirange and path ^@ any($4::text[])"
            " and path like '%/pg_wal/%' limit 1",
            workspace, effect.step, undone, [f"{top}/" for top in tops],
        )
    )  # fmt: skip
