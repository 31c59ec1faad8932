"""What fsync waits for: the spool's disk with the private server, and otherwise the commit."""

import errno
import os
import signal

import pytest

from tests.support import crashes, disks
from tests.support.harness import wait_until
from tests.support.outcomes import append_lines, errno_of, lines
from tests.support.trees import fsync

_NO_BATCHES = "from pgfs.vfs import queue; queue.BATCH_SECONDS = 3600"
_IMPATIENT = {"PGFS_STALL_SECONDS": "1"}
_CONTENT = "select convert_from(pgfs.read('work', '/a'), 'UTF8')"


def _dsn(machine):
    return machine.run("server", "dsn").stdout.strip()


def _waits_for_commit(mount, path):
    crashes.freeze(committer := crashes.helper(mount.pid, "committer"))
    try:
        (mount / "a").write_text("more")
        return errno_of(fsync, mount / path) == errno.EIO
    finally:
        os.kill(committer, signal.SIGCONT)


def test_with_the_private_server_only_an_fsync_of_the_past_directory_waits_for_the_commit(own_machine):
    mount = own_machine.mount(env=_IMPATIENT)
    assert [_waits_for_commit(mount, path) for path in ("a", ".", ".pgfs")] == [False, False, True]


def test_fsync_of_the_past_directory_commits_all_earlier_operations(own_machine):
    mount = own_machine.mount(env=own_machine.patching_daemons(_NO_BATCHES))
    mount.sh("echo there > a; sync .pgfs")
    assert own_machine.psql(_CONTENT) == "there"


def test_with_another_server_any_fsync_commits_all_earlier_operations(machines, own_machine):
    machine = machines(dsn=_dsn(own_machine))
    mount = machine.mount(env=machine.patching_daemons(_NO_BATCHES))
    (mount / "other").touch()
    for synced in ("a", "other", "."):
        (mount / "a").write_text(synced)
        fsync(mount / synced)
        assert own_machine.psql(_CONTENT) == synced


def test_on_a_shared_branch_fsync_waits_for_the_commit(own_machine):
    mount, other = (
        own_machine.mount(env=own_machine.patching_daemons(_NO_BATCHES)),
        own_machine.mount("other", "-w", "work"),
    )
    other.sh("echo first > a")
    mount.sh("echo second > a; sync a")
    assert own_machine.psql(_CONTENT) == "second"


def test_what_was_synced_is_committed_although_the_daemon_freezes(own_machine):
    mount = own_machine.mount(env=own_machine.patching_daemons(_NO_BATCHES))
    mount.sh("touch a; sync .pgfs; echo synced > a; sync a")
    crashes.freeze(mount.pid)
    try:
        wait_until(lambda: own_machine.psql(_CONTENT) == "synced")
    finally:
        os.kill(mount.pid, signal.SIGCONT)


def test_if_the_spool_cannot_be_synced_fsync_waits_for_the_commit(own_machine):
    failing = "import os; os.fdatasync = lambda _: os.close(-1)"
    mount = own_machine.mount(
        env=own_machine.patching_daemons(f"{_NO_BATCHES}; {failing}") | {"PGFS_STALL_SECONDS": "30"}
    )
    for word in ("one", "two"):
        mount.sh(f"echo {word} > a; sync a")
        assert own_machine.psql(_CONTENT) == word
    assert "could not be synced" in mount.log_text()


@pytest.mark.root
@pytest.mark.parametrize("mib", [0, 20])
def test_after_a_power_cut_the_first_command_commits_all_that_was_synced(machines, mib):
    with disks.small_disk(machines.scratch / "disk", 2048) as disk:
        machine = machines(disk / "home")
        try:
            mount = machine.mount()
            crashes.freeze(crashes.helper(mount.pid, "committer"))
            append_lines(mount / "a", range(50))
            (mount / "large").write_bytes(os.urandom(mib << 20))  # so that the spool has several files
            append_lines(mount / "a", range(50, 100))
            fsync(mount / "a")
            append_lines(mount / "a", range(100, 200))
            crashes.cut_power(machine.home, mount.pid)
            disks.cut_power(disk)

            kept = machine.psql(_CONTENT).split()
            assert len(kept) >= 100
            assert kept == lines(range(len(kept))).split()
            mount.mount()
            assert (mount / "large").stat().st_size == mib << 20
            mount.check()
        finally:
            machine.close()
