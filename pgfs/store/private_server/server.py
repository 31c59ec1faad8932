"""Creates, starts and stops the private server.

PostgreSQL's programs are given their directory as /proc/self/fd/N. That path is short and has no special characters,
whatever PGFS_HOME is. It also works for root's server, which runs under an account that cannot enter root's home.
"""

import contextlib
import os
import pwd
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pgfs import config
from pgfs.errors import PgfsError, UnavailableError
from pgfs.model.dsn import Dsn
from pgfs.model.server import ServerStatus
from pgfs.store import local_files
from pgfs.store.locks import locked, try_lock
from pgfs.store.private_server import binaries, wal
from pgfs.store.private_server.disk_space import HomeDisk
from pgfs.store.private_server.upgrade_directory import UpgradeDirectory
from pgfs.util.malloc import KEEP_FREED_MEMORY
from pgfs.util.socket_paths import linked_directory

_NAME = "pgfs"  # of the role and of the database
_LONGEST_SOCKET_PATH = 107
_TIMEOUT_SECONDS = 300  # recovery after a crash replays up to max_wal_size
INITDB_OPTIONS = ("--no-sync", "--data-checksums", "--encoding=UTF8", "--locale=C", f"--username={_NAME}",
                  "--auth-local=trust", "--auth-host=reject")  # fmt: skip

_STATE_IN_CONTROL_FILE, _SHUT_DOWN = slice(16, 20), 1

_TUNING = f"""
# Tuning by pgfs. Settings added below this block override it.
max_connections = 200
shared_buffers = 256MB
wal_buffers = 32MB
{wal.INCLUDE}
checkpoint_timeout = 15min
work_mem = 16MB
random_page_cost = 1.1
jit = off
autovacuum_naptime = 20s
dynamic_shared_memory_type = sysv
log_checkpoints = off
checkpoint_warning = 0
log_min_error_statement = panic
"""


class PrivateServer:
    """The server in PGFS_HOME/server. Two lock files coordinate the processes that use it.

    start.lock is held while a process starts, stops or upgrades the server. running.lock is inherited by every process
    of the server, so it is free only when all of them have ended.
    """

    def __init__(self) -> None:
        self._home = config.home() / "server"
        self._cluster = self._home / "cluster"
        self._data = self._cluster / "data"
        self._log = self._home / "server.log"
        self.upgrade_directory = UpgradeDirectory(self._data)

    @property
    def data(self) -> Path:
        return self._data

    def dsn(self) -> Dsn:
        return Dsn({"user": _NAME, "dbname": _NAME, "host": str(self._socket_directory()), "port": "5432"}, True)

    def exists(self) -> bool:
        return self.major() is not None or self._data.exists()

    def shares_disk_with(self, path: Path) -> bool:
        return self._cluster.stat().st_dev == path.stat().st_dev

    def major(self) -> int | None:
        """The PostgreSQL major version of the data. It looks in both places between which an upgrade moves the data."""
        for data in (self._data, self.upgrade_directory.old, self._data):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                return int((data / "PG_VERSION").read_text())
        return None

    @contextlib.contextmanager
    def exclusively(self) -> Iterator[None]:
        """Takes start.lock, and cleans up after an interrupted upgrade."""
        with locked(self._home / "start.lock"):
            self.upgrade_directory.clear()
            yield

    def status(self) -> ServerStatus:
        running = self._accepts()
        version = str(major) if (major := self.major()) else None
        return ServerStatus(running, self._pid() if running else None, version, str(self._data), str(self._log))

    def start(self) -> None:
        """Creates the server if need be. Any number of processes may call this at once."""
        if self.is_ready() and not self.upgrade_directory.path.exists():
            return
        if not self._home.exists():
            binaries.find()  # raises if PostgreSQL is not installed, before any directory is created
        config.private_directory("server")
        with self.exclusively():
            programs, major = binaries.find(self.major())
            if not self.exists():
                self._create(programs)
            self.launch(programs)
            binaries.remember(programs, major)

    def revive(self) -> None:
        """Starts the server again if it crashed or its upgrade was killed, but not if somebody stopped it."""
        self._socket_directory()
        HomeDisk().make_room()  # a new session writes files
        if not self._was_stopped() and not self._accepts():
            with locked(self._home / "start.lock"):
                stopped = self._was_stopped()
            if not stopped:
                self.start()

    def stop(self) -> bool:
        """Returns whether it was running."""
        if not self.exists():
            return False
        with self.exclusively():
            return self.shut_down()

    def shut_down(self) -> bool:
        """Stops the server, and returns whether it was running. Call it inside exclusively()."""
        running = try_lock(self._home / "running.lock")
        was_running = running is None
        if was_running and (pid := self._pid()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGINT)
        for _ in self._polling("stop"):
            if running is not None:
                os.close(running)
                break
            running = try_lock(self._home / "running.lock")
        return was_running

    def _create(self, programs: Path) -> None:
        fresh = self._cluster / "fresh"
        shutil.rmtree(fresh, ignore_errors=True)
        for directory in (self._cluster, self._cluster / "socket", fresh):
            directory.mkdir(mode=0o700, exist_ok=True)
            if os.geteuid() == 0:
                account = _account_for_root()
                os.chown(directory, account.pw_uid, account.pw_gid)
        with self.environment() as (cluster, options):

            def run(program: str, *arguments: str, stdin: bytes = b"") -> None:
                command = [str(programs / program), *arguments, "-D", f"{cluster}/fresh"]
                if program == "postgres":
                    command.append("postgres")
                if subprocess.run(command, input=stdin, **options).returncode:
                    raise self._failure("be created")

            run("initdb", *INITDB_OPTIONS)
            with (fresh / "postgresql.conf").open("a") as settings:
                settings.write(_TUNING)
            run("postgres", "--single", "-F", "-c", "exit_on_error=on", stdin=f"create database {_NAME}\n".encode())
            run("initdb", "--sync-only")
        fresh.rename(self._data)
        for directory in (self._cluster, self._home, self._home.parent):
            local_files.sync_names(directory)

    def launch(self, programs: Path) -> None:
        """Starts the server unless it is running, and waits until it is ready. Call it inside exclusively()."""
        process = None
        for _ in self._polling("start"):
            if self.is_ready():
                return
            if process:
                if process.poll() is not None:
                    if not HomeDisk().make_room():
                        raise self._failure("start")
                    process = None
            # Every process of the server inherits this lock, so getting it proves that none is left.
            elif (running := try_lock(self._home / "running.lock")) is not None:
                try:
                    process = self._spawn(programs, running)
                finally:
                    os.close(running)

    def _spawn(self, programs: Path, running: int) -> "subprocess.Popen[bytes]":
        for leftover in (self._data / "postmaster.pid", self._cluster / "socket" / f"{wal.SOCKET}.lock"):
            leftover.unlink(missing_ok=True)  # after a reboot, the pid in it may be another process's
        local_files.rotate_log(self._log)
        HomeDisk().maintain()
        HomeDisk().make_room()
        with self.environment(running) as (cluster, options):
            command = [str(programs / "postgres"), "-D", f"{cluster}/data", "-k", f"{cluster}/socket", "-p", "5432"]
            command += ["-c", "listen_addresses=", "-c", "unix_socket_permissions=0700"]
            return subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options)

    @contextlib.contextmanager
    def environment(self, *inherited: int) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields the cluster's path as PostgreSQL's programs see it, and the `subprocess` options for running them."""
        cluster = os.open(self._cluster, os.O_PATH)
        log = os.open(self._log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        environment = {"PATH": os.defpath, "LC_ALL": "C"} | KEEP_FREED_MEMORY
        environment |= {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "TZ") if name in os.environ}
        options = {"pass_fds": (cluster, *inherited), "stdout": log, "stderr": log, "cwd": "/", "env": environment}
        if os.geteuid() == 0:
            owner = os.fstat(cluster)
            options |= {"user": owner.st_uid, "group": owner.st_gid, "extra_groups": []}
        try:
            yield f"/proc/self/fd/{cluster}", options
        except PermissionError as error:
            raise PgfsError(
                f"The account that runs the private server may not use {error.filename}.",
                "install PostgreSQL where every user can run it, or set PGFS_DSN to a server",
            ) from None
        finally:
            os.close(cluster)
            os.close(log)

    def _socket_directory(self) -> Path:
        """The directory that clients connect to. It is a symlink in /tmp if the real path is too long or unusual."""
        real = self._cluster / "socket"
        spelled = os.fsencode(real / wal.SOCKET)
        if len(spelled) <= _LONGEST_SOCKET_PATH and spelled.isascii() and b"," not in spelled:
            return real
        return linked_directory(real / wal.SOCKET)

    def _pid_file(self) -> list[str]:
        try:
            return (self._data / "postmaster.pid").read_text().splitlines()
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _pid(self) -> int | None:
        lines = self._pid_file()
        return int(lines[0]) if lines else None

    def _was_stopped(self) -> bool:
        """Whether the server was shut down cleanly.

        A missing pid file does not prove that: a server that aborts, as on a full disk, removes the file too.
        """
        if (self._data / "postmaster.pid").exists() or self.upgrade_directory.path.exists():
            return False
        try:
            state = (self._data / "global/pg_control").read_bytes()[_STATE_IN_CONTROL_FILE]
        except OSError:
            return True
        return int.from_bytes(state, sys.byteorder) == _SHUT_DOWN

    def is_ready(self) -> bool:
        """Whether the server has finished starting, which line 8 of its pid file says, and accepts connections."""
        return [line.strip() for line in self._pid_file()[7:8]] == ["ready"] and self._accepts()

    def _accepts(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            try:
                probe.connect(str(self._socket_directory() / wal.SOCKET))
            except OSError as error:
                return isinstance(error, BlockingIOError)
        return True

    def _polling(self, verb: str) -> Iterator[None]:
        """Yields every 10 ms, for a polling loop. It raises if the loop has not ended by the deadline."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            yield
            time.sleep(0.01)
        raise self._failure(f"{verb} within {_TIMEOUT_SECONDS} seconds")

    def _failure(self, verb: str) -> UnavailableError:
        if (disk := HomeDisk()).is_full():  # the server could not write the cause to its log
            return disk.full_error(f"the private server could not {verb}")
        lines = self._log.read_text(errors="replace").splitlines()[-20:]
        causes = [line.partition(mark)[2] for line in lines for mark in ("FATAL:", "PANIC:", "error:") if mark in line]
        cause = f": {causes[-1].strip().rstrip('.')}" if causes else ""
        return UnavailableError(f"The private server could not {verb}{cause}.", f"read {self._log}")


def _account_for_root() -> pwd.struct_passwd:
    for name in ("postgres", "nobody"):
        with contextlib.suppress(KeyError):
            return pwd.getpwnam(name)
    raise PgfsError(
        "PostgreSQL refuses to run as root, and there is no postgres or nobody account.", "useradd --system postgres"
    )
