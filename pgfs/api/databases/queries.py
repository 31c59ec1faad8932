"""`pgfs db sql`: runs a user's SQL on a database's present, or on its past."""

import contextlib
import shlex
from collections.abc import Iterator

from pgfs.api import identity
from pgfs.api.attached import moments
from pgfs.api.databases import past, present, snapshot_edits
from pgfs.api.databases.session import Session
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.steps import step_journal
from pgfs.errors import PgfsError, RefusedError, UnavailableError
from pgfs.model import paths
from pgfs.model.database_changes import DatabaseRows
from pgfs.model.dsn import Dsn
from pgfs.store.pg import development_queries, development_sessions
from pgfs.store.private_server import binaries


def query_database(workspace: WorkspaceHandle, name: str, query: str, *, at: str | None = None) -> DatabaseRows:
    """Runs SQL in one transaction, and returns the result of its last statement.

    With `at`, it reads the database as it was at that ref, of any branch, and cannot write. For an attached database,
    it always reads a snapshot.
    """
    query, is_attached = paths.storable(query), _is_attached(workspace, name)
    at = "now" if at is None and is_attached else at
    with contextlib.ExitStack() as held:
        dsn = held.enter_context(_reached(workspace, name, at))
        if is_confined := at is None and present.is_confined(
            workspace
        ):  # the policy's rules for SQL are written for psql
            command = shlex.join(["psql", name, "-c", query])
            held.enter_context(step_journal.step(workspace, "db sql", command=command))
        session = held.enter_context(Session(workspace.connection, dsn, {}))
        if is_confined and session.value("show is_superuser") != "off":
            raise UnavailableError("The database was rolled back while the query began.", "run it again")
        try:
            return session.call(development_sessions.explained(development_queries.run(session.link, query)))
        except PgfsError as error:
            if at is not None and getattr(error.__cause__, "sqlstate", None) == "25006":
                error.hint = (
                    f"this reads a snapshot; to change {name} itself, give psql its URL"
                    if is_attached
                    else "the past is read-only; to change it, fork it: pgfs fork NAME --at REF"
                )
            raise


@contextlib.contextmanager
def psql(workspace: WorkspaceHandle, name: str, at: str | None = None) -> Iterator[tuple[list[str], dict[str, str]]]:
    """The arguments and the environment that start psql on the database. They work during the block."""
    identity.forbid_in_sandbox("open psql outside it")
    at = "now" if at is None and _is_attached(workspace, name) else at
    if at is None and present.is_confined(workspace):
        raise RefusedError("The policy must see an agent's SQL.", f"give it as an argument: pgfs db sql {name} QUERY")
    program = binaries.psql()
    with _reached(workspace, name, at) as dsn:
        yield [program, str(dsn)], present.client_environment(dsn)


def _is_attached(workspace: WorkspaceHandle, name: str) -> bool:
    return name in moments.attached_at(history := workspace.history(), history.version("now"))


@contextlib.contextmanager
def _reached(workspace: WorkspaceHandle, name: str, at: str | None) -> Iterator[Dsn]:
    if at is None:
        with present.database_now(workspace, name) as dsn:
            yield dsn
        return
    history = workspace.history()
    snapshot_edits.catch_up(history, name, at)
    with past.database_at(history, name, moments.version_of(history, name, at)) as found:
        if not found:
            raise PgfsError(f"{at} has no database {name!r}.", "pgfs db list")
        yield found.dsn
