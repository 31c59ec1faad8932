"""A daemon and the hooks outlive an upgrade, so they meet the commands of another release."""

import json
import socket
import sys

import pytest

from pgfs.agents import launcher
from pgfs.agents.events import OversizedError
from pgfs.daemon import protocol, registry
from pgfs.daemon.client import Daemon, socket_path
from pgfs.errors import PgfsError, UsageError
from pgfs.model.operations import Caller
from pgfs.model.reports import Savepoint
from tests.support.agent import Agent

_AS_THE_NEXT_RELEASE = """
import runpy, sys, types
from pathlib import Path
import pgfs.daemon

source = (Path(pgfs.daemon.__file__).parent / "protocol.py").read_text()
module = pgfs.daemon.protocol = sys.modules["pgfs.daemon.protocol"] = types.ModuleType("pgfs.daemon.protocol")
exec(source.replace("\\nVERSION = ", "\\nVERSION = 1 + "), module.__dict__)
runpy.run_module("pgfs", run_name="__main__")
"""
# As the first release sends them, with the fields that it needs in their answers. This never changes.
_BACKLOG = {"operations", "bytes", "seconds", "problem", "rescue_branch"}
_LASTING = [
    ({"type": "Describe"}, {"pid", "dsn", "backlog"}),
    ({"type": "Measure"}, {"backlog", "share"}),
    ({"type": "Probe", "seconds": 20}, None),
    ({"type": "Drain", "write_back": True, "seconds": None}, None),
    ({"type": "CatchUp"}, None),
    ({"type": "Forget"}, None),
    ({"type": "Reload"}, None),
    ({"type": "Unmount", "force": False}, _BACKLOG),
]


def exchange(mount, request):
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
        connection.settimeout(60)
        with socket_path(mount.machine.home / "mounts" / registry.key_of(mount.path)) as path:
            connection.connect(path)
        connection.sendall(json.dumps(request).encode() + b"\n")
        return json.loads(replies.readline())


@pytest.mark.long
def test_the_next_release_reads_and_remounts_and_is_told_why_it_cannot_do_more(mount):
    def upgraded(*arguments, status=0):
        return mount.machine.execute([sys.executable, "-P", "-c", _AS_THE_NEXT_RELEASE, *arguments], status=status)

    (mount / "a").write_text("first")
    mount.run("savepoint", "saved")
    (mount / "a").write_text("second")
    assert upgraded("-C", mount.path, "cat", "now", "a").stdout == "second"
    for command in (["rollback"], ["restore", "saved", "a"]):
        said = upgraded("-C", mount.path, *command, status=1).stderr
        assert ("another release" in said, "pgfs unmount --all" in said) == (True, True)
    upgraded("unmount", mount.path)
    mount.mount()
    assert (mount / "a").read_text() == "second"


def test_the_lasting_requests_keep_their_form(mount):
    saving = {"type": "Save", "name": "s", "message": None, "caller": [], "protocol": protocol.VERSION}
    assert "unknown field" in exchange(mount, {"only_if": "clean"} | saving)["failure"]["cause"]
    for request, fields in _LASTING:
        result = exchange(mount, request | {"added_later": 1})["result"]
        assert result is None if fields is None else fields <= result.keys(), request
    mount.mount()


def test_an_answer_that_cannot_be_read_is_a_clear_error():
    with pytest.raises(PgfsError, match="Cannot read the answer") as error:
        protocol.decode_reply(b'{"result": {"renamed": 1}}', Savepoint)
    assert "pgfs mount --all" in error.value.hint


def test_an_error_keeps_the_nearest_kind_that_every_release_knows():
    with pytest.raises(UsageError, match="cannot judge"):
        protocol.decode_reply(protocol.encode_failure(OversizedError("it is large")), str)


@pytest.mark.long
def test_a_request_that_is_too_long_is_not_taken_for_the_daemons_death(mount, api):
    daemon = Daemon.reach(registry.read(registry.key_of(mount.path)))
    with pytest.raises(PgfsError, match="at most 16 MiB"):
        daemon.ask(protocol.Save(None, "x" * (20 << 20), Caller()), Savepoint)


@pytest.mark.long
def test_the_next_mount_mends_hooks_whose_script_has_moved(own_machine):
    mount = own_machine.mount()
    mount.run("hooks", "install", "claude")
    script = own_machine.home / "hook"
    script.write_text(script.read_text().replace(str(launcher.SCRIPT), "/gone/hook.py"))
    assert mount.json("hooks", "status", "claude")[0]["state"] == "stale"
    mount.remount()
    agent = Agent(mount, "claude")
    try:
        agent.shell("touch a")
    finally:
        agent.close()
    assert [step["command"] for step in mount.json("steps")] == ["touch a"]
