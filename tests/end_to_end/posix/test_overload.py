"""More data, inodes or callers than the daemon has room for."""

import os
import random
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

from pgfs.config import MIB
from tests.support.calls import opened
from tests.support.harness import wait_until
from tests.support.trees import fsync, snapshot


def test_files_and_trees_may_be_larger_than_every_cache_and_are_whole_after_a_prompt_unmount(machine):
    limits = {"PGFS_CACHE_MIB": "1", "PGFS_CACHE_INODES": "1", "PGFS_QUEUE_MIB": "1"}
    mount, model = machine.mount("small", env=limits), machine.scratch / "model"
    model.mkdir()
    content = random.Random(1).randbytes(48 * MIB + 1)
    for root in (model, mount.path):
        with opened(root / "unlinked") as unlinked:
            os.write(unlinked, b"still here")
            os.unlink(root / "unlinked")
            for number in range(600):
                directory = root / str(number % 2 or number % 40)
                directory.mkdir(exist_ok=True)
                (directory / str(number)).write_text(str(number))
            (root / "first").write_bytes(content)
            fsync(root / ".pgfs" if root.is_mount() else root)
            for number in range(1, 600, 6):
                os.rename(root / "1" / str(number), root / str((number - 1) % 40) / f"moved-{number}")
            os.posix_fadvise(unlinked, 0, 0, os.POSIX_FADV_DONTNEED)
            assert (os.pread(unlinked, 100, 0), os.fstat(unlinked).st_nlink) == (b"still here", 0)
        with opened(root / "first") as first:
            os.posix_fadvise(first, 0, 0, os.POSIX_FADV_DONTNEED)
        (root / "last").write_bytes((root / "first").read_bytes()[3:])
    mount.remount()
    assert snapshot(mount, exact=False) == snapshot(model, exact=False)
    mount.check()


def test_a_writer_that_waits_for_room_goes_on_when_a_slow_read_ends(own_machine):
    """While a read runs, the cache must keep all that is written after its start."""
    mount = own_machine.mount("small", env={"PGFS_CACHE_MIB": "1", "PGFS_STALL_SECONDS": "30"})
    (mount / "unread").mkdir()
    mount.remount()
    content = random.Random(2).randbytes(24 * MIB)
    committed = "select count(*) from pgfs_data.block_version"
    psql = ["psql", "-XAtq", own_machine.run("server", "dsn").stdout.strip()]

    def number_from(query):
        return int(own_machine.execute([*psql, "-c", query]).stdout)

    with ThreadPoolExecutor(2) as pool, open(mount / "large", "wb") as file:
        with subprocess.Popen(psql, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as blocker:
            print("begin; lock pgfs_data.checkpoint; select 'locked';", file=blocker.stdin, flush=True)
            assert blocker.stdout.readline() == "locked\n"
            listing = pool.submit(os.listdir, mount / "unread")
            wait_until(lambda: number_from("select count(*) from pg_locks where not granted"))
            writing = pool.submit(file.write, content)
            wait_until(lambda: number_from(committed) >= 16)
            wait_until(lambda: mount.json("status")["mounts"][0]["backlog"]["operations"] == 0)
            assert not writing.done()
        assert (listing.result(), writing.result()) == ([], len(content))
    assert "has not answered" not in mount.log_text()


def test_a_thousand_threads_may_start_writing_at_once(mount):
    paths = [mount / str(number) for number in range(1000)]
    for path in paths:
        os.mknod(path)
        path.stat()
    with ThreadPoolExecutor(len(paths)) as pool:
        os.kill(mount.pid, signal.SIGSTOP)
        try:
            calls = [pool.submit(os.truncate, path, 1) for path in paths]
            wait_until(lambda: all(call.running() for call in calls))
        finally:
            os.kill(mount.pid, signal.SIGCONT)
    assert [call.exception() for call in calls if call.exception()] == []
    logged = (
        "select count(*) calls, count(actor) known from pgfs.operations where workspace = :ws and kind = 'truncate'"
    )
    assert mount.sql(logged) == [{"calls": len(paths), "known": len(paths)}]
