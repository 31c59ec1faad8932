"""Savepoints and rollbacks while programs use the mount."""

import contextlib
import errno
import fcntl
import mmap
import os
import shutil
import signal
import subprocess
import sys
import termios
from concurrent.futures import ThreadPoolExecutor

from tests.support import crashes
from tests.support.harness import PGFS, is_running, wait_until
from tests.support.outcomes import append_lines, errno_of, lines, logged
from tests.support.proxy import Proxy
from tests.support.trees import returning, snapshot

PAGE = mmap.PAGESIZE


@contextlib.contextmanager
def _running(command, **options):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def _ask(process, line):
    print(line, file=process.stdin, flush=True)
    return process.stdout.readline().strip()


def _stop_notifier(mount, workspace):
    """The next rollback will swap the trees, and then wait before the kernel has been told."""
    with (mount / "starts the notifier").open("w+"):
        workspace.savepoint("with-notifier")
    (mount / "starts the notifier").unlink()
    notifier = crashes.helper(mount.pid, "notifier")
    crashes.freeze(notifier)
    return notifier


def _await_notices(notifier):
    with open(f"/proc/{notifier}/fd/0", "rb") as pipe:
        wait_until(lambda: any(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4))))


@contextlib.contextmanager
def _before_the_kernel_is_told(workspace, notifier, ref):
    with ThreadPoolExecutor() as threads:
        rollback = threads.submit(workspace.rollback, ref)
        try:
            _await_notices(notifier)
            yield
        finally:
            os.kill(notifier, signal.SIGCONT)
    rollback.result()


def _assert_kernel_shows_what_is_stored(mount):
    shown = snapshot(mount)
    mount.remount()
    assert shown == snapshot(mount)


def test_dirty_mapped_pages_reach_a_savepoint_and_do_not_leak_over_a_rollback(mount, workspace):
    (mount / "a").write_bytes(bytes(3 * PAGE))
    with (mount / "a").open("r+b") as file:
        mapping = mmap.mmap(file.fileno(), 0)
    with mapping:
        mapping[:5] = b"saved"
        saved = mapping[:]
        workspace.savepoint("saved")
        mapping[:5] = mapping[-5:] = b"later"
        later = mapping[:]
        report = workspace.rollback()
        assert mapping[:] == saved
    assert (mount / "a").read_bytes() == saved
    for ref, content in (("saved", saved), ("now", saved), (report.before, later)):
        assert b"".join(workspace.history().cat(ref, "a")) == content


def test_a_directory_that_the_kernel_removed_is_revived(mount, workspace):
    mount.sh("mkdir -p d/inner replaced other && echo one > d/inner/a")
    before = snapshot(mount)
    workspace.savepoint()
    held = [os.open(mount / name, os.O_RDONLY) for name in ("d", "d/inner", "replaced")]
    for _ in range(2):
        mount.sh("rm -r d && mv -T other replaced")
        with returning(mount, before):
            workspace.rollback()
        mount.sh("touch d/inner/new replaced/new && rm replaced/new")
    for descriptor in held:
        assert errno_of(os.fstat, descriptor) == errno.EIO  # to the kernel it is gone for good
        os.close(descriptor)


def test_a_shell_keeps_its_working_directory(mount, workspace):
    mount.sh("mkdir -p top/inner && touch top/inner/old")
    workspace.savepoint()
    with _running(["bash"], cwd=mount / "top/inner") as shell:
        for wreck in ("mv top/inner/old top/inner/new", "mv top moved", "mv top/inner out && rmdir top && mkdir top"):
            mount.sh(wreck)
            _ask(shell, "echo *")
            workspace.rollback()
            assert _ask(shell, "/bin/pwd 2>&1") == str(mount / "top/inner")
            assert _ask(shell, "echo $(ls 2>&1)") == "old"


def test_a_working_directory_that_a_rollback_takes_away_is_like_a_removed_one(mount, workspace):
    workspace.savepoint()
    mount.sh("mkdir d && touch d/a")
    with _running(["bash"], cwd=mount / "d", env={"LC_ALL": "C", "PATH": os.defpath}) as shell:
        report = workspace.rollback()
        assert _ask(shell, "echo $(ls 2>&1)") == ""
        assert "No such file" in _ask(shell, "touch b 2>&1; echo")
        shell.stdout.readline()
        workspace.rollback(report.before)
        assert _ask(shell, "/bin/pwd 2>&1") == str(mount / "d")
        assert _ask(shell, "touch b; echo $(ls 2>&1)") == "a b"


def test_old_handles_see_the_restored_file_and_append_at_its_end(mount, workspace):
    mount.sh("echo short > grown && echo the long one > shrunk && touch untouched")
    workspace.savepoint()
    mount.sh("echo and more >> grown && echo cut > shrunk")
    with contextlib.ExitStack() as files:
        reader = files.enter_context((mount / "shrunk").open("rb", buffering=0))
        appenders = [files.enter_context((mount / name).open("ab", buffering=0)) for name in ("grown", "shrunk")]
        files.enter_context((mount / "untouched").open("ab"))
        assert reader.read() == b"cut\n"
        holders = workspace.rollback().open_for_writing
        for appender in appenders * 2:
            appender.write(b"appended\n")
        assert os.pread(reader.fileno(), 100, 0) == b"the long one\nappended\nappended\n"
    assert (mount / "grown").read_text() == "short\nappended\nappended\n"
    assert sorted((holder.path, holder.pid) for holder in holders) == [
        ("/grown", os.getpid()),
        ("/shrunk", os.getpid()),
    ]
    _assert_kernel_shows_what_is_stored(mount)


def test_what_a_rollback_takes_away_keeps_working_like_an_unlinked_file(mount, workspace):
    workspace.savepoint()
    data = os.urandom(3 << 20)
    (mount / "a").write_bytes(data)
    shutil.copy(shutil.which("bash"), mount / "bash")
    with (
        (mount / "a").open("r+b", buffering=0) as file,
        mmap.mmap(file.fileno(), 0) as mapping,
        _running([mount / "bash"]) as program,
    ):
        assert _ask(program, "echo started") == "started"
        report = workspace.rollback()
        assert os.listdir(mount) == []
        assert os.fstat(file.fileno()).st_nlink == 0
        assert _ask(program, "printf '%05d\\n' $((6 * 7))") == "00042"
        assert mapping[:] == data
        os.pwrite(file.fileno(), b"new", 5)
        file.truncate(2 << 20)
        file.truncate(3 << 20)
        (mount / "b").touch()
        workspace.rollback()
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert file.read() == data[:5] + b"new" + data[8 : 2 << 20] + bytes(1 << 20)
        workspace.rollback(report.before)
        assert mapping[:] == data


def test_a_program_that_starts_afterwards_sees_the_whole_new_tree(mount, workspace):
    mount.sh("""
        for d in $(seq 10); do mkdir -p $d/sub; for f in $(seq 10); do echo $d $f > $d/sub/$f; done; done
        echo file > changes-kind && ln -s one link && ln 1/sub/1 hard && echo same-size > same-time
    """)
    before = snapshot(mount)
    workspace.savepoint()
    mount.sh("""
        rm -r 1 2/sub/* changes-kind && mkdir changes-kind && ln -sfn two link && chmod 700 3 4/sub/4
        mv 5 6/sub/ && mv 7/sub/1 7/sub/2 && echo more >> 8/sub/8 && touch 9/sub/new
        touch -r same-time stamp && echo SAME-SIZE > same-time && touch -r stamp same-time
    """)
    after = snapshot(mount)

    def assert_has_names(tree, other):
        assert [path for path in sorted(tree | other) if os.path.lexists(f"{mount.path}{path}")] == sorted(tree)

    assert_has_names(after, before)  # which also has the kernel cache the absences
    with returning(mount, before):
        report = workspace.rollback()
        assert_has_names(before, after)
    with returning(mount, after):
        workspace.rollback(report.before)
        assert_has_names(after, before)


def test_a_write_that_races_a_rollback_is_acknowledged_and_stays_out_of_the_restored_file(mount, workspace):
    (mount / "a").write_text("restored")
    workspace.savepoint("good")
    notifier = _stop_notifier(mount, workspace)
    with (mount / "a").open("wb", buffering=0) as file:
        file.write(b"wrecked")
        with _before_the_kernel_is_told(workspace, notifier, "good"):
            assert file.write(b" some more") == 10
            file.truncate(2)
        assert (mount / "a").read_text() == "restored"
    assert logged(mount, "write") == 3
    _assert_kernel_shows_what_is_stored(mount)


def test_changes_to_names_that_the_kernel_still_has_wrong_act_on_the_new_tree(mount, workspace):
    mount.sh("for name in absent replaced source target; do echo $name > $name; done; mkdir was-directory")
    workspace.savepoint("good")
    notifier = _stop_notifier(mount, workspace)
    mount.sh(
        "rm -r ./* && touch replaced source extra doomed was-directory && mkdir new && test ! -e absent -a ! -e target"
    )
    with _before_the_kernel_is_told(workspace, notifier, "good"):
        with (mount / "absent").open("a") as file:
            file.write("appended\n")
        (mount / "replaced").unlink()
        (mount / "source").rename(mount / "target")
        (mount / "doomed").write_text("made anew\n")
        assert errno_of((mount / "extra").unlink) == errno.ENOENT
        assert errno_of((mount / "was-directory").unlink) == errno.EISDIR
        assert errno_of((mount / "new/a").touch) == errno.ENOENT
    assert {path.name: path.is_dir() or path.read_text() for path in mount.path.iterdir()} == {
        "absent": "absent\nappended\n", "target": "source\n", "doomed": "made anew\n", "was-directory": True,
    }  # fmt: skip
    _assert_kernel_shows_what_is_stored(mount)


def test_renaming_a_stale_name_onto_itself_does_not_bury_the_restored_directory(mount, workspace):
    mount.sh("mkdir d && touch d/restored")
    workspace.savepoint("good")
    notifier = _stop_notifier(mount, workspace)
    mount.sh("mv d elsewhere && mkdir d")
    held = os.open(mount / "elsewhere", os.O_PATH)
    with _before_the_kernel_is_told(workspace, notifier, "good"):
        os.rename(mount / "d", mount / "d")
    assert os.listdir(mount / "d") == ["restored"]
    os.close(held)


def test_an_append_that_was_being_opened_during_a_rollback_lands_at_the_restored_end(mount, workspace):
    mount.sh("echo short > a && pgfs savepoint && echo and much longer >> a && sync .pgfs")
    with ThreadPoolExecutor() as threads, (mount / "a").open() as leased:
        # A lease holds up an open just after the kernel has checked the file's attributes.
        fcntl.fcntl(leased, fcntl.F_SETSIG, signal.SIGURG)
        wait_until(lambda: errno_of(fcntl.fcntl, leased, fcntl.F_SETLEASE, fcntl.F_RDLCK) == 0)
        appending = threads.submit(append_lines, mount / "a", [1])
        wait_until(lambda: fcntl.fcntl(leased, fcntl.F_GETLEASE) == fcntl.F_UNLCK)
        workspace.rollback()
    appending.result()
    assert (mount / "a").read_text() == "short\n" + lines([1])


def test_a_listing_that_a_rollback_interrupts_brings_back_no_old_name(mount, workspace):
    mount.sh("mkdir d && cd d && seq 1000 1499 | xargs touch")
    before = snapshot(mount)
    workspace.savepoint()
    mount.sh("cd d && seq 1000 1499 | xargs rm && seq 1000 2999 | xargs touch")
    with os.scandir(mount / "d") as entries:
        next(entries)
        workspace.rollback()
        list(entries)
    assert not [name for name in range(1500, 3000) if (mount / f"d/{name}").exists()]
    assert os.stat(mount / "d/1499").st_ino == before["/d/1499"]["inode"]


def test_a_notifier_that_dies_is_replaced(mount, workspace):
    mount.sh("echo one > a && pgfs savepoint good && echo two > a && cat a")
    notifier = _stop_notifier(mount, workspace)
    with ThreadPoolExecutor() as threads:
        rollback = threads.submit(workspace.rollback, "good")
        _await_notices(notifier)
        crashes.kill(notifier)
    assert rollback.result().version
    assert (mount / "a").read_text() == "one\n"


def test_sigkill_during_an_invalidation_hangs_nobody(mount, workspace):
    mount.sh("echo one > a && pgfs savepoint good && rm a")
    notifier = _stop_notifier(mount, workspace)
    with _running([*PGFS, "-C", mount.path, "rollback", "good"], env=mount.machine.environment) as rollback:
        _await_notices(notifier)
        mount.path.stat()  # or the reader would wait for these attributes, before it takes any lock
        crashes.freeze(mount.pid)
        # The reader holds the directory's lock and waits for the daemon. The notifier waits for that lock.
        with _running(["stat", mount / "never looked up"]) as reader:
            wait_until(lambda: crashes.state(reader.pid) == "S")
            os.kill(notifier, signal.SIGCONT)
            wait_until(lambda: crashes.state(notifier) == "D")
            crashes.end_mount(mount.pid)
            assert reader.wait(30) == rollback.wait(30) == 1
    wait_until(lambda: not is_running(notifier))
    mount.mount()
    assert (mount / "a").read_text() == "one\n"


def test_rolling_back_over_and_over_under_readers_and_a_slow_database(own_machine, machines):
    own_machine.run("server", "start")
    with Proxy(own_machine.home) as network:
        mount = machines(dsn=network.dsn).mount()
        for word in ("one", "two"):
            mount.sh(f"for d in a b c; do mkdir -p $d; for f in 1 2 3; do echo {word} > $d/$f; done; done")
            mount.run("savepoint", word)
        network.delay = 0.01
        reading = "echo; until read -t 0; do ls -lR > /dev/null && cat */* > /dev/null || exit; done; echo done"
        with contextlib.ExitStack() as stack:
            readers = [stack.enter_context(_running(["bash", "-c", reading], cwd=mount.path)) for _ in range(3)]
            for reader in readers:
                reader.stdout.readline()
            for word in ("one", "two") * 4:
                mount.run("rollback", word)
                assert mount.sh("cat */*") == f"{word}\n" * 9
            assert [_ask(reader, "stop") for reader in readers] == ["done"] * 3
        mount.unmount()


def test_busy_readers_and_writers_leave_nothing_stale(pytestconfig):
    command = [sys.executable, "-m", "bench.rollbacks", "--count", "100", "--seed", "1"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
