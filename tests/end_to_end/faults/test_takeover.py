"""The daemon dies, and the next one goes on with the mount."""

import ctypes
import errno
import fcntl
import mmap
import os
import signal
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import crashes
from tests.support.agent import Agent
from tests.support.harness import PGFS, is_running, mounted_paths, serving, wait_until
from tests.support.outcomes import backlog, errno_of
from tests.support.trees import commit, snapshot

# A daemon kills itself where the name of a file in ORDERS says, and removes that file first.
_DYING = """
import os
from pgfs.daemon.live import kernel_invalidation, tree_changes
from pgfs.fuse import raw_requests
from pgfs.store.log.spool import SpoolWriter
from pgfs.vfs.recovery_log import RecoveryLog

def die_if_ordered(point, _os=os):
    try:
        _os.unlink(_os.environ["ORDERS"] + "/" + point)
    except FileNotFoundError:
        return
    _os.kill(_os.getpid(), 9)

def wrap(owner, name, before=None, after=None, die=die_if_ordered):
    function = getattr(owner, name)
    def call(self, *arguments, **keywords):
        if before and getattr(self, "is_in_doubt", True):
            die(before)
        result = function(self, *arguments, **keywords)
        if after and getattr(self, "is_in_doubt", True):
            die(after)
        return result
    setattr(owner, name, call)

wrap(SpoolWriter, "append", after="spooled")
wrap(RecoveryLog, "flush", after="before the answer")
wrap(RecoveryLog, "end", before="after the answer")
wrap(tree_changes.swap, "swap", before="committed")
wrap(kernel_invalidation.KernelInvalidation, "tell", before="swapped")
if os.environ.get("OPENS"):
    def open_when_ordered(_os=os):
        while not _os.path.exists(_os.environ["ORDERS"] + "/before the answer"):
            __import__("time").sleep(0.01)
        _os.open(_os.environ["OPENS"], _os.O_RDONLY)
    __import__("threading").Thread(target=open_when_ordered, daemon=True).start()
if os.environ.get("SLOW_INVALIDATION"):
    kernel_invalidation.KernelInvalidation.told = lambda _: __import__("trio").sleep_forever()
if os.environ.get("OLD_KERNEL"):
    raw_requests._NOTIFY_RESEND = 99  # which it refuses, as one before 6.9 does the real number
"""


class Doomed:
    def __init__(self, machine, **environment):
        (orders := machine.scratch / "orders").mkdir()
        environment |= machine.patching_daemons(_DYING) | {"ORDERS": str(orders)}
        self._orders, self.mount = orders, machine.mount("doomed", "-w", f"test-{uuid.uuid4().hex}", env=environment)

    def during(self, point, call):
        os.statvfs(self.mount)  # after the releases that are on their way
        (order := self._orders / point).touch()
        result = call()
        wait_until(lambda: not order.exists())
        return result


@pytest.fixture
def doomed(machine):
    doomed = Doomed(machine)
    yield doomed
    doomed.mount.check()


def can_resend():
    return tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 9)


def kill_daemon(mount):
    crashes.kill(mount.find_daemon())


def exchange(one, other):
    assert ctypes.CDLL(None).renameat2(-100, os.fsencode(one), -100, os.fsencode(other), 2) == 0


def history(mount):
    rows = mount.sql("select kind, path, size from pgfs.operations where workspace = :ws order by version")
    return sorted((tuple(row.values()) for row in rows), key=lambda row: row[0] == "close")  # those come late


def every_change(top, run):
    """`run` is given each call, with a name."""
    file = run("create", lambda: os.open(top / "a", os.O_CREAT | os.O_EXCL | os.O_WRONLY | os.O_APPEND))
    run("append", lambda: os.write(file, b"once"))
    run("close", lambda: os.close(file))
    run("mkdir", lambda: os.mkdir(top / "d"))
    run("symlink", lambda: os.symlink("a", top / "b"))
    run("mknod", lambda: os.mkfifo(top / "d/pipe"))
    run("link", lambda: os.link(top / "a", top / "d/hard"))
    run("exchange", lambda: exchange(top / "a", top / "b"))
    exchange(top / "a", top / "b")
    run("rename", lambda: os.rename(top / "d", top / "e"))
    run("setxattr", lambda: os.setxattr(top / "a", "user.note", b"x", os.XATTR_CREATE))
    run("removexattr", lambda: os.removexattr(top / "a", "user.note"))
    run("chmod", lambda: os.chmod(top / "a", 0o600))
    file = run("truncate", lambda: os.open(top / "e/hard", os.O_WRONLY | os.O_TRUNC))
    os.write(file, b"again")
    os.unlink(top / "e/pipe")
    run("unlink", lambda: os.unlink(top / "e/hard"))
    run("rmdir", lambda: os.rmdir(top / "e"))
    os.close(file)
    os.statvfs(top)


@pytest.mark.parametrize(
    ("point", "calls"),
    [
        ("before the answer", None),
        ("spooled", {"create", "append", "close", "exchange", "unlink"}),
        ("after the answer", {"create", "append", "close", "exchange"}),
    ],
)
def test_a_request_is_applied_once_wherever_its_daemon_dies(doomed, mount, point, calls):
    if not can_resend():
        point, calls = "after the answer", {"append"}  # the others fail there
    doomed.mount.run("savepoint", "empty")
    every_change(mount, lambda _, call: call())
    every_change(doomed.mount, lambda name, call: call() if calls and name not in calls else doomed.during(point, call))
    assert history(doomed.mount) == history(mount)
    assert snapshot(doomed.mount, exact=False) == snapshot(mount, exact=False)
    assert doomed.mount.json("rollback", "empty")["open_for_writing"] == []


def test_the_same_call_twice_is_not_taken_for_one_that_came_again(doomed):
    mount = doomed.mount
    mount.sh("echo a > a; echo b > b")
    doomed.during("after the answer", lambda: [exchange(mount / "a", mount / "b") for _ in range(2)])
    assert mount.sh("cat a b; pgfs cat now a") == "a\nb\na\n"


def test_directories_files_locks_and_mappings_stay_valid(mount):
    mount.sh("mkdir -p in/side many; (cd many; seq 2000 | xargs touch); echo then > old; pgfs savepoint then")
    (mount / "gone").write_bytes(b"kept" * 2000)
    (mount / "mapped").write_bytes(bytes(8192))
    inside, past = (os.open(mount / name, os.O_RDONLY) for name in ("in/side", ".pgfs/at/then"))
    with (
        (mount / "gone").open("r+b", buffering=0) as gone,
        (mount / "mapped").open("r+b") as file,
        mmap.mmap(file.fileno(), 0) as mapping,
        os.scandir(mount / "many") as listing,
    ):
        mount.sh("rm gone; mv in out; echo now > old")
        fcntl.lockf(file, fcntl.LOCK_EX)
        mapping[:6] = b"before"
        first = next(listing)
        kill_daemon(mount)

        os.posix_fadvise(gone.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        os.pwrite(gone.fileno(), b"more", 8000)
        assert (gone.read(), os.fstat(gone.fileno()).st_nlink) == (b"kept" * 2000 + b"more", 0)
        mapping[4096:4101] = b"after"
        mapping.flush()
        assert sorted(int(entry.name) for entry in (first, *listing)) == list(range(1, 2001))
        os.mkdir("new", dir_fd=inside)
        assert mount.sh(f"cat /proc/{os.getpid()}/fd/{past}/old") == "then\n"
        locking = "import fcntl; fcntl.lockf(open('mapped', 'r+b'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
        assert "BlockingIOError" in mount.machine.execute([sys.executable, "-c", locking], 1, mount.path).stderr
    for descriptor in (inside, past):
        os.close(descriptor)
    assert mount.run("cat", "now", "mapped").stdout.replace("\0", "") == "beforeafter"
    assert ("mkdir", "/out/side/new") in [row[:2] for row in history(mount)]


def test_a_later_rollback_reaches_what_the_kernel_had_from_the_last_daemon(mount):
    mount.run("savepoint", "empty")
    mount.sh("mkdir -p d/e; for n in $(seq 30); do echo old > d/$n; done; echo old > d/e/f; cp /bin/sleep program")
    before = snapshot(mount, exact=False)
    mount.run("savepoint", "good")
    mount.sh("for n in $(seq 300); do echo new > d/$n; done; cat d/[0-9]*; ls -lR; cp /bin/true program")
    inside = os.open(mount / "d/e", os.O_RDONLY)
    mount.sh("rm -r d/e; ! ls d/e")
    kill_daemon(mount)
    mount.run("rollback", "good")
    assert snapshot(mount, exact=False) == before
    with subprocess.Popen([mount / "program", "60"]) as program, (mount / "d/1").open() as taken_away:
        mount.run("rollback", "empty")
        kill_daemon(mount)
        os.posix_fadvise(taken_away.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        seen = taken_away.read(), os.listdir(mount), program.poll()
        program.terminate()
    os.close(inside)
    assert seen == ("old\n", [], None)


@pytest.mark.parametrize("point", ["committed", "swapped"])
def test_a_rollback_that_its_daemon_did_not_finish_is_seen_whole(doomed, point):
    mount = doomed.mount
    mount.sh("mkdir d; echo old > d/a; echo old > b; pgfs savepoint; rm -r d; ! ls d; echo new | tee b c; cat b c")
    with subprocess.Popen(["inotifywait", "-e", "delete", "--format=%f", mount], stdout=-1, stderr=-1) as watcher:
        assert b"established" in watcher.stderr.readline() + watcher.stderr.readline()
        assert "ended before it answered" in doomed.during(point, lambda: mount.refused("rollback"))
        assert watcher.communicate(timeout=60)[0] == b"c\n"
    assert mount.sh("cat d/a b; ls") == "old\nold\nb\nd\n"


def test_an_edit_shows_when_its_command_returns(doomed):
    doomed.mount.sh("echo old > a; pgfs savepoint good; echo new > a; cat a")
    doomed.during("committed", lambda: doomed.mount.run("restore", "good", "a"))
    assert (doomed.mount / "a").read_text() == "old\n"


def test_running_steps_keep_their_writes(mount):
    mount.run("hooks", "install", "claude")
    script = "echo > before; echo; read -r _; echo > after; env -i /bin/sh -c 'echo > bare'"
    command, agent = [*PGFS, "-C", mount.path, "run", "--", "bash", "-ec", script], Agent(mount, "claude")
    try:
        with subprocess.Popen(command, env=mount.machine.environment, stdin=-1, stdout=-1) as run:
            run.stdout.readline()
            agent.event("UserPromptSubmit", prompt="caf\u00e9")
            agent.event("PreToolUse", **(call := agent.write_call(mount / "edited", "text")))
            kill_daemon(mount)
            agent.save(mount / "edited", "text").result(60)
            agent.finish(call)
            run.communicate(b"\n", timeout=60)
        agent.shell("touch later")
    finally:
        agent.close()
    steps = mount.sql("select step, status, prompt from pgfs.steps where workspace = :ws order by step")
    assert [tuple(step.values()) for step in steps] == [(1, "done", None), (2, "done", "café"), (3, "done", "café")]
    written = mount.sql("select distinct path, step from pgfs.operations where workspace = :ws and kind = 'close'")
    steps = {row["path"]: row["step"] for row in written}
    assert [steps[f"/{name}"] for name in ("before", "after", "bare", "later")] == [1, 1, 1, 3]
    assert {step for path, step in steps.items() if "edited" in path} == {2}


def test_a_sandbox_keeps_its_commands_and_its_services(mount):
    ticking = "while sleep 0.05; do echo tick; done"
    mount.run("run", "--sandbox", "--service", "--", "sh", "-c", ticking)
    script = "echo > /tmp/layer; echo; read -r _; echo > after; pgfs savepoint inside >&2; exit 7"
    command = [*PGFS, "-C", mount.path, "run", "--sandbox", "--", "bash", "-ec", script]
    with subprocess.Popen(command, env=mount.machine.environment, stdin=-1, stdout=-1) as run:
        run.stdout.readline()
        kill_daemon(mount)
        kill_daemon(mount)
        run.communicate(b"\n", timeout=60)
    assert run.returncode == 7
    (service,) = [process for process in mount.json("ps") if "tick" in process["command"]]
    size = os.path.getsize(service["log"])
    wait_until(lambda: os.path.getsize(service["log"]) > size)
    assert mount.sql("select distinct actor, step from pgfs.operations where workspace = :ws and path = '/after'") == [
        {"actor": "sandbox", "step": 2}
    ]
    assert len(mount.json("rollback", "inside")["processes"]["restarted"]) == 1
    mount.run("stop", "--all")
    assert mount.json("ps") == []


def test_on_a_kernel_that_cannot_resend_only_the_call_in_flight_fails(machine):
    doomed = Doomed(machine, OLD_KERNEL="1")
    mount = doomed.mount
    with open(mount / "journal", "ab", buffering=0) as journal:
        for point in ("spooled", "before the answer"):
            journal.write(b"line\n")
            assert not (mount / point).exists()
            assert doomed.during(point, lambda: errno_of(os.mkdir, mount / point)) == errno.ECONNABORTED  # noqa: B023
            journal.write(b"line\n")
            wait_until((mount / point).is_dir)
    assert mount.sh("ls; wc -l < journal") == "before the answer\njournal\nspooled\n4\n"
    mount.check()


def test_without_its_database_the_next_daemon_bounds_each_wait_and_then_goes_on(mount_remotely, network):
    mount = mount_remotely(PGFS_STALL_SECONDS="2")
    with open(mount / "journal", "ab", buffering=0) as journal:
        network.refusing = True
        network.cut()
        journal.write(b"queued\n")
        crashes.kill(mount.pid, crashes.helper(mount.pid, "committer"))
        assert errno_of(os.fsync, journal.fileno()) == errno_of(os.mkdir, mount / "d") == errno.EIO
        assert "Cannot" in backlog(mount)["problem"]
        network.heal()
        wait_until(lambda: not backlog(mount)["problem"])
        journal.write(b"later\n")
    assert mount.run("cat", "now", "journal").stdout == "queued\nlater\n"


def test_a_queue_that_goes_to_a_rescue_branch_fails_the_fsync_under_the_next_daemon(
    mount_remotely, network, own_machine
):
    mount = mount_remotely()
    mount.sh("echo shared > a; sync .pgfs")
    with open(mount / "a", "ab", buffering=0) as log:
        network.refusing = True
        network.cut()
        own_machine.psql("delete from pgfs_data.member")
        log.write(b"queued\n")
        crashes.kill(mount.pid, crashes.helper(mount.pid, "committer"))
        own_machine.mount("other", "-w", "work").sh("echo other >> a; sync .pgfs")
        network.heal()
        assert errno_of(os.fsync, log.fileno()) == errno_of(log.write, b"more") == errno.EIO
    rescue = backlog(mount)["rescue_branch"]
    assert own_machine.run("-w", f"work/{rescue}", "cat", "now", "a").stdout == "shared\nqueued\n"
    wait_until(lambda: (mount / "a").read_text() == "shared\nother\n")


def test_the_next_daemon_waits_for_a_committer_that_takes_long(machine):
    impatient = machine.patching_daemons("from pgfs.store.log import writers; writers._LOCK_SECONDS = 0")
    mount = machine.mount("slow", "-w", f"test-{uuid.uuid4().hex}", env=impatient)
    crashes.freeze(committer := crashes.helper(mount.pid, "committer"))
    try:
        (mount / "a").write_text("queued")
        kill_daemon(mount)
        wait_until(lambda: "still committing" in mount.log_text())
    finally:
        os.kill(committer, signal.SIGCONT)
    assert mount.sh("echo more >> a; pgfs cat now a") == "queuedmore\n"


@pytest.mark.skipif(not can_resend(), reason="needs Linux 6.9")
def test_a_dead_daemon_s_thread_that_waits_for_the_mount_does_not_hold_up_the_next(machine):
    doomed = Doomed(machine, OPENS=str(machine.scratch / "doomed"))
    kill_daemon(mount := doomed.mount)  # the first daemon forks, and so would lose the thread
    mount.sh("echo kept > a; sync .pgfs")
    doomed.during("before the answer", lambda: None)
    assert mount.sh("echo more >> a; pgfs cat now a") == "kept\nmore\n"
    assert "has not answered" not in mount.log_text()


def test_an_fsync_fails_if_the_last_daemon_s_queue_is_not_in_the_database(own_machine):
    mount = own_machine.mount()
    crashes.freeze(committer := crashes.helper(mount.pid, "committer"))
    with open(mount / "journal", "ab", buffering=0) as journal:
        journal.write(b"queued\n")
        (spooled,) = crashes.spool_files(own_machine.home)
        os.truncate(spooled, spooled.stat().st_size - 1)
        crashes.kill(mount.pid, committer)
        assert errno_of(os.fsync, journal.fileno()) == errno.EIO
    assert "History is missing" in wait_until(lambda: backlog(mount)["problem"])


def test_mounts_that_only_read_are_taken_over_too(mount):
    mount.sh("echo then > a; sync .pgfs")
    past = mount.machine.mount("past", "-w", mount.workspace, "--at", "now")
    follower = mount.machine.mount("follower", "-w", mount.workspace, "--read-only")
    assert (follower / "a").read_text() == "then\n"
    crashes.freeze(follower.pid)
    mount.sh("echo since > a; sync .pgfs")
    crashes.kill(past.pid, follower.pid)
    wait_until(lambda: (follower / "a").read_text() == "since\n")
    assert (past / "a").read_text() == "then\n"
    assert errno_of(os.mkdir, past / "d") == errno_of(os.mkdir, follower / "d") == errno.EROFS


def test_a_daemon_that_has_answered_is_no_failed_start_while_it_still_invalidates_caches(machine):
    doomed = Doomed(machine, SLOW_INVALIDATION="1")
    with (doomed.mount / "log").open("ab", buffering=0) as file:
        for number in range(12):
            assert not (doomed.mount / str(number)).exists()  # waits for the takeover
            doomed.during("after the answer", lambda: file.write(b"."))
    assert (doomed.mount / "log").read_text() == "." * 12


@pytest.mark.parametrize("how", ["os.abort()", "os.kill(os.getpid(), 9)"])
def test_a_daemon_that_keeps_crashing_ends_the_mount_and_says_so(own_machine, how):
    poison = f"import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.path.exists('FILE') and {how}"
    file = own_machine.scratch / "poison"
    mount = own_machine.mount(env=own_machine.patching_daemons(poison.replace("FILE", str(file))))
    crashes.freeze(committer := crashes.helper(mount.pid, "committer"))
    (mount / "a").write_text("acknowledged")
    file.touch()
    with ThreadPoolExecutor() as threads:
        crashes.freeze(mount.pid)
        waiting = threads.submit(errno_of, os.mkdir, mount / "d")
        crashes.kill(mount.pid, committer)
        assert waiting.result(60) in (errno.ECONNABORTED, errno.ENOTCONN)
    for command, status in (("status", 0), ("health", 1)):
        assert "kept crashing; the last died of signal" in mount.run(command, status=status).stdout
    own_machine.run("mount", "--all")
    assert (mount / "a").read_text() == "acknowledged"
    assert "crashing" not in mount.run("status").stdout


def test_a_holder_that_dies_is_replaced_and_none_is_left_after_the_unmount(mount):
    crashes.kill(first := crashes.holder(mount.pid))
    assert crashes.holder(mount.pid) != first
    commit(mount)
    kill_daemon(mount)
    mount.sh("echo kept > a")
    os.kill(daemon := mount.find_daemon(), signal.SIGTERM)
    wait_until(lambda: not (is_running(daemon) or serving(mount.path.__eq__)))
    assert mount.path not in mounted_paths()
    assert mount.run("cat", "now", "a").stdout == "kept\n"
