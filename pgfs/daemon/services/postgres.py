"""Makes a development database's data directory, and starts its server. The proxy imports this, so keep it light."""

import functools
import os
import signal
import socket
import struct
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from pgfs import processes
from pgfs.daemon import registry
from pgfs.daemon.control import protocol
from pgfs.daemon.control.client import Daemon
from pgfs.daemon.services.endpoints import PORT, PROXY, Endpoints
from pgfs.errors import PgfsError, UnavailableError
from pgfs.model import databases, wal
from pgfs.model.databases import ADMINISTRATOR, DATA, DEFINITION, Definition
from pgfs.model.limits import DATABASES
from pgfs.model.services import ServiceSpec
from pgfs.processes import Birth
from pgfs.store.private_server import binaries
from pgfs.util.decoding import UNREADABLE

_START_SECONDS = 300
_SEGMENT_MIB, _SHORT_LOG = 4, 1 << 20
_INITDB = ("--no-sync", "--encoding=UTF8", "--locale=C.UTF-8", f"--username={ADMINISTRATOR}", "--auth-local=trust",
           "--auth-host=reject", f"--wal-segsize={_SEGMENT_MIB}", "--no-instructions")  # fmt: skip
_SETTINGS = """
# pgfs's defaults. ALTER SYSTEM overrides them.
wal_level = minimal                 # a bulk load is then stored once, and an idle server writes nothing
max_wal_senders = 0
wal_skip_threshold = 0              # or a sequence that its own transaction has used repeats values after a recovery
max_wal_size = 128MB                # bounds the recovery after a rollback or a fork
checkpoint_timeout = 1d             # pgfs asks for checkpoints after work, so that an idle server stays idle
wal_init_zero = off
wal_recycle = off
recovery_init_sync_method = syncfs  # the mount has nothing unsynced to find
checkpoint_warning = 0
log_checkpoints = off
dynamic_shared_memory_type = sysv
"""
# The pid file may be that of the server from which the tree was forked. The lock is what keeps out a second server.
_LAUNCH = 'exec 9>"$1" && flock -w 5 9 && rm -f "$2/postmaster.pid" && shift 2 && exec "$@"'
_CONFINE = """do $$ begin
    perform pg_advisory_xact_lock(0);
    if (select rolsuper or rolcreaterole or rolreplication from pg_roles where rolname = '{name}') then
        alter role "{name}" nosuperuser nocreaterole noreplication createdb bypassrls;
    end if;
    if exists (select from pg_roles where pg_has_role('{name}', oid, 'member')
               and (rolsuper or rolcreaterole or rolreplication or rolname ~ '^pg_.*_server_')) then
        raise 'a sandbox may not use {name}, which is a member of a privileged role';
    end if;
end $$"""


def defined_in(top: Path) -> dict[str, Definition]:
    """The databases that live in a mounted tree, by name. Attached ones are left out."""
    found = {}
    try:
        for name in sorted(os.listdir(top / DATABASES[1:])):
            found[name] = decoded(name, (top / DATABASES[1:] / name / DEFINITION).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        pass
    return {name: each for name, each in found.items() if not each.attached}


def decoded(name: str, content: bytes) -> Definition:
    try:
        return msgspec.json.decode(content, type=Definition)
    except UNREADABLE as error:
        raise PgfsError(f"The definition of database {name} is damaged: {error}.", f"pgfs db remove {name}") from None


@functools.cache
def programs(major: int | None = None) -> tuple[Path, int]:
    return binaries.find(major, "The database")


def initialise(data: Path, name: str) -> int:
    """Makes a cluster with a role and a database of that name. Returns its major version."""
    directory, major = programs()
    _run([directory / "initdb", *_INITDB, "-D", data])
    with (data / "postgresql.conf").open("a") as settings:
        settings.write(_SETTINGS)
    statements = f'create role "{name}" login superuser\ncreate database "{name}" owner "{name}" strategy file_copy\n'
    _run([directory / "postgres", "--single", "-F", "-c", "exit_on_error=on", "-D", data, "postgres"], statements)
    (data / "pg_stat/pgstat.stat").unlink()  # or autovacuum would spend the first minutes on the template databases
    return major


def service_name(name: str) -> str:
    return f"db.{name}"


def serving(daemon: Daemon) -> Daemon:
    """Of this machine's mounts of a branch, the one that has the proxy also runs the servers."""
    key = Endpoints(daemon.record.branch).lock(PROXY).read_text()
    record = registry.read(key) if key and key != daemon.record.key else None
    return (record and record.branch.key == daemon.record.branch.key and Daemon.reach(record)) or daemon


def start(daemon: Daemon, name: str, definition: Definition) -> Path:
    """Starts the server unless it runs, and waits until it is ready. Returns the directory of its socket."""
    host, deadline = Endpoints(daemon.record.branch).server_host(name), time.monotonic() + _START_SECONDS
    host.mkdir(mode=0o700, exist_ok=True)
    place = databases.directory_of(name)
    data = daemon.record.path / place[1:] / DATA
    options: list[str | Path] = ["-D", data, "-k", host, "-p", str(PORT), "-c", "listen_addresses="]
    options += ["-c", "restart_after_crash=off"]
    options += ["-c", "min_dynamic_shared_memory=32MB"]  # or each worker's segments would outlast a killed server
    # A server refuses the data of another version. And a rollback may stop it while it starts.
    for guess in (binaries.likely(definition.postgresql), None, None, None):
        server = unprivileged([(guess or programs(definition.postgresql)[0]) / "postgres", *options])
        command = list(map(os.fsencode, ["sh", "-c", _LAUNCH, "sh", host / "server.lock", data, *server]))
        spec = ServiceSpec(service_name(name), command, environment(), [place.encode()], signal.SIGINT, True)
        birth = daemon.ask(protocol.StartService(spec), tuple[int, int])
        while processes.is_alive(birth) and time.monotonic() < deadline:
            if _is_ready(data, host, birth):
                return host
            time.sleep(0.004)
    log = daemon.record.directory / "services" / f"{spec.name}.log"
    raise UnavailableError(f"Database {name} did not start{cause_in(log.read_text(errors='replace'))}.", f"read {log}")


def connect(host: Path) -> socket.socket:
    server = socket.socket(socket.AF_UNIX)
    try:
        server.connect(str(host / f".s.PGSQL.{PORT}"))
    except OSError:
        server.close()
        raise
    return server


def execute(host: Path, statement: str) -> None:
    """Runs one of pgfs's own statements, which returns nothing."""
    options = f"user\0{ADMINISTRATOR}\0database\0postgres\0\0".encode()
    query = statement.encode() + b"\0"
    with connect(host) as server, server.makefile("rb") as replies:
        server.sendall(struct.pack("!ihh", len(options) + 8, 3, 0) + options)
        server.sendall(b"Q" + struct.pack("!i", len(query) + 4) + query + b"X\0\0\0\4")
        while header := replies.read(5):
            body = replies.read(int.from_bytes(header[1:]) - 4)
            if header.startswith(b"E"):
                message = next(field[1:] for field in body.split(b"\0") if field.startswith(b"M"))
                raise PgfsError(f"The database refused a statement: {message.decode(errors='replace')}.", "try again")


def has_long_log(data: Path) -> bool:
    """Whether a recovery would have much to replay. Asking the server would add history: a session writes caches."""

    def read(name: str, offset: int, size: int) -> bytes:
        with suppress(FileNotFoundError), (data / wal.DIRECTORY / name).open("rb", buffering=0) as file:
            return os.pread(file.fileno(), size, offset)
        return b""

    return wal.reaches((data / wal.CONTROL_FILE).read_bytes(), _SHORT_LOG, _SEGMENT_MIB << 20, read)


def confine(host: Path, name: str) -> None:
    """Takes from a database's role all that reaches beyond the server, such as its files and programs.

    That is for good: a sandboxed client could leave a trigger for a superuser's later session to run.
    """
    execute(host, _CONFINE.format(name=name))


def require_usable(definition: Definition) -> None:
    """Raises if this machine cannot start such a database."""
    directory = programs(definition.postgresql)[0]
    command = ["sh", "-c", 'flock -V && exec "$@"', "sh", *unprivileged([directory / "postgres", "--version"])]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment(), cwd="/")
    if done.returncode:
        hint = "install util-linux; root also needs user namespaces: sysctl user.max_user_namespaces=10000"
        raise PgfsError(f"A database's server cannot start: {done.stderr.strip()}.", hint)


def _is_ready(data: Path, host: Path, birth: Birth) -> bool:
    """Line 8 of the pid file says so."""
    try:
        lines = (data / "postmaster.pid").read_text().splitlines()
    except OSError:
        return False
    own = [str(pid) for pid in processes.children(birth[1])]
    return [line.strip() for line in lines[7:8]] == ["ready"] and lines[0] in own and host.is_dir()


def unprivileged(command: Sequence[str | Path]) -> list[str | Path]:
    """PostgreSQL refuses to run as root, and another account could not enter root's mount."""
    return [*["unshare", "--map-user=1", "--map-group=1", "--"] * (os.geteuid() == 0), *command]


def environment() -> dict[str, str]:
    return {"PATH": os.defpath} | {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "TZ") if name in os.environ}


def _run(command: Sequence[str | Path], given: str = "") -> None:
    done = subprocess.run(
        unprivileged(command),
        input=given,
        capture_output=True,
        text=True,
        errors="replace",
        env=environment(),
        cwd="/",
    )
    if done.returncode:
        raise PgfsError(f"PostgreSQL could not create the database{cause_in(done.stderr)}.", "pgfs doctor")


def cause_in(log: str) -> str:
    marks = ("FATAL:", "PANIC:", "error:", "unshare:")
    causes = [line.partition(mark)[2] for line in log.splitlines()[-20:] for mark in marks if mark in line]
    return f": {causes[-1].strip().rstrip('.')}" if causes else ""
