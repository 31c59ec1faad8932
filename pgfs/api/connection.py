"""The connection to the database. It opens only when it is first needed, since asyncpg is slow to import."""

import os
import threading
from collections import Counter
from collections.abc import AsyncIterator, Coroutine, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar

from pgfs import config
from pgfs.errors import UnavailableError
from pgfs.model.dsn import Dsn

if TYPE_CHECKING:
    from concurrent.futures import Future

    from pgfs.store.pg.database import Database
    from pgfs.store.pg.trio_bridge import Bridge

T = TypeVar("T")

_MOST_SPARES = 4


def chosen_dsn(given: str | None) -> Dsn | None:
    """The DSN that was given, or else PGFS_DSN. None stands for the private server."""
    text = given or os.environ.get("PGFS_DSN", "")
    return Dsn.parse(text) if text.strip() else None


def remembered_dsn(server: str | None, given: Dsn | None) -> Dsn | None:
    """The DSN of a server that was stored without its password. `given` supplies that, if it names the same server."""
    if server is None:
        return None
    return given if str(given) == server else Dsn.parse(server)


class _Spares:
    """The sessions of closed workspaces, kept while the program has another workspace open on the same server.

    A new session takes far longer to plan its first queries than a fork and its writes take.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users: Counter[Hashable] = Counter()
        self.kept: dict[Hashable, list[tuple[Bridge, Database]]] = {}


_spares = _Spares()
os.register_at_fork(after_in_child=_spares.__init__)  # type: ignore[misc]


def _close(bridge: "Bridge", database: "Database | None") -> None:
    if database:
        bridge.call(database.close())
    bridge.close()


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
        self._spares_key: Hashable = None

    def reusing(self) -> Self:
        """Call before the first use. It takes over a spare session if there is one, and close() may leave one."""
        key = self._spares_key = (os.getpid(), config.home(), self._dsn and frozenset(self._dsn.settings.items()))
        with _spares.lock:
            _spares.users[key] += 1
            spare = kept.pop() if (kept := _spares.kept.get(key)) else None
        if spare and spare[1].is_ready():
            self._bridge, self._database = spare
        elif spare:
            _close(*spare)
        return self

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
        return self.bridge.call(work)

    def start(self, work: Coroutine[Any, Any, T]) -> "Future[T]":
        """As call(), without waiting for the result."""
        return self.bridge.start(work)

    @property
    def bridge(self) -> "Bridge":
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
            bridge, self._bridge = self._bridge, None
            key, self._spares_key = self._spares_key, None
            if bridge and database:
                bridge.cancel_all()  # or a page that is fetched ahead could open another connection
                database.key, database.ciphers = None, {}
            closing = [(bridge, database)] if bridge else []
            with _spares.lock:
                _spares.users -= Counter([key])
                if not _spares.users[key]:
                    closing += _spares.kept.pop(key, [])
                elif bridge and database and len(kept := _spares.kept.setdefault(key, [])) < _MOST_SPARES:
                    kept.append((bridge, database))
                    closing.clear()
            for each in closing:
                _close(*each)
