"""Upgrades the private server to a newer major version.

pg_upgrade makes a copy of the data. The copy replaces the original only if every table has the same contents in both.
"""

import contextlib
import os
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pgfs import config
from pgfs.errors import PgfsError, RefusedError
from pgfs.model.progress import Show
from pgfs.model.server import ServerUpgrade
from pgfs.store.locks import try_lock
from pgfs.store.private_server import binaries
from pgfs.store.private_server.disk_space import HomeDisk
from pgfs.store.private_server.server import INITDB_OPTIONS, PrivateServer

_PROGRAMS = ("pg_upgrade", "pg_ctl", "pg_controldata", "pg_resetwal", "pg_dump", "pg_dumpall", "pg_restore", "psql")
_OVERHEAD = 128 * config.MIB  # the new catalogs, and the WAL that fills them
_IDENTIFIER_BYTES = 8  # the first field of pg_control

# A psql script that summarizes a database for comparison. It prints a line for each table (its row count and a
# checksum) and each sequence, and for each workspace's tree as pgfs's SQL functions read it.
_CONTENTS = r"""
    set timezone = 'UTC';
    set statement_timeout = 0;
    select format('select %L, count(*), sum(hashtextextended((t.*)::text, 0)) from only %1$s t', oid::regclass)
    from pg_class where relkind in ('r', 'm') and relispopulated and relpersistence <> 't' and oid >= 16384 \gexec
    select format('%I.%I', schemaname, sequencename), last_value from pg_sequences;
    select 'select ''its identity'', pgfs_data.database_identity()',
           'select ''the tree of '' || w.workspace, count(*), sum(hashtextextended(t::text, 0))'
           ' from pgfs.workspaces w, pgfs.tree(w.workspace) t where w.branch = ''main'' group by w.workspace'
    from pg_namespace where nspname = 'pgfs_data' \gexec
"""
_DATABASES = r"select regexp_replace(datname, '([''\\])', '\\\1', 'g') from pg_database where datallowconn"


def upgrade(dry_run: bool, require_unused: Callable[[], None], progress: Show) -> ServerUpgrade:
    server = PrivateServer()
    if not server.exists():
        raise RefusedError(
            "There is no private server to upgrade.", "the first mount creates one, of the newest version"
        )
    with server.exclusively():
        old_programs, old = binaries.find(server.major())
        new_programs, new = binaries.find()
        if new <= old:
            return ServerUpgrade(str(old), str(old), str(old_programs), 0, False, dry_run)
        if missing := [name for name in _PROGRAMS if not os.access(new_programs / name, os.X_OK)]:
            raise RefusedError(f"{new_programs} has no {missing[0]}.", f"install all programs of PostgreSQL {new}")
        needed = _size(server.data) + _OVERHEAD
        HomeDisk().require(needed, "The upgrade's copy of the data")
        require_unused()
        if not dry_run:
            binaries.remember(new_programs, new)
            _Upgrade(server, old_programs, new_programs, progress).run()
        return ServerUpgrade(str(old), str(new), str(new_programs), needed, not dry_run, dry_run)


def _size(data: Path) -> int:
    total = 0
    for directory, inner, names in os.walk(data):
        inner[:] = [name for name in inner if name != "pg_wal"]
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # the server may be running
                total += os.lstat(f"{directory}/{name}").st_size
    return total


class _Upgrade:
    """One upgrade, run inside the server's exclusively(). If it fails, the server starts again on the old data."""

    def __init__(self, server: PrivateServer, old_programs: Path, new_programs: Path, progress: Show) -> None:
        self._server, self._progress = server, progress
        self._old, self._new = old_programs, new_programs
        self._work = server.upgrade_directory
        self._cluster, self._options = "", dict[str, Any]()

    def run(self) -> None:
        server = self._server
        server.launch(self._old)  # pg_upgrade needs a clean shutdown, so recover from any crash first
        try:
            self._make_directory(self._work.path)
            server.shut_down()
            with self._environment():
                self._build()
            self._work.swap()
            try:
                server.launch(self._new)
            except PgfsError:
                server.shut_down()
                self._work.swap_back()
                raise
        finally:
            self._work.clear()
            server.launch(binaries.find(server.major())[0])

    def _build(self) -> None:
        old, new = f"{self._cluster}/data", f"{self._cluster}/upgrade/new"
        self._progress("Reading the old data")
        with self._serving(self._old, old):
            before = self._contents()
        self._progress("Copying it")
        self._create(old, new)
        self._run(self._new / "pg_upgrade", "--old-bindir", self._old, "--old-datadir", old, "--new-datadir", new,
                  "--socketdir", self._options["env"]["PGHOST"])  # fmt: skip
        self._progress("Verifying the copy")
        with self._serving(self._new, new):
            for database in self._databases():
                self._psql(database, "analyze")
            if different := sorted(before ^ self._contents()):
                database, line = different[0]
                raise self._failure(f"in database {database}, {line.partition('|')[0]} differs in the copy")

    def _create(self, old: str, new: str) -> None:
        """Creates an empty cluster with the system identifier and the settings of the old one."""
        printed = self._run(self._old / "pg_controldata", old)
        control = {name: value.strip() for name, _, value in (line.partition(":") for line in printed.splitlines())}
        segment = int(control["Bytes per WAL segment"]) // config.MIB
        self._make_directory(self._work.new)
        self._run(self._new / "initdb", *INITDB_OPTIONS, f"--wal-segsize={segment}", "-D", new)
        # Mounts, spools, caches and backups recognize their database by this number, and initdb has no option for it.
        # So patch it into pg_control. pg_resetwal then corrects that file's checksum, and writes a matching WAL.
        with (self._server.data / "global/pg_control").open("rb") as source:
            identifier = source.read(_IDENTIFIER_BYTES)
        with (self._work.new / "global/pg_control").open("r+b") as target:
            target.write(identifier)
        self._run(self._new / "pg_resetwal", "--force", new)
        settings = [f"{old}/{path.name}" for name in ("*.conf", "conf.d") for path in self._server.data.glob(name)]
        self._run("cp", "-a", *settings, new)

    def _contents(self) -> set[tuple[str, str]]:
        return {(name, line) for name in self._databases() for line in self._psql(name, _CONTENTS)}

    def _databases(self) -> list[str]:
        """The names of the databases, escaped for a connection string."""
        return self._psql("template1", _DATABASES)

    def _psql(self, database: str, script: str) -> list[str]:
        options = ("--no-psqlrc", "--quiet", "--tuples-only", "--no-align", "--record-separator-zero")
        printed = self._run(self._new / "psql", *options, "-v", "ON_ERROR_STOP=1", f"dbname='{database}'", stdin=script)
        return printed.split("\0")[:-1]

    @contextlib.contextmanager
    def _serving(self, programs: Path, data: str) -> Iterator[None]:
        """Runs a server on `data` during the block. It has a socket of its own, so no other client can write to it."""
        control = (programs / "pg_ctl", "--timeout=3600", "-D", data)
        settings = f"-k {self._options['env']['PGHOST']} -p 5432 -c listen_addresses="
        self._run(*control, "--options", settings, "start", is_logged=True)
        yield
        self._run(*control, "--mode=fast", "stop")

    @contextlib.contextmanager
    def _environment(self) -> Iterator[None]:
        lock = try_lock(self._work.lock)
        assert lock is not None
        try:
            with self._server.environment(lock) as (self._cluster, self._options):
                here = f"{self._cluster}/upgrade"
                self._options["env"] |= {"PGHOST": here, "PGUSER": self._server.dsn().settings["user"]}
                self._options |= {"cwd": self._work.path, "start_new_session": True}
                yield
        finally:
            os.close(lock)

    def _run(self, program: Path | str, *arguments: Path | str, stdin: str = "", is_logged: bool = False) -> str:
        """Runs a program, and returns its output. With `is_logged`, the output goes to the server's log instead."""
        options = self._options if is_logged else self._options | {"stdout": subprocess.PIPE}
        done = subprocess.run([program, *arguments], input=os.fsencode(stdin), **options)
        printed = os.fsdecode(done.stdout or b"")
        if done.returncode:
            with open(self._options["stderr"], "ab", closefd=False) as log:
                if Path(program).name == "pg_upgrade":  # its reports are in a directory that is about to be removed
                    log.write(done.stdout)
                    for report in sorted(self._work.new.glob("pg_upgrade_output.d/**/*.*")):
                        if report.suffix in (".txt", ".log"):
                            log.write(f"\n{report.name} ends with:\n".encode() + report.read_bytes()[-2000:])
            raise self._failure(f"{Path(program).name} failed")
        return printed

    def _make_directory(self, path: Path) -> None:
        owner = self._server.data.stat()
        path.mkdir(mode=0o700)
        if os.geteuid() == 0:
            os.chown(path, owner.st_uid, owner.st_gid)

    def _failure(self, cause: str) -> PgfsError:
        return PgfsError(f"The private server was not upgraded: {cause}.", f"read {self._server.status().log}")
