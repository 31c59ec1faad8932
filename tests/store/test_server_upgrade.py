"""`pgfs server upgrade`, from PostgreSQL 15 to conda-forge's newest, and keeping the old version installed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pgfs.store.private_server import binaries
from tests.support import programs
from tests.support.harness import is_running, wait_until

OLD, NEW = programs.CACHE / "postgresql-15/bin", programs.CACHE / "postgresql/bin"
KILLED = Path(__file__).parents[1] / "transfer/killed.py"


@pytest.fixture
def old(machines):
    """Its server has version 15 and a table of the user's, and PGFS_PG_BIN now names the newest."""
    machine = machines(PGFS_PG_BIN=str(OLD))
    machine.psql("create table kept as select 7 n")
    machine.environment["PGFS_PG_BIN"] = str(NEW)
    return machine


def running_version(machine):
    """The server answers with its data, and nothing of an upgrade is left."""
    assert machine.psql("select n from kept") == "7"
    assert not (machine.home / "server/cluster/upgrade").exists()
    return int(machine.psql("show server_version_num")) // 10_000


def with_program(machine, name, script):
    """The newest version's programs, of which one is a script that can call the original as $real."""
    directory = machine.scratch / "bin"
    directory.mkdir(mode=0o755)
    for program in NEW.iterdir():
        if program.name != name:
            (directory / program.name).symlink_to(program)
    (directory / name).write_text(f"#!/bin/sh\nreal={NEW / name}\n{script}\n")
    (directory / name).chmod(0o755)
    machine.environment["PGFS_PG_BIN"] = str(directory)


def test_everything_comes_along_and_mounts_go_on(old):
    old.psql('''create database "it's \\\\ mine"''')
    old.psql("alter system set work_mem = '17MB'")
    live, away = old.mount("live"), old.mount("away")
    live.sh("echo one > a && pgfs savepoint first && echo two > a")
    live.run("backup", "create", old.scratch / "full")
    old.run("server", "stop", "--force")
    (away / "spooled").write_text("only in the spool")
    old.run("unmount", "--force", away.path)
    old.run("server", "start")

    assert str(live.path) in old.refused("server", "upgrade", status=3)
    planned = old.json("server", "upgrade", "--force", "--dry-run")
    assert (planned["before"], planned["upgraded"], running_version(old)) == ("15", False, 15)
    assert old.json("server", "upgrade", "--force")["upgraded"]
    assert running_version(old) == int(planned["after"]) > 15

    live.sh("echo three > a && sync .pgfs && pgfs rollback first")
    assert (live / "a").read_text() == "one\n"
    live.run("backup", "create", "--since", old.scratch / "full", old.scratch / "increment")
    live.check()
    assert old.run("-w", "away", "cat", "now", "spooled").stdout == "only in the spool"
    assert old.psql("show work_mem") == "17MB"
    assert old.psql("select count(*) from pg_database where datname like 'it%mine'") == "1"
    assert not old.json("server", "upgrade")["upgraded"]

    del old.environment["PGFS_PG_BIN"]
    old.run("server", "stop", "--force")
    assert running_version(old) == int(planned["after"])


def test_a_kill_at_any_point_leaves_one_whole_server(old):
    # While pg_upgrade has a server of its own on the old data, which outlives them both.
    pid_file = old.home / "server/cluster/data/postmaster.pid"

    def binary_upgrade_server():
        try:
            pid = int(pid_file.read_text().split()[0])
            return pid if b"\0-b\0" in Path(f"/proc/{pid}/cmdline").read_bytes() else None
        except (OSError, IndexError):
            return None

    mount = old.mount()
    with subprocess.Popen([*old.program, "server", "upgrade", "--force"], env=old.environment) as upgrade:
        orphan = wait_until(binary_upgrade_server, 120)
        upgrade.kill()
    mount.sh("echo precious > a && sync .pgfs")  # the mount brings the server back by itself
    assert not is_running(orphan)
    assert running_version(old) == 15
    mount.unmount()

    def killed(*point):
        old.execute([sys.executable, KILLED, *point, "server", "upgrade"], status=-9)

    killed("return", "UpgradeDirectory._rename")
    assert not (old.home / "server/cluster/data").exists()
    assert old.json("server", "status")["postgresql"] == "15"
    assert running_version(old) == 15
    killed("return", "UpgradeDirectory.swap")
    assert running_version(old) > 15
    assert old.run("-w", "work", "cat", "now", "a").stdout == "precious\n"


def test_a_copy_that_differs_is_thrown_away(old):
    table = old.psql("select pg_relation_filepath('kept')")
    with_program(old, "pg_upgrade", f'"$real" "$@" && : > new/{table}')
    assert "kept differs" in old.refused("server", "upgrade")
    assert running_version(old) == 15


def test_it_is_refused_without_room(old):
    pid = old.json("server", "status")["pid"]
    old.environment["PGFS_RESERVE_MIB"] = str(shutil.disk_usage(old.home).free >> 20)
    for options in ((), ("--dry-run",)):
        assert "MiB" in old.refused("server", "upgrade", *options, status=3)
    assert old.json("server", "status")["pid"] == pid


def test_apt_keeps_every_server_version(tmp_path, new_machine):
    """On a scratch root, where the distribution's new version has made the old one unneeded."""
    for directory in ("etc/apt/apt.conf.d", "etc/apt/preferences.d", "var/lib/dpkg", "var/lib/apt/lists/partial"):
        (tmp_path / directory).mkdir(parents=True)
    packages = ("postgresql-15", "unneeded")
    installed = "Package: {}\nStatus: install ok installed\nArchitecture: all\nVersion: 1\n\n"
    (tmp_path / "var/lib/dpkg/status").write_text("".join(map(installed.format, packages)))
    automatic = "Package: {}\nAuto-Installed: 1\n\n"
    (tmp_path / "var/lib/apt/extended_states").write_text("".join(map(automatic.format, packages)))
    (tmp_path / "apt.conf").write_text(f'Dir "{tmp_path}/"; Dir::State::status "{tmp_path}/var/lib/dpkg/status";\n')
    apt = {"APT_CONFIG": str(tmp_path / "apt.conf")}

    def removed():
        lines = new_machine.execute(["apt-get", "--simulate", "autoremove"], env=apt).stdout.splitlines()
        return {line.split()[1] for line in lines if line.startswith("Remv ")}

    assert removed() == set(packages)
    new_machine.execute([Path(__file__).parents[2] / "scripts/keep-postgresql"], env=apt)
    assert removed() == {"unneeded"}


def test_the_unpacked_version_reads_what_the_distributions_has_stored(machines):
    """That is compressed with lz4, which not every build has."""
    installed = max(Path("/usr/lib/postgresql").glob("*/bin/postgres")).parent
    machine, place = machines(PGFS_PG_BIN=str(installed)), machines.scratch / "my programs"
    mount = machine.mount()
    mount.sh("seq 10000 > a; yes | head -c 100000 >> a || true")
    content = (mount / "a").read_text()
    machine.close()

    script = Path(binaries.__file__).with_name("unpack-postgresql.sh")
    machine.execute(["bash", script, installed.parent.name, place], timeout=280)
    machine.environment["PGFS_PG_BIN"] = str(place / "bin")
    assert machine.run("-w", "work", "cat", "now", "a").stdout == content
    assert machine.psql("select bool_or(pg_column_compression(data) = 'lz4') from pgfs_data.chunk") == "t"
    assert os.fsencode(place) in Path(f"/proc/{machine.json('server', 'status')['pid']}/cmdline").read_bytes()
