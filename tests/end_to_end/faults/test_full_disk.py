"""The disk under pgfs's home, or the one under the database, fills up."""

import errno
import hashlib
import os
import shutil
import subprocess

import pytest

from tests.support import crashes, disks
from tests.support.harness import wait_until
from tests.support.outcomes import backlog, errno_of, logged
from tests.support.trees import commit

MIB = 1 << 20
_DISK_FULL = """
    create function refuse() returns trigger language plpgsql as
        $$ begin raise disk_full using message = 'could not extend file'; end $$;
    create trigger full_disk before insert on pgfs_data.operation execute function refuse()
"""


@pytest.fixture
def cramped(machines):
    """A machine with little room above its reserve: on a small disk for root, and else by a huge reserve."""
    disk = machines.scratch / "disk"
    disk.mkdir()
    if os.geteuid():
        machine = machines(disk / "home")
        machine.run("server", "start")
        machine.environment["PGFS_RESERVE_MIB"] = str(shutil.disk_usage(disk).free // MIB - 100)
        yield machine
        return
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=220m,mode=755", "tmpfs", disk], check=True)
    machine = machines(disk / "home", PGFS_RESERVE_MIB="64")
    yield machine
    machine.close()
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_writing_fails_early_and_nothing_acknowledged_is_dropped(cramped):
    mount = cramped.mount()
    mount.run("savepoint", "empty")
    acknowledged = hashlib.sha256()

    def fill():
        with (mount / "large").open("wb", buffering=0) as file:
            for _ in range(2000):
                data = os.urandom(MIB)
                acknowledged.update(data[: file.write(data)])

    assert errno_of(fill) == errno.ENOSPC
    commit(mount)
    assert backlog(mount)["problem"] is None
    stored = mount.run("cat", "now", "large", text=False).stdout
    assert hashlib.sha256(stored).digest() == acknowledged.digest()
    (mount / "large").unlink()
    mount.run("rollback", "empty")
    mount.check()


@pytest.mark.root
def test_the_next_daemon_waits_for_room_on_a_disk_that_stays_full(own_machine, machines):
    own_machine.run("server", "start")
    (disk := machines.scratch / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m,mode=755", "tmpfs", disk], check=True)
    machine = machines(disk / "home", dsn=own_machine.run("server", "dsn").stdout.strip(), PGFS_RESERVE_MIB="1")
    try:
        mount = machine.mount("remote", "-w", "work")
        mount.sh("echo kept > a; sync .pgfs")
        crashes.freeze(mount.pid)
        for number, file in enumerate(file for file in machine.home.glob("spool/*/*/*") if file.is_file()):
            os.link(file, disk / f"link{number}")  # as if the other program took all that is freed
        (machine.home / "ballast").unlink(missing_ok=True)
        disks.fill(disk / "filler")
        crashes.kill(mount.pid)
        wait_until(lambda: "is full" in (backlog(mount)["problem"] or ""))
        (disk / "filler").unlink()
        assert mount.sh("echo more >> a; pgfs cat now a") == "kept\nmore\n"
    finally:
        machine.close()
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_deleting_and_rolling_back_work_within_the_reserve(mount):
    mount.sh("echo one > a && mkdir d && pgfs savepoint")
    mount.unmount()
    mount.machine.environment["PGFS_RESERVE_MIB"] = str(shutil.disk_usage(mount.machine.home).free * 3 // 2 // MIB)
    mount.mount()
    assert shutil.disk_usage(mount).free == 0
    for adding in ((mount / "new").touch, (mount / "d/new").mkdir, lambda: (mount / "a").write_text("two")):
        assert errno_of(adding) == errno.ENOSPC
    mount.sh("rm -r a d && pgfs rollback")
    assert (mount / "a").read_text() == "one\n"


def test_a_database_without_room_refuses_new_data_and_keeps_the_queue(own_machine):
    mount = own_machine.mount()
    mount.sh("echo one > a && pgfs savepoint && echo two > a && sync .pgfs")
    own_machine.psql(_DISK_FULL)
    assert "disk is full" in mount.refused("rollback")
    assert (mount / "a").read_text() == "two\n"

    (mount / "queued").mkdir()
    assert "disk is full" in wait_until(lambda: mount.json("status", timeout=30)["problem"])
    assert errno_of((mount / "refused").touch) == errno.ENOSPC
    (mount / "a").unlink()
    own_machine.psql("drop trigger full_disk on pgfs_data.operation")
    commit(mount)
    (mount / "accepted").touch()
    mount.remount()
    assert sorted(os.listdir(mount)) == ["accepted", "queued"]
    assert logged(mount, "rollback") == 0
