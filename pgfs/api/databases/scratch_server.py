"""A PostgreSQL server that lasts for one command. It and its directory go away even if the command is killed."""

import contextlib
import os
import select
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pgfs.api.connection import ServerConnection
from pgfs.api.databases.session import Session
from pgfs.daemon.services import postgres
from pgfs.daemon.services.endpoints import PORT
from pgfs.errors import PgfsError
from pgfs.model.databases import ADMINISTRATOR
from pgfs.model.dsn import Dsn
from pgfs.model.sql_text import literal, quoted

READER = "pgfs_reader"
_READY = "database system is ready to accept connections"
# A first line starts the server, and the end of the input ends it. Only the server keeps the output open.
_GUARD = """
    top=$1; shift
    if read -r _; then
        "$@" </dev/null 2>>"$top/log" &
        exec >&-
        read -r _
        kill -QUIT $!; kill -TERM $!; wait
    fi
    fusermount3 -uzq "$top/data"; rm -rf --one-file-system "$top"
"""
_SETTINGS = {
    # It must not act on the world, as a copy of a subscriber or of a server with scheduled jobs would.
    "listen_addresses": "", "archive_mode": "off", "max_worker_processes": "0", "max_logical_replication_workers": "0",
    "autovacuum": "off", "synchronous_standby_names": "", "ssl": "off", "restart_after_crash": "off",
    "logging_collector": "off", "log_destination": "stderr", "log_min_messages": "log", "lc_messages": "C",
    "log_min_error_statement": "panic", "log_statement": "none",
    "fsync": "off", "wal_init_zero": "off", "wal_recycle": "off", "checkpoint_flush_after": "0",
    "bgwriter_lru_maxpages": "0", "shared_buffers": "32MB", "jit": "off", "lo_compat_privileges": "on",
}  # fmt: skip


class ScratchServer:
    def __init__(self, top: Path, guard: "subprocess.Popen[bytes]") -> None:
        self._top, self._guard = top, guard
        self.data = top / "data"
        """Empty at first. Fill it, or mount something on it."""

    def start(self) -> None:
        """Returns when it has recovered."""
        assert self._guard.stdin
        assert self._guard.stdout
        (self._top / "hba").write_text("local all all trust\n")
        (log := self._top / "log").touch()
        self._guard.stdin.write(b"\n")
        while _READY not in log.read_text(errors="replace"):
            if select.select([self._guard.stdout], [], [], 0.005)[0]:
                cause = postgres.cause_in(log.read_text(errors="replace"))
                raise PgfsError(f"A server for the database's past did not start{cause}.", "try another ref")

    def stop(self) -> None:
        """Shuts it down cleanly, which leaves data that another server can start on at once."""
        assert self._guard.stdout
        os.kill(int((self._top / "pid").read_text()), signal.SIGINT)
        self._guard.stdout.read()

    def dsn(self, database: str, user: str = ADMINISTRATOR) -> Dsn:
        return Dsn({"host": str(self._top), "port": str(PORT), "dbname": database, "user": user})

    def reader(self, connection: ServerConnection, database: str, owner: str) -> Dsn:
        """Makes a role that can read everything and change nothing, and that finds names as the role `owner` does.

        The server runs outside any sandbox, so neither a user's query nor a function of the database gets a superuser.
        """
        with Session(connection, self.dsn("template1")) as session:
            own = session.value(
                "select substr(setting, 13) from pg_db_role_setting, unnest(setconfig) setting"
                " where setting like 'search_path=%' and setrole in (0, (select oid from pg_roles where rolname = $1))"
                " and setdatabase in (0, (select oid from pg_database where datname = $2))"
                " order by setrole desc, setdatabase desc limit 1",
                owner, database,
            )  # fmt: skip
            path = (own or '"$user", public').replace('"$user"', quoted(owner))
            session.execute(f"""
                create role {READER} login bypassrls in role pg_read_all_data;
                alter role {READER} set default_transaction_read_only = on;
                select set_config('search_path', {literal(path)}, true);
                alter role {READER} set search_path from current;
                set local search_path = pg_catalog;
                update pg_database set datacl = null, datconnlimit = -1 where datconnlimit <> -2""")
        return self.dsn(database, READER)


@contextlib.contextmanager
def scratch_server(major: int) -> Iterator[ScratchServer]:
    program = postgres.programs(major)[0] / "postgres"
    top = Path(tempfile.mkdtemp(prefix="pgfs-db-", dir="/tmp"))  # short enough for a socket, and open to fusermount3
    places = {"data_directory": top / "data", "hba_file": top / "hba", "external_pid_file": top / "pid"}
    settings = [f"--{name}={value}" for name, value in (_SETTINGS | places).items()]
    command = postgres.unprivileged([program, "-D", top / "data", "-k", top, "-p", str(PORT), *settings])
    with subprocess.Popen(
        ["sh", "-c", _GUARD, "sh", top, *command], bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL, env=postgres.environment(), cwd="/", start_new_session=True,
    ) as guard:  # fmt: skip
        (top / "data").mkdir(mode=0o700)
        yield ScratchServer(top, guard)
