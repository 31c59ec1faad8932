"""The past as programs see it, under .pgfs."""

import errno
import mmap
import os
import random
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import pytest

from pgfs.errors import UsageError
from pgfs.vfs.inode_numbers import FIRST_PAST
from pgfs.vfs.past.trees import MAX_NAMED
from tests.support.calls import IS_ROOT, fails_with, opened, unprivileged
from tests.support.handles import Workspace
from tests.support.harness import wait_until
from tests.support.proxy import Proxy
from tests.support.trees import snapshot, timestamp


@contextmanager
def repeating(*actions):
    stop = threading.Event()

    def repeat(action):
        while not stop.is_set():
            action()

    with ThreadPoolExecutor(len(actions)) as pool:
        running = [pool.submit(repeat, action) for action in actions]
        try:
            yield
        finally:
            stop.set()
        for future in running:
            future.result()


def without(tree, *keys):
    return {path: {key: value for key, value in entry.items() if key not in keys} for path, entry in tree.items()}


def test_a_savepoint_is_the_tree_as_it_was_to_every_program(machine, api):
    """With caches so small that all is read more than once."""
    small = {"PGFS_CACHE_MIB": "1", "PGFS_CACHE_INODES": "1"}
    mount = machine.mount("work", "-w", f"past-{time.time_ns()}", env=small)
    large = random.Random(1).randbytes(9_876_543)
    (mount / "large").write_bytes(large)
    mount.sh(r"""
        mkdir -p src/deep/er src/.pgfs many; echo one > src/a; ln src/a src/deep/link; ln -s ../a src/deep/symlink
        mkfifo fifo; touch empty $'latin\xe9' many/{1..40}
        truncate -s 3M hole; echo end >> hole; truncate -s 1M zeros
        cp /bin/echo program; chmod 2750 src/deep; touch -d '2001-02-03 04:05:06.123456789' src/a
    """)
    os.setxattr(mount / "src/a", "user.colour", b"red")
    before = snapshot(mount)
    with Workspace.open(mount) as workspace:
        workspace.savepoint("before")
    mount.sh("echo two > src/a; rm -r many program src/deep; truncate -s 5 large; chmod 700 src")

    trees = [snapshot(mount / f".pgfs/{name}/before") for name in ("savepoints", "at")]
    assert without(trees[0], "inode") == without(trees[1], "inode") == without(before, "inode")
    numbers = [{entry["inode"] for entry in tree.values()} for tree in (before, *trees)]
    assert len(set.union(*numbers)) == 3 * len(numbers[0])
    assert max(set.union(*numbers)) < 2**53

    past = mount / ".pgfs/savepoints/before"
    with opened(past / "large", os.O_RDONLY) as file, mmap.mmap(file, 0, prot=mmap.PROT_READ) as mapped:
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
        assert mapped[7_000_000:9_000_000] == large[7_000_000:9_000_000]
        os.fsync(file)
    assert mount.sh(".pgfs/at/before/program hello") == "hello\n"
    assert mount.sh("diff -rq .pgfs/at/before/src src || true").splitlines() == [
        "Files .pgfs/at/before/src/a and src/a differ",
        "Only in .pgfs/at/before/src: deep",
    ]
    mount.sh("cp -a .pgfs/at/before ../copied; mkdir ../untarred")
    mount.sh("tar -C .pgfs/at/before --xattrs --posix -c . | tar -C ../untarred --xattrs -xp")
    copied, untarred = (snapshot(machine.scratch / copy, exact=False) for copy in ("copied", "untarred"))
    assert copied == untarred == without(before, "inode", "blocks", "atime", "mtime", "ctime")

    assert mount.sh("find . -name .pgfs") == "./src/.pgfs\n"
    assert ".pgfs" not in mount.sh("git init -q --template=; git status --porcelain --ignored -uall")
    assert sorted(os.listdir(mount / ".pgfs")) == [
        "README",
        "at",
        "history",
        "revert",
        "rollback",
        "savepoints",
        "steps",
    ]
    assert os.listdir(mount / ".pgfs/at") == []
    assert "Traceback" not in mount.log_text()


def test_nothing_in_it_can_be_changed(mount, workspace):
    mount.sh("mkdir d live; echo kept > f; cd live; touch $(seq -f %0250g 100)")  # listed in several replies
    os.setxattr(mount / "f", "user.x", b"1")
    workspace.savepoint("s")
    top, past, before = mount / ".pgfs", mount / ".pgfs/at/s", snapshot(mount)
    calls = [(os.open, past / "f", flags) for flags in (os.O_WRONLY, os.O_RDWR, os.O_RDONLY | os.O_TRUNC)]
    calls += [(os.truncate, past / "f", 0), (os.unlink, past / "f"), (os.removexattr, past / "f", "user.x")]
    calls += [(os.link, past / "f", mount / "new"), (os.rename, mount / "f", past / "f")]
    calls += [(os.rename, past / "f", past / "g"), (os.rename, mount / "live", top)]
    for directory in (top, top / "at", top / "savepoints", top / "history/f", top / "steps", past, past / "d"):
        new = directory / "new"
        calls += [
            (os.mkdir, new, 0o755),
            (os.mkfifo, new),
            (os.symlink, "f", new),
            (os.open, new, os.O_CREAT | os.O_WRONLY),
        ]
        calls += [(os.link, mount / "f", new), (os.rename, mount / "f", new), (os.rmdir, directory)]
    for path in (top, top / "at", past, past / "d", past / "f"):
        calls += [(os.chmod, path, 0o777), (os.chown, path, os.getuid(), -1), (os.utime, path)]
        calls += [(os.setxattr, path, "user.y", b""), (os.rename, path, mount / "new")]
    for call, *arguments in calls:
        with fails_with(errno.EROFS):
            call(*arguments)
    for create in (os.mkdir, os.mkfifo, lambda path: os.symlink("f", path), lambda path: os.link(mount / "f", path)):
        with fails_with(errno.EEXIST):
            create(top)
    with pytest.raises(UsageError, match="only shows the past"):
        workspace.path(past / "f")
    assert snapshot(mount) == before
    assert without(snapshot(past), "inode") == without(before, "inode")


def test_every_form_of_ref_works_and_none_goes_stale(mount, workspace, machine):
    def at(ref, top=mount):
        return (top / ".pgfs/at" / ref / "f").read_text()

    (mount / "f").write_text("first")
    moment, clock = timestamp(), datetime.now(UTC)
    assert at(moment) == "first"
    assert not (mount / ".pgfs/at/one").exists()
    version = workspace.savepoint("one").version
    workspace.fork("try-2", mount=machine.scratch / "fork")
    for text in map(str, range(10)):
        (mount / "f").write_text(text)
        assert at(["now", "main", "main@now", "0s ago", timestamp()][int(text) % 5]) == text
        (machine.scratch / "fork/f").write_text(f"fork {text}")
        assert at(["try-2", "try-2@0s ago"][int(text) % 2]) == f"fork {text}"
    local = clock.astimezone()
    times = [moment, clock.isoformat(), f"{local:%F %T.%f}", f"{local:%T.%f}", f"try-2{moment}"]
    assert {at(ref) for ref in ["one", "try-2@one", f"v{version}", version, *times]} == {"first"}
    wait_until(lambda: (mount / ".pgfs/at/0.2s ago/f").exists() and at("0.2s ago") == "9")

    for bad in (
        "nothing",
        "v1",
        "v" + "9" * 30,
        "2999-01-01",
        "1999-01-01",
        "25:61",
        "no@one",
        "'",
        "\udcff",
        "x" * 999,
    ):
        for directory in ("at", "savepoints"):
            with fails_with(errno.ENOENT):
                os.stat(mount / ".pgfs" / directory / bad)
    assert not (mount / ".pgfs/savepoints/now").exists()

    old = machine.mount("old", "-w", mount.workspace, "--at", "one")
    (mount / "f").write_text("last")
    assert (at("now", old), at("one", old), os.listdir(old)) == ("last", "first", ["f"])

    saved = mount / ".pgfs/savepoints"
    names = [workspace.savepoint(f"é {number}").name for number in range(60)]
    assert os.listdir(saved) == os.listdir(old / ".pgfs/savepoints") == ["one", *names]
    assert (saved / "é 7/f").read_text() == at("é 7") == "last"
    workspace.delete_savepoint("é 7")
    assert not (saved / "é 7").exists()
    assert not (mount / ".pgfs/at/é 7").exists()
    assert "é 7" not in os.listdir(saved)
    (mount / "f").write_text("again")
    workspace.savepoint("é 7")
    assert (saved / "é 7/f").read_text() == at("é 7") == "again"


def test_a_tree_stays_the_same_once_entered_or_being_copied(mount):
    mount.sh("mkdir d; for n in {1..60}; do echo old > d/$n; done; ln d/1 link")
    before = snapshot(mount, exact=False)
    with subprocess.Popen(["cat"], cwd=mount / ".pgfs/at/now/d", stdin=subprocess.PIPE) as inside:
        cwd = Path(f"/proc/{inside.pid}/cwd")
        with repeating(lambda: os.stat(mount / ".pgfs/at/now/d/1")):
            mount.sh("cp -a .pgfs/at/now copy")
        assert snapshot(mount / "copy", exact=False) == before
        mount.sh("echo new > d/2; rm d/3")
        assert (mount / ".pgfs/at/now/d/2").read_text() == "new\n"
        assert snapshot(f"{cwd}/../", exact=False) == before
        named = wait_until(lambda: "@" in (path := os.readlink(cwd)) and path)
        assert snapshot(Path(named).parent, exact=False) == before


def test_rollbacks_and_readers_of_the_past_leave_each_other_alone(mount, workspace):
    for name in "ab":
        mount.sh(f"rm -rf d; mkdir d; for n in {{1..10}}; do echo {name} > d/$n; done")
        workspace.savepoint(name)

    def contents(path):
        with opened(mount / path / "d", os.O_RDONLY) as entered:
            return {file.read_text() for file in Path(f"/proc/self/fd/{entered}").iterdir()}

    def read():
        assert contents(".pgfs/savepoints/a") == {"a\n"}
        assert contents(".pgfs/at/now") in ({"a\n"}, {"b\n"})

    with repeating(read, read):
        for name in "ab" * 4:
            workspace.rollback(name)
            assert contents(".") == contents(".pgfs/at/now") == {f"{name}\n"}


def test_permissions_hold_as_they_were(machine):
    mount = machine.mount("work", "-w", f"past-{time.time_ns()}", *["--allow-other"] * IS_ROOT)
    mount.sh("mkdir closed; echo text | tee open secret closed/f; chmod 0 secret closed; chmod 644 open")
    past = mount / ".pgfs/at" / timestamp()
    mount.sh("chmod 755 secret closed; chmod 0 open")
    with unprivileged():
        assert (past / "open").read_text() == "text\n"
        for path in ("secret", "closed/f"):
            with fails_with(errno.EACCES):
                (past / path).read_text()


def test_the_kernel_is_made_to_drop_old_trees(mount, workspace):
    """A tree that is still held would come back with its inode numbers."""
    (mount / "f").write_text("kept")
    version, moment = workspace.savepoint().version, timestamp()[:-3]
    paths = [mount / f".pgfs/at/{moment}{number:04}/f" for number in range(MAX_NAMED + 10)]  # one time, many names

    def is_held(number):
        return os.stat(mount / f".pgfs/at/v{version}@{number // FIRST_PAST}/f").st_ino == number

    with paths[0].open() as held, paths[2].open() as later:
        numbers = [path.stat().st_ino for path in paths]
        assert len(set(numbers)) == len(paths)
        assert paths[-1].stat().st_ino == numbers[-1]
        # Looking at a tree would keep it. So watch the next one, which is renamed since it cannot be dropped.
        wait_until(lambda: f"/v{version}@" in os.readlink(f"/proc/self/fd/{later.fileno()}"))
        assert not is_held(numbers[1])
        assert is_held(numbers[0])
        assert held.read() == "kept"


def test_without_the_database_waits_are_bounded_and_the_present_goes_on(own_machine, machines):
    own_machine.run("server", "start")
    with Proxy(own_machine.home) as network:
        mount = machines(dsn=network.dsn, PGFS_STALL_SECONDS="1").mount("remote", "-w", "work")
        mount.sh("echo old | tee read unread; pgfs savepoint s")
        with opened(mount / ".pgfs/savepoints/s", os.O_RDONLY) as entered:
            inside = Path(f"/proc/self/fd/{entered}")
            assert (inside / "read").read_text() == "old\n"
            network.refusing = True
            network.cut()
            calls = [(inside / "unread").read_text, (mount / ".pgfs/at/1s ago").stat]
            calls += [lambda: os.listdir(mount / ".pgfs/savepoints")]
            with ThreadPoolExecutor(len(calls)) as pool:
                waiting = [pool.submit(call) for call in calls]
                (mount / "read").write_text("new\n")
                assert (inside / "read").read_text() == "old\n"
                assert [future.exception(30).errno for future in waiting] == [errno.EIO] * len(calls)
            network.heal()
            wait_until(lambda: os.access(mount / ".pgfs/at/now", os.F_OK))
            assert (inside / "unread").read_text() == "old\n"
        assert (mount / ".pgfs/at/now/read").read_text() == "new\n"
        mount.unmount()
