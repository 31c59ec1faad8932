"""A session with a development database, for blocking code."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from pgfs.api.connection import ServerConnection
from pgfs.model.dsn import Dsn
from pgfs.store.pg import development_sessions as sessions
from pgfs.store.pg.database import Row

EXACT = {
    "search_path": "pg_catalog", "row_security": "off", "standard_conforming_strings": "on", "TimeZone": "UTC",
    "DateStyle": "ISO, YMD", "IntervalStyle": "postgres", "extra_float_digits": "3", "bytea_output": "hex",
    "lc_monetary": "C", "statement_timeout": "0", "idle_in_transaction_session_timeout": "0",
    "idle_session_timeout": "0", "lock_timeout": "10s", "work_mem": "32MB", "cursor_tuple_fraction": "1",
    "default_transaction_read_only": "off",
}  # fmt: skip
"""For pgfs's own statements: names and values are spelled alike, whatever the database's settings."""


class Session:
    def __init__(self, connection: ServerConnection, dsn: Dsn, settings: Mapping[str, str] = EXACT) -> None:
        self._connection, self.call = connection, connection.call
        self.link = self.call(sessions.connect(dsn, settings))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.call(sessions.close(self.link))

    def execute(self, statements: str) -> None:
        self.call(sessions.explained(self.link.execute(statements)))

    def rows(self, query: str, *arguments: object) -> list[Row]:
        return self.call(sessions.explained(self.link.fetch(query, *arguments)))

    def value(self, query: str, *arguments: object) -> Any:
        return self.call(sessions.explained(self.link.fetchval(query, *arguments)))

    def stream(self, query: str) -> Iterator[Row]:
        """The query begins at once, and its rows are fetched a page ahead. Call it inside a transaction."""
        pages = sessions.Pages(self.link, query)
        following = self._connection.start(pages.next())

        def rows() -> Iterator[Row]:
            nonlocal following
            while page := following.result():
                following = self._connection.start(pages.next())
                yield from page

        return rows()
