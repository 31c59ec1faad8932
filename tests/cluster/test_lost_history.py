"""A standby that was behind takes over."""

import errno
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import clusters, patroni
from tests.support.fleets import contents
from tests.support.harness import wait_until
from tests.support.outcomes import errno_of
from tests.support.trees import fsync


class Lagging:
    def __init__(self, site):
        self.primary = site.primary()
        self.standby = site.standby(self.primary)
        self.dsn = clusters.dsn(self.primary.port, self.standby.port)

    def fall_behind(self):
        self.standby.catch_up(self.primary)
        self.standby.stop()

    def take_over(self):
        self.primary.stop()
        self.standby.start()
        self.standby.sql("select pg_promote()")


@pytest.fixture
def servers(site):
    return Lagging(site)


def problem_of(mount, words="History is missing"):
    return wait_until(lambda: words in (problem := mount.json("status")["problem"] or "") and problem, 60)


def follow_the_hint(mount):
    problem_of(mount)
    assert "pgfs unmount --force" in mount.json("status")["hint"]
    mount.machine.run("unmount", "--force", mount.path)
    return mount.machine.run("mount", mount.path).stderr


def test_every_mount_says_so_and_the_hint_brings_each_back(machines, servers):
    writer = machines(dsn=servers.dsn).mount()
    other = machines(dsn=servers.dsn).mount("other", "-w", "work")
    follower = machines(dsn=servers.dsn).mount("follower", "-w", "work", "--read-only")
    writer.sh("echo kept >a; sync a")
    servers.fall_behind()
    writer.sh("echo lost >b; head -c 20M /dev/zero >big; rm big; pgfs savepoint lost")
    other.sh("echo theirs >c; sync c")
    seen = {"a": b"kept\n", "b": b"lost\n", "c": b"theirs\n"}
    wait_until(lambda: contents(writer) == contents(follower) == seen)
    servers.take_over()

    for mount in (writer, other, follower):
        problem_of(mount)
        assert mount.run("health", status=None).returncode
    assert errno_of((writer / "d").touch) == errno_of(fsync, writer / "b") == errno.EIO
    for words in (["savepoint"], ["rollback", "now"], ["log"], ["export", "now", machines.scratch / "out"]):
        assert "pgfs unmount --force" in writer.refused(*words)
    assert "History is missing" in writer.machine.refused("unmount", writer.path)
    assert contents(writer) == seen

    for mount in (writer, other):
        (kept,) = re.findall(r"set aside in (\S+)\.", follow_the_hint(mount))
        assert kept in mount.machine.run("doctor", status=1).stdout
    follow_the_hint(follower)
    writer.sh("echo again >b; sync b")
    other.sh("echo more >>b; sync b")
    wait_until(lambda: contents(writer) == contents(follower) == {"a": b"kept\n", "b": b"again\nmore\n"})
    writer.check()
    writer.run("purge", "a", "--yes", cwd=writer.path)
    writer.machine.run("doctor")


@pytest.mark.parametrize("has_moved_on", [False, True])
def test_what_the_spool_still_holds_is_committed_again(machines, servers, has_moved_on):
    mount = machines(dsn=servers.dsn).mount()
    mount.sh("echo kept >a; sync a")
    servers.fall_behind()
    mount.sh("pgfs run -- sh -c 'echo synced >b'; sync b")
    servers.primary.stop()
    mount.sh("echo queued >c")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(errno_of, fsync, mount / "c")
        servers.take_over()
        assert waiting.result() == errno.EIO
    assert "has not answered" not in mount.log_text()
    if has_moved_on:
        machines(dsn=servers.dsn).mount("other", "-w", "work").sh("touch {1..20}; sync .; rm {1..20}; sync .")

    follow_the_hint(mount)
    if has_moved_on:
        assert contents(mount) == {"a": b"kept\n"}
        mount.run("merge", *mount.json("status")["rescue_branches"])
    assert contents(mount) == {"a": b"kept\n", "b": b"synced\n", "c": b"queued\n"}
    mount.check()


def test_a_spool_that_was_set_aside_can_go_to_the_server_that_has_its_history(machines, servers):
    mount = machines(dsn=servers.dsn).mount()
    servers.fall_behind()
    mount.sh("echo one >a; pgfs savepoint s; echo two >a; pgfs rollback s; head -c 20M /dev/zero >big; sync big")
    servers.primary.stop()
    mount.sh("echo queued >b")
    servers.take_over()
    follow_the_hint(mount)
    mount.unmount()

    servers.standby.stop()
    servers.primary.start()
    (kept,) = mount.machine.home.glob("spool/*/*.stranded")
    kept.rename(kept.with_suffix(""))
    mount.mount()
    assert mount.sh("cat a b") == "one\nqueued\n"
    mount.check()


def test_inode_numbers_whose_reservation_was_lost_are_not_given_out_again(machines, servers):
    machines(dsn=servers.dsn).mount().unmount()
    servers.fall_behind()
    early = machines(dsn=servers.dsn).mount("early", "-w", "work")
    servers.take_over()
    early.sh("echo early >a; sync a")  # its lease was lost too, so a mount that came first could cut this write off
    late = machines(dsn=servers.dsn).mount("late", "-w", "work")
    late.sh("echo late >b; sync b")
    assert (late / "a").stat().st_ino != (late / "b").stat().st_ino
    wait_until(lambda: contents(early) == contents(late) == {"a": b"early\n", "b": b"late\n"})
    early.check()


def test_a_mount_whose_branch_was_never_received_takes_no_writes(machines, servers):
    mount = machines(dsn=servers.dsn).mount()
    servers.fall_behind()
    mount.run("fork", "side")
    side = mount.machine.mount("side", "-w", "work/side")
    side.sh("echo lost >a; sync a")
    servers.take_over()
    wait_until(lambda: "no longer exists" in side.machine.run("doctor", status=None).stdout)
    assert errno_of((side / "b").touch) == errno_of(fsync, side / "a") == errno.EIO
    side.machine.run("unmount", "--force", side.path)
    mount.run("fork", "new")
    assert contents(mount.machine.mount("new", "-w", "work/new")) == {}
    mount.check()


@pytest.mark.timeout(600)
def test_under_patroni_with_an_asynchronous_standby(machines, installed):
    cluster = patroni.Cluster(installed, is_synchronous=False)
    mount = machines(dsn=cluster.dsn()).mount()
    assert "a failover can lose what was fsynced" in mount.machine.run("doctor").stdout
    mount.sh("echo kept >a; sync a")
    old, new = cluster.primary(), cluster.standby()
    clusters.Server.catch_up(new, old)
    old.stop_sending()
    mount.sh("echo lost >b; head -c 20M /dev/zero >big; sync big")
    old.kill()
    assert cluster.primary() is new
    problem_of(mount)
    assert errno_of(fsync, mount / "b") == errno.EIO
    follow_the_hint(mount)
    assert contents(mount) == {"a": b"kept\n"}
    mount.sh("echo again >b; sync b")
    mount.check()
