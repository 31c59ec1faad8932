"""What a release stored opens, whole, in this version. The files in format-N never change."""

import gzip
import json
import os
import shutil
import time
from datetime import datetime
from pathlib import Path

import pytest

from tests.release import homes
from tests.release.fixtures import HERE, MOUNT_POINTS, migration_hashes, rows, seen, spool_format
from tests.support.buckets import folder, seaweed
from tests.support.clocks import YEAR, FakeClock
from tests.support.harness import Mount
from tests.support.seaweed import CREDENTIALS

__all__ = ["folder", "seaweed"]
pytestmark = pytest.mark.parametrize("stored", sorted(HERE.glob("format-*")), ids=lambda path: path.name)


@pytest.fixture
def notes(stored):
    return json.loads(gzip.decompress((stored / "notes.json.gz").read_bytes()))


@pytest.fixture
def restored(own_machine, stored):
    """A machine with the database, the key and the files of PGFS_HOME."""
    dsn = own_machine.run("server", "dsn").stdout.strip()
    own_machine.psql("drop schema if exists pgfs, pgfs_data cascade")
    dump = gzip.decompress((stored / "database.sql.gz").read_bytes()).decode()
    own_machine.execute(["psql", "-Xq", "-v", "ON_ERROR_STOP=1", dsn], input=dump)
    shutil.copy(stored / "key", own_machine.scratch / "key")
    homes.spread(own_machine, MOUNT_POINTS, json.loads((stored / "home.json").read_text()))
    return own_machine


def leave_spool(machine, stored):
    """A spool belongs to one database, and a dump makes another."""
    label = json.loads((stored / "spool/label.json").read_text())
    branch = label["branch"]
    branch["database"] = machine.psql("select pgfs_data.database_identity()")
    spools = machine.home / f"spool/{branch['database']}-{branch['workspace_uuid']}-{branch['id']}"
    spool = shutil.copytree(stored / "spool", spools / label["writer"].replace("-", ""))
    (spool / "label.json").write_text(json.dumps(label))


def require_history(machine, workspace, notes):
    assert machine.json("-w", workspace, "check", "--head", notes["head"])["ok"]
    for view, noted in notes["rows"].items():
        found = [{name: row[name] for name in noted[0]} for row in rows(machine, view, workspace)]
        assert sorted(found, key=repr) == sorted(noted, key=repr), view
    numbers = [step["task"] for step in machine.json("-w", workspace, "steps")]
    assert numbers
    assert [task["task"] for task in machine.json("-w", workspace, "tasks")] == sorted(set(numbers))
    for name, tree in notes["trees"].items():
        past = machine.mount("past", "-w", workspace, "--at", name)
        assert seen(past) == tree, name
        past.unmount()
    assert machine.run("-w", workspace, "attachment", "carrying", "note").stdout == "attached\0"


def test_its_migrations_are_unchanged(notes):
    assert notes["migrations"].items() <= migration_hashes().items(), "add a migration instead"


def test_a_spool_with_other_records_has_another_number(notes):
    assert all(notes["spool"].get(line, names) == names for line, names in spool_format().items())


def test_its_database_its_spool_and_its_mount_points_open(restored, stored, notes):
    require_history(restored, "kept", notes)
    kept, project = Mount(restored, restored.scratch / "kept"), Mount(restored, restored.scratch / "project")
    leave_spool(restored, stored)
    mounted = restored.json("mount", "--all")
    restored.daemons += [each["pid"] for each in mounted]
    assert [each["workspace"] for each in mounted] == ["encrypted", "kept", "project"]
    assert seen(restored.scratch / "encrypted") == notes["encrypted"]
    assert seen(kept) == notes["queued"]
    kept.sh("echo more >>log; pgfs rollback kinds; pgfs merge side; pgfs check")

    project.run("hooks", "uninstall", "claude")
    assert os.listdir(project) == ["adopted"]
    call = {"hook_event_name": "PreToolUse", "tool_name": "Bash", "tool_input": {"command": "ls"}, "tool_use_id": "1"}
    event = json.dumps(call | {"session_id": "one", "cwd": str(project.path)})
    restored.execute(["sh", restored.home / "hook", "claude", "before"], input=event)
    assert [step["command"] for step in project.json("steps")] == ["ls"]

    # The plan knows the original by its inode.
    (file,) = restored.home.glob("moves/*.json")
    plan = json.loads(file.read_text())
    (original := Path(plan["verified"]["original"])).mkdir()
    file.write_text(json.dumps(plan | {"inode": original.stat().st_ino}))
    again = restored.json("init", project.path)
    assert (again["already_done"], again["original"], again["entries"]) == (True, str(original), 1)


def test_its_packs_open(restored, stored, notes, folder):
    for file in stored.glob("objects/*/*/*"):
        folder.put(f"{folder.prefix}/{file.relative_to(stored / 'objects')}", file.read_bytes())
    for name, tree in notes["packed"].items():
        restored.run("-w", name, "objects", "set", folder.url, "--endpoint", folder.relay.endpoint, env=CREDENTIALS)
        folder.relay.requests.clear()
        assert seen(restored.mount(name, env=CREDENTIALS)) == tree
        assert folder.relay.sizes("GET")
        restored.run("-w", name, "check", env=CREDENTIALS)


def test_its_history_goes_on_with_true_times_if_it_is_dated_ahead(restored, machines, stored, notes):
    restored.run("server", "stop")
    clock = FakeClock(restored.scratch / "clock")
    clock.set(round(datetime.fromisoformat(notes["rows"]["operations"][0]["at"]).timestamp() - time.time()) - YEAR)
    kept = machines(restored.home, **clock.environment).mount("again", "-w", "kept")
    times = {}
    for word in ("one", "two"):
        kept.sh(f"echo {word} > word; sync .pgfs")
        times[word] = clock.ref()
    assert {word: kept.run("cat", ref, "word").stdout.strip() for word, ref in times.items()} == {
        "one": "one",
        "two": "two",
    }
    latest = datetime.fromisoformat(kept.json("log", "word")[0]["at"]).timestamp()
    assert abs(latest - float(times["two"][1:])) < 60
    old = [row for row in notes["rows"]["operations"] if row["branch"] == "main" and not row["thinned"]][-1]
    assert kept.sql(f"select pgfs.version('kept', '{old['at']}')::text as v") == [{"v": str(old["version"])}]
    kept.check()


def test_its_backup_is_restored(own_machine, stored, notes):
    own_machine.run("backup", "restore", stored / "full.backup", stored / "increment.backup", "--as", "restored")
    require_history(own_machine, "restored", notes)
