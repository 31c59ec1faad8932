"""The holder of a lease dies, or is cut off for so long that another writer takes its branch."""

import errno
import os
import signal
import subprocess

import pytest

from tests.support import crashes
from tests.support.development import Shop, psql
from tests.support.fleets import contents
from tests.support.harness import is_running, wait_until
from tests.support.outcomes import backlog, errno_of
from tests.support.trees import fsync


def _cut_off(network, machine):
    """Its lease has run out afterwards."""
    network.refusing = True
    network.cut()
    machine.psql("delete from pgfs_data.member")


@pytest.fixture
def cut_off(mount_remotely, network, own_machine):
    """It has a write in its queue."""
    mount = mount_remotely()
    mount.sh("echo shared > a && mkdir todo && touch todo/task && sync a")
    _cut_off(network, own_machine)
    mount.sh("echo queued >> a")
    return mount


def _take_over(machine):
    mount = machine.mount("other", "-w", "work")
    mount.sh("echo other >> a && sync .pgfs")
    return mount


def test_its_queue_goes_to_a_rescue_branch_and_its_fsync_fails(cut_off, network, own_machine):
    with open(cut_off / "a", "ab", buffering=0) as log:
        os.rename(cut_off / "todo/task", cut_off / "todo/mine")
        other = _take_over(own_machine)
        network.heal()
        assert errno_of(os.fsync, log.fileno()) == errno.EIO
        rescue = backlog(cut_off)["rescue_branch"]
        assert own_machine.run("-w", f"work/{rescue}", "cat", "now", "a").stdout == "shared\nqueued\n"
        assert other.json("status")["rescue_branches"] == [rescue]
        assert f"branch {rescue} holds" in cut_off.run("status").stdout

        wait_until(lambda: contents(cut_off) == {"a": b"shared\nother\n", "todo": None, "todo/task": b""})
        assert errno_of(log.write, b"builds on what is gone") == errno_of(os.fsync, log.fileno()) == errno.EIO
    cut_off.sh("sync todo", status=1)  # it would take the claim for committed
    cut_off.sh("echo again >> a && sync a todo")
    assert other.run("cat", "now", "a").stdout == "shared\nother\nagain\n"
    other.check()


def test_a_savepoint_does_not_pass_over_a_rescue_in_silence(cut_off, network, own_machine):
    _take_over(own_machine)
    network.heal()
    rescue = wait_until(lambda: backlog(cut_off)["rescue_branch"])
    assert f"pgfs merge {rescue}" in cut_off.refused("savepoint")
    cut_off.run("savepoint")
    cut_off.run("merge", rescue, "--theirs")
    assert (cut_off / "a").read_text() == "shared\nqueued\n"


@pytest.mark.parametrize("command", ["status", "health", "unmount ."])
def test_a_rescue_branch_that_was_deleted_is_no_longer_named(cut_off, network, own_machine, command):
    other = _take_over(own_machine)
    network.heal()
    rescue = wait_until(lambda: backlog(cut_off)["rescue_branch"])
    wait_until(lambda: cut_off.run("health", status=None).returncode == 0)
    assert rescue in cut_off.run("health").stdout
    other.run("delete", "branch", rescue, "--yes")
    done = cut_off.run(*command.split())
    assert rescue not in done.stdout + done.stderr


def test_the_spool_of_a_dead_mount_is_rescued_too(cut_off, network, own_machine):
    crashes.end_mount(cut_off.pid, crashes.helper(cut_off.pid, "committer"))
    _take_over(own_machine).unmount()
    network.heal()
    cut_off.mount()
    assert (cut_off / "a").read_text() == "shared\nother\n"
    (rescue,) = cut_off.json("status")["rescue_branches"]
    assert own_machine.run("-w", f"work/{rescue}", "cat", "now", "a").stdout == "shared\nqueued\n"
    cut_off.check()


def test_it_takes_the_lease_back_if_the_other_writer_changed_nothing(cut_off, network, own_machine):
    own_machine.run("-w", "work", "savepoint")
    network.heal()
    fsync(cut_off / "a")
    assert cut_off.json("status")["rescue_branches"] == []
    assert own_machine.run("-w", "work", "cat", "now", "a").stdout == "shared\nqueued\n"


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_the_lease_of_a_dead_or_frozen_holder_passes_on(mount_remotely, own_machine, fate):
    holder, other = mount_remotely(), own_machine.mount("other", "-w", "work")
    holder.sh("echo first > a && sync a")
    wait_until((other / "a").exists)
    processes = crashes.freeze(holder.pid)
    if fate == signal.SIGKILL:
        crashes.kill(*processes)
    other.sh("echo second >> a && sync a")
    if fate == signal.SIGKILL:
        holder.mount()
    else:
        os.kill(holder.pid, signal.SIGCONT)
    wait_until(lambda: (holder / "a").read_text() == "first\nsecond\n")
    holder.sh("echo third >> a && sync a")
    assert other.run("cat", "now", "a").stdout == "first\nsecond\nthird\n"
    assert other.json("status")["rescue_branches"] == []


def test_an_outage_of_the_database_costs_no_holder_its_queue(mount_remotely, network, machines, own_machine):
    holder, other = mount_remotely(), machines(dsn=network.dsn).mount("other", "-w", "work")
    holder.sh("echo first > a && sync a")
    wait_until((other / "a").exists)
    network.refusing = True
    network.cut()
    holder.sh("echo queued >> a")
    wait_until(lambda: own_machine.psql("select bool_or(pgfs_data.is_alive(seen_at)) from pgfs_data.member") == "f")
    network.heal()
    other.sh("echo other >> a && sync a")
    assert other.run("cat", "now", "a").stdout == "first\nqueued\nother\n"


def test_a_follower_that_gc_has_left_behind_reads_everything_anew(machines, network, own_machine):
    writer = own_machine.mount("work")
    writer.sh("mkdir d; echo old > d/f; echo gone > g; sync .pgfs")
    follower = machines(dsn=network.dsn).mount("follower", "-w", "work", "--read-only")
    assert contents(follower) == {"d": None, "d/f": b"old\n", "g": b"gone\n"}
    assert not (follower / "new").exists()
    _cut_off(network, own_machine)
    writer.sh("echo newer > d/f; mv d e; rm g; touch new; sync .pgfs")
    assert writer.json("gc", "--keep", "0s")["versions"]
    network.heal()
    wait_until(lambda: contents(follower) == {"e": None, "e/f": b"newer\n", "new": b""})
    wait_until(lambda: not (follower / "g").exists(), 5)


@pytest.mark.parametrize("is_overwritten", [False, True])
def test_a_mount_says_when_the_database_has_lost_history(mount_remotely, network, own_machine, is_overwritten):
    mount, data = mount_remotely(), own_machine.home / "server/cluster/data"
    mount.sh("echo kept > a && sync a")
    own_machine.run("server", "stop", "--force")
    own_machine.execute(["cp", "-a", data, data.with_name("earlier")])
    own_machine.run("server", "start")
    mount.sh("echo lost > b && sync b")
    network.refusing = True
    own_machine.run("server", "stop", "--force")
    mount.sh("echo queued > c")
    data.rename(data.with_name("later"))
    data.with_name("earlier").rename(data)
    own_machine.psql("delete from pgfs_data.member")
    if is_overwritten:
        own_machine.mount("other", "-w", "work").sh("touch {1..20} && sync .pgfs")
    network.heal()
    wait_until(lambda: "History is missing" in (mount.json("status")["problem"] or ""))
    assert "pgfs unmount --force" in mount.json("status")["hint"]
    wait_until(lambda: errno_of(os.utime, mount / "a") == errno.EIO)  # the committer may be the first to notice
    assert errno_of((mount / "d").touch) == errno.EIO
    assert errno_of(fsync, mount / "b") == errno.EIO
    assert [(mount / name).read_text() for name in "bc"] == ["lost\n", "queued\n"]
    assert own_machine.json("-w", "work", "status")["rescue_branches"] == []


def test_a_development_database_follows_the_branch_and_not_the_rescue(mount_remotely, network, own_machine):
    mount = mount_remotely()
    mount.run("db", "create", "shop")
    shop = Shop(mount)
    shop.sql("create table item (name text primary key); insert into item values ('apple'); checkpoint")
    shop.sql("insert into item values ('banana')")
    (server,) = mount.json("ps")
    mount.sh("sync .pgfs")
    _cut_off(network, own_machine)
    late = subprocess.Popen([*psql("insert into item values ('late')"), shop.url], stderr=subprocess.DEVNULL)
    wait_until(lambda: backlog(mount)["operations"])
    other = own_machine.mount("other", "-w", "work")
    Shop(other).sql("insert into item values ('pear')")
    other.unmount()
    network.heal()
    assert late.wait(60) != 0
    wait_until(lambda: not is_running(server["pid"]))
    assert (shop.items(), len(mount.json("status")["rescue_branches"])) == ("apple banana pear", 1)
    mount.unmount()
