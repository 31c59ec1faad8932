"""The state that all parts of one purge share: its transaction, its report, and a cache of chunks."""

from collections import OrderedDict
from collections.abc import AsyncIterator, Iterable

from pgfs.errors import DamageError
from pgfs.model.progress import Show
from pgfs.model.purges import Purge
from pgfs.store.content import chunks
from pgfs.store.content.ciphers import Cipher
from pgfs.store.log import sealing
from pgfs.store.log.row_rewriter import RowRewriter
from pgfs.store.pg.database import Connection, Row

_REMEMBERED = 512


class ChunkReader:
    """Reads chunks inside the purge's transaction, and caches a bounded number of them."""

    def __init__(self, connection: Connection, workspace: int, cipher: Cipher) -> None:
        self._connection, self._workspace, self._cipher = connection, workspace, cipher
        self._recent: OrderedDict[bytes, bytes] = OrderedDict()

    def decode(self, digest: bytes, stored: bytes | None) -> bytes:
        """Empty if the chunk is missing or damaged, which must not prevent purging the rest."""
        try:
            return self._cipher.decode(digest, stored)
        except DamageError:
            return b""

    async def one(self, digest: bytes) -> bytes:
        return (await self.some([digest]))[digest]

    async def some(self, digests: Iterable[bytes]) -> dict[bytes, bytes]:
        wanted = set(digests)
        if missing := [digest for digest in wanted if digest not in self._recent]:
            fetched = await chunks.fetch(self._connection, self._workspace, missing)
            self._recent.update((digest, self.decode(digest, stored)) for digest, stored in fetched.items())
        for digest in wanted:
            self._recent.move_to_end(digest)
        found = {digest: self._recent[digest] for digest in wanted}
        while len(self._recent) > _REMEMBERED:
            self._recent.popitem(last=False)
        return found


_ROWS_PER_PAGE, _OPERATIONS_PER_SEALING = 1000, 10_000


class PurgeTransaction:
    """Seals batches before their rows change, and counts the changes. In a dry run it only counts."""

    def __init__(self, connection: Connection, workspace: int, cipher: Cipher, dry_run: bool, progress: Show) -> None:
        self.connection, self.workspace, self.cipher, self.progress = connection, workspace, cipher, progress
        self.reader = ChunkReader(connection, workspace, cipher)
        self.report = Purge(dry_run)
        self.rewrite = RowRewriter()
        self.change = 0
        """The amount to add to the seal's sum."""
        self.inodes: set[int] = set()
        """The inodes that the purge affects."""
        self.paths: set[str] = set()
        self.spared: dict[int, str] = {}
        """The inodes of development databases, which stay as they are, each with its database's name."""
        self.spared_with_secret: set[str] = set()

    async def fetch(self, query: str, *arguments: object) -> list[Row]:
        """Here, as in execute() and pages(), $1 is the workspace and `arguments` start at $2."""
        return await self.connection.fetch(query, self.workspace, *arguments)

    async def execute(self, query: str, *arguments: object) -> None:
        if not self.report.dry_run:
            await self.connection.execute(query, self.workspace, *arguments)

    async def pages(
        self, doing: str, query: str, *arguments: object, size: int = _ROWS_PER_PAGE
    ) -> AsyncIterator[list[Row]]:
        """Yields the rows as they were at the start. Changes added to `rewrite` meanwhile are applied between pages."""
        cursor, done = await self.connection.cursor(query, self.workspace, *arguments), 0
        while rows := await cursor.fetch(size):
            self.progress(f"{doing}: {(done := done + len(rows)):,}")
            yield rows
            if len(self.rewrite) >= _ROWS_PER_PAGE:
                await self.flush()
        await self.flush()

    async def flush(self) -> None:
        rewrite, self.rewrite = self.rewrite, RowRewriter()
        self.report.rows += len(rewrite)
        if self.report.dry_run or not rewrite:
            return
        versions = {row["version"] for rows in rewrite.removed.values() for row in rows}
        unsealed = await sealing.unsealed_holding(self.connection, self.workspace, versions)
        for run in sealing.runs(unsealed, _OPERATIONS_PER_SEALING):
            self.progress("sealing the log")
            self.change += await sealing.seal(self.connection, self.workspace, run)
        self.change += await rewrite.apply(self.connection, self.workspace)

    async def drop_checkpoints(self, directories: set[int]) -> None:
        query = "delete from pgfs_data.checkpoint where workspace = $1 and directory = any($2)"
        await self.execute(query, list(directories))
