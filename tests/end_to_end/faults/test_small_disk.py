"""PGFS_HOME is on a small ext4 disk, with default settings."""

import contextlib
import errno
import json
import os
import shlex
import shutil
import signal
import tarfile

import pytest

from pgfs.store.locks import is_locked
from pgfs.store.private_server.disk_space import HomeDisk
from pgfs.util.sizes import parse
from tests.support import crashes, disks
from tests.support.consoles import Console
from tests.support.harness import children, is_running, wait_until
from tests.support.outcomes import errno_of
from tests.support.trees import commit

pytestmark = pytest.mark.root
MIB = 1 << 20
_MUCH_LOG = "select pg_logical_emit_message(true, 'x', repeat('x', 150000000))"


@pytest.fixture
def small(machines):
    """About 170 MiB is left for new data."""
    with disks.small_disk(machines.scratch / "disk", 640) as disk:
        machine = machines(disk / "home")
        yield machine
        machine.close()


def fill(machine):
    disks.fill(machine.home.with_name("filler"))
    return machine.home.with_name("filler")


def held_by_server(machine):
    """The bytes of removed log segments that PostgreSQL's processes still have open, so that they are not yet free.

    An idle session keeps the last segment that it wrote to. How many do so depends on timing.
    """
    held = {}
    for pid in children(crashes.postmaster(machine.home)):
        with contextlib.suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                file = os.stat(f"/proc/{pid}/fd/{descriptor}")
                if file.st_nlink == 0 and file.st_dev == machine.home.stat().st_dev:
                    held[file.st_ino] = file.st_blocks * 512
    return sum(held.values())


def test_history_is_announced_before_it_fills_the_disk_and_the_named_command_frees_it(small):
    mount, kept = small.mount(), os.urandom(5 * MIB)
    server = crashes.postmaster(small.home)
    (mount / "notes").write_text("first")
    first = mount.json("status")["version"]
    (mount / "notes").write_text("second")
    (mount / "out [1]").mkdir()

    def rewrite(times):
        for _ in range(times):
            (mount / "out [1]/big").write_bytes(os.urandom(10 * MIB))

    assert mount.run("savepoints").stderr.count("warning") == 0
    rewrite(10)
    commit(mount)
    # "low" spans less than three segments of the log. So drop the surplus ones, and the sessions that hold them open.
    small.psql("checkpoint")
    mount.remount()
    warning = wait_until(lambda: (found := mount.json("status")["disk"])["command"] and found)
    assert (warning["level"], "/out [1]/big" in warning["cause"]) == ("low", True)
    health = small.json("health")
    assert (health["ok"], health["disk"]["command"]) == (True, warning["command"])
    assert warning["command"] in mount.run("savepoints").stderr
    with Console(small, "-C", mount.path) as console:
        assert "gc --keep 0s --path" in console.get("/files").text

    assert errno_of(rewrite, 20) == errno.ENOSPC
    (mount / "out [1]/big").unlink()
    assert small.json("health", status=1)["mounts"][0]["state"] == "full"
    home = mount.json("du")["home"]
    assert abs(home["total"] - int(small.execute(["du", "-sB1", small.home]).stdout.split()[0])) <= 17 * MIB
    assert min(home["parts"][part] for part in ("database", "wal", "ballast")) >= 16 * MIB

    warning = mount.json("status")["disk"]
    small.run(*shlex.split(warning["command"])[1:])
    assert held_by_server(small) + shutil.disk_usage(mount).free > 0.8 * warning["frees"] > 60 * MIB
    (mount / "new").write_bytes(kept)
    assert mount.json("status")["disk"] is None
    assert mount.run("cat", f"v{first}", "notes").stdout == "first"
    assert crashes.postmaster(small.home) == server
    assert "PANIC" not in (small.home / "server/server.log").read_text()
    mount.check()


def test_a_program_that_is_filling_the_disk_is_not_fed_piece_after_piece(small, monkeypatch):
    monkeypatch.setenv("PGFS_HOME", str(small.home))
    small.mount().unmount()
    small.run("server", "stop")
    fill(small)
    disk, ballast = HomeDisk(), small.home / "ballast"
    whole = ballast.stat().st_size
    os.utime(ballast)  # as if a piece had just been given up
    assert (disk.make_room(may_wait=False), ballast.stat().st_size) == (False, whole)
    assert (disk.make_room(), ballast.stat().st_size < whole) == (True, True)


def test_all_but_writing_works_when_another_program_has_filled_the_disk(small):
    mount, kept = small.mount(), os.urandom(20 * MIB)
    for content in (os.urandom(30 * MIB), os.urandom(30 * MIB), kept):
        (mount / "data").write_bytes(content)
    mount.sh("echo one > a && pgfs savepoint before")
    filler = fill(small)
    assert errno_of((mount / "new").write_bytes, kept) == errno.ENOSPC
    (mount / "a").unlink()
    mount.run("rollback", "before")

    # Without room for its log the server stops, fails to recover, and gives up.
    def has_given_up():
        fill(small)
        small.execute(["psql", "-X", dsn, "-c", _MUCH_LOG], status=None)
        return not is_running(server)

    dsn, server = small.run("server", "dsn").stdout.strip(), crashes.postmaster(small.home)
    # The ballast suffices for one more start of the server. So nothing may give it up while this test fills the disk:
    # neither the daemon, nor the process that works out the advice for the rollback's warning.
    wait_until(lambda: not is_locked(small.home / "disk-advice.lock"))
    crashes.freeze(mount.pid)
    wait_until(has_given_up)
    fill(small)
    os.kill(mount.pid, signal.SIGCONT)
    (mount / "a").unlink()
    commit(mount)

    mount.remount()
    assert (mount / "data").read_bytes() == kept
    assert mount.json("gc", "--keep", "0s")["returned"] > 50 * MIB
    assert mount.run("cat", "before", "data", text=False).stdout == kept
    mount.check()
    filler.unlink()
    wait_until(lambda: (small.home / "ballast").stat().st_size > 64 * MIB)
    (mount / "new").write_bytes(kept)


def test_what_does_not_fit_is_refused_beforehand_with_the_sizes(small, machines):
    project, roomy = machines.scratch / "project", machines()
    project.mkdir()
    (project / "data").write_bytes(os.urandom(30 * MIB))
    archive, backup = machines.scratch / "project.tar", machines.scratch / "project.pgfs"
    with tarfile.open(archive, "w") as tar:
        tar.add(project, ".")
    source = roomy.mount("source")
    source.run("import", project)
    source.run("backup", backup)

    mount = small.mount()
    with small.home.with_name("filler").open("wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(mount).free - 40 * MIB)
    (mount / "other").write_bytes(os.urandom(20 * MIB))
    commit(mount)
    stored = small.sql("select count(*) from pgfs_data.chunk")
    into = ("-C", mount.path, "import")
    for command in (("init", project), (*into, project), (*into, archive), ("backup", "restore", backup)):
        for options in (("--dry-run",), ()):
            needed = small.refused(*command, *options, status=3).partition("needs about ")[2].partition(" in ")[0]
            assert 30 * MIB < parse(needed) < 36 * MIB
    assert small.sql("select count(*) from pgfs_data.chunk") == stored

    # A stream cannot be measured. What it had stored is given back.
    def taken():
        """Without the write-ahead log, whose segments come and go."""
        return int(small.execute(["du", "-sB1", "--exclude=pg_wal", small.home], status=None).stdout.split()[0])

    before = taken()
    for command, file in (((*into, "-"), archive), (("backup", "restore", "-"), backup)):
        assert b"needs more than" in small.run(*command, input=file.read_bytes(), text=False, status=3).stderr
        assert taken() < before + 6 * MIB
    assert [workspace["name"] for workspace in small.json("workspaces")] == ["work"]

    # What compresses, or is stored already, does not count.
    (project / "data").write_bytes((mount / "other").read_bytes())
    (project / "text").write_text("".join(json.dumps([n, "padding " * 100]) for n in range(50_000)))
    mount.run("import", project)
    mount.check()
