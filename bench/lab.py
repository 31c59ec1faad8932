"""What the benchmarks run on: a scratch PGFS_HOME with its own server, mounts, fixtures and clocks."""

import contextlib
import hashlib
import os
import secrets
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import pgfs
from bench.rig import Failure
from pgfs.api.connection import ServerConnection, chosen_dsn
from pgfs.daemon import registry
from tests.support.harness import Machine, mounted_paths, wait_until
from tests.support.trees import commit, fsync

PROGRAM = Path(sys.executable).with_name("pgfs")
COMMAND_SECONDS = 1800
_SCHEMA = Path(__file__).parent.parent / "schema"


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise Failure(f"{what}: found {found!r:.200}, and not {wanted!r:.200}")


def say(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)


def unique(prefix: str) -> str:
    return f"{prefix}-{secrets.token_hex(4)}"


def drop_kernel_caches() -> None:
    os.sync()
    Path("/proc/sys/vm/drop_caches").write_text("3")


def write_random(path: Path, mebibytes: int) -> str:
    """Bytes that can be neither compressed nor shared. Returns their SHA-256."""
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for _ in range(mebibytes):
            digest.update(block := os.urandom(1 << 20))
            file.write(block)
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Samples:
    """Figures by what was measured, and where."""

    def __init__(self) -> None:
        self.taken: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    @contextlib.contextmanager
    def timing(self, what: str, where: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.taken[what][where].append(time.perf_counter() - started)

    def median(self, what: str, where: str) -> float:
        return statistics.median(self.taken[what][where])


class Lab:
    def __init__(self, scratch: Path, scale: float, rounds: int, others: dict[str, Path], chart: Path | None) -> None:
        self.scale, self.rounds, self.others, self.chart = scale, rounds, others, chart
        self.home, self.work, self.kept = scratch / "home", scratch / "work", scratch / "fixtures"
        self.machine = Machine(self.home, self.work)
        del self.machine.environment["PGFS_DEBUG"]
        os.environ["PGFS_HOME"] = str(self.home)
        os.environ.pop("PGFS_DSN", None)

    def start(self) -> None:
        """Of an earlier run, only the fixtures stay."""
        self.machine.unmount_all()
        for leftover in (self.work, self.home / "mounts", self.home / "spool"):
            shutil.rmtree(leftover, ignore_errors=True)
        self.work.mkdir()
        self.kept.mkdir(exist_ok=True)
        self._dsn = self.machine.run("server", "dsn").stdout.strip()
        self.new_database("pgfs")

    def close(self) -> None:
        self.machine.close()
        shutil.rmtree(self.work, ignore_errors=True)

    def sized(self, full: int, least: int = 1) -> int:
        return max(round(full * self.scale), least)

    def path(self, prefix: str) -> Path:
        return self.work / unique(prefix)

    def sh(self, script: str, directory: Path) -> str:
        command = ["bash", "-eo", "pipefail", "-c", script]
        return self.machine.execute(command, cwd=directory, timeout=COMMAND_SECONDS).stdout.strip()

    def command(self, directory: Path, *arguments: object) -> str:
        """The installed `pgfs`, as a user runs it."""
        return self.machine.execute([PROGRAM, *arguments], cwd=directory, timeout=COMMAND_SECONDS).stdout

    def start_command_server(self, mount: Path) -> None:
        """The first everyday command starts it, and is slower than those that follow."""
        traced = [sys.executable, "-X", "importtime", PROGRAM, "savepoints"]
        wait_until(lambda: " click\n" not in self.machine.execute(traced, cwd=mount).stderr)

    def count_files(self, directory: Path) -> int:
        """Looks at each one's attributes too."""
        return int(self.sh("find . -name .git -prune -o -type f -printf '%s\\n' | wc -l", directory))

    def make_durable(self, directory: Path) -> None:
        """syncfs reaches a disk but not a FUSE daemon, and fsync of a directory does the reverse."""
        subprocess.run(["sync", "--file-system", directory], check=True, timeout=COMMAND_SECONDS)
        fsync(directory)

    def settle(self, directory: Path) -> None:
        """Also waits for what a mount has yet to commit, so that it slows no other work."""
        self.make_durable(directory)
        if any(directory.is_relative_to(top) for top in mounted_paths()):
            commit(directory)

    @contextlib.contextmanager
    def mounted(
        self, name: str, dsn: str | None = None, at: str | None = None, allow_other: bool = False
    ) -> Iterator[tuple[Path, int]]:
        """Gives the mount point and its daemon's pid."""
        path = self.path("mount")
        pid = pgfs.mount(path, name, dsn=dsn, at=at, allow_other=allow_other).pid
        self.machine.daemons.append(pid)
        yield path, pid
        pgfs.unmount(path)  # after a failure, close() does it by force
        self.machine.daemons.remove(pid)
        registry.forget(registry.key_of(path, at is not None))  # or later parts would pay for reading it

    def dsn(self, database: str) -> str:
        return self._dsn.replace("@/pgfs?", f"@/{database}?")

    def sql(self, script: str, database: str = "pgfs", **variables: object) -> str:
        settings = [f"--set={name}={value}" for name, value in (variables | {"ON_ERROR_STOP": 1}).items()]
        command = ["psql", "-XAtq", *settings, self.dsn(database)]
        return self.machine.execute(command, input=script, timeout=COMMAND_SECONDS).stdout.strip()

    def new_database(self, name: str, template: str = "template0") -> None:
        script = f"drop database if exists {name} with (force); create database {name} template {template}"
        self.sql(script, "template1")
        with ServerConnection(chosen_dsn(self.dsn(name))) as connection:
            connection.call(connection.database.value("select 1"))  # the first use migrates

    def kept_database(self, prefix: str, fill: Callable[[str], None]) -> str:
        """The name of a database that `fill(name)` has filled, in this run or in an earlier one of this scale."""
        name = f"{prefix}_{self.scale:f}".replace(".", "_")
        finished = self.kept / name
        schema = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(_SCHEMA.glob("*.sql")))).hexdigest()
        if not finished.exists():
            say(f"building {name}")
            started = time.monotonic()
            self.new_database(name)
            fill(name)
            self.sql("vacuum analyze; checkpoint", name)
            finished.write_text(schema)
            say(f"built {name} in {time.monotonic() - started:.0f} s")
        elif finished.read_text() != schema:
            print(f"**The database {name} was built from an earlier schema/.** To rebuild it, delete {finished}.\n")
        return name
