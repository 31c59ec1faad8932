"""A mount under a writing program, while the primary is lost."""

import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import clusters, patroni
from tests.support.harness import wait_until


@pytest.fixture
def installed(machines):
    """Debian's Patroni does not know the newest PostgreSQL."""
    with clusters.Site(machines.scratch) as site:
        yield site
        machines().unmount_all()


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

    def __enter__(self):
        self._pool = ThreadPoolExecutor(1)
        self._writing = self._pool.submit(self._write)
        self.goes_on()
        return self

    def __exit__(self, *_):
        self._is_done.set()
        self._writing.result()
        self._pool.shutdown()

    def goes_on(self):
        goal = self.synced + 20
        wait_until(lambda: self._writing.done() or self.synced >= goal, patroni.ELECTION_SECONDS)
        assert not self._writing.done(), self._writing.exception()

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
                journal.write(record(self.synced))
                journal.flush()
                os.rename(self.mount / f"at-{self.synced}", self.mount / f"at-{self.synced + 1}")
                os.fsync(journal.fileno())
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


@pytest.mark.long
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
        scribe.goes_on()

        cluster.switch_over()
        scribe.goes_on()

        cluster.standby()
        (silent := cluster.primary()).freeze()
        cluster.primary().ask("config", {"synchronous_mode_strict": False}, method="PATCH")
        scribe.goes_on()
        assert "another server has become the primary" in mount.log_text()
        silent.thaw()  # for a moment it still takes itself for the primary
        cluster.standby()
        scribe.goes_on()
    scribe.require_all_in(machines(dsn=dsn))


@pytest.mark.long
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
