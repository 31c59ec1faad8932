"""Reads chunks inside a purge's transaction, in bounded memory."""

from collections import OrderedDict
from collections.abc import Iterable

from pgfs.errors import DamageError
from pgfs.store import chunks
from pgfs.store.ciphers import Cipher
from pgfs.store.database import Connection

_REMEMBERED = 512


class ChunkReader:
    def __init__(self, connection: Connection, workspace: int, cipher: Cipher) -> None:
        self._connection, self._workspace, self._cipher = connection, workspace, cipher
        self._recent: OrderedDict[bytes, bytes] = OrderedDict()

    def decode(self, digest: bytes, stored: bytes | None) -> bytes:
        """Empty if it is missing or damaged: that must not stand in the way of purging the rest."""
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
