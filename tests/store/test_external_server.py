"""A server named by a DSN."""

import contextlib
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pgfs.store.pg import migrations
from tests.support.harness import PGFS, children
from tests.support.servers import ForeignServer


@pytest.fixture
def foreign(own_machine):
    server = ForeignServer(own_machine)
    yield server
    own_machine.unmount_all()
    server.stop()


def test_a_role_without_superuser_rights_does_the_main_job(machines, foreign):
    machine = machines(dsn=foreign.pairs())
    with ThreadPoolExecutor(3) as pool:  # each finds the database empty
        assert list(pool.map(lambda _: machine.json("workspaces"), range(3))) == [[]] * 3
    assert machine.psql("select count(*) from pgfs_data.migration") == str(len(migrations.available()))
    assert machine.psql("select rolsuper from pg_roles where rolname = current_user") == "f"
    assert machine.psql("select string_agg(extname, ',') from pg_extension") == "plpgsql"

    mount = machine.mount()
    mount.sh("echo one > a && pgfs savepoint && echo two > a && pgfs rollback")
    texts = machine.psql("select string_agg(trim(text, e'\\n'), ' ' order by version) from pgfs.file_history")
    assert texts == "one two one"
    assert not (machine.home / "server").exists()
    mount.check()

    stranger = machines(dsn=foreign.uri())
    assert (stranger.mount("twice", "-w", "work") / "a").read_text() == "one\n"


def test_no_message_file_or_process_listing_shows_the_password(machines, foreign):
    machine, path = machines(), machines.scratch / "work"
    command = [*PGFS, "--dsn", foreign.uri(), "mount", path, "--foreground", "--json"]
    with subprocess.Popen(command, env=machine.environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as daemon:
        machine.daemons.append(daemon.pid)
        shown = [b"".join(iter(daemon.stdout.readline, b"}\n")).decode()]
        # The directory's server is used without being named again.
        for arguments in (["savepoint"], ["status"], ["status", "--json"], ["workspaces"]):
            shown.append(machine.run("-C", path, *arguments).stdout)
        shown.append(machine.run("--dsn", foreign.pairs(), "doctor").stdout)
        shown.append(machine.run("-C", path, "sql", input="\\! cat /proc/$PPID/cmdline\nselect 6 * 7;").stdout)
        assert "42" in shown[-1]
        assert "psql" in shown[-1]
        shown += [Path(f"/proc/{pid}/cmdline").read_text() for pid in (daemon.pid, *children(daemon.pid))]
        machine.run("unmount", path)
        shown.append(daemon.communicate(timeout=60)[1].decode())
    assert daemon.returncode == 0

    for dsn in (foreign.uri(password="s3cret-wrong"), foreign.uri(database="absent"), foreign.uri(password="1/s3cret")):
        shown.append(machine.refused("--dsn", dsn, "workspaces", status=None))
    for misplaced in (["workspaces", foreign.uri()], ["-w", foreign.uri(), "status"], ["ls", foreign.pairs()]):
        shown.append(machine.refused(*misplaced, status=2))
    shown.append(machine.refused("--dsn", f"dbname={foreign.uri()}", "workspaces", status=2))
    shown.append(machine.refused("mount", path))  # the password was not remembered
    for file in machine.home.rglob("*"):
        with contextlib.suppress(OSError):
            shown.append(file.read_text(errors="replace"))
    assert [text for text in shown if "s3cret" in text] == []
    assert json.loads(machine.run("mount", path, "--json", env={"PGFS_DSN": foreign.uri()}).stdout)["created"] is False


def test_a_database_that_cannot_be_used_is_refused_with_the_reason(machines, foreign):
    machine, path = machines(), machines.scratch / "work"
    for dsn, reason in (
        (foreign.uri(password="wrong"), "password authentication failed"),
        (foreign.uri(database="absent"), '"absent" does not exist'),
        (foreign.uri(database="latin"), "LATIN1"),
        (foreign.uri(user="guest"), "GRANT CREATE"),
    ):
        assert reason in machine.refused("--dsn", dsn, "mount", path)
        assert not path.exists()
        assert reason in machine.run("--dsn", dsn, "doctor", status=1).stdout

    owner = machines(dsn=foreign.uri())
    owner.run("workspaces")
    owner.psql("insert into pgfs_data.migration values ('9999_teleport', now())")
    assert 'Database "shop" has migration 9999_teleport' in owner.refused("mount", path)
    assert owner.psql("select count(*) from pgfs.workspaces") == "0"
