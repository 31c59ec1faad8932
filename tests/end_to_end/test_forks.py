"""Forking, merging and deleting from a shell."""

import json
import os
import pty
import signal
import subprocess
from pathlib import Path

import pgfs
from tests.support.harness import PGFS, wait_until
from tests.support.pairs import files
from tests.support.trees import snapshot, timestamp

TABLES = ("operation", "inode_version", "entry_version", "block_version", "chunk", "segment", "batch", "branch")


def row_counts(mount):
    workspace = mount.machine.psql(f"select id from pgfs_data.workspace where name = '{mount.workspace}'")
    counts = ", ".join(f"(select count(*) from pgfs_data.{table} where workspace = {workspace})" for table in TABLES)
    return lambda: dict(zip(TABLES, map(int, mount.machine.psql(f"select {counts}").split("|")), strict=True))


def test_a_fork_copies_nothing_and_can_start_from_any_ref(mount):
    mount.sh("mkdir d; for n in $(seq 50); do seq $n > d/$n; done")
    then, tree = timestamp(), snapshot(mount)
    mount.sh("rm -r d; pgfs savepoint")
    counts = row_counts(mount)
    before = counts()
    mount.run("fork", "past", "--at", then)
    written = {table: count - before[table] for table, count in counts().items() if count != before[table]}
    assert written == {"operation": 1, "segment": 1, "batch": 1, "branch": 1}

    child = mount.machine.scratch / "child"
    made = mount.machine.json("-w", f"{mount.workspace}/past", "fork", "child", "--mount", child)
    assert (made["parent"], made["mount"]) == ("past", str(child))
    assert snapshot(child) == tree
    assert [(b["name"], b["parent"], b["mounts"]) for b in mount.json("branches")] == [
        ("main", None, [str(mount.path)]), ("past", "main", []), ("child", "past", [str(child)]),
    ]  # fmt: skip


def test_a_fork_that_is_refused_leaves_no_branch(mount, api):
    mount.sh("mkdir ../full; touch ../full/f; pgfs savepoint saved")
    for arguments, status, words in [
        (["main"], 1, "already"),
        (["saved"], 2, "would read as a savepoint"),
        (["14:03"], 2, "would read as a time"),
        (["new", "--mount", "../full"], 1, "full"),
    ]:
        assert words in mount.refused("fork", *arguments, status=status)
    assert [branch["name"] for branch in mount.json("branches")] == ["main"]


def test_deleting_never_breaks_a_descendant(mount, api):
    mount.sh("echo 1 > f")
    with pgfs.open(mount) as main:
        main.savepoint("start")
        parent = Path(main.fork("parent", mount=mount.machine.scratch / "parent").mount)
        (parent / "f").write_text("2")
        main.fork("child", at="parent")
        assert "is mounted" in mount.refused("delete", "branch", "parent", "--yes")
        pgfs.unmount(parent)
        assert "--yes" in mount.refused("delete", "branch", "parent", status=2)
        assert main.delete_branch("parent", dry_run=True).dry_run
        kept = mount.json("delete", "branch", "parent", "--yes")["version"]
        main.delete_savepoint("start")

        assert ([b.name for b in main.branches()], main.savepoints()) == (["main", "child"], [])
        assert [main.read(ref, "f") for ref in ("child", "child@start", kept)] == [b"2", b"1\n", b"2"]
        main.merge("child")
        assert files(mount) == {"f": "2"}
        assert main.read(main.fork("parent", at="child@start").branch, "f") == b"1\n"


def test_deleting_a_workspace_asks_and_erases_only_that(mount, api):
    doomed = mount.machine.mount("doomed", "-w", f"{mount.workspace}-doomed")
    for each in (mount, doomed):
        each.sh("echo same > f")
    doomed.run("fork", "branch")
    counts = row_counts(doomed)
    assert "is mounted" in mount.refused("delete", "workspace", doomed.workspace, "--yes")
    doomed.unmount()
    for answer, status in ((b"\n", 1), (b"y\n", 0)):
        assert all(counts().values())
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        command = [*PGFS, "delete", "workspace", doomed.workspace, "--now"]
        done = subprocess.run(command, stdin=terminal, env=mount.machine.environment, capture_output=True, timeout=60)
        os.close(keyboard)
        os.close(terminal)
        assert done.returncode == status
    assert not any(counts().values())
    assert mount.run("cat", "now", "f").stdout == "same\n"


def test_a_conflict_is_listed_and_exits_with_3(pair):
    pair.diverge("echo 0 | tee a $'b\\e[2J'", "echo 1 > a; rm b*", "echo 2 | tee a b*")
    done = pair.ours.run("merge", "side", status=3)
    assert done.stdout.splitlines() == [
        "content   a           changed on both sides, in the same or adjacent lines",
        'deletion  "b\\033[2J"  ours deleted it, and theirs changed it',
    ]
    assert "2 paths, so nothing was changed" in done.stderr
    assert len(json.loads(pair.ours.run("merge", "side", "--json", status=3).stdout)["conflicts"]) == 2
    token = pair.ours.run("merge", "side", "--theirs", "--dry-run", "--", "a").stderr.split()[-1]
    assert pair.ours.run("merge", "side", "--theirs", "--expect", token, "--", "a").stdout.startswith("M\ta\nMerged")
    assert "Undid the merge" in pair.ours.run("undo").stdout
    pair.ours.refused("merge", "side", "--theirs", "--expect", token, status=3)
    assert files(pair.ours) == {"a": "1"}


def test_a_merge_that_is_killed_leaves_the_old_tree_and_a_usable_mount(pair):
    pair.diverge(theirs="for n in $(seq 20); do echo $n > $n; done")
    machine, waiting = pair.ours.machine, "select count(*) from pg_locks where not granted and locktype = 'advisory'"
    workspace = machine.psql(f"select id from pgfs_data.workspace where name = '{pair.ours.workspace}'")
    dsn = machine.dsn or machine.run("server", "dsn").stdout.strip()
    pair.main.version()
    pair.side.version()
    # Each batch takes this lock, so the merge stops inside its transaction.
    with subprocess.Popen(["psql", "-XAtq", dsn], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as psql:
        print(f"select pg_advisory_lock(1885824627, {workspace});", file=psql.stdin, flush=True)
        psql.stdout.readline()
        with subprocess.Popen([*PGFS, "-C", pair.ours, "merge", "side"], env=machine.environment) as merge:
            wait_until(lambda: machine.psql(f"{waiting} and objid = {workspace}") != "0")
            merge.send_signal(signal.SIGKILL)
    pair.ours.sh("echo after > after")
    assert files(pair.ours) == {"after": "after"}
    pair.main.merge("side")
    assert len(files(pair.ours)) == 21
