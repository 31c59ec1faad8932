"""A mount under a writing program, while the primary is lost."""

import asyncio
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pgfs.errors import UnavailableError
from pgfs.model.dsn import Dsn
from pgfs.store.pg.database import Database
from tests.support import clusters, patroni
from tests.support.fleets import contents
from tests.support.harness import children, wait_until


def synchronous_pair(site):
    primary = site.primary()
    standby = site.standby(primary)
    primary.sql("alter role app set synchronous_commit = local")
    primary.sql("alter system set synchronous_standby_names = standby", "select pg_reload_conf()")
    wait_until(lambda: primary.sql("select sync_state from pg_stat_replication") == "sync")
    return primary, standby


def record(number):
    return random.Random(number).randbytes(2_000_000 if number % 50 == 7 else 100)


class Scribe:
    """Appends numbered records and renames a marker, with an fsync for each, and fails at the first error."""

    def __init__(self, mount):
        self.mount, self.synced, self._is_done = mount, 0, threading.Event()
        self._longest = 0

    def __enter__(self):
        self._pool = ThreadPoolExecutor(1)
        self._writing = self._pool.submit(self._write)
        self.goes_on()
        return self

    def __exit__(self, *_):
        self._is_done.set()
        assert not self._writing.exception(), self.mount.log_text()
        self._pool.shutdown()

    def goes_on(self, after=None):
        goal = self.synced + 20
        wait_until(lambda: self._writing.done() or self.synced >= goal, patroni.ELECTION_SECONDS)
        assert not self._writing.done(), (self._writing.exception(), self.mount.log_text())
        if after:
            print(f"{after}: the longest wait was {self._longest:.1f} s")
        self._longest = 0

    def require_all_in(self, machine):
        """Asks the database, through a machine that has neither the mount's cache nor its spool."""
        stored = machine.run("-w", "work", "cat", "now", "journal", text=False).stdout
        assert stored == b"".join(map(record, range(self.synced)))
        assert machine.run("-w", "work", "ls", "now").stdout.split() == [f"at-{self.synced}", "journal"]
        assert machine.sql("select count(*) as n from pgfs.operations where kind = 'rename'") == [{"n": self.synced}]
        assert machine.sql("select branch from pgfs.branches") == [{"branch": "main"}]
        machine.run("-w", "work", "check")

    def _write(self):
        (self.mount / "at-0").touch()
        with open(self.mount / "journal", "ab") as journal:
            while not self._is_done.wait(0.005):
                began = time.monotonic()
                journal.write(record(self.synced))
                journal.flush()
                os.rename(self.mount / f"at-{self.synced}", self.mount / f"at-{self.synced + 1}")
                os.fsync(journal.fileno())
                self._longest = max(self._longest, time.monotonic() - began)
                self.synced += 1


def test_a_mount_follows_the_promotion_of_a_synchronous_standby(machines, site):
    primary, standby = synchronous_pair(site)
    dsn = clusters.dsn(standby.port, primary.port)
    with Scribe(machines(dsn=dsn).mount()) as scribe:
        standby.stop()
        wait_until(lambda: primary.sql("select true from pg_stat_activity where wait_event = 'SyncRep'"))
        primary.stop()
        standby.start()
        standby.sql("select pg_promote()")
        scribe.goes_on()
    scribe.require_all_in(machines(dsn=dsn))


@pytest.mark.timeout(600)
@pytest.mark.parametrize("is_pooled", [False, True])
def test_under_patroni_a_mount_rides_through_a_kill_a_switchover_and_silence(machines, installed, is_pooled):
    cluster = patroni.Cluster(installed, is_synchronous=True)
    cluster.primary().sql("alter role app set synchronous_commit = off")
    dsn = clusters.dsn(*(installed.pooler(node).port for node in cluster.nodes)) if is_pooled else cluster.dsn()
    mount = machines(dsn=dsn).mount()
    assert "synchronous: fsync waits for" in mount.machine.run("doctor").stdout
    with Scribe(mount) as scribe:
        (killed := cluster.primary()).kill()
        cluster.primary()
        killed.start()  # in strict mode, commits wait until there is a standby again
        scribe.goes_on("kill")

        cluster.switch_over()
        scribe.goes_on("switchover")

        cluster.standby()
        # Or the new primary would wait for the frozen one as its standby.
        cluster.primary().ask("config", {"synchronous_mode_strict": False}, method="PATCH")
        cluster.standby()
        (silent := cluster.primary()).freeze()
        cluster.primary()
        scribe.goes_on("silence")
        assert "another server has become the primary" in mount.log_text()
        silent.thaw()  # for a moment it still takes itself for the primary
        cluster.standby()
        scribe.goes_on()
    scribe.require_all_in(machines(dsn=dsn))


@pytest.mark.parametrize("mishap", ["pg_terminate_backend", "pg_cancel_backend", "crash"])
def test_fsync_does_not_take_a_commit_that_only_the_primary_has(machines, site, mishap):
    """Each of these ends a commit's wait for the standby, and leaves it visible."""
    primary, standby = synchronous_pair(site)
    waiting = "select pid from pg_stat_activity where wait_event = 'SyncRep'"
    with Scribe(machines(dsn=primary.dsn()).mount()) as scribe:
        standby.stop()
        pid = wait_until(lambda: primary.sql(waiting)).split()[0]
        confirmed = int(primary.sql("select count(*) from pgfs.operations where kind = 'rename'"))
        for _ in range(3):
            if mishap == "crash":
                primary.stop()
                primary.start()
            else:
                primary.sql(f"select {mishap}({pid})")
            pid = wait_until(lambda: primary.sql(f"{waiting} and pid <> {pid}")).split()[0]  # noqa: B023
            time.sleep(1)
        synced = scribe.synced
        standby.start()
        scribe.goes_on()
    assert synced <= confirmed
    scribe.require_all_in(machines(dsn=primary.dsn()))


def test_a_query_leaves_a_silent_primary_once_another_is_promoted(site):
    primary = site.primary()
    standby = site.standby(primary)

    async def ask():
        database = Database(Dsn.parse(clusters.dsn(primary.port, standby.port)), timeout=60)
        await database.value("select 1")
        for pid in (frozen := [primary.process.pid, *children(primary.process.pid)]):
            os.kill(pid, signal.SIGSTOP)
        try:
            standby.sql("select pg_promote()")
            with pytest.raises(UnavailableError, match="another server has become the primary"):
                await database.value("select 1")
            assert await database.value("select inet_server_port()") == standby.port
        finally:
            for pid in frozen:
                os.kill(pid, signal.SIGCONT)
        await database.close()

    asyncio.run(ask())


def test_a_slow_login_does_not_lead_back_to_a_deposed_primary(site):
    deposed = site.primary()
    promoted = site.standby(deposed)
    promoted.sql("select pg_promote()")

    async def ask():
        database = Database(Dsn.parse(clusters.dsn(promoted.port, deposed.port)), timeout=60)
        async with database.connection() as first:
            assert await first.fetchval("select inet_server_port()") == promoted.port
            promoted.process.send_signal(signal.SIGSTOP)
            asyncio.get_running_loop().call_later(0.7, promoted.process.send_signal, signal.SIGCONT)
            try:
                assert await database.value("select inet_server_port()") == promoted.port
            finally:
                promoted.process.send_signal(signal.SIGCONT)
        await database.close()

    asyncio.run(ask())


def test_a_savepoint_waits_for_the_standby_too(machines, site):
    primary, standby = synchronous_pair(site)
    mount = machines(dsn=primary.dsn()).mount()
    mount.sh("echo one >a; sync a")
    standby.stop()
    waiting = "select pid from pg_stat_activity where wait_event = 'SyncRep'"
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(mount.run, "savepoint")
        pid = wait_until(lambda: primary.sql(f"{waiting} and query like '%into pgfs_data.savepoint%'"))
        primary.sql(f"select pg_terminate_backend({pid})")
        wait_until(lambda: saving.done() or primary.sql(f"{waiting} and query like '%emit_message%'"))
        assert not saving.done()
        standby.start()
        saving.result()
    assert [savepoint["name"] for savepoint in mount.json("savepoints")] == ["save-1"]


def test_waiting_for_an_absent_standby_does_not_use_up_the_servers_sessions(site):
    primary, standby = synchronous_pair(site)
    primary.sql("create table counter as select 0 as n", "alter table counter owner to app")
    standby.stop()

    async def insist():
        database = Database(Dsn.parse(primary.dsn()), timeout=0.5)
        for _ in range(10):
            with pytest.raises(UnavailableError):
                async with database.connection() as connection:
                    await connection.execute("update counter set n = n + 1")

    asyncio.run(insist())
    wait_until(lambda: primary.sql("select count(*) from pg_stat_activity where usename = 'app'") == "2")


@pytest.mark.timeout(600)
@pytest.mark.parametrize("is_pooled", [False, True])
def test_under_patroni_two_mounts_of_a_branch_append_through_a_kill_and_a_switchover(machines, installed, is_pooled):
    cluster, enough = patroni.Cluster(installed, is_synchronous=True), threading.Event()
    dsn = clusters.dsn(*(installed.pooler(node, size=5).port for node in cluster.nodes)) if is_pooled else cluster.dsn()
    mounts = {name: machines(dsn=dsn).mount(name, "-w", "work") for name in "ab"}
    follower = machines(dsn=dsn).mount("follower", "-w", "work", "--read-only")
    synced = dict.fromkeys(mounts, 0)

    def append(name):
        with open(mounts[name] / "journal", "ab", buffering=0) as journal:
            while not enough.wait(0.01):
                journal.write(f"{name} {synced[name]}\n".encode())
                os.fsync(journal.fileno())
                synced[name] += 1

    def both_go_on():
        for name, writing in writers.items():
            goal = synced[name] + 10
            wait_until(lambda: writing.done() or synced[name] >= goal, patroni.ELECTION_SECONDS)  # noqa: B023
            assert not writing.done(), writing.exception()

    with ThreadPoolExecutor(2) as pool:
        writers = {name: pool.submit(append, name) for name in mounts}
        try:
            both_go_on()
            (killed := cluster.primary()).kill()
            cluster.primary()
            killed.start()
            both_go_on()
            cluster.switch_over()
            both_go_on()
        finally:
            enough.set()
    stored = machines(dsn=dsn).run("-w", "work", "cat", "now", "journal").stdout
    for name, count in synced.items():
        assert [line for line in stored.splitlines() if line[0] == name] == [f"{name} {n}" for n in range(count)]
    for mount in (*mounts.values(), follower):
        wait_until(lambda: contents(mount) == {"journal": stored.encode()})  # noqa: B023
    assert mounts["a"].json("status")["rescue_branches"] == []
    mounts["a"].check()
