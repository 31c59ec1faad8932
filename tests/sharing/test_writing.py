"""Several mounts write one branch."""

import errno
import mmap
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.harness import wait_until
from tests.support.outcomes import errno_of


def _on_both(fleet, work, threads=2):
    with ThreadPoolExecutor(2 * threads) as pool:
        return list(pool.map(work, [fleet.a, fleet.b] * threads, range(2 * threads)))


def test_each_sees_what_the_other_changes_even_where_it_had_cached_something_else(fleet):
    fleet.a.sh("mkdir d; echo one > d/f; echo gone > g")
    fleet.await_contents({"d": None, "d/f": b"one\n", "g": b"gone\n"})
    assert not (fleet.a / "new").exists()
    fleet.b.sh("echo two > d/f; mv d e; rm g; echo new > new; chmod 600 new")
    fleet.await_contents({"e": None, "e/f": b"two\n", "new": b"new\n"})
    wait_until(lambda: (fleet.a / "new").stat().st_mode & 0o777 == 0o600)
    assert (fleet.a / "e/f").stat().st_ino == (fleet.follower / "e/f").stat().st_ino


def test_mv_claims_each_task_for_one_mount(fleet):
    tasks = [str(number) for number in range(150)]
    fleet.a.sh("mkdir todo doing; cd todo; touch {0..149}")
    wait_until(lambda: (fleet.b / "todo/149").exists())

    def claim(mount, worker):
        order = random.Random(worker).sample(tasks, len(tasks))
        results = {task: errno_of(os.rename, mount / "todo" / task, mount / f"doing/{task}.{worker}") for task in order}
        assert set(results.values()) <= {0, errno.ENOENT}
        return [f"{task}.{worker}" for task, result in results.items() if not result]

    claims = [claim for claims in _on_both(fleet, claim) for claim in claims]
    assert sorted(claim.split(".")[0] for claim in claims) == sorted(tasks)
    fleet.await_contents({"todo": None, "doing": None} | {f"doing/{claim}": b"" for claim in claims})


def test_an_exclusive_create_has_one_winner_and_a_plain_one_never_fails(fleet):
    for turn in range(6):

        def race(mount, worker, turn=turn):
            os.makedirs(mount / f"{turn}/deep", exist_ok=True)
            with open(mount / f"{turn}/plain", "a") as file:
                file.write("x")
            return errno_of(lambda: os.close(os.open(mount / f"{turn}/lock", os.O_CREAT | os.O_EXCL)))

        assert sorted(_on_both(fleet, race)) == [0, *[errno.EEXIST] * 3]
        wait_until(lambda: (fleet.follower / f"{turn}/lock").exists())  # noqa: B023
        wait_until(lambda: (fleet.follower / f"{turn}/plain").read_text() == "xxxx")  # noqa: B023


@pytest.mark.parametrize("save", ["in place", "by renaming", "under a new name"])
def test_whoever_gets_a_lock_reads_what_its_last_owner_wrote(fleet, save):
    """A notice waits for its directory, which a mkdir has locked while it waits for the lease."""
    names = [f"count{turn}" if save == "under a new name" else "count" for turn in range(5)]
    (fleet.a / names[0]).write_text("0")
    fleet.await_contents({names[0]: b"0"})
    for turn in range(4):
        mount, other = (fleet.a, fleet.b) if turn % 2 else (fleet.b, fleet.a)
        (mount / f"lock{turn}").mkdir()
        assert (mount / names[turn]).read_text() == str(turn)
        assert (other / names[turn + 1]).exists() == (save != "under a new name")
        for number in range(30):  # their notices keep the kernel behind the program
            (mount / f"{turn}.{number}").touch()
        (mount / ("draft" if save == "by renaming" else names[turn + 1])).write_text(str(turn + 1))
        if save == "by renaming":
            (mount / "draft").rename(mount / names[turn + 1])


@pytest.mark.parametrize("mode", ["ab", "a+b"])
def test_appends_in_turn_keep_every_line_in_order(fleet, mode):
    """Lines of a page start where a writeback could, and the kernel of the other mount has not heard of them."""
    lines = [bytes([65 + number]) * (mmap.PAGESIZE - 1) + b"\n" for number in range(4)] + [b"short\n"] * 4
    (fleet.a / "log").touch()
    wait_until((fleet.b / "log").exists)
    with open(fleet.a / "log", mode, buffering=0) as kept_open:
        for number, line in enumerate(lines):
            if number % 2:
                kept_open.write(line)
            else:
                with open(fleet.b / "log", mode, buffering=0) as file:
                    file.write(line)
    fleet.await_contents({"log": b"".join(lines)})


def test_appends_at_once_never_overwrite_or_split_each_other(fleet):
    def line(worker, number):
        return f"{worker} {number} {'x' * (number * 997 % 9000)}\n".encode()

    def append(mount, worker):
        with open(mount / "log", "ab", buffering=0) as file:
            for number in range(400):
                file.write(line(worker, number))
            os.fsync(file.fileno())

    _on_both(fleet, append)
    stored = fleet.run("cat", "now", "log", text=False).stdout
    for worker in range(4):
        own = [each for each in stored.splitlines(keepends=True) if each.startswith(b"%d " % worker)]
        assert own == [line(worker, number) for number in range(400)]
    assert stored.count(b"\n") == 1600
    fleet.await_contents({"log": stored})


@pytest.mark.parametrize(("change", "left"), [("rm f", {}), ("mv f f.bak", {"f.bak": b"old\n"})])
def test_a_name_that_one_mount_has_just_freed_is_a_new_file_for_the_other(fleet, change, left):
    fleet.a.sh("echo old > f")
    fleet.await_contents({"f": b"old\n"})
    fleet.a.sh(change)
    with open(fleet.b / "f", "a"):
        pass
    fleet.await_contents({"f": b""} | left)


def test_overwrites_of_one_block_in_turn_all_last(fleet):
    expected = bytearray(100)
    (fleet.a / "f").write_bytes(expected)
    wait_until((fleet.b / "f").exists)
    for offset in range(20):
        with open((fleet.a, fleet.b)[offset % 2] / "f", "r+b") as file:
            expected[offset] = offset + 1
            os.pwrite(file.fileno(), bytes([offset + 1]), offset)
            os.fsync(file.fileno())
    assert fleet.run("cat", "now", "f", text=False).stdout == expected


def test_a_file_that_is_open_stays_readable_when_another_mount_deletes_it_and_runs_gc(fleet):
    contents_of = {"b": os.urandom(200_000), "follower": os.urandom(200_000)}
    for name, content in contents_of.items():
        (fleet.a / name).write_bytes(content)
    fleet.a.sh("touch last")
    wait_until(lambda: (fleet.b / "last").exists() and (fleet.follower / "last").exists())
    with open(fleet.b / "b", "rb") as one, open(fleet.follower / "follower", "rb") as other:
        fleet.empty()
        fleet.a.run("gc", "--keep", "0s")
        assert {"b": one.read(), "follower": other.read()} == contents_of
        assert os.fstat(one.fileno()).st_nlink == 0


def test_a_savepoint_from_anywhere_has_what_the_holder_had_only_mapped(fleet):
    (fleet.a / "f").write_bytes(b"0")
    with open(fleet.a / "f", "r+b") as file, mmap.mmap(file.fileno(), 1) as mapping:
        for name, run in (("1", fleet.b.run), ("2", fleet.run)):
            (fleet.a / name).touch()
            mapping[:] = name.encode()
            run("savepoint", f"mapped-{name}")
            assert fleet.run("cat", f"mapped-{name}", "f").stdout == name


def test_a_rollback_or_an_edit_from_anywhere_reaches_every_mount(fleet):
    fleet.a.sh("mkdir d; echo good > d/f")
    fleet.a.run("savepoint", "good")
    for undo in (
        lambda: fleet.b.run("rollback"),
        lambda: fleet.run("rollback"),
        lambda: fleet.run("restore", "good", "."),
    ):
        fleet.a.sh("echo bad >> d/f; mv d e; touch junk")
        fleet.await_contents({"e": None, "e/f": b"good\nbad\n", "junk": b""})
        undo()
        fleet.await_contents({"d": None, "d/f": b"good\n"})


def test_an_append_after_a_rollback_elsewhere_goes_to_the_restored_file(fleet):
    with open(fleet.a / "log", "ab", buffering=0) as log:
        log.write(b"kept\n")
        fleet.b.run("savepoint")
        log.write(b"undone\n")
        fleet.b.run("rollback")
        log.write(b"after\n")
    fleet.await_contents({"log": b"kept\nafter\n"})


def test_a_read_only_mount_changes_nothing_and_status_shows_who_is_there(fleet):
    fleet.a.sh("echo one > f")
    wait_until((fleet.follower / "f").exists)
    assert errno_of((fleet.follower / "f").write_text, "two") == errno.EROFS
    assert "is read-only" in fleet.follower.refused("savepoint")
    assert "needs a workspace" in fleet.unmounted.refused("mount", fleet.a.path.with_name("x"), "--read-only", status=2)
    assert "no workspace" in fleet.unmounted.refused("mount", fleet.a.path.with_name("x"), "--read-only", "-w", "none")
    status = fleet.follower.json("status")
    assert [mount["read_only"] for mount in status["mounts"]] == [True]
    assert [(f"{fleet.a.path} on" in m["place"], m["holds_lease"]) for m in status["elsewhere"]] == [
        (True, True), (False, False),
    ]  # fmt: skip
    assert "is being written by" in fleet.unmounted.refused("delete", "workspace", fleet.name, "--yes")


def test_a_purge_elsewhere_is_forgotten_by_every_mount(fleet):
    fleet.a.sh("echo key=hunter2hunter2hunter2 > env")
    fleet.await_contents({"env": b"key=hunter2hunter2hunter2\n"})
    fleet.run("purge", "--matching", "-", "--yes", input="hunter2hunter2hunter2")
    masked = fleet.run("cat", "now", "env", text=False).stdout
    assert b"hunter2" not in masked
    fleet.await_contents({"env": masked})
    for mount in (fleet.a, fleet.b, fleet.follower):
        assert not [
            file for file in mount.machine.home.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()
        ]


def test_on_one_machine_every_mount_shows_a_rollback_when_it_returns(mount):
    twin = mount.machine.mount("twin", "-w", mount.workspace)
    mount.sh("echo good > f")
    twin.run("savepoint")
    for one, other in ((mount, twin), (twin, mount)):
        other.sh("echo bad > f")
        assert one.run("cat", "now", "f").stdout == "bad\n"
        one.run("rollback")
        assert (other / "f").read_text() == "good\n"
