"""The connection to the database. It opens only when it is first needed, since asyncpg is slow to import."""

import os
import threading
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar

from pgfs.errors import UnavailableError
from pgfs.model.dsn import Dsn

if TYPE_CHECKING:
    from concurrent.futures import Future

    from pgfs.store.pg.database import Database
    from pgfs.store.pg.trio_bridge import Bridge

T = TypeVar("T")


def chosen_dsn(given: str | None) -> Dsn | None:
    """The DSN that was given, or else PGFS_DSN. None stands for the private server."""
    text = given or os.environ.get("PGFS_DSN", "")
    return Dsn.parse(text) if text.strip() else None


def remembered_dsn(server: str | None, given: Dsn | None) -> Dsn | None:
    """The DSN of a server that was stored without its password. `given` supplies that, if it names the same server."""
    if server is None:
        return None
    return given if str(given) == server else Dsn.parse(server)


class ServerConnection:
    """Lets blocking code use a PostgreSQL server. Threads may share it.

    The store's functions are coroutines. call() runs them on an event loop in a thread of its own. The first use of
    `database` starts the private server if needed, migrates the schema, and commits the spools of dead mounts.
    """

    def __init__(self, dsn: Dsn | None) -> None:
        self._dsn = dsn
        self._lock = threading.RLock()
        self._database: Database | None = None
        self._bridge: Bridge | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def server(self) -> str | None:
        """The DSN without its password; None for the private server."""
        return None if self._dsn is None else str(self._dsn)

    @property
    def is_uncreated(self) -> bool:
        """Whether this is the private server, and that does not exist yet. A command that only reads must not create
        it.
        """
        from pgfs.store.private_server.server import PrivateServer

        return self._dsn is None and not PrivateServer().exists()

    @property
    def database(self) -> "Database":
        """The database, started and migrated."""
        if self._database is None:
            with self._lock:
                self._database = self._database or self._open()
        return self._database

    def _open(self) -> "Database":
        from pgfs.store.log import writers
        from pgfs.store.pg.database import Database
        from pgfs.store.pg.migrations import migrate
        from pgfs.store.private_server.disk_space import HomeDisk
        from pgfs.store.private_server.server import PrivateServer

        if self._dsn is None:
            PrivateServer().start()
        (disk := HomeDisk()).maintain()
        disk.make_room()
        database = Database(self._dsn or PrivateServer().dsn())
        try:
            self.call(migrate(database))
            if self._dsn is None:  # after a power cut, synced writes may be only in a spool
                self.call(writers.recover_all(database))
        except BaseException:
            self.call(database.close())
            raise
        return database

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        return self._started_bridge().call(work)

    def start(self, work: Coroutine[Any, Any, T]) -> "Future[T]":
        """As call(), without waiting for the result."""
        return self._started_bridge().start(work)

    def _started_bridge(self) -> "Bridge":
        if self._bridge is None:
            from pgfs.store.pg.trio_bridge import Bridge

            with self._lock:
                self._bridge = self._bridge or Bridge()
        return self._bridge

    def iterate(self, items: AsyncIterator[T]) -> Iterator[T]:
        async def step() -> list[T]:
            async for item in items:
                return [item]
            return []

        while following := self.call(step()):
            yield following[0]

    def iterate_pages(self, pages: AsyncIterator[list[T]]) -> Iterator[T]:
        """Yields the items of the pages. The next page is fetched while the caller works on this one."""
        import asyncio

        async def ahead() -> AsyncIterator[list[T]]:
            following = asyncio.ensure_future(anext(pages, None))
            try:
                while (page := await following) is not None:
                    following = asyncio.ensure_future(anext(pages, None))
                    yield page
            finally:
                following.cancel()

        for page in self.iterate(ahead()):
            yield from page

    @contextmanager
    def pinning(self, workspace: int, version: int | None) -> Iterator[None]:
        """Keeps gc from thinning this version or, without a version, from deleting chunks that no row names yet."""
        from pgfs.store.pins import Pin

        pin = Pin(self.database, workspace, version)
        self.call(pin.place())
        try:
            yield
        finally:
            with suppress(UnavailableError):  # in a forked child, whose parent still needs it
                self.call(pin.remove())

    def close(self) -> None:
        with self._lock:
            database, self._database = self._database, None
            if database and self._bridge:
                self._bridge.cancel_all()  # or a page that is fetched ahead could open another connection
                self.call(database.close())
            bridge, self._bridge = self._bridge, None
            if bridge:
                bridge.close()
