"""Purges the paths that steps have read."""

import re
from collections.abc import Callable

from pgfs.model import paths
from pgfs.model.limits import PAST_DIRECTORY
from pgfs.store.log import scans
from pgfs.upkeep.purge.file_removal import InodesAtPath
from pgfs.upkeep.purge.secret import Secret
from pgfs.upkeep.purge.transaction import PurgeTransaction

_ROWS = "select ctid, step, array(select pgfs_data.split_reads(paths)) from pgfs_data.step_read where workspace = $1"
_ROWS_PER_PAGE = 50
_PAST_TREE = re.compile(rf"\A/{re.escape(PAST_DIRECTORY.decode())}/[^/]+/[^/]+(?=/)")


async def mask(txn: PurgeTransaction, secret: Secret) -> None:
    def masked(text: str) -> str:
        if not secret.is_in(raw := paths.as_bytes(text)):
            return secret.masked_text(text)
        kept = bytes(old if old == ord("/") else new for old, new in zip(raw, secret.masked(raw), strict=True))
        return secret.masked_text(paths.as_text(kept))

    await _rewrite(txn, masked)


async def remove(txn: PurgeTransaction, top: str) -> None:
    """Removes the reads of the files in `txn.inodes`, under any path. Call it while those files are still there.

    The result of a step that read one may quote it, so that goes too.
    """
    names = {paths.as_text(row[0]) for row in await txn.fetch(scans.NAMES_OF_INODES, list(txn.inodes))}
    verdicts: dict[str, bool] = {}
    async for page in txn.pages("searching the journal", _ROWS, size=_ROWS_PER_PAGE):
        for path in (_PAST_TREE.sub("", read) for row in page for read in row[2]):
            if path.rpartition("/")[2] in names and path not in verdicts and not paths.contains(top, path):
                verdicts[path] = await _was_path_of_purged(txn, path)

    def kept(read: str) -> str | None:
        path = _PAST_TREE.sub("", read)
        return None if paths.contains(top, path) or verdicts.get(path) else read

    readers = await _rewrite(txn, kept)
    await txn.execute("update pgfs_data.step set result = null where workspace = $1 and id = any($2)", list(readers))


async def _was_path_of_purged(txn: PurgeTransaction, path: str) -> bool:
    """Also true if no file is known to have had the path, since gc may have thinned the trees in which one did."""
    found = InodesAtPath(txn, path)
    await found.find()
    return not found.files or not found.files.isdisjoint(txn.inodes)


async def _rewrite(txn: PurgeTransaction, change: Callable[[str], str | None]) -> set[int]:
    """Replaces each path, or removes it for None. Returns the steps that were affected."""
    steps = set()
    async for page in txn.pages("searching the journal", _ROWS, size=_ROWS_PER_PAGE):
        for place, step, old in page:
            if (new := list(filter(None, map(change, old)))) == old:
                continue
            steps.add(step)
            await txn.execute("delete from pgfs_data.step_read where workspace = $1 and ctid = $2", place)
            if new:
                joined = "/".join(new)[1:]
                await txn.execute("insert into pgfs_data.step_read values ($1, $2, $3)", step, joined)
    return steps
