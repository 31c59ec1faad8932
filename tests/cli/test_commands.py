import json
import os
import pty
import shutil
import signal
import stat
import subprocess

from pgfs.cli import diff_output, output
from pgfs.model.changes import Difference
from pgfs.model.overview import Overview
from tests.support import crashes
from tests.support.harness import PGFS, mounted_paths
from tests.support.trees import snapshot


def test_a_directory_remembers_its_workspace_and_a_new_one_never_joins_it(new_machine):
    first = new_machine.mount("one/app")
    (first / "mine").write_text("first")
    first.unmount()
    assert stat.S_IMODE(first.path.stat().st_mode) & 0o222 == 0
    second = new_machine.mount("two/app")
    assert (second.workspace, os.listdir(second)) == ("app-2", [])

    past = new_machine.mount("one/app", "-w", "app-2", "--at", "now")
    past.unmount()
    assert first.run("cat", "now", "mine").stdout == "first"
    first.mount()
    assert (first.workspace, os.listdir(first)) == ("app", ["mine"])
    listed = {w["name"]: (w["branches"], w["mounts"]) for w in new_machine.json("workspaces")}
    assert listed == {"app": (["main"], [str(first.path)]), "app-2": (["main"], [str(second.path)])}
    assert all(finding["ok"] or finding["optional"] for finding in new_machine.json("doctor"))


def test_a_foreground_mount_serves_through_a_crash_until_it_is_interrupted(mount):
    mount.unmount()
    with subprocess.Popen([*PGFS, "mount", mount, "--foreground"], env=mount.machine.environment, stdout=-1) as daemon:
        mount.machine.daemons.append(daemon.pid)
        assert daemon.stdout.readline().startswith(b"Mounted")
        crashes.kill(mount.find_daemon())
        (mount / "a").write_text("kept")
        daemon.send_signal(signal.SIGINT)
        assert daemon.wait(60) == 0
    assert mount.path not in mounted_paths()
    assert mount.run("cat", "now", "a").stdout == "kept"


def test_status_and_savepoints(mount):
    assert mount.json("savepoint", "-m", 'it\'s "first"; drop', env={"PGFS_ACTOR": "agent"})["name"] == "save-1"
    mount.sh("mkdir a b")
    status = mount.json("status")
    assert (status["workspace"], status["branch"]) == (mount.workspace, "main")
    assert (status["savepoint"]["name"], status["operations_since_savepoint"]) == ("save-1", 2)
    assert mount.json("savepoint")["version"] == status["version"]
    first, second = mount.json("savepoints")
    assert (first["message"], first["actor"], second["name"]) == ('it\'s "first"; drop', "agent", "save-2")
    assert "save-2" in mount.run("savepoints").stdout
    assert mount.json("rollback")["version"] is None


def test_the_latest_savepoint_is_the_default_also_after_a_rollback(mount):
    mount.sh("pgfs savepoint first && touch a && pgfs rollback && touch b && pgfs savepoint second && touch c")
    assert mount.json("rollback")["ref"] == "second"
    assert os.listdir(mount) == ["b"]


def test_a_dry_run_lists_the_changes_and_makes_none(mount):
    mount.sh("echo one > a && echo one > b && pgfs savepoint && echo two > a && rm b && mkdir c")
    before = snapshot(mount)
    assert mount.run("rollback", "--dry-run").stdout == "M\ta\nA\tb\nD\tc/\n"
    assert snapshot(mount) == before


def test_rollback_works_from_a_directory_that_was_deleted(mount):
    script = 'mkdir d && echo x > d/f && pgfs savepoint && cd d && rm -rf ../d && pgfs rollback 2>&1 && cd "$PWD" && ls'
    assert mount.sh(script).endswith('cd "$PWD"\nf\n')


def test_paths_are_relative_to_the_directory_or_to_the_root(mount):
    mount.sh("mkdir -p d/e && printf top > f && printf inner > d/f && ln -s d link")
    machine, alias = mount.machine, mount.machine.scratch / "alias"
    alias.symlink_to(mount)
    assert machine.run("cat", "now", "f", cwd=mount / "d").stdout == "inner"
    assert machine.run("cat", "now", "../../f", cwd=mount / "d/e").stdout == "top"
    assert machine.run("cat", "now", alias / "d/f", cwd=mount).stdout == "inner"
    assert machine.run("-C", alias / "d", "ls", "now").stdout == "e\nf\n"
    assert machine.run("cat", "-w", f"{mount.workspace}/main", "now", "f", cwd=mount / "d").stdout == "top"
    assert machine.run("-w", mount.workspace, "cat", "now", "/link").stdout == "d"
    assert "lrwxrwxrwx" in mount.run("ls", "now", "-l").stdout


def test_cat_and_ls_give_exact_bytes_and_attributes(mount):
    data = os.urandom(9 << 20)
    with open(mount / "big", "wb") as file:
        file.seek(5)
        file.write(data)
    os.utime(mount / "big", ns=(1, 1_234_567_891))
    assert mount.run("cat", "now", "big", text=False).stdout == bytes(5) + data
    (entry,) = mount.json("ls", "now")
    assert (entry["path"], entry["kind"], entry["size"], entry["mtime_ns"]) == (
        "/big",
        "file",
        len(data) + 5,
        1234567891,
    )
    closed = mount.machine.execute(["bash", "-c", "pgfs cat now big | head -c1 >/dev/null"], cwd=mount)
    assert closed.stderr == ""


def test_log_names_each_operation_with_its_actor(mount):
    mount.sh("mkdir d && echo one > d/a && pgfs savepoint before")
    mount.sh("mv d/a b && chmod 600 b", env={"PGFS_ACTOR": "agent"})
    mount.run("rollback")
    entries = mount.json("log")[::-1]
    assert [(entry["kind"], entry["path"], entry["in_effect"]) for entry in entries] == [
        ("init", "/", True),
        ("mkdir", "/d", True),
        ("create", "/d/a", True),
        ("write", "/d/a", True),
        ("close", "/d/a", True),
        ("rename", "/b", False),
        ("chmod", "/b", False),
        ("rollback", "/", True),
    ]
    assert (entries[4]["savepoints"], entries[7]["target"]) == (["before"], entries[4]["version"])

    def kinds(*arguments):
        return [entry["kind"] for entry in mount.json("log", *arguments)]

    assert [(e["process"], e["old_path"]) for e in mount.json("log", "--actor", "agent")] == [
        ("chmod", None),
        ("mv", "/d/a"),
    ]
    assert kinds("--since", "before") == kinds("--since", entries[4]["at"]) == ["rollback", "chmod", "rename"]
    assert len(kinds("--since", "1 week ago")) == len(entries)
    assert kinds("d") == ["rollback", "rename", "close", "write", "create", "mkdir"]
    assert "Nothing has ever been at /absent" in mount.run("log", "absent", status=2).stderr
    mount.sh("mv d e")
    assert kinds("e/a") == ["rename", "rollback", "chmod", "rename", "close", "write", "create"]
    mount.run("rollback")
    assert kinds("-n", "1") == ["rollback"]


def test_log_pages_through_everything_and_folds_writes(mount):
    with open(mount / "a", "wb", buffering=0) as file:
        for _ in range(2500):
            file.write(b"x")
    assert [entry["size"] for entry in mount.json("log") if entry["kind"] == "write"] == list(range(2500, 0, -1))
    assert "/a (2500 writes)" in mount.run("log").stdout


def test_diff_prints_a_patch_that_git_applies(mount):
    mount.sh(r"""
        seq 100 > long; printf 'no newline' > 'sp ace'; echo gone > gone; echo x > mode; echo file > kind
        printf 'a\r\nb\rc\n' > $'caf\xe9\t"'; ln -s long link; mkdir d; echo same > d/same; : > empty
        pgfs savepoint
    """)
    copy = mount.machine.scratch / "copy"
    shutil.copytree(mount, copy, symlinks=True)
    mount.sh(r"""
        sed -i '3d;50s/$/!/' long; echo 101 >> long; printf ' still' >> 'sp ace'; rm gone empty; chmod +x mode
        printf 'a\r\nB\rc\n' > $'caf\xe9\t"'; ln -sfn d link; ln -sf long kind; echo same > d/same; echo new > d/new
    """)
    patch = mount.run("diff", text=False).stdout
    mount.machine.execute(["git", "apply", "--whitespace=nowarn"], cwd=copy, input=patch, text=False)
    assert snapshot(copy, exact=False) == snapshot(mount, exact=False)

    assert mount.run("diff", "--name-status", "--", "d", "gone").stdout == "A\td/new\nD\tgone\n"
    assert mount.run("diff", "now", "save-1", "--name-status", "--", "d").stdout == "D\td/new\n"
    listed = json.loads(mount.run("diff", "--json", "--", "mode").stdout)
    assert listed == [{"path": "/mode", "change": "modified", "kind": "file", "old_path": None, "similarity": None}]
    expected = " long | 4 ++--\n 1 file changed, 2 insertions(+), 2 deletions(-)\n"
    assert mount.run("diff", "--stat", "--", "long").stdout == expected
    (mount / "long").write_bytes(b"\0")
    assert "Binary files a/long and b/long differ" in mount.run("diff", "--no-binary", "--", "long").stdout
    assert b"Binary files a/long and b/long differ" in on_terminal(mount, "diff")


def on_terminal(mount, *arguments, has_keyboard=False, **environment):
    master, terminal = pty.openpty()
    environment = mount.machine.environment | {"TERM": "xterm", "NO_COLOR": ""} | environment
    stdin = terminal if has_keyboard else subprocess.DEVNULL
    with subprocess.Popen([*PGFS, *arguments], cwd=mount, env=environment, stdin=stdin, stdout=terminal):
        os.close(terminal)
        shown = b""
        try:
            while piece := os.read(master, 65536):
                shown += piece
        except OSError:  # the program has closed its end
            os.close(master)
    return shown


def test_a_pager_gets_the_lines_and_no_more(mount):
    mount.sh("pgfs savepoint && touch a b")
    for ref, expected in (("save-1", b"> A\ta\r\n> A\tb\r\n"), ("now", b"")):
        assert on_terminal(mount, "diff", ref, "--name-status", has_keyboard=True, PAGER="sed 's/^/> /'") == expected


def test_undo_and_redo_name_their_step_and_a_revert_can_spare_steps(mount):
    bot = {"env": {"PGFS_ACTOR": "bot"}}
    mount.sh("pgfs run -- touch in-step", **bot)
    for command, said in [("undo", "Undid"), ("redo", "Redid")] * 2:
        assert f"{said} step 1, which" in mount.run(command, **bot).stdout
    mount.sh("pgfs run -- touch kept && touch plain", env={"PGFS_ACTOR": "other"})
    assert "go with --actor" in mount.refused("revert", "--step", 2, "--outside-steps", status=2)
    assert "outside any step" in mount.run("revert", "--actor", "other", "--outside-steps").stdout
    assert sorted(os.listdir(mount)) == ["in-step", "kept"]


def test_what_users_store_cannot_steer_a_terminal(mount):
    hostile = "\x1b]0;owned\x07\nforged"
    mount.run("savepoint", "-m", hostile)
    mount.sh('echo "$PGFS_ACTOR" > "$PGFS_ACTOR"', env={"PGFS_ACTOR": hostile})
    query = f"select path, text from pgfs.file_history where workspace = '{mount.workspace}'"
    for arguments in (["log"], ["savepoints"], ["ls", "now"], ["diff"], ["diff", "--stat"], ["sql", query]):
        shown = on_terminal(mount, *arguments, NO_COLOR="1")
        assert b"owned" in shown
        assert not any(control in shown for control in (b"\x1b", b"\x07", b"\nforged")), arguments
    assert b"\x1b[32m+" in on_terminal(mount, "diff")


def test_sql_as_json(mount):
    query = r"""select 1 n, 2 n, 5::bigint as version, '\x00ff'::bytea b, null z, '{"a": [1]}'::jsonb j"""
    assert mount.sql(query) == [{"n": 1, "n_2": 2, "version": "5", "b": "\\x00ff", "z": None, "j": {"a": [1]}}]
    assert mount.sql("select 1 where false") == []
    mount.sh("printf abc > a && touch -d @400000000000 a")
    query = "select sum(size), max(mtime), interval '1 month' i, (1, 'x') r from pgfs.tree(:ws); -- done"
    assert mount.sql(query, env={"TZ": "UTC"}) == [
        {"sum": 3, "max": "14645-06-30T15:06:40+00:00", "i": "1 mon", "r": {"f1": 1, "f2": "x"}}
    ]
    times = "select '2026-12-25 14:03:07.5+01'::timestamptz t, null::timestamptz n, 7::bigint base"
    assert mount.sql(times, env={"TZ": "Asia/Tokyo"}) == [{"t": "2026-12-25T13:03:07.5Z", "n": None, "base": "7"}]
    assert mount.run("sql", "select int4range(1, 2) r, '1e999'::json j").stdout.split() == ["r", "j", "[1,2)", "1e999"]


def test_a_file_that_a_directory_replaces_is_deleted(mount):
    mount.sh("echo x > a && pgfs savepoint && rm a && mkdir a && echo z > a/z")
    assert mount.run("diff", "--name-status").stdout == "D\ta\nA\ta/z\n"
    assert "pgfs diff -- a" in mount.refused("diff", "a")


def test_a_home_that_was_moved_still_knows_its_directories(machines):
    machine = machines()
    mount = machine.mount()
    (mount / "a").write_text("kept")
    machine.close()
    moved = machines(machine.home.rename(machines.scratch / "moved"))
    assert (moved.mount() / "a").read_text() == "kept"
    assert "was not mounted from" in machine.refused("-C", mount.path, "status")


def test_a_daemon_that_does_not_answer_can_be_listed_and_unmounted(new_machine):
    mount = new_machine.mount()
    (mount / "a").write_text("kept")
    os.kill(mount.pid, signal.SIGSTOP)
    assert f"(pid {mount.pid}) does not answer" in new_machine.run("doctor", status=1).stdout
    new_machine.run("unmount", "--force", mount.path)
    assert mount.run("cat", "now", "a").stdout == "kept"


def test_a_list_of_changes_that_is_cut_short_says_so(capfd):
    changes = [Difference(f"/{name}", "added", "file") for name in "abc"]
    diff_output.print_changes(Overview(changes), 3)
    diff_output.print_changes(Overview(changes), 1)
    output.flush()
    assert capfd.readouterr().out == "A\ta\nA\tb\nA\tc\nA\ta\n... and 2 more: --json lists them all\n"
