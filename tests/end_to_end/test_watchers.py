"""File watchers get the events of each change that no program made, and go on working. These use inotifywait."""

import contextlib
import ctypes
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import plain_user
from tests.support.harness import wait_until
from tests.support.trees import snapshot

_EVENTS = "create,delete,modify,close_write,attrib,move,delete_self,move_self"
WRITTEN = ["MODIFY", "CLOSE_WRITE,CLOSE"]


class Watcher:
    def __init__(self, process):
        self._lines = []
        threading.Thread(
            target=lambda: [self._lines.append(line.rstrip()) for line in process.stdout], daemon=True
        ).start()

    def take(self, last):
        """The events up to that one, by path."""
        wait_until(lambda: last in self._lines)
        end = self._lines.index(last) + 1
        lines, self._lines[:end] = self._lines[:end], []
        found = {}
        for path, event in (line.split() for line in lines):
            found.setdefault(path, []).append(event)
        return found

    def so_far(self, mount):
        """All that was raised before now."""
        mount.sh(": > mark && rm mark")
        found = self.take("./mark DELETE")
        del found["./mark"]
        return found


@contextlib.contextmanager
def watching(mount, *arguments):
    command = ["inotifywait", "--monitor", "--event", _EVENTS, "--format", "%w%f %e", *(arguments or ("-r", "."))]
    options = {"cwd": mount.path, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **options) as process:
        try:
            assert any("established" in line for line in process.stderr)
            yield Watcher(process)
        finally:
            process.kill()


def _operations(mount):
    return mount.sql("select kind, step from pgfs.operations where workspace = :ws order by version")


def test_a_rollback_raises_the_events_of_its_changes_and_no_others(mount):
    mount.sh(
        "mkdir d && for f in rewritten replaced deleted moved mode same; do echo one > d/$f; done && ln -s same d/link"
    )
    mount.run("savepoint")
    before = snapshot(mount, exact=False)
    mount.sh("""
        cd d && echo two > rewritten && sed -i s/one/two/ replaced && rm deleted && mv moved elsewhere && chmod 600 mode
        ln -sfn mode link && echo new > new && mkdir -p made/below && echo new > made/below/file
    """)
    logged = _operations(mount)
    with watching(mount) as watcher:
        mount.run("rollback")
        assert _operations(mount) == [*logged, {"kind": "rollback", "step": None}]
        assert watcher.so_far(mount) == {
            "./d/rewritten": WRITTEN,
            "./d/replaced": ["DELETE", "CREATE", *WRITTEN],
            "./d/deleted": ["CREATE", *WRITTEN],
            "./d/moved": ["CREATE", *WRITTEN],
            "./d/elsewhere": ["DELETE"],
            "./d/mode": ["ATTRIB"],
            "./d/link": ["DELETE", "CREATE"],
            "./d/new": ["DELETE"],
            "./d/made": ["DELETE,ISDIR"],
            "./d/made/": ["DELETE_SELF"],
            "./d/made/below": ["DELETE,ISDIR"],
            "./d/made/below/": ["DELETE_SELF"],
            "./d/made/below/file": ["DELETE"],
        }
    assert snapshot(mount, exact=False) == before
    shown = snapshot(mount)
    mount.remount()
    assert snapshot(mount) == shown


def test_every_command_raises_events(mount, tmp_path):
    mount.sh("echo one > a && pgfs savepoint one && pgfs fork other && pgfs run --branch other -- sh -c 'echo two > a'")
    (tmp_path / "a").write_text("three\n")
    with watching(mount) as watcher:
        for command in (
            ["merge", "other"], ["undo"], ["redo"], ["restore", "one", "a"], ["replay", "--step", "1"],
            ["import", tmp_path], ["rollback", "one"], ["run", "--", "sh", "-c", "echo four > a"],
            ["revert", "--step", "2"],
        ):  # fmt: skip
            mount.run(*command)
            found = watcher.so_far(mount)
            assert (list(found), found["./a"][-2:]) == (["./a"], WRITTEN), command


def test_a_watch_on_a_file_hears_that_it_was_rewritten_replaced_or_moved(mount):
    mount.sh("for f in rewritten replaced was-here; do echo one > $f; done && cp /bin/true running && pgfs savepoint")
    mount.sh("echo two > rewritten && sed -i s/one/two/ replaced && mv was-here moved && cat /bin/cat > running")
    with (
        subprocess.Popen([mount / "running"], stdin=subprocess.PIPE),
        watching(mount, "rewritten", "replaced", "moved", "running") as watcher,
    ):
        mount.run("rollback")
        found = watcher.take("rewritten CLOSE_WRITE,CLOSE")
        assert (found["rewritten"], found["moved"][0]) == (WRITTEN, "MOVE_SELF")
        assert (found["replaced"], found["running"][0]) == (["ATTRIB", "DELETE_SELF"], "ATTRIB")


def test_a_directory_that_comes_back_is_watched_again(mount):
    mount.sh("mkdir -p src/deep && echo one > src/deep/a && pgfs savepoint")
    with watching(mount) as watcher:
        for command in (["rollback"], ["restore", "save-1", "src"]):
            mount.sh("rm -r src")
            watcher.so_far(mount)
            mount.run(*command)
            found = watcher.take("./src/deep/a CLOSE_WRITE,CLOSE")
            assert (found["./src"], found["./src/deep/a"]) == (["CREATE,ISDIR"], ["CREATE", *WRITTEN])
            mount.sh("echo two >> src/deep/a")
            assert watcher.so_far(mount) == {"./src/deep/a": WRITTEN}


def test_a_file_in_a_new_directory_gets_events_unless_all_its_watchers_have_found_it(mount):
    mount.sh("mkdir src && touch src/by-all src/by-one src/by-none && pgfs savepoint && rm -r src")
    libc, in_create, seen = ctypes.CDLL(None), 0x100, bytearray()
    with contextlib.ExitStack() as stack:
        one, other = (stack.enter_context(open(libc.inotify_init1(os.O_NONBLOCK), "rb", 0)) for _ in range(2))

        def watch(watcher, *names):
            assert all(libc.inotify_add_watch(watcher.fileno(), bytes(mount / name), in_create) > 0 for name in names)

        def await_event(watcher, name):
            wait_until(lambda: seen.extend(watcher.read(4096) or b"") or name in seen)

        watch(one, ".")
        stack.enter_context(ThreadPoolExecutor()).submit(mount.run, "rollback")
        await_event(one, b"src")
        watch(one, "src/by-all", "src/by-one")
        watch(other, "src/by-all")
        watch(other, "src")  # first, so that "by-one" gets events even if pgfs looks between these two
        watch(one, "src")
        await_event(other, b"by-one")
        await_event(other, b"by-none")
    assert b"by-all" not in seen


def test_a_change_below_a_moved_directory_is_told_again(mount):
    mount.sh("mkdir -p src/deep && echo one > src/deep/a && pgfs savepoint && echo two > src/deep/a && mv src old")
    with watching(mount) as watcher:
        mount.run("rollback")
        for _ in range(2):
            assert watcher.take("./src/deep/a CLOSE_WRITE,CLOSE")["./src/deep/a"] == WRITTEN


def test_a_directory_that_moves_back_is_watched_under_its_name(mount):
    mount.sh("mkdir -p src/deep && echo one > src/deep/a && pgfs savepoint && mv src old && touch src")
    shell = subprocess.Popen("read _; /bin/pwd", shell=True, cwd=mount / "old/deep", stdin=-1, stdout=-1, text=True)
    with watching(mount) as watcher:
        mount.run("rollback")
        assert shell.communicate("\n", timeout=30)[0] == f"{mount.path}/src/deep\n"
        found = watcher.so_far(mount)
        assert (found["./old"], found["./src"]) == (["MOVED_FROM,ISDIR"], ["DELETE", "MOVED_TO,ISDIR"])
        mount.sh("echo two >> src/deep/a")
        assert watcher.so_far(mount) == {"./src/deep/a": WRITTEN}


@pytest.mark.parametrize("away", ["rm -r src", "mv src old"])
def test_a_directory_that_both_trees_have_keeps_its_watch(mount, away):
    mount.sh("mkdir -p src/deep && echo one > src/deep/a && pgfs savepoint")
    before = snapshot(mount, exact=False)
    mount.sh(f"{away} && mkdir -p src/deep && echo two > src/deep/b && test ! -e src/deep/a")
    wrecked = snapshot(mount, exact=False)
    with watching(mount, ".", "src", "src/deep") as watcher:
        undoing = mount.json("rollback")["before"]
        found = watcher.so_far(mount)
        found.pop("./old", None)
        assert found == {"src/deep/a": ["CREATE", *WRITTEN], "src/deep/b": ["DELETE"]}
        assert snapshot(mount, exact=False) == before
        mount.sh("echo new > src/deep/new && mkdir src/made && mv src/deep/new src/made")
        assert set(watcher.so_far(mount)) == {"src/deep/new", "src/made"}
        mount.run("rollback", f"v{undoing}")
        assert snapshot(mount, exact=False) == wrecked
    mount.remount()
    assert snapshot(mount, exact=False) == wrecked


@pytest.mark.parametrize("options", [[], ["--read-only"]])
def test_what_another_mount_changes_raises_events(mount, options):
    mount.sh("mkdir d && echo one > d/never-read && echo one > d/gone && pgfs savepoint")
    other = mount.machine.mount("other", "-w", mount.workspace, *options)
    with watching(other, "d") as watcher:
        mount.sh("echo two >> d/never-read")
        assert set(watcher.take("d/never-read CLOSE_WRITE,CLOSE")) == {"d/never-read"}
        mount.sh("rm d/gone")
        assert watcher.take("d/gone DELETE")["d/gone"] == ["DELETE"]
        mount.run("rollback")
        assert watcher.take("d/gone CLOSE_WRITE,CLOSE")["d/gone"] == ["CREATE", *WRITTEN]


def test_the_events_of_a_large_change_follow_and_never_show_a_wrong_tree(mount):
    names = [str(number) for number in range(300)]
    mount.sh("mkdir d && cd d && for f in $(seq 0 299); do echo old > $f; done && pgfs savepoint")
    mount.sh("cd d && rm * && for f in $(seq 0 299); do echo new > $f; echo new > extra-$f; done")
    with watching(mount) as watcher:
        mount.run("rollback")
        looks = 0
        while sum(line.endswith("CLOSE") for line in watcher._lines) < len(names):
            assert sorted(os.listdir(mount / "d"), key=int) == names
            assert not [name for name in names if os.path.lexists(mount / f"d/extra-{name}")]
            assert {(mount / "d" / name).read_text() for name in names} == {"old\n"}
            assert {(mount / "d" / name).stat().st_nlink for name in names} == {1}
            looks += 1
            assert looks < 10_000
        found = watcher.so_far(mount)
    assert looks
    assert found == {f"./d/{name}": ["DELETE", "CREATE", *WRITTEN] for name in names} | {
        f"./d/extra-{name}": ["DELETE"] for name in names
    }


def test_a_mount_whose_events_are_under_way_can_be_unmounted(mount):
    mount.sh("mkdir d && pgfs savepoint && cd d && seq 1500 | xargs touch")
    with subprocess.Popen(
        ["inotifywait", "-m", mount / "d"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as watcher:
        try:
            assert any(b"established" in line for line in watcher.stderr)
            mount.run("rollback")
            assert any(b"DELETE" in line for line in watcher.stdout)
            mount.remount()
        finally:
            watcher.kill()
    assert os.listdir(mount / "d") == []


@pytest.mark.root
def test_a_program_that_gets_the_pid_of_an_ended_notifier_is_not_taken_for_it(machine):
    script = """
        pgfs mount work -w "pids-$RANDOM$RANDOM" && : > work/a
        trap 'pgfs unmount work' EXIT
        for pid in $(seq 2 $(cat /proc/sys/kernel/ns_last_pid)); do  # that of the mount's probe is among them
            echo $((pid - 1)) > /proc/sys/kernel/ns_last_pid
            touch -d @$pid work/a && test $(stat -c %Y work/a) = $pid || exit
        done
    """
    dsn = machine.dsn or machine.run("server", "dsn").stdout.strip()
    command = ["unshare", "--pid", "--fork", "--mount-proc", "bash", "-ec", script]
    machine.execute(command, cwd=machine.scratch, env={"PGFS_DSN": dsn, "PGFS_HOME": str(machine.scratch / "inner")})


def test_a_plain_users_watcher_is_told_even_if_proc_hides_it(machines):
    (top := machines.scratch / "plain").mkdir()
    os.chown(top, plain_user.ACCOUNT.pw_uid, -1)
    watcher = """
import ctypes, os, select, subprocess
libc = ctypes.CDLL(None)
libc.prctl(4, 0)  # PR_SET_DUMPABLE, as for a program with file capabilities
assert len(os.listdir()) == 20
libc.inotify_add_watch(events := libc.inotify_init(), b".", 0x200)  # IN_DELETE
subprocess.run(["pgfs", "rollback"], stdout=subprocess.DEVNULL)
print(select.select([events], [], [], 30)[0] and os.read(events, 4096).count(b"made-"))
"""
    script = f"""
        trap 'cd /; pgfs unmount --all --force >&2; pgfs server stop >&2' EXIT
        unset PGFS_HOME XDG_DATA_HOME
        cd; pgfs mount work >&2; cd work; pgfs savepoint >&2; seq -f made-%g 20 | xargs touch
        {sys.executable} -c '{watcher}'
    """
    done = machines().execute(plain_user.command("bash", "-ec", script), env={"HOME": str(top)})
    assert done.stdout.strip().isdigit()
