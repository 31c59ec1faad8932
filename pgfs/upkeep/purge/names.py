"""Overwrites a secret in names, link targets, extended attributes and the log."""

from collections import defaultdict

from pgfs.model import paths
from pgfs.model.purges import Remnant
from pgfs.store.log import scans
from pgfs.store.pg.database import Row
from pgfs.upkeep.purge.secret import Secret
from pgfs.upkeep.purge.transaction import PurgeTransaction


async def mask(erasure: PurgeTransaction, secret: Secret) -> None:
    """Call after the contents: it notes the paths of all that is affected."""
    await _mask_inodes(erasure, secret)
    await _Log(erasure, secret, await _mask_entries(erasure, secret)).mask()


async def _mask_inodes(erasure: PurgeTransaction, secret: Secret) -> None:
    async for page in erasure.pages("searching attributes", scans.INODE_ROWS_WITH_TEXT):
        for row in page:
            target, xattrs = row["target"], row["xattrs"]
            if any(map(secret.is_in, [target or b"", *(xattrs or ())])):
                target, xattrs = target and secret.masked(target), xattrs and list(map(secret.masked, xattrs))
                erasure.rewrite.replace("inode_version", row, target=target, xattrs=xattrs)
                erasure.inodes.add(row["inode"])


async def _mask_entries(erasure: PurgeTransaction, secret: Secret) -> dict[bytes, bytes]:
    """Returns what each name became: one that its directories have never had, or two files would share it."""
    found: defaultdict[bytes, list[Row]] = defaultdict(list)
    async for page in erasure.pages("searching names", scans.ALL_ENTRY_ROWS):
        for row in page:
            if secret.is_in(row["name"]):
                found[row["name"]].append(row)
    renamed: dict[bytes, bytes] = {}
    given: set[bytes] = set()
    for name, rows in found.items():
        directories = {row["directory"] for row in rows}
        for other in secret.stand_ins(name):
            if other not in given and not await erasure.fetch(scans.NAME_WAS_USED, list(directories), other):
                break
        renamed[name] = other
        given.add(other)
        for row in rows:
            erasure.rewrite.replace("entry_version", row, name=other)
        await erasure.drop_checkpoints(directories)
    await erasure.flush()
    return renamed


class _Log:
    def __init__(self, erasure: PurgeTransaction, secret: Secret, renamed: dict[bytes, bytes]) -> None:
        self._erasure, self._secret, self._renamed = erasure, secret, renamed
        self._spread: set[str] = set()
        """The topmost paths that spell it with several names."""

    async def mask(self) -> None:
        erasure, secret = self._erasure, self._secret
        async for page in erasure.pages("searching the log", "select * from pgfs_data.log_all($1)"):
            for row in page:
                texts = row["path"], row["old_path"], row["actor"], row["process"]
                if row["detail"] or secret.is_in("\0".join(filter(None, texts)).encode()):
                    self._mask(row)
                elif row["inode"] in erasure.inodes:
                    erasure.paths.add(row["path"])
        detail = "The names along this path spell it together. They are masked only in the log."
        erasure.report.remnants += [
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
            self._erasure.rewrite.replace("operation", row, **columns)
        if row["inode"] in self._erasure.inodes or columns["path"] != row["path"]:
            self._erasure.paths.add(columns["path"])

    def _path(self, text: str) -> str:
        secret = self._secret
        path = b"/".join(self._renamed.get(name) or secret.masked(name) for name in paths.as_bytes(text).split(b"/"))
        if ends := [end for _, end in secret.spans(path)]:
            path = bytes(old if old == ord("/") else new for old, new in zip(path, secret.masked(path), strict=True))
            self._spread.add(paths.as_text(path[: (path + b"/").index(b"/", min(ends))]))
        return secret.masked_text(paths.as_text(path))
