"""Who may purge, and what is asked first."""

import contextlib
import os
import pty
import signal
import subprocess

import pytest

import pgfs
from tests.support.harness import PGFS, children, is_running, wait_until
from tests.support.tenants import Landlord


def test_bad_input_changes_nothing(mount, work, secret):
    (mount / "f").write_bytes(secret)
    text = secret.decode()
    for arguments, given, cause in (
        ([], "", "either a path or a secret"),
        ([""], "", "either a path or a secret"),
        (["f", "--matching", "-"], text, "either a path or a secret"),
        (["--matching", text], "", "takes only -"),
        (["--matching", "-"], "", "from 8 bytes"),
        (["--matching", "-"], text[:7] + "\r\n", "from 8 bytes"),
        (["--matching", "-"], text * 40_000, "64 KiB"),
        (["."], "", "whole tree"),
        (["../elsewhere"], "", "outside the workspace"),
        ([".pgfs/at/now/f"], "", "only shows the past"),
    ):
        error = mount.refused("purge", "--yes", *arguments, input=given, status=2)
        assert cause in error
        assert text[:7] not in error
    assert "consent" in mount.refused("purge", "f", status=2)
    assert "consent" in mount.refused("purge", "--matching", "-", input=text, status=2)
    assert "No file was ever at /g" in mount.refused("purge", "g", "--yes")
    assert ((mount / "f").read_bytes(), work.check().purges) == (secret, [])


@pytest.mark.parametrize(("answer", "status"), [("n", 1), ("y", 0)])
def test_it_asks_on_the_terminal_when_stdin_has_the_secret(mount, secret, answer, status):
    (mount / "f").write_bytes(secret)
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", "--wait", "sh", "-c", 'echo "$KEY" | "$@"', "sh", *PGFS, "purge", "--matching", "-"]
    environment = mount.machine.environment | {"KEY": secret.decode()}
    with subprocess.Popen(command, cwd=mount, env=environment, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        while b"[y/N]" not in shown:
            shown += os.read(ours, 4096)
        os.write(ours, f"{answer}\n".encode())
        assert process.wait(60) == status
    os.close(ours)
    assert b"Would overwrite the secret in 1 row, 1 chunk" in shown
    assert ((mount / "f").read_bytes() == secret) == (answer == "n")


def test_an_agent_needs_the_right(mount, work):
    (mount / "f").write_text("kept")
    for option in ("--yes", "--dry-run"):
        mount.refused("purge", "f", option, env={"PGFS_ACTOR": "agent"}, status=3)
    assert {(decision.action, decision.verdict) for decision in work.decisions()} == {("purge", "refused")}
    assert (mount / "f").read_text() == "kept"


def test_a_tenant_needs_an_admin_token(own_machine, monkeypatch):
    monkeypatch.setenv("PGFS_HOME", str(own_machine.home))
    with contextlib.closing(Landlord(own_machine)) as house:
        house.furnish()
        house.sql.execute("delete from pgfs_data.seal; delete from pgfs_data.thinned; delete from pgfs_data.checkpoint")
        theirs = house.contents(house.theirs)
        with house.open(house.dsns["write"]) as writer, pytest.raises(pgfs.RefusedError, match="admin"):
            writer.purge("common")
        with house.open(house.dsns["admin"]) as admin:
            report = admin.purge(matching="both tenants")
            assert admin.read("start", "common") == b"************ have this\n"
            admin.purge("plain")
            assert [entry.path for entry in admin.ls("start")] == ["/common"]
            assert admin.check().ok
        assert "database" in {remnant.kind for remnant in report.remnants}
        assert house.contents(house.theirs) == theirs


def test_a_branch_that_another_machine_writes_is_purged_with_what_that_had_queued(mount, work, machines):
    (mount / "f").write_text("secret")
    work.fork("far")
    dsn = mount.machine.dsn or mount.machine.run("server", "dsn").stdout.strip()
    far = machines(dsn=dsn).mount("far", "-w", f"{mount.workspace}/far")
    (far / "f").write_text("queued")
    work.purge("f")
    (far / "g").write_text("writers go on")
    wait_until(lambda: not (far / "f").exists())
    far.sh("rm g; sync .pgfs")
    assert work.ls("far") == []


def test_what_a_dead_mount_had_queued_is_purged_too(mount, work, secret, is_dumped):
    (mount / "before").touch()
    work.savepoint()
    processes = [*children(mount.pid), mount.pid]
    for pid in processes[:-1]:
        os.kill(pid, signal.SIGSTOP)
    (mount / "f").write_bytes(secret)
    for pid in reversed(processes):
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, processes)))
    assert not is_dumped(secret)
    mount.machine.run("-w", mount.workspace, "purge", "--matching", "-", "--yes", input=secret.decode())
    mount.mount()
    assert (mount / "f").read_bytes() == b"*" * len(secret)
    assert not is_dumped(secret)


def test_tampering_is_not_sealed_over(mount, work):
    (mount / "f").write_text("kept")
    work.savepoint()
    change = (
        "update pgfs_data.operation set pid = pid {} 1 where path = '/f'"
        f" and workspace = (select id from pgfs_data.workspace where name = '{mount.workspace}')"
    )
    mount.machine.psql(change.format("+"))
    with pytest.raises(pgfs.DamageError, match="not those that were written"):
        work.purge("f")
    mount.machine.psql(change.format("-"))
    assert (mount / "f").read_text() == "kept"


def test_a_mount_of_the_past_on_another_machine_forgets_too(mount, work, machines, secret):
    (mount / "f").write_bytes(secret)
    (mount / "g").write_text("goes")
    work.savepoint("then")
    dsn = mount.machine.dsn or mount.machine.run("server", "dsn").stdout.strip()
    far = machines(dsn=dsn).mount("far", "-w", mount.workspace, "--at", "then")
    assert ((far / "f").read_bytes(), (far / "g").read_text()) == (secret, "goes")
    work.purge(matching=secret)
    wait_until(lambda: (far / "f").read_bytes() == b"*" * len(secret))
    work.purge("g")
    wait_until(lambda: not (far / "g").exists())


def test_a_purged_file_is_not_taken_for_damage_by_a_mount_that_has_yet_to_hear(mount, work, machines, secret):
    (mount / "g").write_text("goes")
    (mount / "link").symlink_to(secret.decode())
    work.savepoint("then")
    dsn = mount.machine.dsn or mount.machine.run("server", "dsn").stdout.strip()
    far = machines(dsn=dsn).mount("far", "-w", mount.workspace, "--at", "then")
    assert (far / "g").exists()
    work.purge(matching=secret)  # which empties the caches, and leaves the kernel only the name
    wait_until(lambda: str((far / "link").readlink()) == "*" * len(secret))
    work.purge("g")
    assert not (far / "g").exists()
