"""Purges the records that are not versioned: steps, the guard's records, savepoints, branches and drills."""

import re
import tomllib
from collections.abc import Collection

from pgfs.errors import ConflictError
from pgfs.model.purges import Remnant
from pgfs.store.pg.database import Row
from pgfs.upkeep.purge.secret import Secret
from pgfs.upkeep.purge.transaction import PurgeTransaction

BLANK = "(purged)"

_TABLES = ("step", "decision", "effect", "policy", "savepoint", "branch", "drill")
_JSON = ("arguments", "metadata")
# These columns hold only pgfs's own keywords, or are masked by contents.py.
_LEFT = ("kind", "status", "state", "verdict", "risk", "attachments")
_ROWS_PER_PAGE = 100


async def mask(txn: PurgeTransaction, secret: Secret) -> None:
    for table in _TABLES:
        query = f"select * from pgfs_data.{table} where workspace = $1"
        async for page in txn.pages("searching the journal", query, size=_ROWS_PER_PAGE):
            for row in page:
                if changed := _masked(secret, row):
                    await _update(txn, table, row, await _made_safe(txn, secret, table, row, changed))
    query = """
        select concat_ws(' ', name, retention) from pgfs_data.workspace where id = $1
        union all select name from pgfs_data.token where workspace = $1
    """
    if any(secret.is_in(row[0].encode()) for row in await txn.fetch(query)):
        detail = "The workspace's name, a rule of its retention or a token's name holds it."
        hint = "change the rule, revoke the token, or restore a new backup --as another name"
        txn.report.remnants.append(Remnant("name", detail, hint))


async def require_policy_unharmed(txn: PurgeTransaction, secret: Secret) -> None:
    """Refuses a secret that is in a rule of the policy, since the asterisks that overwrite it would match anything."""
    for (text,) in await txn.fetch("select text from pgfs_data.policy where workspace = $1 order by id desc limit 1"):
        try:
            is_unharmed = tomllib.loads(text) == tomllib.loads(secret.masked_text(text))
        except tomllib.TOMLDecodeError:
            is_unharmed = text == secret.masked_text(text)
        if not is_unharmed:
            raise ConflictError(
                "A rule of the policy in force holds the secret, so nothing was purged.",
                "set one without it first: pgfs policy set",
            )


async def blank_steps(txn: PurgeTransaction, writers: Collection[int], path: str) -> None:
    """Blanks the steps that wrote a purged file, and those that mention its path and so may have read it."""
    mention = re.compile(rf"(?:(?<![\w.-])|(?<=\\[nt])){re.escape(path[1:])}(?![\w-]|\.\w)")
    blanked = []
    query = "select id, command, arguments from pgfs_data.step where workspace = $1"
    async for page in txn.pages("searching the journal", query, size=_ROWS_PER_PAGE):
        blanked += [step for step, *texts in page if step in writers or mention.search(" ".join(filter(None, texts)))]
    txn.report.journal_entries += len(blanked)
    for statement in (
        "update pgfs_data.step set command = $3, arguments = '{}', arguments_hash = '', result = null"
        " where workspace = $1 and id = any($2)",
        "update pgfs_data.decision set action = $3 where workspace = $1 and step = any($2)",
        "update pgfs_data.effect set description = $3, output = null where workspace = $1 and step = any($2)",
        "update pgfs_data.savepoint set message = split_part(message, ':', 1) || ': ' || $3"
        " where workspace = $1 and automatic"
        " and substring(message from '^before step ([0-9]{1,18}):')::bigint = any($2)",
    ):
        await txn.execute(statement, blanked, BLANK)


def _masked(secret: Secret, row: Row) -> dict[str, str | None]:
    texts = {column: value for column, value in row.items() if isinstance(value, str) and column not in _LEFT}
    new = {c: secret.masked_json(text) if c in _JSON else secret.masked_text(text) for c, text in texts.items()}
    return {column: text for column, text in new.items() if text != texts[column]}


async def _made_safe(
    txn: PurgeTransaction, secret: Secret, table: str, row: Row, changed: dict[str, str | None]
) -> dict[str, str | None]:
    if table == "step":
        changed["arguments_hash"] = ""  # the hash would let someone confirm a guess of the secret
    if "inverse" in changed:
        changed["inverse"] = None  # a shell would take the stars for a glob
    if "name" in changed:
        for name in secret.replacement_names(row["name"].encode()):
            changed["name"] = name.decode(errors="replace")
            if not await txn.fetch(
                "select from pgfs_data.branch where workspace = $1 and name = $2"
                " union all select from pgfs_data.savepoint where workspace = $1 and name = $2",
                changed["name"],
            ):
                break
    return changed


async def _update(txn: PurgeTransaction, table: str, row: Row, columns: dict[str, str | None]) -> None:
    keys = ("branch", "name") if table == "savepoint" else ("id",)
    terms = [f'"{column}" = ${number}' for number, column in enumerate([*keys, *columns], 2)]
    txn.report.journal_entries += 1
    await txn.execute(
        f"update pgfs_data.{table} set {', '.join(terms[len(keys) :])}"
        f" where workspace = $1 and {' and '.join(terms[: len(keys)])}",
        *(row[key] for key in keys), *columns.values(),
    )  # fmt: skip
