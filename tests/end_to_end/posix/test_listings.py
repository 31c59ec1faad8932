"""The kernel caches listings, and shares them between programs."""

import os
from itertools import islice

NAMES = {f"name-{number:04}-{'x' * 40}" for number in range(2000)}


def test_a_listing_that_changes_half_way_is_whole_and_leaves_nothing_stale(mount, workspace):
    for name in NAMES:
        (mount / name).touch()
    workspace.savepoint()
    for is_cached in (False, True):
        if is_cached:
            assert set(os.listdir(mount)) == NAMES
        with os.scandir(mount) as slow, os.scandir(mount) as other:
            seen = [entry.name for entry in islice(slow, 700)]
            removed, added = set(seen[:300]), {f"new-{number}" for number in range(50)}
            for name in removed:
                (mount / name).unlink()
            for name in added:
                (mount / name).touch()
            next(other)
            seen += [entry.name for entry in slow]
        assert sorted(name for name in seen if name not in added) == sorted(NAMES)
        assert sorted(os.listdir(mount)) == sorted(NAMES - removed | added)

        with os.scandir(mount) as slow:
            next(slow)
            workspace.rollback()
            seen = [entry.name for entry in slow]
        assert len(seen) == len(set(seen))
        assert sorted(os.listdir(mount)) == sorted(NAMES)


def test_the_kernel_may_forget_inodes_at_any_time(machine):
    mount = machine.mount(env={"PGFS_CACHE_INODES": "100"})
    mount.sh("for d in $(seq 20); do mkdir $d; for f in $(seq 50); do echo $d > $d/$f; done; done")
    with open(mount / "1/1", "a") as held:
        assert mount.sh("cat */* | wc -l") == "1000\n"
        held.write("more\n")
    assert mount.run("cat", "now", "1/1").stdout == "1\nmore\n"
    assert mount.json("log", "-n", "1")[0]["path"] == "/1/1"
    assert "Traceback" not in mount.log_text()
