"""Bad input gets one sentence with the cause, then a hint, and changes nothing."""

import os
import socket
import subprocess

import pytest

from tests.support.harness import PGFS
from tests.support.trees import snapshot


def test_an_unknown_ref(mount):
    mount.sh("echo one > a")
    before, version = snapshot(mount), mount.json("status")["version"]
    for command in (["rollback", "nope"], ["diff", "nope"], ["cat", "nope", "a"], ["ls", "nope"]):
        assert '"nope" is not a savepoint' in mount.refused(*command)
    assert '"nope" is not a savepoint' in mount.refused("log", "--since", "nope")
    assert "no savepoint yet" in mount.refused("rollback")
    past = mount.machine.scratch / "past"
    assert '"nope"' in mount.machine.refused("mount", past, "-w", mount.workspace, "--at", "nope")
    assert not past.exists()
    assert (snapshot(mount), mount.json("status")["version"]) == (before, version)


def test_a_directory_that_holds_files(new_machine):
    project = new_machine.scratch / "project"
    project.mkdir()
    (project / ".hidden").write_text("mine")
    before = snapshot(project, exact=False)
    error = new_machine.refused("mount", project)
    assert "holds files" in error
    assert "init" in error
    assert "is not a directory" in new_machine.refused("mount", project / ".hidden")
    assert "is not a directory" in new_machine.refused("mount", project / ".hidden/below")
    assert snapshot(project, exact=False) == before
    assert not new_machine.home.exists()


def test_a_mount_point_around_pgfs_home(machines):
    machine = machines(machines.scratch / "top/home")
    assert "its own data" in machine.refused("mount", machines.scratch / "top", status=2)


@pytest.mark.parametrize("dsn", ["nonsense", "mysql://host/db", "host=a port=x", "postgresql://a:99999/", "hots=a"])
def test_a_dsn_that_cannot_be_read(new_machine, dsn):
    assert "cannot be read" in new_machine.refused("--dsn", dsn, "mount", new_machine.scratch / "work", status=2)
    assert os.listdir(new_machine.scratch) == []


def test_a_dsn_where_nothing_answers(new_machine):
    work = new_machine.scratch / "work"
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as silent:
        closed.bind(("127.0.0.1", 0))
        for listener, reason in ((closed, "connection refused"), (silent, "did not answer")):
            dsn = f"host=127.0.0.1 port={listener.getsockname()[1]} connect_timeout=1"
            assert reason in new_machine.refused("mount", work, env={"PGFS_DSN": dsn})
    assert os.listdir(new_machine.scratch) == []


def test_no_postgresql(new_machine):
    empty = {"PGFS_PG_BIN": str(new_machine.scratch)}
    assert "apt-get install postgresql" in new_machine.refused("mount", new_machine.scratch / "work", env=empty)
    failed = [f["name"] for f in new_machine.json("doctor", status=1, env=empty) if not (f["ok"] or f["optional"])]
    assert failed == ["PostgreSQL"]
    assert os.listdir(new_machine.scratch) == []


def test_no_fuse_device(new_machine):
    hide = 'mount -t tmpfs tmpfs /dev && exec "$@"'
    namespace = ["unshare", "--mount", *["--map-root-user"] * (os.geteuid() != 0), "sh", "-c", hide, "sh"]
    error = new_machine.execute([*namespace, *PGFS, "mount", new_machine.scratch / "work"], status=1).stderr
    assert error.startswith("pgfs: This machine has no /dev/fuse.\nhint: ")
    assert os.listdir(new_machine.scratch) == []


def test_a_mount_that_fails_leaves_no_workspace(new_machine):
    script = (
        "import sys; from pgfs.api.mounts import mounting; mounting.mount(sys.argv[1], options=('no_such_option',))"
    )
    work = new_machine.scratch / "new/work"
    assert "no_such_option" in new_machine.execute([PGFS[0], "-c", script, work], status=1).stderr
    assert not work.parent.exists()
    assert new_machine.json("workspaces") == []


def test_a_busy_mount_point(mount):
    machine = mount.machine
    mount.sh("echo one > a && mkdir inner")
    assert "is busy" in machine.refused("mount", mount.path)
    assert "is busy" in machine.refused("mount", "/proc")
    assert "inside the pgfs mount" in machine.refused("mount", mount / "inner")
    assert f"pgfs unmount {mount.path}" in machine.refused("unmount", mount / "inner")
    with subprocess.Popen(["sleep", "60"], cwd=mount / "inner") as user:
        assert f"in use by sleep (pid {user.pid})" in machine.refused("unmount", mount.path)
        assert (mount / "a").read_text() == "one\n"
        machine.run("unmount", "--force", mount.path)
        user.kill()
    assert os.listdir(mount) == []
    assert "not a pgfs mount point" in machine.refused("unmount", mount.path)


def test_names(mount):
    mount.run("savepoint", "taken")
    assert "already" in mount.refused("savepoint", "taken")
    for name in (
        "",
        "a/b",
        "a@b",
        " x",
        "x" * 129,
        "bell\a",
        "caf\udce9",
        "main",
        "now",
        "14:03",
        "2026-12-25",
        "5m ago",
    ):
        mount.refused("savepoint", name, status=2)
    assert [savepoint["name"] for savepoint in mount.json("savepoints")] == ["taken"]
    assert "no workspace named" in mount.machine.refused("-w", "absent", "log")
    assert "no branch named" in mount.machine.refused("-w", f"{mount.workspace}/absent", "log")


def test_paths(mount):
    mount.sh("mkdir d")
    assert "nothing at /absent" in mount.refused("cat", "now", "absent")
    assert "is a directory" in mount.refused("cat", "now", "d")
    assert "outside the workspace" in mount.refused("cat", "now", "../elsewhere", status=2)
    assert "not in a pgfs mount" in mount.machine.refused("status", status=2)
    assert "not a directory" in mount.machine.refused("-C", "/no/such/place", "status", status=2)


def test_wrong_usage(new_machine):
    for arguments in (["frobnicate"], ["mount"], ["log", "--nope"], ["log", "-n", "x"], ["diff", "a", "b", "c"]):
        assert "--help" in new_machine.refused(*arguments, status=2)
    assert "needs a workspace" in new_machine.refused("mount", new_machine.scratch / "past", "--at", "now", status=2)
    error = new_machine.refused("mount", new_machine.scratch / "work", status=2, env={"PGFS_CACHE_MIB": "lots"})
    assert "PGFS_CACHE_MIB" in error


def test_sql(mount):
    assert "syntax error" in mount.refused("sql", "selec 1")
    assert "read-only" in mount.refused("sql", "delete from pgfs_data.operation returning 1")
    for statement in ("copy (select 1) to stdout", "select"):
        assert "no columns" in mount.refused("sql", statement)
    assert "infinity" in mount.refused("sql", f"select pgfs.tree('{mount.workspace}', 'infinity'::timestamptz)")
    assert '".."' in mount.refused("sql", f"select pgfs.read('{mount.workspace}', '/a/../b')")
    assert "no workspace named" in mount.refused("sql", "select * from pgfs.tree('absent', 'now')")


def test_an_empty_path_is_not_the_current_directory(mount):
    """It is what an unset variable gives."""
    for command in (
        "mount", "unmount", "init", "eject", "health", "import", "export now", "fork new --mount", "backup create",
        "backup verify", "key create", "policy set", "savepoint --attach", "init --encrypt --key-file",
    ):  # fmt: skip
        assert " is empty." in mount.machine.refused(*command.split(), "", cwd=mount, status=2), command
    assert [branch["mounts"] for branch in mount.json("branches")] == [[str(mount.path)]]
