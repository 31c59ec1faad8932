"""PostgreSQL restarts, stalls, or is cut off at the worst moment."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from pgfs.api import discovery
from tests.support import crashes, proxy
from tests.support.effort import LONG
from tests.support.harness import mounted_paths, wait_until
from tests.support.outcomes import append_lines, backlog, errno_of, lines, logged
from tests.support.trees import commit, fsync


def test_a_mount_that_has_seen_many_inodes_carries_on_through_a_restart(own_machine, monkeypatch):
    monkeypatch.setenv("PGFS_HOME", str(own_machine.home))
    mount = own_machine.mount()
    for directory in range(20 * LONG):
        (mount / f"{directory}").mkdir()
        for name in range(1000):
            os.mknod(mount / f"{directory}/{name}")
    mount.sh("echo cached > a && sync .pgfs")
    own_machine.run("server", "stop", "--force")
    append_lines(mount / "journal", range(100))
    assert (mount / "a").read_text() == "cached\n"
    assert len(os.listdir(mount / "7")) == 1000
    wait_until(
        lambda: discovery.mount_statuses(lambda _: True)[0].backlog.problem
    )  # before that, a command would start the server
    queued = backlog(mount)
    assert queued["operations"] >= 101
    assert f"{queued['operations']} operations" in mount.run("status").stdout

    own_machine.run("server", "start")
    wait_until(lambda: backlog(mount)["operations"] == 0)
    wait_until(lambda: backlog(mount)["problem"] is None)  # the daemon's own next look may come after the commit
    assert mount.run("cat", "now", "journal").stdout == lines(range(100))


def test_a_mount_revives_its_crashed_private_server(own_machine):
    mount = own_machine.mount()
    append_lines(mount / "journal", range(50))
    crashes.kill_server(own_machine.home)
    append_lines(mount / "journal", range(50, 100))
    commit(mount)
    assert mount.run("cat", "now", "journal").stdout == lines(range(100))
    assert logged(mount, "write") == 100
    mount.check()


def test_a_lost_reply_applies_nothing_twice(mount_remotely, network):
    mount = mount_remotely()
    lost = network.lose_reply(proxy.BATCH)
    append_lines(mount / "journal", range(50))
    commit(mount)
    assert lost.is_set()

    for name in ([], ["named"]):
        lost = network.lose_reply(proxy.SAVEPOINT)
        mount.run("savepoint", *name)
        assert lost.is_set()
    assert sorted(row["name"] for row in mount.sql("select name from pgfs.savepoints")) == ["named", "save-1"]

    append_lines(mount / "journal", range(50, 100))
    lost = network.lose_reply(proxy.ROLLBACK)
    mount.run("rollback")
    assert lost.is_set()
    append_lines(mount / "journal", [999])
    assert (mount / "journal").read_text() == mount.run("cat", "now", "journal").stdout == lines([*range(50), 999])
    assert (logged(mount, "write"), logged(mount, "rollback")) == (101, 1)
    mount.check()


def test_a_transaction_whose_client_vanished_does_not_keep_the_branch_locked(mount_remotely, network):
    mount = mount_remotely()
    mount.sh("echo one > a && pgfs savepoint && echo two > a")
    lost = network.lose_request(proxy.ROLLBACK)
    mount.run("rollback")
    assert lost.is_set()
    assert (mount / "a").read_text() == "one\n"
    assert logged(mount, "rollback") == 1


@pytest.mark.parametrize("outage", ["stalled", "refused"])
def test_past_the_bound_calls_fail_and_later_the_mount_resumes(mount_remotely, network, outage):
    mount = mount_remotely(PGFS_STALL_SECONDS="2", PGFS_QUEUE_OPERATIONS="50")
    mount.sh("mkdir cold && echo far > cold/a && echo near > warm && pgfs savepoint")
    mount.remount()
    assert (mount / "warm").read_text() == "near\n"
    if outage == "stalled":
        network.flowing.clear()
    else:
        network.refusing = True
        network.cut()

    assert errno_of(append_lines, mount / "journal", range(100)) == errno.EIO
    assert errno_of(fsync, mount) == errno.EIO
    assert errno_of((mount / "cold/a").read_text) == errno.EIO
    assert (mount / "warm").read_text() == "near\n"
    for command in ("savepoint", "rollback"):
        assert "none of it is lost" in mount.refused(command)
    assert "--force" in mount.machine.refused("unmount", mount.path)

    network.heal()
    wait_until(lambda: backlog(mount)["operations"] == 0)
    assert (mount / "cold/a").read_text() == "far\n"
    assert mount.run("cat", "now", "journal").stdout == lines(range(49))
    assert "has not answered for 2 seconds" in mount.log_text()
    assert logged(mount, "rollback") == 0


def test_a_rollback_in_doubt_hangs_no_command_and_ends_when_the_database_is_back(mount_remotely, network):
    mount = mount_remotely(PGFS_STALL_SECONDS="2")
    mount.sh("echo one > a && pgfs savepoint && echo two > a")
    network.lose_reply(proxy.ROLLBACK, then_refuse=True)
    assert "committing the rollback" in mount.refused("rollback")
    network.cut()
    assert errno_of((mount / "b").touch) == errno.EIO
    with ThreadPoolExecutor() as threads:
        later = [threads.submit(mount.refused, command, timeout=30) for command in ("savepoint", "rollback")]
    assert all("hint" in refusal.result() for refusal in later)

    network.heal()
    wait_until(lambda: errno_of((mount / "a").read_text) == 0 and (mount / "a").read_text() == "one\n")
    mount.sh("touch b && sync .pgfs")
    assert logged(mount, "rollback") == 1
    assert len(mount.sql("select name from pgfs.savepoints")) == 1
    mount.check()


def test_a_forced_unmount_does_not_wait_for_a_rollback_in_doubt(mount_remotely, network):
    mount = mount_remotely(PGFS_STALL_SECONDS="3600")
    mount.sh("echo one > a && pgfs savepoint && echo two > a")
    lost = network.lose_reply(proxy.ROLLBACK, then_refuse=True)
    with ThreadPoolExecutor() as threads:
        rollback = threads.submit(mount.refused, "rollback")
        assert lost.wait(60)
        network.cut()
        mount.machine.run("unmount", "--force", mount.path)
    assert "committing the rollback" in rollback.result()
    network.heal()
    mount.mount()
    assert (mount / "a").read_text() == "one\n"


def test_a_forced_unmount_keeps_the_queue_for_the_next_mount(mount_remotely, network):
    mount = mount_remotely()
    os.listdir(mount)
    network.refusing = True
    network.cut()
    append_lines(mount / "journal", range(50))
    mount.machine.run("unmount", "--force", mount.path)
    network.heal()
    mount.mount()
    assert (mount / "journal").read_text() == lines(range(50))


def test_status_and_a_forced_unmount_work_on_a_cold_mount_that_is_cut_off(mount_remotely, network):
    mount = mount_remotely(PGFS_STALL_SECONDS="3600")
    network.refusing = True
    network.cut()
    assert "Cannot connect" in mount.json("status")["problem"]
    mount.machine.run("unmount", "--force", mount.path)
    assert mount.path not in mounted_paths()


def test_a_lease_whose_grant_was_never_heard_does_not_block_the_next_mount(mount_remotely, network):
    mount = mount_remotely()
    mount.unmount()
    lost = network.lose_reply(rb"set lease_holder = \$3")
    assert "database failed" in mount.machine.refused("mount", mount.path)
    assert lost.is_set()
    mount.mount()
