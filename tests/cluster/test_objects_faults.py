"""Outages of a real S3 server, lost replies, crashes, and gc racing writers."""

import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pgfs.store.content.batch_content import MAX_DEPTH, MAX_SLICES
from tests.support import crashes
from tests.support.buckets import MIB, cat, folder, host, in_rows, mount_with, noise, seaweed, work, write_committed
from tests.support.harness import wait_until
from tests.support.seaweed import CREDENTIALS, KEY, SECRET
from tests.support.trees import commit

__all__ = ["folder", "host", "seaweed", "work"]


def problem(mount):
    return mount.json("status", status=None)["problem"] or ""


def test_in_an_outage_writes_stay_queued_and_reads_fail(machines, server, folder, tmp_path):
    host, old, new = machines(*server, **CREDENTIALS, PGFS_STALL_SECONDS="3"), noise(2 * MIB), noise(3 * MIB, 1)
    work = mount_with(host, folder)
    (tmp_path / "old").write_bytes(old)
    (tmp_path / "small").write_bytes(b"small")
    work.run("import", tmp_path)
    folder.relay.cut_off()
    with pytest.raises(OSError, match="Input/output"):
        (work / "old").read_bytes()
    assert (work / "small").read_bytes() == b"small"
    assert "does not answer" in work.refused("cat", "now", "old")
    wait_until(lambda: "Cannot read from object storage" in work.log_text())

    (work / "new").write_bytes(new)
    with pytest.raises(OSError, match="Input/output"):
        commit(work / "new")
    wait_until(lambda: "Cannot write to object storage" in problem(work))
    assert (work / "new").read_bytes() == new
    folder.relay.heal()
    wait_until(lambda: not problem(work))
    commit(work / "new")
    assert (cat(work, "new"), (work / "old").read_bytes()) == (new, old)
    assert in_rows(work) < MIB + 6
    assert int(host.psql("select count(*) from pgfs_data.pack where state = 'announced'")) <= 2
    work.check()


def test_small_overwrites_of_a_packed_file_commit_while_the_store_is_away(machines, server, folder):
    work = mount_with(machines(*server, **CREDENTIALS, PGFS_STALL_SECONDS="15"), folder)
    write_committed(work / "f", expected := bytearray(noise(2 * MIB)))
    folder.relay.cut_off()
    with open(work / "f", "r+b", buffering=0) as file:
        for batch in range(MAX_DEPTH + 2):  # so that the block is due to be cut afresh
            for offset in range(batch * 2, MIB, MIB * MAX_DEPTH // MAX_SLICES):
                os.pwrite(file.fileno(), b"x", offset)
                expected[offset] = ord("x")
            commit(file.name)
    folder.relay.heal()
    assert cat(work, "f") == expected
    work.check()


def test_a_mount_without_credentials_goes_on_once_it_has_them(work, host, machines, folder):
    work.unmount()
    file = host.scratch / "credentials"
    bare = machines(host.home, host.dsn, AWS_SHARED_CREDENTIALS_FILE=str(file))
    mount, data = bare.mount("bare", "-w", work.workspace), noise(2 * MIB)
    (mount / "f").write_bytes(data)
    wait_until(lambda: "no AWS credentials" in problem(mount))
    file.write_text(f"[default]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n")
    commit(mount / "f")
    assert SECRET not in mount.log_text()
    mount.unmount()
    work.mount()
    assert ((work / "f").read_bytes(), folder.total() > MIB) == (data, True)


def test_turning_it_off_frees_a_queue_that_waits_for_the_store(work, folder):
    folder.relay.cut_off()
    (work / "f").write_bytes(data := noise(2 * MIB))
    wait_until(lambda: "object storage" in problem(work))
    assert "its objects stay" in work.run("objects", "off").stderr
    commit(work / "f")
    assert cat(work, "f") == data
    folder.relay.heal()
    work.run("gc")
    assert work.json("objects", "show")["url"] is None


def test_lost_replies_leave_only_orphans(work, folder):
    folder.relay.loses_replies = True
    (work / "f").write_bytes(data := noise(2 * MIB))
    wait_until(lambda: "object storage" in problem(work))
    assert work.machine.json("-w", work.workspace, "status", status=None)["problem"]
    folder.relay.heal()
    commit(work / "f")
    assert folder.total() + in_rows(work) > 2 * MIB
    assert work.json("gc")["objects"] > 0
    assert (folder.total(), cat(work, "f")) == (2 * MIB, data)


def test_a_crash_after_the_upload_leaves_only_an_orphan(work, folder):
    trap = folder.relay.hold("PUT", is_delivered=True)
    (work / "f").write_bytes(data := noise(2 * MIB))
    assert trap.sprung.wait(30)
    (orphan,) = folder.sizes()
    crashes.kill(*crashes.freeze(work.pid))
    trap.released.set()
    work.mount()
    work.run("gc")
    assert (orphan in folder.sizes(), folder.total(), cat(work, "f")) == (False, 2 * MIB, data)


@pytest.mark.parametrize("is_delivered", [False, True])
def test_a_writer_whose_pack_gc_gave_up_sends_it_again(work, host, machines, folder, is_delivered):
    # gc on the mount's own machine would wait for its queue.
    elsewhere = machines(None, host.dsn or host.run("server", "dsn").stdout.strip(), **CREDENTIALS)
    with ThreadPoolExecutor() as pool:
        trap = folder.relay.hold("PUT", is_delivered)
        writing = pool.submit(write_committed, work / "f", data := noise(2 * MIB))
        assert trap.sprung.wait(30)
        assert elsewhere.json("-w", work.workspace, "gc")["objects"] == is_delivered
        assert not writing.done()
        trap.released.set()
        writing.result()
    assert cat(work, "f") == data
    assert work.json("gc")["notes"] == []
    assert folder.total() == 2 * MIB


def test_writers_and_readers_go_on_under_constant_upkeep(work, host, machines, folder):
    elsewhere = machines(None, host.dsn or host.run("server", "dsn").stdout.strip(), **CREDENTIALS)
    work.run("fork", "other")
    mounts, stop = [work, host.mount("other", "-w", f"{work.workspace}/other")], threading.Event()
    # Few enough that content dies, and is written again while gc is at it.
    parts = [noise(MIB // 2, n) for n in range(12)]

    def write(mount, seed):
        chance = random.Random(seed)
        for _ in range(8):
            write_committed(mount / "f", data := b"".join(chance.sample(parts, 3)))
            assert cat(mount, "f") == data

    def repeat(*commands):
        while not stop.is_set():
            for words in commands:
                elsewhere.run("-w", work.workspace, *words)

    with ThreadPoolExecutor() as pool:
        upkeep = [
            pool.submit(repeat, ["gc", "--keep", "0s"]),
            pool.submit(repeat, ["gc", "--keep", "0s"], ["check"]),
        ]
        try:
            for writing in [pool.submit(write, mount, seed) for seed, mount in enumerate(mounts)]:
                writing.result()
        finally:
            stop.set()
        for each in upkeep:
            each.result()
    assert folder.relay.sizes("DELETE")
    assert work.json("gc", "--keep", "0s")["notes"] == []
    assert work.json("objects", "show")["bytes"] == folder.total()
