"""A command asks a workspace's mounts, and one of them is unmounted meanwhile."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import pgfs
from pgfs.daemon.control import client, protocol
from tests.support.harness import wait_until

_ENDS_SLOWLY = """
from pgfs.daemon.commit.committer import CommitPipeline

async def finish(self, finish=CommitPipeline.finish):
    open("MARK", "w").close()
    await __import__("trio").sleep(2)
    await finish(self)

CommitPipeline.finish = finish
"""
COMMANDS = {
    "Drain": [
        lambda work: work.diff("now", "side"),
        lambda work: work.merge("side"),
        lambda work: work.rollback("side@now"),
    ],
    "ListHoldings": [lambda work: work.gc()],
    "Reload": [lambda work: work.set_policy("[review]")],
}


@pytest.mark.parametrize(("kind", "command"), [(kind, each) for kind in COMMANDS for each in COMMANDS[kind]])
def test_a_command_goes_on_without_a_mount_that_has_just_ended(machine, mount, api, monkeypatch, kind, command):
    mount.run("fork", "side", "--mount", side := machine.scratch / "side")
    (side / "a").write_text("last write")
    exchange, unmounted = client._exchange, []

    def unmount_first(record, request, *arguments):
        if record.path == side and isinstance(request, getattr(protocol, kind)) and not unmounted:
            unmounted.append(machine.run("unmount", side))
        return exchange(record, request, *arguments)

    monkeypatch.setattr(client, "_exchange", unmount_first)
    with pgfs.open(mount.path) as work:
        command(work)
    assert unmounted
    assert mount.run("cat", "side", "a").stdout == "last write"


@pytest.mark.parametrize(
    ("kind", "command", "left"),
    [
        ("Save", lambda work: work.rollback(work.savepoint().name), "new"),
        ("RollBack", lambda work: work.rollback(), "old"),
        ("ListOpenFiles", lambda work: work.restore("first", "a"), "old"),
        ("Borrow", lambda work: work.restore("first", "a"), "old"),
    ],
)
def test_a_command_goes_on_when_its_own_mount_has_just_ended(mount, api, monkeypatch, kind, command, left):
    mount.sh("printf old >a; pgfs savepoint first; printf new >a")
    send, unmounted = client._send, []

    def unmount_first(connection, record, request, seconds):
        if isinstance(request, getattr(protocol, kind)) and not unmounted:
            unmounted.append(mount.unmount())
        return send(connection, record, request, seconds)

    monkeypatch.setattr(client, "_send", unmount_first)
    with pgfs.open(mount.path) as work:
        command(work)
    assert (len(unmounted), mount.run("cat", "now", "a").stdout) == (1, left)


def test_a_command_does_not_wait_out_a_mount_that_is_ending(machine, mount, api):
    mount.run("fork", "side")
    patch = _ENDS_SLOWLY.replace("MARK", str(mark := machine.scratch / "ending"))
    environment = machine.patching_daemons(patch) | {"PGFS_STALL_SECONDS": "10"}
    side = machine.mount("side", "-w", f"{mount.workspace}/side", env=environment)
    (side / "a").write_text("last write")
    log = Path(next(each["log"] for each in side.json("status")["mounts"] if each["path"] == str(side.path)))
    with ThreadPoolExecutor() as threads, pgfs.open(mount.path) as work, log.open() as logged:
        unmounted = threads.submit(side.unmount)
        wait_until(mark.exists)
        work.merge("side")
        unmounted.result()
        assert "has not answered" not in logged.read()
    assert (mount / "a").read_text() == "last write"
