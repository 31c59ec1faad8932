"""Tells an agent, once, that someone else has taken back its work."""

import logging

from pgfs.agents.step_hosts import AgentSession
from pgfs.daemon.background_queries import BackgroundQueries
from pgfs.errors import PgfsError, UnavailableError
from pgfs.history.journal import taken_back
from pgfs.model.branches import Branch

log = logging.getLogger(__name__)

_ADVICE = "Read those files again before you rely on them. Do not redo undone work unless the user asks for it."


class AgentNotices:
    def __init__(self, branch: Branch, queries: BackgroundQueries) -> None:
        self._branch, self._queries = branch, queries

    async def take(self, name: str, session: AgentSession, step: int | None, may_tell: bool) -> str | None:
        """What the session has not been told yet. `step` is the one that it is just beginning."""
        database, query, branch = self._queries.database, self._queries.query, self._branch
        try:
            if session.told_until is None:
                session.told_until = await query(lambda: taken_back.start_of(database, branch, name, step))
            if not may_tell:
                return None
            after = session.told_until
            found = await query(lambda: taken_back.reversals(database, branch, name, session.actor, after))
        except PgfsError as error:  # the next event tries again
            log.warning("could not look for work that was taken back: %s", error.cause)
            return None
        if not found or session.told_until != after:  # a parallel call has taken it
            return None
        session.told_until = found[-1].last
        if not (others := [each for each in found if not each.is_own]):
            return None
        steps = None
        try:
            if not (steps := await query(lambda: taken_back.of_steps(database, branch, name, others))):
                return None
            files = await query(lambda: taken_back.of_files(database, branch, others))
        except PgfsError as error:  # too many files to compare in time, or gc has thinned the trees
            if not steps and isinstance(error, UnavailableError):
                session.told_until = after
                return None
            steps = steps or "pgfs: someone has taken back work in this project, which may include yours."
            files = "To see which files changed: pgfs log"
        return "\n".join(filter(None, (steps, files, _ADVICE)))
