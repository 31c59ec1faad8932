import sys
from pathlib import Path

import pgfs


def test_the_mount_may_come_and_go(connect, machine):
    (directory := machine.scratch / "late").mkdir()
    with connect(machine, "-C", directory / "src", mode="legacy") as session:
        assert "is not in a pgfs mount" in session.refused("branches")
        mount = machine.mount("late")
        mount.sh("mkdir src; echo inner > src/a; echo outer > b")
        assert session("read", ref="now", path="a").endswith("\ninner\n")
        assert session("ls", ref="now", path="..") == "../b  6 bytes\n./"


def test_it_does_not_keep_its_mount_busy(connect, mount):
    with connect(mount.machine, cwd=mount.path) as session:
        session("savepoint", name="kept")
        mount.unmount()
        assert session("savepoints").startswith("kept ")


def test_it_finds_a_key_file_that_is_named_from_where_it_started(connect, machine):
    machine.run("key", "create", key := machine.scratch / "key")
    mount = machine.mount("locked", "-w", machine.scratch.name, "--encrypt", "--key-file", key)
    (mount / "a").write_text("readable\n")
    mount.unmount()
    key.rename(machine.scratch / "moved")
    with connect(machine, "-w", mount.workspace, cwd=machine.scratch, PGFS_KEY_FILE="moved") as session:
        assert session("read", ref="now", path="a").endswith("\nreadable\n")


def test_it_starts_without_its_database(connect, machine):
    with connect(machine, "-w", "any", "--dsn", f"host={machine.scratch} dbname=absent") as session:
        assert str(machine.scratch) in session.refused("savepoints")


def test_the_skill_and_the_help_do_not_import_the_sdk(machine):
    def run(*arguments):
        done = machine.execute([sys.executable, "-P", "-X", "importtime", "-m", "pgfs", *arguments])
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "click" in imported
        assert "mcp" not in imported
        return done.stdout

    assert "mcp " in run("--help")
    skill = run("mcp", "--skill")
    assert skill == (Path(pgfs.__file__).parent / "agents/SKILL.md").read_text()
    assert skill.startswith("---\nname: pgfs\ndescription: ")
