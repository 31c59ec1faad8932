"""Migrating format 1 changes nothing that SQL shows, and changes nothing at all unless it finishes."""

import gzip
import json
import subprocess

import pytest

from bench import migration
from pgfs.api.connection import ServerConnection
from pgfs.errors import NoRoomError
from pgfs.store.private_server.disk_space import Space
from tests.release.fixtures import HERE
from tests.support.harness import Machine

STORED = HERE / "format-1"


@pytest.fixture
def old(own_machine):
    """It has a DSN, so that psql() runs no command of pgfs."""
    machine = Machine(own_machine.home, own_machine.scratch, own_machine.run("server", "dsn").stdout.strip())
    machine.psql("drop schema pgfs, pgfs_data cascade")
    dump = gzip.decompress((STORED / "database.sql.gz").read_bytes()).decode()
    machine.execute(["psql", "-Xq", "-v", "ON_ERROR_STOP=1", machine.dsn], input=dump)
    return machine


def test_it_survives_a_kill_and_leaves_every_view_and_moment_as_it_was(old):
    survey = migration.Survey(old, "kept")
    assert survey.views >= 9
    assert survey.moments == 12
    migration.kill_before_commit(old)
    survey.require_same()
    migration.migrate(old)
    survey.require_same()
    head = json.loads(gzip.decompress((STORED / "notes.json.gz").read_bytes()))["head"]
    assert old.json("-w", "kept", "check", "--head", head)["ok"]


def test_it_waits_for_a_long_query_and_says_so(old):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | {"env": old.environment, "text": True}
    with subprocess.Popen(["psql", "-XAtq", old.dsn], **pipes) as reader:
        print("begin; select from pgfs.operations limit 0; select 1;", file=reader.stdin, flush=True)
        assert reader.stdout.readline() == "1\n"
        command = subprocess.Popen([*old.program, "workspaces"], **pipes)
        assert any("waiting for other sessions" in line for line in command.stderr)
    assert "kept" in command.communicate()[0]
    assert command.returncode == 0


def test_it_is_refused_while_a_mount_of_the_first_release_is_alive(old):
    old.psql(
        "create or replace function pgfs_data.is_alive(seen_at timestamptz) returns boolean language sql return true"
    )
    assert "pgfs unmount --all" in old.refused("workspaces")
    assert old.psql("select count(*) from pgfs_data.migration") == "15"


def test_it_checks_for_room_first(old, monkeypatch):
    monkeypatch.setenv("PGFS_HOME", str(old.home))
    monkeypatch.setattr(Space, "spare", lambda _: 1 << 20)
    with ServerConnection(None) as server, pytest.raises(NoRoomError, match="upgrading the database needs 8"):
        assert server.database
    assert old.psql("select count(*) from pgfs_data.migration") == "15"
