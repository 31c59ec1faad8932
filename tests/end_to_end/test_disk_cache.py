"""A second machine reads through a network that counts the bytes, and keeps what it has read."""

import contextlib
import os
import random
import shutil
import stat

import pytest

from tests.support.harness import wait_until
from tests.support.proxy import Proxy
from tests.support.trees import commit

KIB, MIB = 1 << 10, 1 << 20
NO_CONTENT = 24 * KIB
"""Listings, slices and the descriptions of statements take less, and any file here takes more."""


def content(seed, size):
    return random.Random(seed).randbytes(size)


def cached(machine):
    found = {}
    for path in machine.home.glob("cache/*/*/*"):
        with contextlib.suppress(FileNotFoundError):
            found[path] = path.read_bytes()
    return found


def is_cached(machine, data):
    return any(data in entry for entry in cached(machine).values())


def counts(mount):
    (found,) = (each for each in mount.machine.json("metrics") if each["path"] == str(mount.path))
    return found["measurements"]["disk_cache"]


@pytest.fixture
def network(own_machine):
    own_machine.run("server", "start")
    with Proxy(own_machine.home) as proxy:
        yield proxy


@pytest.fixture
def origin(own_machine, network):
    return own_machine.mount("origin", "-w", "work")


@pytest.fixture
def remote(machines, network):
    machine = machines(dsn=network.dsn)
    yield machine
    machine.unmount_all()  # while there is a network, or each mount would wait for it


@pytest.fixture
def cost_of_reading(network):
    def read(mount, files):
        before = network.replied_bytes
        assert {name: (mount / name).read_bytes() for name in files} == files
        return network.replied_bytes - before

    return read


def test_a_new_machine_fetches_what_it_reads_and_only_once(origin, remote, network, cost_of_reading):
    for directory in range(20):
        (origin / f"{directory}").mkdir()
        for name in range(50):
            (origin / f"{directory}/{name}").write_bytes(content(f"{directory}/{name}", 4 * KIB))
    (origin / "unread").write_bytes(content(0, 16 * MIB))
    files = {"large": content(1, 3 * MIB), "patched": content(2, 200 * KIB)}
    for name, data in files.items():
        (origin / name).write_bytes(data)
    commit(origin)
    with (origin / "patched").open("r+b") as file:
        file.write(content(3, 100 * KIB))
    files["patched"] = content(3, 100 * KIB) + files["patched"][100 * KIB :]
    origin.run("savepoint", "first")
    origin.unmount()
    assert not (origin.machine.home / "cache").exists()  # its server has the same disk

    mount = remote.mount("remote", "-w", "work")
    assert cost_of_reading(mount, files) > 3 * MIB
    assert network.replied_bytes < 3 * MIB + 600 * KIB
    assert counts(mount)["hits"] == 0 < counts(mount)["misses"]
    mount.remount()
    assert cost_of_reading(mount, files) < NO_CONTENT
    assert (counts(mount)["misses"], counts(mount)["fetched_bytes"]) == (0, 0)
    assert counts(mount)["hit_bytes"] > 3 * MIB
    cost_of_reading(mount, {f".pgfs/at/first/{name}": data for name, data in files.items()})
    assert counts(mount)["fetched_bytes"] == 0

    mount.run("fork", "side")
    side = remote.mount("side", "-w", "work/side")
    assert cost_of_reading(side, files) < NO_CONTENT
    with (side / "large").open("r+b") as file:
        file.write(content(4, 100 * KIB))
    changed = {"large": content(4, 100 * KIB) + files["large"][100 * KIB :]}
    side.remount()
    assert 100 * KIB < cost_of_reading(side, changed) < 100 * KIB + NO_CONTENT
    assert stat.S_IMODE((remote.home / "cache").stat().st_mode) == 0o700


def test_a_cache_that_fails_is_only_a_miss_and_hides_no_damage(origin, remote, own_machine, cost_of_reading):
    files = {name: content(name, 100 * KIB) for name in "abcde"}
    for name, data in files.items():
        (origin / name).write_bytes(data)
    origin.unmount()
    mount = remote.mount("remote", "-w", "work")
    cost_of_reading(mount, files)
    mount.unmount()
    (flipped, data), (torn, _), (emptied, _), (swapped, _), (_, other) = cached(remote).items()
    flipped.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.truncate(torn, 50 * KIB)
    os.truncate(emptied, 0)
    swapped.write_bytes(other)
    (remote.home / "cache/lock").write_text("nonsense")
    mount.mount()
    cost_of_reading(mount, files)
    assert counts(mount)["failures"] == 3
    mount.remount()
    assert cost_of_reading(mount, files) < NO_CONTENT

    own_machine.psql("update pgfs_data.chunk set data = 'x' || data")
    assert "amaged" in "".join(map(str, remote.json("-w", "work", "check", status=1).values()))
    assert "damaged" in remote.run("-w", "work", "backup", remote.scratch / "backup", status=1).stderr
    own_machine.psql("update pgfs_data.chunk set data = substring(data from 2)")

    complaints = mount.log_text().count("the disk cache failed")
    mount.unmount()
    shutil.rmtree(remote.home / "cache")
    (remote.home / "cache").write_text("in the way")
    mount.mount()
    assert cost_of_reading(mount, files) > 500 * KIB
    assert mount.log_text().count("the disk cache failed") == complaints + 1


def test_a_purge_or_a_deletion_anywhere_drops_the_cache(origin, remote, machines, network, own_machine):
    first, second = b"the-first-secret", b"the-second-secret"
    (origin / "secrets").write_bytes(first + b" " + second)
    (origin / "other").write_text("other")
    origin.unmount()
    past = remote.mount("past", "-w", "work", "--at", "now")
    idle = machines(dsn=network.dsn)
    mount = idle.mount("idle", "-w", "work")
    for each in (past, mount):
        assert first in (each / "secrets").read_bytes()
        wait_until(lambda: is_cached(each.machine, first))  # noqa: B023
    mount.unmount()

    remote.run("-w", "work", "purge", "--matching", "-", "--yes", input=first.decode())
    assert not cached(remote)
    assert (past / "secrets").read_bytes() == b"*" * len(first) + b" " + second
    wait_until(lambda: is_cached(remote, second))
    assert is_cached(idle, first)
    idle.run("-w", "work", "ls", "now")
    assert not cached(idle)

    mount.mount()
    assert second in (mount / "secrets").read_bytes()
    mount.unmount()
    past.unmount()
    assert is_cached(idle, second)
    remote.run("delete", "workspace", "work", "--yes")
    assert not cached(remote)
    idle.refused("mount", mount.path)
    assert not cached(idle)


def test_a_mount_that_nobody_told_of_a_purge_drops_the_cache_with_its_next_read(origin, remote, own_machine):
    (origin / "secret").write_text("the-secret")
    (origin / "other").write_bytes(content(0, 2 * MIB))
    origin.run("savepoint")
    past = remote.mount("past", "-w", "work", "--at", "now")
    assert (past / "secret").read_text() == "the-secret"
    wait_until(lambda: is_cached(remote, b"the-secret"))
    origin.run("purge", "secret", "--yes")
    assert (past / "other").read_bytes() == content(0, 2 * MIB)
    assert not is_cached(remote, b"the-secret")
    wait_until(lambda: is_cached(remote, content(0, 2 * MIB)[-100:]))


def test_an_encrypted_workspace_is_cached_as_ciphertext(remote, cost_of_reading):
    remote.run("key", "create", key := remote.scratch / "key")
    mount = remote.mount("remote", "-w", "work", "--encrypt", "--key-file", key)
    files = {"a": content(0, 100 * KIB)}
    (mount / "a").write_bytes(files["a"])
    mount.unmount()
    mount = remote.mount("remote")
    assert cost_of_reading(mount, files) > 100 * KIB
    mount.remount()
    assert cost_of_reading(mount, files) < NO_CONTENT
    assert not any(is_cached(remote, files["a"][start : start + 16]) for start in range(0, 100 * KIB, KIB))
    mount.unmount()
    ((path, entry),) = cached(remote).items()
    path.write_bytes(entry[:-1] + bytes([entry[-1] ^ 1]))
    mount.mount()
    cost_of_reading(mount, files)
    assert counts(mount)["failures"] == 1


def test_mounts_that_read_at_once_stay_within_the_bound(origin, machines, network):
    for name in "abc":
        (origin / name).write_bytes(content(name, 12 * MIB))
        origin.run("fork", name)
    remote = machines(dsn=network.dsn, PGFS_DISK_CACHE_MIB="8")
    mounts = [remote.mount(name, "-w", f"work/{name}") for name in "abc"]
    mounts[0].sh("cmp a ../origin/a & a=$!; cmp ../b/b ../origin/b & b=$!; cmp ../c/c ../origin/c; wait $a; wait $b")
    for mount in mounts:
        mount.unmount()
    assert 0 < sum(map(len, cached(remote).values())) <= 8 * MIB

    off = machines(dsn=network.dsn, PGFS_DISK_CACHE_MIB="0")
    mount = off.mount("off", "-w", "work/a")
    assert (mount / "a").read_bytes() == content("a", 12 * MIB)
    assert counts(mount) is None
    assert not (off.home / "cache").exists()
    assert "not a whole number" in off.refused("mount", off.scratch / "x", env={"PGFS_DISK_CACHE_MIB": "-1"}, status=2)
    mount.unmount()
