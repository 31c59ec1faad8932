"""Overwrites a secret in files and attachments. Sizes and offsets stay as they were."""

import hashlib
from collections import defaultdict
from collections.abc import AsyncIterator

import msgspec

from pgfs.history.attachments import Stored
from pgfs.model.blocks import BLOCK_BITS
from pgfs.store.content import slices
from pgfs.store.log import scans
from pgfs.store.pg.database import Row
from pgfs.upkeep.purge.chunk_boundaries import Part, boundaries
from pgfs.upkeep.purge.masking import Marks, Masking
from pgfs.upkeep.purge.secret import Secret
from pgfs.upkeep.purge.transaction import PurgeTransaction
from pgfs.util.ranges import Ranges

_ROWS_PER_PAGE = 200


async def mask(txn: PurgeTransaction, secret: Secret) -> None:
    masking = Masking(txn, secret)
    await masking.scan()
    marks = await _across_boundaries(txn, masking)
    if marks or masking.holding:
        await _mask_blocks(txn, masking, marks)
    await _mask_attachments(txn, masking, secret)
    await masking.remove_replaced()


async def _across_boundaries(txn: PurgeTransaction, masking: Masking) -> dict[tuple[int, int], Marks]:
    """The bytes of the secret that span chunk boundaries, by inode and generation."""
    bases = {
        row[0]: row[1] for row in await txn.fetch("select number, base from pgfs_data.segment where workspace = $1")
    }
    marks: dict[tuple[int, int], Marks] = {}
    before: list[Row] = []
    async for rows in _blocks(txn):
        inode, generation, number = _key(rows[0])
        if before and _key(before[0]) != (inode, generation, number - 1):
            before = []
        if before or len(rows) > 1 or len(rows[0]["slices"]) > slices.PACKED_BYTES:
            found = marks.get((inode, generation), Marks(Ranges))
            await masking.marks(boundaries(rows, before, masking.reach, bases), found)
            if found:
                marks[inode, generation] = found
        before = rows
    return marks


async def _blocks(txn: PurgeTransaction) -> AsyncIterator[list[Row]]:
    """All the rows of one block at a time."""
    rows: list[Row] = []
    async for page in txn.pages("searching blocks", scans.ALL_BLOCK_ROWS, size=_ROWS_PER_PAGE):
        for row in page:
            if rows and _key(row) != _key(rows[0]):
                yield rows
                rows = []
            rows.append(row)
    if rows:
        yield rows


def _key(row: Row) -> tuple[int, int, int]:
    return row["inode"], row["generation"], row["block"]


async def _mask_blocks(txn: PurgeTransaction, masking: Masking, marks: dict[tuple[int, int], Marks]) -> None:
    async for page in txn.pages("rewriting blocks", scans.ALL_BLOCK_ROWS, size=_ROWS_PER_PAGE):
        for row in page:
            own, base = marks.get((row["inode"], row["generation"]), defaultdict()), row["block"] << BLOCK_BITS
            old = slices.unpack(row["version"], row["slices"])
            if not own and masking.holding.isdisjoint(part.chunk for part in old):
                continue
            new = [
                p._replace(chunk=await masking.replacement(p.chunk, own.get((p.chunk, base + p.start - p.skip))))
                for p in old
            ]
            if new != old:
                txn.rewrite.replace("block_version", row, slices=slices.pack(new, row["version"]))
                txn.inodes.add(row["inode"])


async def _mask_attachments(txn: PurgeTransaction, masking: Masking, secret: Secret) -> None:
    query = "select branch, name, attachments from pgfs_data.savepoint where workspace = $1 and attachments <> '[]'"
    async for page in txn.pages("searching attachments", query, size=20):
        for branch, savepoint, text in page:
            old = msgspec.json.decode(text, type=list[Stored])
            new, taken = [], {each.name.encode() for each in old}
            for each in old:
                if secret.is_in(name := each.name.encode()):
                    taken.add(name := next(other for other in secret.replacement_names(name) if other not in taken))
                new.append(await _masked(txn, masking, secret, each, name.decode(errors="replace")))
            if new != old:
                txn.report.attachments += sum(a != b for a, b in zip(old, new, strict=True))
                await txn.execute(
                    "update pgfs_data.savepoint set attachments = $4"
                    " where workspace = $1 and branch = $2 and name = $3",
                    branch, savepoint, msgspec.json.encode(new).decode(),
                )  # fmt: skip


async def _masked(txn: PurgeTransaction, masking: Masking, secret: Secret, attachment: Stored, name: str) -> Stored:
    parts, position, marks = [], 0, Marks(Ranges)
    for chunk in map(bytes.fromhex, attachment.chunks):
        parts.append(Part(position, end := position + await masking.length(chunk), chunk, position))
        position = end
    await masking.marks(((parts, index) for index in range(1, len(parts))), marks)
    chunks = [(await masking.replacement(part.chunk, marks.get(part[2:]))).hex() for part in parts]
    digest = attachment.sha256
    if digest and chunks != attachment.chunks:
        running = hashlib.sha256()
        for part in parts:
            running.update(secret.masked(await txn.reader.one(part.chunk), marks.get(part[2:], ())))
        digest = running.hexdigest()
    return Stored(name, attachment.size, digest, chunks)
