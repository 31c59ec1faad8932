"""Fifty mounts of fifty forks on one server, over TCP on loopback."""

import contextlib
import hashlib
import os
import random
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pgfs
from bench.idle import processor_seconds
from bench.lab import Lab, expect, say, unique
from bench.report import Table, duration, number
from pgfs.api.connection import ServerConnection, chosen_dsn
from pgfs.daemon import registry
from pgfs.daemon.control import protocol
from pgfs.daemon.control.client import Daemon
from pgfs.model.measurements import LAG_BOUNDS, Measurements
from tests.support import crashes
from tests.support.harness import Machine, children
from tests.support.servers import ForeignServer
from tests.support.trees import fsync

_FILE_BYTES, _FILES_PER_SYNC, _PACED_FILES_PER_SECOND = 4096, 10, 5
_RESTING_SECONDS = 75
_BACKENDS = """
    select wait_event_type = 'Lock', wait_event from pg_stat_activity
    where datname = current_database() and backend_type = 'client backend' and pid <> pg_backend_pid()
"""


class Fleet:
    def __init__(self, dsn: str, server: ForeignServer) -> None:
        self.dsn, self.server = dsn, server
        self.mounts: list[tuple[Path, int]] = []
        self.written: dict[Path, dict[str, bytes]] = {}

    def processes(self) -> list[int]:
        return [pid for _, daemon in self.mounts for pid in (daemon, *children(daemon))]

    def lags(self) -> list[int]:
        daemons = (Daemon.reach(registry.read(registry.key_of(path))) for path, _ in self.mounts)
        counts = [daemon.ask(protocol.Measure(), Measurements).commit_lag.counts for daemon in daemons]
        return [sum(bucket) for bucket in zip(*counts, strict=True)]


def _proportional_mib(pids: list[int]) -> float:
    """Pages that several processes share count once among them."""
    total = 0
    for pid in pids:
        with contextlib.suppress(OSError, IndexError):
            total += int(Path(f"/proc/{pid}/smaps_rollup").read_text().partition("\nPss:")[2].split()[0])
    return total / 1024


def _server_seconds(server: ForeignServer) -> float:
    """With that of backends that have ended."""
    total = 0
    for pid in (server.process.pid, *children(server.process.pid)):
        with contextlib.suppress(OSError):
            total += sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[11:15]))
    return total / os.sysconf("SC_CLK_TCK")


def _at_most(counts: list[int], share: float) -> str:
    reached = 0
    for bound, count in zip(LAG_BOUNDS, counts, strict=False):
        if (reached := reached + count) >= share * sum(counts):
            return f"≤ {duration(bound)}"
    return f"> {duration(LAG_BOUNDS[-1])}"


def _write(fleet: Fleet, top: Path, seconds: float, pause: float) -> list[float]:
    """New files of random bytes. Returns how long each fsync took."""
    directory, syncs, written = unique("work"), [], fleet.written.setdefault(top, {})
    (top / directory).mkdir()
    time.sleep(random.random() * pause * _FILES_PER_SYNC)
    due = time.monotonic()
    end = due + seconds
    while time.monotonic() < end:
        for _ in range(_FILES_PER_SYNC):
            (top / (name := f"{directory}/{len(written)}")).write_bytes(data := os.urandom(_FILE_BYTES))
            written[name] = hashlib.sha256(data).digest()
            time.sleep(max((due := due + pause) - time.monotonic(), 0))
        began = time.perf_counter()
        fsync(top)
        syncs.append(time.perf_counter() - began)
    return syncs


@contextlib.contextmanager
def _watching(dsn: str) -> Iterator[tuple[list[int], Counter[str]]]:
    """Gives the number of connections at each look, and the locks that any was seen to wait for."""
    connections, waits, done = [], Counter[str](), threading.Event()

    def watch() -> None:
        with ServerConnection(chosen_dsn(dsn)) as connection:
            while not done.wait(0.1):
                rows = connection.call(connection.database.fetch(_BACKENDS))
                connections.append(len(rows))
                waits.update(event for is_lock, event in rows if is_lock)

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            yield connections, waits
        finally:
            done.set()
        watcher.result()


def _measure(fleet: Fleet, writers: int, work: Callable[[Path], list[float]]) -> dict[str, str]:
    count, pids, lags = len(fleet.mounts), fleet.processes(), fleet.lags()
    began, own, server = time.monotonic(), sum(map(processor_seconds, pids)), _server_seconds(fleet.server)
    with _watching(fleet.dsn) as (connections, waits), ThreadPoolExecutor(writers) as pool:
        syncs = [each for some in pool.map(work, [top for top, _ in fleet.mounts[:writers]]) for each in some]
    seconds = time.monotonic() - began
    own, server = sum(map(processor_seconds, pids)) - own, _server_seconds(fleet.server) - server
    lags = [after - before for before, after in zip(lags, fleet.lags(), strict=True)]
    figures = {
        "files a second, in all": number(len(syncs) * _FILES_PER_SYNC / seconds),
        "operations a second, in all": number(sum(lags) / seconds),
        "commit lag, median": _at_most(lags, 0.5),
        "commit lag, 99th percentile": _at_most(lags, 0.99),
        "fsync, median": duration(statistics.median(syncs or [0])),
    }
    return (figures if syncs else dict.fromkeys(figures, "")) | {
        "connections a mount, at most": number(max(connections) / count),
        "memory a mount": f"{number(_proportional_mib(fleet.processes()) / count)} MiB",
        "cores, all mounts": number(own / seconds),
        "cores, the server": number(server / seconds),
        "seen waiting for a lock": ", ".join(f"{n} {event}" for event, n in waits.most_common()) or "none",
    }


def _beside_a_stuck_branch(fleet: Fleet, work: Callable[[Path], list[float]]) -> dict[str, str]:
    """The last fork's row stays locked, so its mount hangs in the middle of a commit."""
    top, _ = fleet.mounts[-1]
    with ServerConnection(chosen_dsn(fleet.dsn)) as holder:
        transaction = holder.database.transaction()
        connection = holder.call(transaction.__aenter__())
        holder.call(connection.execute("set local idle_in_transaction_session_timeout = 0"))
        holder.call(connection.execute("select from pgfs_data.branch order by id desc limit 1 for update"))
        (top / "stuck").write_bytes(b"")
        figures = _measure(fleet, len(fleet.mounts) - 1, work)
        daemon = Daemon.reach(registry.read(registry.key_of(top)))
        expect("whether the stuck branch is stuck", daemon.description.backlog.operations > 0, True)
        holder.call(transaction.__aexit__(None, None, None))
    return figures


@contextlib.contextmanager
def _own_server(lab: Lab, connections: int) -> Iterator[ForeignServer]:
    (scratch := lab.path("server")).mkdir()
    server = ForeignServer(Machine(scratch / "home", scratch))
    server.stop()
    with (server.cluster / "data/postgresql.conf").open("a") as settings:
        settings.write(f"max_connections = {connections}\n")
    server.start()
    try:
        yield server
    except BaseException:
        lab.machine.abort()
        crashes.kill(*crashes.freeze(server.process.pid))
        raise
    server.stop()


def run(lab: Lab) -> Table:
    count, seconds, name = lab.sized(50, least=3), lab.sized(30, least=2), unique("fleet")
    with _own_server(lab, 8 * count + 20) as server, contextlib.ExitStack() as mounted:
        fleet, starts = Fleet(server.uri(), server), []
        with lab.mounted(name, fleet.dsn) as (top, _), pgfs.open(top) as main:
            _write(fleet, top, 2, 0)
            project = fleet.written.pop(top)
            for fork in range(count):
                main.fork(f"fork-{fork}")
        for fork in range(count):
            began = time.perf_counter()
            fleet.mounts.append(mounted.enter_context(lab.mounted(f"{name}/fork-{fork}", fleet.dsn)))
            starts.append(time.perf_counter() - began)

        def paced(top: Path) -> list[float]:
            return _write(fleet, top, seconds, 1 / _PACED_FILES_PER_SECOND)

        def flat_out(top: Path) -> list[float]:
            return _write(fleet, top, seconds, 0)

        say("writing")
        columns = {f"{_PACED_FILES_PER_SECOND} files a second each": _measure(fleet, count, paced)}
        columns["the same, one branch stuck"] = _beside_a_stuck_branch(fleet, paced)
        columns["one, flat out"] = _measure(fleet, 1, flat_out)
        columns["all, flat out"] = _measure(fleet, count, flat_out)
        say("resting")
        time.sleep(lab.sized(_RESTING_SECONDS))
        columns["idle afterwards"] = _measure(fleet, 1, lambda _: time.sleep(seconds / 3) or [])

        for fork, (top, _) in enumerate(fleet.mounts):
            with pgfs.open(name=f"{name}/fork-{fork}", dsn=fleet.dsn) as stored:
                for written in (project, fleet.written[top]):
                    for path in random.sample(sorted(written), min(len(written), 2)):
                        expect(
                            f"{path} of fork {fork}", hashlib.sha256(stored.read("now", path)).digest(), written[path]
                        )

    table = Table(f"{count} mounts of {count} forks", ["", *columns])
    for row in next(iter(columns.values())):
        table.add(row, *(figures[row] for figures in columns.values()))
    table.note = (
        f"Each column is {seconds} s. A writer makes files of {_FILE_BYTES >> 10} KiB, with an fsync after every"
        f" {_FILES_PER_SYNC}. A fork of {len(project):,} files took {duration(statistics.median(starts))} to mount."
        " The server, the mounts and the writers share this machine's cores. Locks are looked for ten times a second."
    )
    return table
