"""What a release stored opens, whole, in this version. The files in format-N never change."""

import gzip
import json
import shutil

import pytest

from tests.release.fixtures import HERE, migration_hashes, rows, seen

pytestmark = pytest.mark.parametrize("stored", sorted(HERE.glob("format-*")), ids=lambda path: path.name)


@pytest.fixture
def notes(stored):
    return json.loads(gzip.decompress((stored / "notes.json.gz").read_bytes()))


def require_history(machine, workspace, notes):
    assert machine.json("-w", workspace, "check", "--head", notes["head"])["ok"]
    for view, noted in notes["rows"].items():
        found = [{name: row[name] for name in noted[0]} for row in rows(machine, view, workspace)]
        assert sorted(found, key=repr) == sorted(noted, key=repr), view
    for name, tree in notes["trees"].items():
        past = machine.mount("past", "-w", workspace, "--at", name)
        assert seen(past) == tree, name
        past.unmount()
    assert machine.run("-w", workspace, "attachment", "carrying", "note").stdout == "attached\0"


def test_its_migrations_are_unchanged(notes):
    assert notes["migrations"].items() <= migration_hashes().items(), "add a migration instead"


def test_its_database_and_its_spool_open(own_machine, stored, notes):
    dsn = own_machine.run("server", "dsn").stdout.strip()
    own_machine.psql("drop schema if exists pgfs, pgfs_data cascade")
    dump = gzip.decompress((stored / "database.sql.gz").read_bytes()).decode()
    own_machine.execute(["psql", "-Xq", "-v", "ON_ERROR_STOP=1", dsn], input=dump)
    require_history(own_machine, "kept", notes)
    shutil.copy(stored / "key", key := own_machine.scratch / "key")
    assert seen(own_machine.mount("sealed", "-w", "sealed", "--key-file", key)) == notes["sealed"]

    # A spool belongs to one database, and a dump makes another.
    label = json.loads((stored / "spool/label.json").read_text())
    branch = label["branch"]
    branch["database"] = own_machine.psql("select pgfs_data.database_identity()")
    spools = own_machine.home / f"spool/{branch['database']}-{branch['workspace_uuid']}-{branch['id']}"
    spool = shutil.copytree(stored / "spool", spools / label["writer"].replace("-", ""))
    (spool / "label.json").write_text(json.dumps(label))
    mount = own_machine.mount("kept", "-w", "kept")
    assert seen(mount) == notes["queued"]
    mount.sh("echo more >>log; pgfs rollback kinds; pgfs merge side")
    mount.check()


def test_its_backup_is_restored(own_machine, stored, notes):
    own_machine.run("backup", "restore", stored / "full.backup", stored / "increment.backup", "--as", "restored")
    require_history(own_machine, "restored", notes)
