"""Keeps a purge out of development databases. Overwriting bytes in a page, a log or a dump would corrupt it."""

from pgfs.errors import UsageError
from pgfs.model import databases, paths
from pgfs.model.limits import DATABASES
from pgfs.model.operations import ROOT
from pgfs.model.purges import Remnant
from pgfs.store.log import scans
from pgfs.upkeep.purge.transaction import PurgeTransaction

_WAY_OUT = (
    "revoke the secret; or dump the database without it, run pgfs db remove {}, delete the savepoints and forks that"
    " have it, and run pgfs gc --keep 0s"
)


async def spare(txn: PurgeTransaction, path: str | None) -> None:
    """`path` is what is being purged, unless that is a secret."""
    rows = await txn.fetch(scans.DATABASE_INODES, ROOT, *DATABASES.encode().split(b"/")[1:])
    txn.spared = {row[0]: paths.as_text(row[1]) for row in rows}
    if path and txn.spared and (paths.contains(path, DATABASES) or paths.contains(DATABASES, path)):
        hint = _WAY_OUT.format(databases.name_in(paths.in_tree(path)) or "NAME")
        raise UsageError("A purge does not erase the files of a database, since they work only together.", hint)


def remnants(txn: PurgeTransaction) -> list[Remnant]:
    def detail(name: str) -> str:
        if name in txn.spared_with_secret:
            return f"Database {name} has it, now or in its history. A purge leaves databases as they are."
        return f"Database {name} or its history may have it. A purge leaves databases as they are."

    names = sorted(set(txn.spared.values()))
    return [Remnant("development-database", detail(name), _WAY_OUT.format(name)) for name in names]
