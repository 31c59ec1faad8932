"""Overwrites a secret in names, link targets, extended attributes and the log."""

from collections import defaultdict

from pgfs.model import paths
from pgfs.model.limits import DATABASES
from pgfs.model.purges import Remnant
from pgfs.store.log import scans
from pgfs.store.pg.database import Row
from pgfs.upkeep.purge.secret import Secret
from pgfs.upkeep.purge.transaction import PurgeTransaction


async def mask(txn: PurgeTransaction, secret: Secret) -> None:
    """Call it after contents.mask(), since it records the paths of all files that are affected so far."""
    await _mask_inodes(txn, secret)
    await _Log(txn, secret, await _mask_entries(txn, secret)).mask()


async def _mask_inodes(txn: PurgeTransaction, secret: Secret) -> None:
    async for page in txn.pages("searching attributes", scans.INODE_ROWS_WITH_TEXT):
        for row in page:
            target, xattrs = row["target"], row["xattrs"]
            if any(map(secret.is_in, [target or b"", *(xattrs or ())])):
                target, xattrs = target and secret.masked(target), xattrs and list(map(secret.masked, xattrs))
                txn.rewrite.replace("inode_version", row, target=target, xattrs=xattrs)
                txn.inodes.add(row["inode"])


async def _mask_entries(txn: PurgeTransaction, secret: Secret) -> dict[bytes, bytes]:
    """Returns each name's replacement. That is new to its directories, or two files would share a name."""
    found: defaultdict[bytes, list[Row]] = defaultdict(list)
    async for page in txn.pages("searching names", scans.ALL_ENTRY_ROWS):
        for row in page:
            if secret.is_in(row["name"]) and not (row["directory"] in txn.spared or row["inode"] in txn.spared):
                found[row["name"]].append(row)
    renamed: dict[bytes, bytes] = {}
    given: set[bytes] = set()
    for name, rows in found.items():
        directories = {row["directory"] for row in rows}
        for other in secret.replacement_names(name):
            if other not in given and not await txn.fetch(scans.NAME_WAS_USED, list(directories), other):
                break
        renamed[name] = other
        given.add(other)
        for row in rows:
            txn.rewrite.replace("entry_version", row, name=other)
        await txn.drop_checkpoints(directories)
    await txn.flush()
    return renamed


class _Log:
    def __init__(self, txn: PurgeTransaction, secret: Secret, renamed: dict[bytes, bytes]) -> None:
        self._txn, self._secret, self._renamed = txn, secret, renamed
        self._spread: set[str] = set()
        """The shortest paths in which the secret spans several names."""

    async def mask(self) -> None:
        txn, secret = self._txn, self._secret
        async for page in txn.pages("searching the log", "select * from pgfs_data.log_all($1)"):
            for row in page:
                texts = row["path"], row["old_path"], row["actor"], row["process"]
                if row["detail"] or secret.is_in("\0".join(filter(None, texts)).encode()):
                    self._mask(row)
                elif row["inode"] in txn.inodes:
                    txn.paths.add(row["path"])
        detail = "The secret spans several names of this path, so it is masked only in the log."
        txn.report.remnants += [
            Remnant("name", detail, "purge the longest of those names as a secret too", path)
            for path in sorted(self._spread)
        ]

    def _mask(self, row: Row) -> None:
        secret = self._secret
        columns = {
            "path": self._path(row["path"]),
            "old_path": row["old_path"] and self._path(row["old_path"]),
            "actor": row["actor"] and secret.masked_text(row["actor"]),
            "process": row["process"] and secret.masked_text(row["process"]),
            "detail": row["detail"] and secret.masked_json(row["detail"]),
        }
        if any(row[column] != value for column, value in columns.items()):
            self._txn.rewrite.replace("operation", row, **columns)
        if row["inode"] in self._txn.inodes or columns["path"] != row["path"]:
            self._txn.paths.add(columns["path"])

    def _path(self, text: str) -> str:
        if paths.contains(DATABASES, text):
            return text
        secret = self._secret
        path = b"/".join(self._renamed.get(name) or secret.masked(name) for name in paths.as_bytes(text).split(b"/"))
        if ends := [end for _, end in secret.spans(path)]:
            path = bytes(old if old == ord("/") else new for old, new in zip(path, secret.masked(path), strict=True))
            self._spread.add(paths.as_text(path[: (path + b"/").index(b"/", min(ends))]))
        return secret.masked_text(paths.as_text(path))
