"""The private server."""

import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import plain_user
from tests.support.harness import is_running, wait_until


@pytest.mark.parametrize("name", ["with a space, a comma and 'quotes'", "long-" * 40 + "é"])
def test_it_works_in_an_awkward_home_that_others_cannot_enter(machines, name):
    closed = machines.scratch / "closed"
    closed.mkdir(mode=0o700)
    machine = machines(closed / name)
    mount = machine.mount("a mount, with spaces")
    mount.sh("echo one > a && pgfs savepoint && echo two > a && pgfs rollback")
    assert machine.psql(f"select convert_from(pgfs.read('{mount.workspace}', '/a', 'now'), 'UTF8')") == "one"
    assert stat.S_IMODE(closed.stat().st_mode) == 0o700


def test_first_mounts_may_race(new_machine):
    with ThreadPoolExecutor(4) as pool:
        mounts = list(pool.map(new_machine.mount, ["a/work", "b/work", "c/work", "d/other"]))
    assert sorted(mount.workspace for mount in mounts) == ["other", "work", "work-2", "work-3"]
    for mount in mounts:
        (mount / "file").write_text(mount.workspace)
    assert [mount.run("cat", "now", "file").stdout for mount in mounts] == [mount.workspace for mount in mounts]


def test_it_listens_only_on_a_socket_that_others_cannot_reach(new_machine):
    assert new_machine.psql("show listen_addresses") == ""
    cluster = new_machine.home / "server/cluster"
    for path in (new_machine.home / "server", cluster, cluster / "socket", cluster / "socket/.s.PGSQL.5432"):
        assert stat.S_IMODE(path.stat().st_mode) == 0o700
    assert Path(f"/proc/{new_machine.json('server', 'status')['pid']}").stat().st_uid != 0


def test_start_stop_and_status(new_machine):
    machine = new_machine
    assert machine.json("workspaces") == []
    assert machine.json("server", "status")["running"] is False
    assert not machine.home.exists()
    pid = machine.json("server", "start")["pid"]
    assert machine.json("server", "start")["pid"] == pid

    mount = machine.mount()
    assert str(mount.path) in machine.refused("server", "stop")
    mount.unmount()
    assert machine.json("server", "stop")["running"] is False
    assert not is_running(pid)
    assert machine.json("server", "stop")["running"] is False
    assert [workspace["name"] for workspace in machine.json("workspaces")] == ["work"]


def test_it_starts_after_a_crash_although_its_old_pid_is_in_use(new_machine):
    new_machine.psql("create table kept as select 7 n")
    state = new_machine.json("server", "status")
    os.kill(state["pid"], signal.SIGKILL)
    wait_until(lambda: not is_running(state["pid"]))
    pid_file = Path(state["directory"], "postmaster.pid")
    with subprocess.Popen(["sleep", "60"], user=pid_file.stat().st_uid) as stranger:
        pid_file.write_text(pid_file.read_text().replace(str(state["pid"]), str(stranger.pid), 1))
        assert new_machine.psql("select n from kept") == "7"
        assert stranger.poll() is None
        stranger.kill()


def test_data_of_another_major_version_is_refused(new_machine):
    version = Path(new_machine.json("server", "start")["directory"], "PG_VERSION")
    new_machine.run("server", "stop")
    version.write_text("99\n")
    cause, hint = new_machine.refused("server", "start").splitlines()
    assert "needs PostgreSQL 99" in cause
    assert "unpack-postgresql.sh 99" in hint


def test_a_plain_user_does_the_main_job(machines):
    top = machines.scratch / "plain"
    top.mkdir()
    os.chown(top, plain_user.ACCOUNT.pw_uid, plain_user.ACCOUNT.pw_gid)
    script = """
        trap 'cd /; pgfs unmount --force ~/work >&2 || true; pgfs server stop >&2' EXIT
        unset PGFS_HOME XDG_DATA_HOME
        test "$(id -u)" != 0
        pgfs mount ~/work --allow-suid || echo refused
        pgfs mount ~/work >&2
        cd ~/work
        echo precious > file && git init -q && git add -A && git commit -qm first
        pgfs savepoint >&2 && rm -rf file .git && pgfs rollback >&2
        cd .. && pgfs unmount work >&2
        touch work/stray 2>/dev/null || echo unwritable
        pgfs mount work >&2 && pgfs -C work check >&2
        git -C work fsck --strict && git -C work show HEAD:file
        psql -XAt "$(pgfs server dsn)" -c "select actor from pgfs.history('work', 'file') limit 1"
        ls ~/.local/share
    """
    done = machines().execute(plain_user.command("bash", "-ec", script), env={"HOME": str(top)})
    assert done.stdout.split() == ["refused", "unwritable", "precious", plain_user.ACCOUNT.pw_name, "pgfs"]


def test_a_restored_dump_shares_neither_mounts_nor_spools_with_the_original(new_machine):
    machine, mount = new_machine, new_machine.mount()
    mount.sh("printf one > a && pgfs savepoint && printf two > a && sync .pgfs")
    dsn = machine.run("server", "dsn").stdout.strip()
    copy = ("--dsn", f"{dsn}&dbname=copy")
    machine.psql("create database copy")
    machine.execute(["psql", "-X", "-v", "ON_ERROR_STOP=1", copy[1]], input=machine.execute(["pg_dump", dsn]).stdout)
    machine.execute(["psql", "-X", copy[1], "-c", "delete from pgfs_data.member"])
    assert machine.json(*copy, "-w", "work", "check")["ok"]

    assert "--dsn" in machine.run(*copy, "-w", "work", "rollback").stdout
    assert (mount / "a").read_text() == "two"
    assert "another database" in mount.refused(*copy, "rollback", status=2)

    machine.run("server", "stop", "--force")
    (mount / "b").write_text("precious")
    machine.run("unmount", "--force", mount.path)
    # `pgfs server start` would commit the spool at once.
    start = "from pgfs.store.private_server.server import PrivateServer; PrivateServer().start()"
    machine.execute([sys.executable, "-c", start])
    assert machine.run(*copy, "-w", "work", "ls", "now").stdout == "a\n"
    assert "has not received" in machine.run("doctor", status=1).stdout
    assert mount.run("cat", "now", "b").stdout == "precious"


def test_a_server_with_a_fixed_size_of_its_log_gets_the_one_that_fits_the_disk(new_machine):
    settings = Path(new_machine.json("server", "start")["directory"], "postgresql.conf")
    source = "select sourcefile from pg_settings where name = 'max_wal_size'"
    for own, chosen in (("", "wal.conf"), ("max_wal_size = 2GB\n", "postgresql.conf")):
        new_machine.run("server", "stop")
        text = settings.read_text().partition("include_if_exists = '../wal.conf'")[0]
        settings.write_text(f"{text}max_wal_size = 1GB\n{own}")
        (new_machine.home / "server/cluster/wal.conf").unlink()
        assert Path(new_machine.psql(source)).name == chosen
