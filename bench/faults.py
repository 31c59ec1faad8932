"""Kills the daemon, the committer or the server, breaks the connection, sets the clock or fills the disk.

Writers and rollbacks run meanwhile. After each fault: nothing acknowledged is lost, the log is a prefix, nothing is
there twice, and `check` is clean. Only root can fill the disk, or cut its power.
"""

import math
import os
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

from bench.clock_faults import ClockFaults
from bench.counting_worker import Call, was_refused
from bench.disk_faults import DiskFaults
from bench.ledger import Ledger
from bench.rig import Failure, main
from bench.workers import Workers
from pgfs.api import discovery
from pgfs.api.admin import server
from pgfs.api.branches import rollbacks, savepoints
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.history import History
from pgfs.errors import PgfsError
from tests.support import crashes, proxy
from tests.support.harness import serving, wait_until
from tests.support.trees import commit

_WRITERS = ["one", "two", "three"]
_ROUNDS_PER_WORKSPACE = 20  # `check` reads all of a workspace's history, each time


class Faults:
    """Each returns when the database can be reached again."""

    def __init__(self, rig, network, random):
        self.rig, self.network, self.random = rig, network, random
        self.fatal = [self.kill_mount, self.kill_mount_and_committer, self.kill_mount_while_cut_off, self.cut_power]
        self.takeovers = [self.kill_daemon, self.kill_daemon_and_successor, self.kill_daemon_while_cut_off]
        self.survivable = [
            self.kill_committer, self.kill_server, self.restart_server, self.cut_connections, self.stall_then_cut,
            self.lose_batch_reply, self.lose_rollback_reply, self.lose_savepoint_reply,
        ]  # fmt: skip
        self.disk = DiskFaults(rig, random)
        self.survivable += self.disk.filling
        self.fatal += self.disk.fatal

    def kill_daemon(self):
        self.rig.kill_daemon()

    def kill_daemon_and_successor(self):
        """At some point of its start."""
        self.rig.kill_daemon()
        successors = wait_until(lambda: serving(self.rig.path.__eq__, b"mount"))
        time.sleep(self.random.uniform(0.2, 0.8))
        crashes.kill(*successors)

    def kill_daemon_while_cut_off(self):
        self._cut_off()
        self.rig.kill_daemon(crashes.helper(self.rig.daemon, "committer"))
        time.sleep(self.random.uniform(0, 1))

    def kill_mount(self):
        crashes.end_mount(self.rig.daemon)

    def kill_mount_and_committer(self):
        crashes.end_mount(self.rig.daemon, crashes.helper(self.rig.daemon, "committer"))

    def kill_mount_while_cut_off(self):
        self._cut_off()
        self.kill_mount_and_committer()

    def _cut_off(self):
        self.network.refusing = True
        self.network.cut()
        self._linger()

    def cut_power(self):
        """Behind the proxy the server counts as another machine's, so the spool is never synced."""
        crashes.cut_power(self.rig.home, self.rig.daemon)
        for file in crashes.spool_files(self.rig.home):
            if self.random.random() < 0.3:
                file.unlink()
            else:
                os.truncate(file, max(file.stat().st_size - self.random.randrange(200_000), 0))
        server.start()

    def kill_committer(self):
        crashes.kill(crashes.helper(self.rig.daemon, "committer"))

    def kill_server(self):
        crashes.kill_server(self.rig.home)
        server.start()

    def restart_server(self):
        server.stop(force=True)
        server.start()

    def cut_connections(self):
        for _ in range(self.random.randint(1, 8)):
            self.network.cut()
            time.sleep(self.random.uniform(0, 0.05))

    def stall_then_cut(self):
        self.network.flowing.clear()
        self._linger()
        self.network.cut()

    def lose_batch_reply(self):
        self._lose_reply(proxy.BATCH)

    def lose_rollback_reply(self):
        self._lose_reply(proxy.ROLLBACK)

    def lose_savepoint_reply(self):
        self._lose_reply(proxy.SAVEPOINT)

    def _lose_reply(self, statement):
        if not self.network.lose_reply(statement).wait(60):
            raise Failure(f"no statement like {statement} came")

    def _linger(self):
        time.sleep(self.random.uniform(0, 0.2))


class Commands:
    """Savepoints and rollbacks, until it is stopped or one fails."""

    def __init__(self, workspace, versions, random):
        self._workspace, self._versions, self._random = workspace, versions, random
        self.stopping = threading.Event()
        self.saved, self.rolled_back, self.errors = {}, [], []
        self.last_start = 0
        """Of a command that succeeded, and so committed all before it."""
        self.has_power = True
        """A command that outlives a power cut goes on without the mount, and vouches for nothing."""

    @property
    def failures(self):
        return len(self.errors)

    def run(self):
        while not self.errors and not self.stopping.wait(self._random.uniform(0, 0.15)):
            started = time.monotonic()
            try:
                if self._random.random() < 0.5:
                    savepoint = savepoints.savepoint(self._workspace, message=uuid.uuid4().hex)
                    self.saved[savepoint.message] = int(savepoint.version)
                elif version := rollbacks.rollback(self._workspace, f"v{self._target()}").version:
                    self.rolled_back.append(int(version))
                self.last_start = started if self.has_power else self.last_start
            except PgfsError as error:
                self.errors.append(error.cause)

    def _target(self):
        return self._random.choice([*self._versions[-3:], *self.saved.values()])


def campaign(rig, count, random):
    totals, waiting = Counter(), []
    clock = ClockFaults(rig, random)
    server.start()
    arguments = [(rig.path, name, random.random()) for name in _WRITERS]
    with proxy.Proxy(rig.home) as network, Workers("bench.counting_worker", arguments) as workers:
        faults = Faults(rig, network, random)
        faults.survivable += clock.all
        for number in range(count):
            waiting = waiting or random.sample(every := faults.fatal + faults.takeovers + faults.survivable, len(every))
            waiting.sort(key=faults.disk.all.__contains__, reverse=True)  # these share a mount
            fault = waiting.pop()
            with rig.watched():
                if number % _ROUNDS_PER_WORKSPACE == 0:
                    ledger = _start_workspace(rig, network, f"faults-{number}")
                    versions = []
                versions.append(ledger.head)
                try:
                    with faults.disk.around(fault, network.dsn):
                        totals.update(_round(faults, fault, workers, ledger, versions))
                    if fault in clock.all:
                        totals["times refused as ambiguous"] += clock.require_harmless()
                except Failure as failure:
                    raise Failure(f"round {number + 1}, {fault.__name__}: {failure}") from None
            yield totals


def _start_workspace(rig, network, name):
    if rig.daemon:
        rig.unmount()
    rig.mount(name, network.dsn)
    for writer in _WRITERS:
        (rig.path / writer).mkdir()
        (rig.path / writer / "journal").touch()
    (rig.path / "settled").mkdir()  # after the last close, which reaches the daemon late
    commit(rig.path)
    return Ledger(rig)


def _round(faults, fault, workers, ledger, versions):
    rig, random = faults.rig, faults.random
    is_power_cut = fault in (faults.cut_power, *faults.disk.fatal)
    with WorkspaceHandle.open(rig.path) as workspace, ThreadPoolExecutor() as threads:
        commands = Commands(workspace, versions, Random(random.random()))
        workers.go()
        commanding = threads.submit(commands.run)
        try:
            time.sleep(random.uniform(0.02, 0.3))
            if fault in faults.disk.fatal:  # or a command would start the server on the dying disk
                commands.stopping.set()
                commanding.result()
                time.sleep(random.uniform(0.02, 0.2))
            commands.has_power = not is_power_cut
            fault()
            faults.network.heal()
            time.sleep(random.uniform(0, 0.1))
        finally:
            commands.stopping.set()
        calls_by_pid = {
            p.pid: [Call(*c) for c in made] for p, made in zip(workers.processes, workers.halt(), strict=True)
        }
        commanding.result()
    calls = [call for made in calls_by_pid.values() for call in made]
    # A command whose daemon dies under it says so. No program's call may fail.
    errors = [error for error in commands.errors if not (fault in faults.takeovers and "ended before" in error)]
    if fault in faults.fatal:
        rig.mount(rig.branch.workspace, None if fault in faults.disk.all else faults.network.dsn)
    elif errors := errors + [call for call in calls if call.error and not was_refused(call)]:
        raise Failure(f"the mount did not carry on: {errors}")
    commit(rig.path)
    rig.find_daemon()

    synced = [call.started for call in calls if call.kind == "fsync" and not call.error]
    durable_before = max([commands.last_start, *synced]) if is_power_cut else math.inf
    lost = ledger.settle(calls_by_pid, commands, durable_before)
    ledger.require_shown()
    if problems := History(rig.direct, rig.branch, discovery.tree_path).check().problems:
        raise Failure(f"pgfs check: {problems}")
    return {
        fault.__name__: 1,
        "acknowledged calls": sum(not call.error for call in calls),
        "calls refused on a full disk": faults.disk.require_right_refusals(fault, calls),
        "rollbacks": len(commands.rolled_back),
        "savepoints": len(commands.saved),
        "unsynced calls lost to power cuts": lost,
    }


if __name__ == "__main__":
    main(campaign, __doc__, 500, disk_mib_per_round=10)
