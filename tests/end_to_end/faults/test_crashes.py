"""The mount's processes are killed, or the power is cut."""

import errno
import os
import resource
import signal
from pathlib import Path

import pytest
import trio

from pgfs.errors import PgfsError
from pgfs.fuse.notifier import Notifier
from tests.support import crashes
from tests.support.harness import wait_until
from tests.support.outcomes import append_lines, errno_of, lines, logged
from tests.support.trees import commit, snapshot


def test_sigkill_loses_nothing_and_the_next_mount_replays_it_once(mount):
    append_lines(mount / "journal", range(100))
    commit(mount)
    crashes.freeze(crashes.helper(mount.pid, "committer"))
    append_lines(mount / "journal", range(100, 200))
    mount.sh("mkdir d && head -c 20000000 /dev/urandom > d/large && ln d/large hard && mv d moved")
    before = snapshot(mount)
    crashes.end_mount(mount.pid, crashes.helper(mount.pid, "committer"))
    assert errno_of(os.statvfs, mount) in (errno.ENOTCONN, errno.ECONNABORTED)

    mount.mount()
    assert snapshot(mount) == before
    crashes.end_mount(mount.pid, crashes.helper(mount.pid, "committer"))
    mount.mount()
    assert snapshot(mount) == before
    writes = mount.sql(
        "select size from pgfs.operations where workspace = :ws and path = '/journal' and kind = 'write'"
    )
    assert sorted(row["size"] for row in writes) == list(range(8, 1608, 8))


def test_the_committer_of_a_killed_daemon_finishes_the_spool(own_machine):
    mount = own_machine.mount()
    committer = crashes.helper(mount.pid, "committer")
    crashes.freeze(committer)
    append_lines(mount / "journal", range(50))
    crashes.end_mount(mount.pid)
    os.kill(committer, signal.SIGCONT)
    wait_until(lambda: not crashes.spool_files(own_machine.home))
    assert own_machine.psql("select convert_from(pgfs.read('work', '/journal'), 'utf8')") == lines(range(50)).strip()
    assert own_machine.psql("select count(lease_holder) from pgfs_data.branch") == "0"


def test_history_includes_what_a_dead_mount_had_only_spooled(mount):
    crashes.freeze(crashes.helper(mount.pid, "committer"))
    (mount / "a").write_text("acknowledged")
    crashes.end_mount(mount.pid, crashes.helper(mount.pid, "committer"))
    assert mount.machine.run("-w", mount.workspace, "cat", "now", "a").stdout == "acknowledged"


def test_a_killed_committer_is_replaced(mount):
    for first in (0, 50, 100):
        append_lines(mount / "journal", range(first, first + 50))
        crashes.kill(crashes.helper(mount.pid, "committer"))
        commit(mount)
    assert mount.run("cat", "now", "journal").stdout == lines(range(150))
    assert logged(mount, "write") == 150


def test_the_mount_outlasts_a_committer_that_cannot_be_started(mount):
    append_lines(mount / "journal", range(50))
    log = Path(mount.json("status")["mounts"][0]["log"])
    committer, limits = crashes.helper(mount.pid, "committer"), resource.prlimit(mount.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(mount.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        crashes.kill(committer)
        wait_until(lambda: "cannot be started: Too many open files" in log.read_text())
    finally:
        resource.prlimit(mount.pid, resource.RLIMIT_NOFILE, limits)
    append_lines(mount / "journal", range(50, 100))
    commit(mount)
    assert mount.run("cat", "now", "journal").stdout == lines(range(100))


def test_a_notifier_that_cannot_be_started_is_an_error_for_its_caller_and_leaves_no_descriptor(monkeypatch):
    async def attempt():
        with open(os.devnull) as no_mount:
            before = os.listdir("/proc/self/fd")
            with pytest.raises(PgfsError, match="could not be told"):
                await Notifier(no_mount.fileno, no_mount.fileno()).invalidate(inodes=[1])
            assert os.listdir("/proc/self/fd") == before

    monkeypatch.setattr("sys.executable", "/nowhere/python")
    trio.run(attempt)


@pytest.mark.parametrize("spool", ["deleted", "torn", "zeroed", "unlabelled"])
def test_a_damaged_spool_leaves_all_that_was_committed_and_a_prefix_of_the_rest(own_machine, spool):
    mount = own_machine.mount()
    append_lines(mount / "journal", range(100))
    commit(mount / "journal")
    crashes.freeze(crashes.helper(mount.pid, "committer"))
    append_lines(mount / "journal", range(100, 200))
    crashes.cut_power(own_machine.home, mount.pid)
    (file,) = crashes.spool_files(own_machine.home)
    content = file.read_bytes()
    middle = content.index(lines([150]).encode())
    if spool == "deleted":
        file.unlink()
    elif spool == "torn":
        file.write_bytes(content[:middle])
    elif spool == "zeroed":
        file.write_bytes(content[:middle] + bytes(512) + content[middle + 512 :])
    else:
        file.with_name("label.json").write_bytes(b"")

    mount.mount()
    kept = 150 if spool in ("torn", "zeroed") else 100
    assert (mount / "journal").read_text() == lines(range(kept))
    append_lines(mount / "journal", [999])
    assert mount.run("cat", "now", "journal").stdout == lines([*range(kept), 999])
    mount.check()
