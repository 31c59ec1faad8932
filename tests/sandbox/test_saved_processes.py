"""These need root and CRIU 4.2, which scripts/setup --dev installs."""

import socket
import subprocess
import sys

import pytest

from tests.support.harness import PGFS, wait_until

pytestmark = pytest.mark.root


def test_a_server_is_rolled_back_with_its_memory_and_a_fork_runs_beside_it(mount, box):
    box.sh(f"{box.server} >/tmp/log 2>&1 &")
    assert box.count() == 1
    mount.run("savepoint", "--processes", "one")
    assert [box.count(), box.count()] == [2, 3]
    box.sh("sleep 300 >/dev/null 2>&1 &")
    done = mount.json("rollback", "one")["processes"]
    assert [[each["command"] for each in done[key]] for key in ("stopped", "restored")] == [
        [box.server, "sleep 300"],
        [box.server],
    ]
    assert box.count() == 2
    assert box.sh("grep -c GET /tmp/log") == "2\n"

    assert f"Port {box.port} is in use" in mount.run("fork", "beside", "--at", "one").stderr
    assert [box.sh(box.client, "--branch", "beside") for _ in range(3)] == ["2\n", "3\n", "4\n"]
    assert box.count() == 3
    mount.run("stop", "--all")
    mount.remount()
    mount.run("gc", "--keep", "0s")
    mount.run("rollback", "one")
    assert box.count() == 2


def test_memory_is_shared_between_savepoints(mount, box):
    program = "import os, time; held = os.urandom(30_000_000); open('ready', 'w').close(); time.sleep(300)"
    box.sh(f'{sys.executable} -c "{program}" >/dev/null 2>&1 &')
    wait_until((mount / "ready").exists)
    sizes = [mount.json("quota")["stored"]]
    for _ in range(2):
        mount.run("savepoint", "--processes")
        sizes.append(mount.json("quota")["stored"])
    assert (sizes[1] - sizes[0] > 30_000_000, sizes[2] - sizes[1] < 1_000_000) == (True, True)


@pytest.mark.parametrize("output", ["pipe", "file", "socket"])
def test_a_run_that_is_waited_for_comes_back_and_can_be_saved_again(mount, box, output):
    words = [*PGFS, "-C", str(mount.path), "run", "--sandbox", "--", "sh", "-c", f"echo hello; {box.server} 2>&1 | cat"]
    near, far = socket.socketpair()
    with near, far, (mount.machine.scratch / "output").open("w") as file, open(__file__) as source:
        given, stream = {"pipe": [subprocess.PIPE] * 2, "file": [source, file], "socket": [far, far]}[output]
        with subprocess.Popen(words, env=mount.machine.environment, stdin=given, stdout=stream, stderr=stream) as run:
            assert box.count() == 1
            mount.run("savepoint", "--processes", "first")
            mount.run("rollback", "first")
            assert run.wait(30) == 137
    assert box.count() == 2
    mount.run("savepoint", "--processes", "second")
    assert box.count() == 3
    mount.run("rollback", "second")
    assert box.count() == 3


def test_a_service_and_a_survivor_of_a_rollback_are_saved(mount, box):
    box.sh("sleep 300 >/dev/null 2>&1 &")
    mount.run("run", "--service", "--", *box.server.split())
    mount.run("savepoint", "plain")
    box.sh("touch /srv/probe")
    mount.run("rollback", "plain")
    assert box.count() == 1
    mount.run("savepoint", "--processes", "both")
    assert box.count() == 2
    done = mount.json("rollback", "both")["processes"]
    assert (len(done["restored"]), done["restarted"], box.count()) == (2, [], 2)
    assert len(mount.json("rollback", "plain")["processes"]["restarted"]) == box.count() == 1


def test_a_failed_dump_saves_nothing_and_leaves_the_processes_running(mount, box):
    box.sh(f"{box.server} >/dev/null 2>&1 &")
    assert box.count() == 1
    program = "import ctypes, os; (c := ctypes.CDLL(None)).syscall(425, 8, bytes(120)); os.mknod('ready'); c.pause()"
    box.sh(f'{sys.executable} -c "{program}" >/dev/null 2>&1 &')  # CRIU cannot save an io_uring
    wait_until((mount / "ready").exists)
    assert "cannot be saved. CRIU failed" in mount.refused("savepoint", "--processes", "never")
    mount.run("stop", mount.json("ps")[-1]["pid"])
    box.sh("{ sleep 300 | cat & } >/dev/null 2>&1")
    assert "share a pipe" in mount.refused("savepoint", "--processes", "never")
    assert [each["name"] for each in mount.json("savepoints") if not each["automatic"]] == []
    assert box.count() == 2


def test_a_failed_restore_leaves_the_files_restored_and_says_what_is_missing(mount, box):
    needed = mount.machine.scratch / "needed"
    needed.touch()
    box.sh(f"echo then > file; sleep 301 <{needed} >/dev/null 2>&1 & sleep 302 >/dev/null 2>&1 &")
    mount.run("savepoint", "--processes", "then")
    box.sh("echo now > file")
    needed.unlink()
    done = mount.run("rollback", "then", status=1)
    assert "sleep 301" in done.stderr.partition("did not come back")[0]
    assert f" {needed} " in done.stderr
    assert ((mount / "file").read_text(), box.commands()) == ("then\n", ["sleep 302"])


def test_processes_are_restored_only_as_this_machine_saved_them(own_machine):
    mount = own_machine.mount()
    mount.run("run", "--service", "--", "sleep", "300")
    mount.run("savepoint", "--processes", "saved")
    mount.run("stop", "--all")
    own_machine.psql("update pgfs_data.savepoint set attachments = attachments #- '{0,chunks,0}'")
    assert "changed since" in mount.run("rollback", "saved", status=1).stderr
    assert mount.json("ps") == []


@pytest.mark.parametrize(
    ("script", "reason"), [(None, "there is no"), ("echo Version: 3.17.1", "version 3.17"), ("exit 1", "does not run")]
)
def test_without_a_working_criu_the_flag_is_refused(machine, script, reason):
    program = machine.scratch / "criu"
    if script:
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
    environment = {"PGFS_CRIU": str(program)}
    mount = machine.mount("work", "-w", machine.scratch.name, env=environment)
    assert reason in mount.refused("savepoint", "--processes")
    assert mount.json("savepoints") == []
    assert reason in machine.run("doctor", env=environment, status=None).stdout


def test_a_workspace_at_its_quota_saves_no_processes(mount, box):
    box.sh("sleep 300 >/dev/null 2>&1 &")
    mount.run("quota", "1")
    assert "quota" in mount.refused("savepoint", "--processes", "over", status=3)
    assert ([each["command"] for each in mount.json("ps")], "over" in mount.run("savepoints").stdout) == (
        ["sleep 300"],
        False,
    )
