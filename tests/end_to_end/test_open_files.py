"""No command corrupts a database, crashes a running program, or leaves one writing to a dead copy unnoticed."""

import contextlib
import os
import re
import shutil
import signal
import sqlite3
import sys

import pytest

from pgfs.api.edits import revert_replay
from pgfs.errors import ConflictError
from pgfs.store.private_server import binaries
from tests.support import apps
from tests.support.apps import STORES
from tests.support.harness import is_running, wait_until
from tests.support.trees import snapshot

SQLITE = STORES["sqlite-wal"]


def _fill(mount, store, orders=2):
    mount.sh("mkdir -p data")
    with apps.running(store, mount) as app:
        assert all(app.add() for _ in range(orders))
        app.process.stdin.close()
        app.process.wait()


def _count(mount, store):
    with apps.running(store, mount) as app:
        return app.count()


def _assert_sound(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        assert database.execute("pragma integrity_check").fetchall() == [("ok",)]


def _refused(mount, app, *command):
    before = mount.json("status")["version"]
    done = mount.run(*command, status=3)
    assert f"(pid {app.pid})" in done.stderr
    assert "--stop-programs" in done.stderr
    assert app.process.poll() is None
    changes = mount.json("diff", f"v{before}", "now", "--name-status")
    assert [each for each in changes if not each["path"].endswith(("-shm", "lock.mdb"))] == []
    return done


@pytest.mark.parametrize("kind", STORES)
def test_a_rollback_waits_for_a_database_to_be_closed(mount, kind):
    _fill(mount, STORES[kind])
    mount.run("savepoint", "two")
    with apps.running(STORES[kind], mount) as app:
        assert app.add()
        _refused(mount, app, "rollback")
        _refused(mount, app, "restore", "two", "data")
        (shown,) = mount.json("rollback", "--dry-run")["programs"]
        assert (shown["pid"], shown["outcome"]) == (app.pid, "blocks")
        assert shown["reason"] == ("lock" if kind == "flock" else "database")
        assert app.add()
        assert app.count() == 4
        done = mount.run("rollback", "--stop-programs")
        assert f"(pid {app.pid})" in done.stderr
        assert app.process.wait(10) == -signal.SIGTERM
    assert _count(mount, STORES[kind]) == 2


@pytest.mark.parametrize("kind", STORES)
def test_a_database_that_does_not_change_is_in_nobodys_way(mount, kind):
    _fill(mount, STORES[kind])
    with apps.running(STORES[kind], mount) as app:
        assert app.add()
        mount.sh("echo one > source && pgfs savepoint good")
        for command in (["rollback"], ["restore", "good", "source"]):
            mount.sh("echo two > source && chmod u+x data/*")
            assert app.count() == 3
            assert mount.json(*command)["programs"] == []
            assert (mount / "source").read_text() == "one\n"
        assert app.add()
        assert app.count() == 4
    mount.remount()
    assert _count(mount, STORES[kind]) == 4


def test_shared_memory_outlasts_a_rollback_to_a_moment_when_it_was_not_written_back(mount):
    _fill(mount, SQLITE)
    with apps.running(SQLITE, mount) as app:
        assert app.add()
        mount.run("savepoint")
        assert app.add()
        mount.sh("echo one > source && sync .pgfs")
        moment = mount.sql("select max(version)::text v from pgfs.operations where workspace = :ws")[0]["v"]
        mount.sh("echo two > source")
        mount.run("rollback", f"v{moment}")
        mount.run("savepoint")  # which drops the kernel's pages
        assert app.count() == _count(mount, SQLITE) == 4


@pytest.mark.parametrize("kind", ["sqlite-wal", "sqlite-delete"])
def test_a_forced_rollback_under_inserts_leaves_a_sound_database(mount, kind):
    _fill(mount, STORES[kind], 20)
    mount.run("savepoint")
    with apps.running(STORES[kind], mount) as app:
        assert app.add()
        print("[add() for _ in range(10**6)]", file=app.process.stdin, flush=True)
        assert mount.run("rollback", status=3)
        done = mount.run("rollback", "--force")
        assert f"(pid {app.pid})" in done.stderr
        assert app.process.stdout.readline().startswith("failed")
        assert not app.add()
        app.process.stdin.close()
        assert app.process.wait(30) == 0
    assert _count(mount, STORES[kind]) == 20
    _assert_sound(mount / "data/store")


def test_every_command_refuses_and_can_stop_the_program(mount, tmp_path):
    store = STORES["sqlite-delete"]  # which holds no lock while it is idle
    insert = f"{sys.executable} -c '{store}add()'"
    _fill(mount, store)
    shutil.copytree(mount / "data", tmp_path / "data")
    mount.run("savepoint", "two")
    mount.run("fork", "other")
    mount.run("run", "--branch", "other", "--", "sh", "-c", insert)
    for command, orders in (
        (["merge", "other"], 3), (["undo"], 2), (["redo"], 3), (["import", tmp_path], 2),
        (["replay", "--step", "1"], 3), (["restore", "two", "data/store"], 2), (["revert", "--step", "2"], 2),
    ):  # fmt: skip
        if command[0] == "revert":
            mount.run("run", "--", "sh", "-c", insert)
        with apps.running(store, mount) as app:
            _refused(mount, app, *command)
            done = mount.json(*command, "--stop-programs")
            assert [(each["pid"], each["outcome"]) for each in done.get("edit", done)["programs"]] == [
                (app.pid, "stopped")
            ]
            assert app.process.wait(10) == -signal.SIGTERM
        assert _count(mount, store) == orders


@pytest.mark.parametrize("command", [["revert", "--step", "1"], ["rollback"]])
def test_a_database_does_not_come_back_beside_a_program_that_has_the_deleted_one(mount, command):
    _fill(mount, SQLITE)
    mount.sh("git init -q && echo data > .gitignore && git add -A && git commit -qm first")
    with apps.running(SQLITE, mount) as app:
        mount.run("savepoint")
        mount.run("run", "--", "git", "clean", "-fdxq")
        assert "data/store" in _refused(mount, app, *command).stderr
        mount.run(*command, "--force")
        assert not app.add()
    assert _count(mount, SQLITE) == 2


def test_no_inverse_runs_for_a_revert_that_a_program_blocks(mount, tmp_path):
    _fill(mount, STORES["flock"])
    mount.run("run", "--inverse", f"touch {tmp_path}/ran", "--", "sh", "-c", "echo more >> data/store")
    with apps.running(STORES["flock"], mount) as app:
        _refused(mount, app, "revert", "--step", "1", "--yes")
    assert not (tmp_path / "ran").exists()


def test_the_program_that_is_named_is_the_one_that_has_the_file_now(mount):
    mount.sh("echo one > lock && pgfs savepoint && echo two > lock")
    pid = int(mount.sh("exec 9>>lock && flock 9; sleep 300 >/dev/null 2>&1 & echo $!"))
    try:
        assert f"sleep 300 (pid {pid}) holds a lock on lock" in mount.refused("rollback", status=3)
    finally:
        os.kill(pid, signal.SIGKILL)


def test_a_program_that_ignores_the_request_is_killed_but_never_the_caller(mount, workspace):
    _fill(mount, STORES["flock"])
    workspace.savepoint()
    with apps.running("import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)" + STORES["flock"], mount) as app:
        assert app.add()
        workspace.rollback(stop_programs=True)
        assert app.process.wait(10) == -signal.SIGKILL
    with contextlib.closing(sqlite3.connect(mount / "own.db")) as own:
        own.execute("create table t (a)")
        with pytest.raises(ConflictError, match=rf"pid {os.getpid()}\b") as refusal:
            workspace.rollback(stop_programs=True)
    assert "yourself" in refusal.value.hint


def test_an_agent_stops_only_its_own_programs(mount):
    _fill(mount, STORES["flock"])
    mount.run("run", "--actor", "bot", "--", "sh", "-c", "echo more >> data/store")
    as_bot = {"env": {"PGFS_ACTOR": "bot"}}
    with apps.running(STORES["flock"], mount) as app:
        for option in ("--stop-programs", "--force"):
            assert f"pid {app.pid}" in mount.run("undo", option, status=3, **as_bot).stderr
        assert app.count() == 7
    with apps.running(STORES["flock"], mount, env=mount.machine.environment | as_bot["env"]) as app:
        mount.run("undo", "--stop-programs", **as_bot)
        assert app.process.wait(10) == -signal.SIGTERM


@pytest.mark.parametrize("command", [["restore", "two", "data"], ["rollback", "two"]])
def test_a_service_is_restarted_without_asking(mount, command):
    _fill(mount, SQLITE)
    mount.run("savepoint", "two")
    _fill(mount, SQLITE, 1)
    script = f"{SQLITE}import time; print('orders', count(), flush=True); time.sleep(300)"
    mount.run("run", "--service", "--", sys.executable, "-c", script)
    try:
        (service,) = mount.json("ps")
        log = mount.machine.home / service["log"]
        wait_until(lambda: log.exists() and log.read_text() == "orders 3\n")
        done = mount.run(*command)
        assert "Restarted" in done.stdout + done.stderr
        wait_until(lambda: log.read_text() == "orders 3\norders 2\n")
        assert not is_running(service["host_pid"])
    finally:
        mount.run("stop", "--all")


def test_a_database_in_another_mount_of_this_machine_counts(mount):
    _fill(mount, SQLITE)
    mount.run("savepoint", "two")
    other = mount.machine.mount("other", "-w", mount.workspace)
    with apps.running(SQLITE, other) as app:
        assert app.add()
        _refused(mount, app, "rollback")
        _refused(mount, app, "restore", "two", "data")
        mount.run("rollback", "--stop-programs")
        assert app.process.wait(10) == -signal.SIGTERM
    assert _count(other, SQLITE) == 2


@pytest.mark.parametrize("command", [["restore", "two", "data"], ["rollback", "two"]])
def test_a_database_that_another_machine_takes_back_accepts_no_more_writes(mount, machines, command):
    _fill(mount, SQLITE)
    mount.run("savepoint", "two")
    dsn = mount.machine.dsn or mount.machine.run("server", "dsn").stdout.strip()
    other = machines(dsn=dsn).mount("other", "-w", mount.workspace)
    with apps.running(SQLITE, other) as app:
        assert app.add()
        mount.run(*command)
        wait_until(lambda: not (other / "data/store-wal").exists())
        assert not app.add()
    other.unmount()
    assert _count(mount, SQLITE) == 2
    _assert_sound(mount / "data/store")


def test_a_running_postgresql_is_a_database(machine):
    user = {"user": "nobody"} if os.geteuid() == 0 else {}
    mount = machine.mount("work", "-w", f"cluster-{os.urandom(4).hex()}", *["--allow-other"] * bool(user))
    programs = binaries.find()[0]
    mount.sh("mkdir -m 777 project")
    machine.execute([programs / "initdb", "--no-sync", "-U", "test", mount / "project/data"], **user)
    mount.run("savepoint")
    server = [programs / "postgres", "-D", mount / "project/data", "-h", "", "-k", mount / "project"]
    with apps.started(server, "/", **user) as app:
        psql = ["psql", "-h", mount / "project", "-U", "test", "postgres", "-c", "create table t (a int); checkpoint"]
        wait_until(lambda: machine.execute(psql, status=None).returncode == 0)
        assert [each["pid"] for each in mount.json("rollback", "--dry-run")["programs"]] == [app.pid]
        mount.run("rollback", status=3)
        mount.run("rollback", "--stop-programs")
        assert app.process.wait(30) == 0
    assert not (mount / "project/data/postmaster.pid").exists()


def test_a_running_program_its_library_and_its_mapping_keep_their_files(mount, workspace):
    def build(word):
        mount.sh(f"""
            echo 'const char *word(void) {{ return "{word}"; }}' | cc -shared -fPIC -o new -x c - && cat new > plugin
            rm new && ln -f plugin also-plugin
        """)

    build("old")
    mount.sh("cp /bin/true shell && echo short > weights && echo 'echo old' > script")
    workspace.savepoint()
    before = snapshot(mount, exact=False)
    build("a new and longer word")
    (mount / "weights").write_bytes(weights := os.urandom(3 << 20))
    (mount / "script").write_text(f"echo started; read\n{'#' * 100_000}\necho finished\n")
    mount.sh("cat /bin/bash > shell")
    setup = """
import ctypes, mmap
word = ctypes.CDLL("./plugin").word
word.restype = ctypes.c_char_p
with open("weights") as file:
    weights = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
"""
    with (
        apps.running(setup, mount) as app,
        apps.started([mount / "shell"], mount) as shell,
        apps.started(["bash", "script"], mount) as script,
    ):
        assert shell.ask("echo started") == script.process.stdout.readline().strip() == "started"
        report = workspace.rollback()
        for _ in range(2):
            assert snapshot(mount, exact=False) == before
            assert shell.ask("printf '%05d\\n' $((6 * 7))") == "00042"
            assert app.ask("word().decode()") == "a new and longer word"
            assert app.ask("weights[-20:].hex()") == weights[-20:].hex()
            workspace.rollback(report.before)
            assert (mount / "weights").read_bytes() == weights
            workspace.rollback()
        assert script.ask("") == "finished"
        mount.sh("./shell && echo more >> shell && echo more >> plugin && cmp plugin also-plugin")
    shown = snapshot(mount, exact=False)
    mount.remount()
    assert snapshot(mount, exact=False) == shown


def test_a_shared_mapping_that_would_reach_beyond_the_restored_file_keeps_its_own(mount):
    mount.sh("echo short > shared && pgfs savepoint && truncate -s 1M shared")
    with apps.running('import mmap; file = open("shared", "r+b"); shared = mmap.mmap(file.fileno(), 0)', mount) as app:
        assert f"(pid {app.pid}) still writes to shared, which is now deleted" in mount.run("rollback").stderr
        assert app.ask("shared.__setitem__(-1, 7), shared.flush(), shared[-1]") == "(None, None, 7)"
    assert (mount / "shared").read_text() == "short\n"


def test_a_running_program_survives_what_another_mount_writes_over_it(mount):
    mount.sh("cp /bin/bash shell")
    follower = mount.machine.mount("follower", "-w", mount.workspace, "--read-only")
    with apps.started([follower / "shell"], "/") as shell:
        assert shell.ask("echo started") == "started"
        mount.sh("cat /bin/true > shell")
        wait_until(lambda: (follower / "shell").stat().st_size == os.path.getsize("/bin/true"))
        assert shell.ask("printf '%05d\\n' $((6 * 7))") == "00042"


def test_a_program_whose_database_was_swapped_leaves_no_journal_beside_the_new_one(mount):
    _fill(mount, STORES["sqlite-delete"])
    mount.run("savepoint")
    with apps.running(STORES["sqlite-delete"], mount) as app:
        assert app.add()
        mount.run("rollback", "--force")
        assert app.ask('open("data/store-journal", "w")') == "failed: OSError"
        assert app.ask('open("data/other", "w").close()') == "None"
        assert sorted(os.listdir(mount / "data")) == ["other", "store"]
        app.ask("db.close()")
        wait_until(
            lambda: app.ask('globals().update(db=sqlite3.connect("data/store", isolation_level=None))') and app.add()
        )
        assert app.count() == 3


def test_a_failure_names_the_program_that_was_stopped_for_it(mount):
    _fill(mount, SQLITE)
    mount.run("run", "--actor", "bot", "--", "sqlite3", "data/store", "delete from orders")
    farewell = "import signal; signal.signal(signal.SIGTERM, lambda *_: (add(), exit()))\n"
    with apps.running(SQLITE + farewell, mount) as app:
        done = mount.run("revert", "--step", "1", "--stop-programs", status=3)
        assert re.search(rf"conflicts at 1 path.* already stopped .*\(pid {app.pid}\)", done.stderr)


@pytest.mark.parametrize("wreck", ["mv dev.log dev.log.1", "rm dev.log", "echo old > dev.log; chmod +x dev.log"])
def test_a_log_that_is_also_being_read_goes_on_after_a_rollback(mount, wreck):
    mount.sh("echo first > dev.log && pgfs savepoint")
    with (mount / "dev.log").open() as reader, apps.started(["bash"], mount) as server:
        server.ask(f"{wreck}; exec 3>>dev.log; echo later >&3; echo")
        assert mount.run("rollback").stderr == ""
        server.ask("echo next >&3; echo")
        assert mount.sh("ls; cat dev.log") == "dev.log\nfirst\nnext\n"
        assert reader.readline() == "first\n"
    mount.remount()
    assert mount.sh("ls; cat dev.log") == "dev.log\nfirst\nnext\n"


def test_a_log_goes_on_in_a_file_whose_directory_moves_back(mount):
    """That file's own name does not change, and the kernel has it cached."""
    mount.sh("mkdir logs; echo first > logs/dev.log; pgfs savepoint; mv logs old; mkdir logs")
    pinned = os.open(mount / "old/dev.log", os.O_PATH)
    with apps.started(["bash"], mount) as server, os.fdopen(pinned):
        server.ask("exec 3>>logs/dev.log; echo later >&3; echo")
        mount.run("rollback")
        server.ask("echo next >&3; echo")
        assert mount.sh("cat logs/dev.log; stat -c %h logs/dev.log") == "first\nnext\n1\n"


def test_a_rollback_does_not_join_a_deleted_log_to_a_file_that_it_leaves_alone(mount):
    with apps.started(["bash"], mount) as server:
        server.ask("exec 3>>dev.log; echo old >&3; rm dev.log; echo new > dev.log; echo")
        mount.sh("pgfs savepoint; touch other; pgfs rollback")
        server.ask("echo next >&3; echo")
        assert mount.sh("cat dev.log; stat -c %h dev.log") == "new\n1\n"


def test_a_program_is_named_if_its_log_is_deleted(mount):
    mount.run("savepoint")
    with apps.started(["bash"], mount) as server:
        server.ask("exec 3>>dev.log; echo later >&3; echo")
        assert f"bash (pid {server.pid}) still writes to dev.log" in mount.run("rollback").stderr


@pytest.mark.parametrize("redirection", [">>", ">"])
@pytest.mark.parametrize("wreck", ["echo later >&3", "rm dev.log", "rm dev.log; echo other > dev.log"])
def test_a_log_blocks_nothing_and_goes_on_in_the_restored_file(mount, workspace, redirection, wreck):
    with apps.started(["bash"], mount) as server:
        server.ask(f"exec 3{redirection}dev.log; flock 3; echo first >&3; echo")
        workspace.savepoint("first")
        for undo in (lambda: workspace.restore("first", mount / "dev.log"), workspace.rollback) * 2:
            server.ask(f"{wreck}; echo")
            assert undo().programs == []
            server.ask("echo next >&3; echo")
            assert (mount / "dev.log").read_text() == "first\nnext\n"
    mount.remount()
    assert (mount / "dev.log").read_text() == "first\nnext\n"


def test_anothers_open_file_is_a_conflict_that_stopping_or_forcing_settles(mount, workspace):
    for option, status in (({"stop_programs": True}, -signal.SIGTERM), ({"force": True}, None)):
        mount.run("run", "--actor", "bot", "--", "sh", "-c", "echo made > notes")
        with apps.running('file = open("notes", "r+")', mount) as app:
            with pytest.raises(ConflictError, match="conflicts at 1 path"):
                revert_replay.revert(workspace, actor="bot")
            revert_replay.revert(workspace, actor="bot", **option)
            assert not (mount / "notes").exists()
            assert app.process.poll() == status


@pytest.mark.root
def test_a_filesystem_that_is_mounted_in_the_tree_is_not_detached_unasked(mount):
    mount.run("savepoint", "empty")
    mount.sh("mkdir -p data/cache; mount -t tmpfs -o size=1m none data/cache; echo only > data/cache/copy")
    try:
        mount.run("savepoint", "mounted")
        mount.sh("touch data/other")
        mount.run("rollback", "mounted")
        assert [each["path"] for each in mount.json("rollback", "empty", "--dry-run")["programs"]] == ["/data/cache"]
        for command in (("rollback", "empty"), ("restore", "empty", "data"), ("rollback", "empty", "--stop-programs")):
            assert "a filesystem is mounted at data/cache" in mount.run(*command, status=3).stderr
        assert (mount / "data/cache/copy").read_text() == "only\n"
        assert "data/cache was detached" in mount.run("rollback", "empty", "--force").stderr
        assert os.listdir(mount) == []
    finally:
        mount.machine.execute(["umount", mount / "data/cache"], status=None)
