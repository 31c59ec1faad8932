"""Pins keep gc from removing something that a process is using."""

import asyncio
import contextlib
import uuid

from pgfs.errors import PgfsError, ThinnedError
from pgfs.store.pg.database import Database

_SECONDS, _RENEWAL_SECONDS = 900, 60


class Pin:
    """A row of `pin` that is renewed in the background. If its process dies, the pin expires by itself."""

    def __init__(self, database: Database, workspace: int, version: int | None) -> None:
        """A pin without a version protects chunks that are stored before the rows that refer to them."""
        self._database, self._key, self._version = database, (workspace, uuid.uuid4()), version
        self._renewing: asyncio.Task[None] | None = None

    async def __aenter__(self) -> None:
        await self.place()

    async def __aexit__(self, *_: object) -> None:
        await self.remove()

    async def place(self) -> None:
        """A read-only database gets no pin. There, a read fails with an error if gc thins its version meanwhile."""
        try:
            async with self._database.connection(is_for_commits=False) as connection:
                if connection.is_read_only:
                    return
            await self._put()
        except ThinnedError:
            raise
        except PgfsError:
            pass
        self._renewing = asyncio.create_task(self._renew())

    async def remove(self) -> None:
        if not self._renewing:
            return
        self._renewing.cancel()
        with contextlib.suppress(PgfsError, TimeoutError):
            async with asyncio.timeout(2):
                await self._database.fetch("delete from pgfs_data.pin where workspace = $1 and id = $2", *self._key)

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(_RENEWAL_SECONDS)
            with contextlib.suppress(PgfsError):
                await self._put()

    async def _put(self) -> None:
        await self._database.fetch(
            "insert into pgfs_data.pin values ($1, $2, $3, now() + make_interval(secs => $4))"
            " on conflict (workspace, id) do update set expires_at = excluded.expires_at",
            *self._key, self._version, _SECONDS,
        )  # fmt: skip
