"""Mounts and hooks outlive an upgrade."""

import contextlib
import hashlib
import json
import os
import shutil
import socket
import sysconfig
import venv
from pathlib import Path

import msgspec.inspect
import pytest

import pgfs
from pgfs.agents import launcher
from pgfs.agents.events import OversizedError
from pgfs.daemon import past_commands, registry
from pgfs.daemon.control import protocol
from pgfs.daemon.control.client import Daemon, socket_path
from pgfs.daemon.launch import MountSettings
from pgfs.daemon.sandbox.saved_state import SavedSandbox
from pgfs.daemon.steps import step_recovery
from pgfs.daemon.takeover.recovery import Facts
from pgfs.errors import PgfsError, UsageError
from pgfs.model.operations import Caller
from pgfs.model.savepoints import Savepoint
from pgfs.store.pg import migrations
from pgfs.vfs import recovery_log
from pgfs.vfs.handles import Handle
from pgfs.vfs.inode_table import KnownInode
from pgfs.vfs.past import control_files
from pgfs.vfs.past.generated import OpenFile
from pgfs.vfs.past.nodes import Node
from pgfs.vfs.past.trees import PastTree
from pgfs.vfs.staleness import Notices
from tests.support.agent import Agent
from tests.support.harness import is_running, wait_until

# As the first release sends them, with the fields that it needs in their answers. This never changes.
_LASTING = [
    ({"type": "Describe"}, {"pid", "dsn", "backlog"}),
    ({"type": "Unmount", "force": False}, {"operations", "bytes", "seconds", "problem", "rescue_branch"}),
]


class Installation:
    """A copy of pgfs that a test may upgrade, in an environment of its own."""

    def __init__(self, machine, name):
        self._machine, top = machine, machine.scratch / name
        venv.create(top)
        (packages,) = top.glob("lib/*/site-packages")
        (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
        self.package, self.python = packages / "pgfs", top / "bin/python"
        shutil.copytree(Path(pgfs.__file__).parent, self.package)
        shutil.copytree(migrations.available()[0].parent, self.package / "schema", dirs_exist_ok=True)

    def run(self, *arguments, status=0):
        return self._machine.execute([self.python, "-P", "-m", "pgfs", *arguments], status=status)

    def change(self, name, old, new):
        """As an installer does: by another file."""
        text = (file := self.package / name).read_text()
        assert old in text
        (draft := file.with_suffix(".new")).write_text(text.replace(old, new))
        draft.rename(file)

    def processes(self):
        def is_ours(pid):
            with contextlib.suppress(OSError):
                return Path(f"/proc/{pid}/cmdline").read_bytes().startswith(os.fsencode(self.python))
            return False

        return {int(pid) for pid in os.listdir("/proc") if pid.isdigit() and is_ours(pid)}


def exchange(mount, request):
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
        connection.settimeout(60)
        with socket_path(mount.machine.home / "mounts" / registry.key_of(mount.path)) as path:
            connection.connect(path)
        connection.sendall(json.dumps(request).encode() + b"\n")
        return json.loads(replies.readline())


def test_a_mount_moves_to_new_code_by_itself_but_not_to_code_that_is_broken(own_machine):
    installed, path = Installation(own_machine, "installed"), own_machine.scratch / "work"
    installed.run("mount", path)
    own_machine.dsn = installed.run("server", "dsn").stdout.strip()
    (log,), old = own_machine.home.glob("mounts/*/daemon.log"), installed.processes()
    with open(path / "journal", "ab", buffering=0) as journal:
        journal.write(b"old\n")
        installed.change("fuse/operations.py", "import errno", "import not_installed_yet")
        wait_until(lambda: "the new one does not start: ModuleNotFoundError" in log.read_text())
        journal.write(b"still old\n")
        (installed.package / "schema/9999_later.sql").write_text("create table pgfs_data.later ()")
        installed.change("fuse/operations.py", "f_namemax = MAX_NAME_BYTES", "f_namemax = 99")
        installed.change("fuse/operations.py", "import not_installed_yet", "import errno")
        wait_until(lambda: os.statvfs(path).f_namemax == 99)
        journal.write(b"new\n")
    assert own_machine.psql("select count(*) from pgfs_data.later") == "0"
    wait_until(lambda: not old & installed.processes())
    assert installed.run("-C", path, "cat", "now", "journal").stdout == "old\nstill old\nnew\n"
    installed.run("unmount", path)


def test_a_command_of_the_next_release_has_its_own_code_take_over(own_machine):
    mount, upgraded = own_machine.mount(), Installation(own_machine, "next")
    upgraded.change("daemon/control/protocol.py", "\nVERSION = ", "\nVERSION = 1 + ")
    mount.sh("echo first > a; pgfs savepoint; echo second > a")
    with (mount / "a").open() as held:
        upgraded.run("-C", mount.path, "rollback")
        assert held.read() == "first\n"
    assert mount.find_daemon() in upgraded.processes()
    assert "another release" in mount.refused("savepoint")
    assert "runs a newer pgfs" in own_machine.run("mount", "--all", status=1).stderr


def test_a_release_that_cannot_take_over_says_how_to_remount(own_machine):
    mount, upgraded = own_machine.mount(), Installation(own_machine, "next")
    upgraded.change("vfs/recovery_log.py", "\nFORMAT = ", "\nFORMAT = 1 + ")
    (mount / "a").write_text("kept")
    assert "pgfs unmount --all" in upgraded.run("mount", "--all", status=1).stderr
    assert is_running(mount.pid)
    upgraded.run("unmount", "--all")
    upgraded.run("mount", "--all")
    assert (mount / "a").read_text() == "kept"


def test_a_mount_that_may_not_migrate_waits_for_the_owner_to_do_so(own_machine, machines):
    own_machine.mount().unmount()
    token = own_machine.run("-w", "work", "token", "create", "--write").stdout.strip()
    mount = machines(dsn=token).mount("guest", "-w", "work")
    upgraded, owners = Installation(mount.machine, "next"), Installation(own_machine, "owner")
    for each in (upgraded, owners):
        (each.package / "schema/9999_later.sql").write_text("create table pgfs_data.later ()")
    assert "as the database's owner" in upgraded.run("mount", "--all", status=1).stderr
    mount.sh("echo old > a; sync .pgfs")
    owners.run("workspaces")
    upgraded.run("mount", "--all")
    assert mount.sh("echo new >> a; sync .pgfs; cat a") == "old\nnew\n"
    assert not is_running(mount.pid)
    upgraded.run("unmount", mount.path)


def test_a_mount_whose_branch_is_deleted_stays_with_the_old_code(own_machine):
    mount, upgraded = own_machine.mount(), Installation(own_machine, "next")
    mount.sh("echo kept > a; sync .pgfs")
    own_machine.psql("update pgfs_data.branch set deleted_at = now()")
    wait_until(lambda: "was deleted" in mount.log_text())
    assert "goes on with the old pgfs" in upgraded.run("mount", "--all", status=1).stderr
    assert mount.sh("cat a") == "kept\n"


def test_what_one_daemon_leaves_to_the_next_changes_only_on_purpose():
    """If the last release's rows still fit, as after a new last field with a default, put the new digest here.

    Otherwise raise FORMAT too, or an upgrade would end users' mounts.
    """
    rows = (
        KnownInode,
        Handle,
        Notices,
        PastTree,
        Node,
        OpenFile,
        control_files.Result,
        control_files.Writer,
        past_commands._Run,
        Facts,
        SavedSandbox,
        step_recovery._Host,
        step_recovery._Step,
        MountSettings,
    )

    def form(kind):
        if isinstance(kind, tuple):
            return [form(each) for each in kind]
        parts = [
            getattr(kind, name, None) for name in ("type", "types", "item_type", "item_types", "value_type", "fields")
        ]
        return [getattr(kind, "name", type(kind).__name__), *(form(part) for part in parts if part)]

    digest = hashlib.sha256(repr(form(msgspec.inspect.multi_type_info(rows))).encode()).hexdigest()[:12]
    assert (recovery_log.FORMAT, digest) == (1, "ca43c7ba4449")


def test_the_requests_that_every_release_needs_keep_their_form(mount):
    for request, fields in _LASTING:
        assert fields <= exchange(mount, request | {"added_later": 1})["result"].keys(), request
    mount.mount()


def test_an_answer_that_cannot_be_read_is_a_clear_error():
    with pytest.raises(PgfsError, match="Cannot read the answer") as error:
        protocol.decode_reply(b'{"result": {"renamed": 1}}', Savepoint)
    assert "pgfs mount --all" in error.value.hint


def test_an_error_keeps_the_nearest_kind_that_every_release_knows():
    with pytest.raises(UsageError, match="cannot judge"):
        protocol.decode_reply(protocol.encode_failure(OversizedError("it is large")), str)


def test_a_request_that_is_too_long_is_not_taken_for_the_daemons_death(mount, api):
    daemon = Daemon.reach(registry.read(registry.key_of(mount.path)))
    with pytest.raises(PgfsError, match="at most 16 MiB"):
        daemon.ask(protocol.Save(None, "x" * (20 << 20), Caller()), Savepoint)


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
