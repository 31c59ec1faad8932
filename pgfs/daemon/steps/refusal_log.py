"""Logs the requests that a mount's guard refuses, without making them wait."""

from pgfs.daemon.background_queries import BackgroundQueries
from pgfs.history.journal import decisions
from pgfs.history.journal.decisions import Question
from pgfs.model.branches import Branch
from pgfs.model.operations import Caller

_REMEMBERED, _AT_ONCE = 1000, 100


class RefusalLog:
    def __init__(self, branch: Branch, queries: BackgroundQueries, outlasts_outages: bool = True) -> None:
        self._branch, self._queries = branch, queries
        self._query = queries.until_answered if outlasts_outages else queries.query
        self._refused: dict[tuple[Caller, str], None] = {}
        self._unlogged = 0

    def note(self, caller: Caller, action: str, reason: str, kind: str = "path") -> None:
        """Logs a refusal only once for each process and action, since a program may retry for ever."""
        if (caller, action) in self._refused or self._unlogged >= _AT_ONCE:
            return
        self._refused[caller, action] = None
        if len(self._refused) > _REMEMBERED:
            del self._refused[next(iter(self._refused))]
        self._unlogged += 1
        database, question = self._queries.database, Question(kind, action, reason)

        async def write() -> None:
            try:
                await self._query(lambda: decisions.log(database, self._branch, caller, question, "refused"))
            finally:
                self._unlogged -= 1

        self._queries.start(write)
