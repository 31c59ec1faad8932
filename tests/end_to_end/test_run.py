"""`pgfs run`."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pgfs.api.mounts import all_mounts, mounting
from pgfs.api.runs import run_command
from pgfs.api.steps import run_namespace
from pgfs.daemon import registry
from pgfs.errors import PgfsError
from tests.support import plain_user
from tests.support.handles import Workspace
from tests.support.harness import PGFS, is_running, mounted_paths, wait_until


@pytest.fixture
def workspace(mount, api):
    """With a fork named try."""
    (mount / "src").mkdir()
    (mount / "src/answer.py").write_text("ANSWER = 42\n")
    with Workspace.open(mount.path) as opened:
        opened.fork("try")
        yield opened


def private_mounts(workspace):
    return [r.path for r in registry.records() if r.private and r.branch.workspace == workspace.branch.workspace]


def start(mount, *arguments, **options):
    command = [*PGFS, "-C", mount.path, "run", *arguments]
    return subprocess.Popen(command, env=mount.machine.environment, **({"stdout": subprocess.PIPE} | options))


def test_tests_in_a_fork_see_its_source_through_an_editable_install(mount, workspace):
    mount.sh(f"{sys.executable} -m venv --without-pip .venv")
    site = next(mount.path.glob(".venv/lib/*/site-packages"))
    (site / "__editable__.answer.pth").write_text(f"{mount.path}/src\n")  # as pip install -e writes it
    (mount / "test_answer.py").write_text("from answer import ANSWER\nassert ANSWER == 42, ANSWER\n")
    tests, beside = ".venv/bin/python -B test_answer.py", mount.machine.scratch / "beside"
    workspace.fork("broken", mount=beside)
    (beside / "src/answer.py").write_text("ANSWER = 41\n")
    mount.machine.execute(tests.split(), cwd=beside)  # the trap: at another path they pass, on the original's source

    script = f"echo installed > {site}/new.py; {tests}"
    for directory in (mount.path, beside):
        done = mount.machine.run("-C", directory, "run", "--branch", "broken", "--", "sh", "-c", script, status=1)
        assert "AssertionError: 41" in done.stderr
    assert (beside / site.relative_to(mount.path) / "new.py").read_text() == "installed\n"
    assert not (site / "new.py").exists()
    mount.sh(tests)

    with run_namespace.run_context(workspace, "broken"), pytest.raises(PgfsError, match="is in use"):
        mounting.unmount(beside)
    assert beside in mounted_paths()


def test_the_command_works_in_the_same_place_and_pgfs_in_it_acts_on_the_branch(mount, workspace):
    script = """
        pwd -P; echo "${LC_CTYPE-unset}"; echo "ANSWER = 1" > answer.py; pgfs savepoint inside >&2; rm answer.py
        pgfs run --branch try -- pgfs rollback >&2; cat answer.py
        pgfs mount ../../elsewhere 2>&1 | head -1
        yes | head -1; echo "${PIPESTATUS[0]}" >&$EXTRA
    """
    reading, writing = os.pipe()
    for name in ("LANG", "LC_ALL", "LC_CTYPE"):
        mount.machine.environment.pop(name, None)
    done = mount.machine.run(
        "run", "--branch", "try", "--actor", "ann", "bash", "-ec", script,
        cwd=mount / "src", pass_fds=[writing], env={"EXTRA": str(writing)},
    )  # fmt: skip
    refusal = "pgfs: Cannot mount from inside pgfs run --branch."
    assert done.stdout.splitlines() == [f"{mount.path}/src", "unset", "ANSWER = 1", refusal, "y"]
    assert int(os.read(reading, 9)) == 128 + signal.SIGPIPE
    os.close(reading), os.close(writing)
    assert (mount / "src/answer.py").read_text() == "ANSWER = 42\n"
    assert mount.sql("select branch, actor from pgfs.savepoints where workspace = :ws and name = 'inside'") == [
        {"branch": "try", "actor": "ann"}
    ]
    assert private_mounts(workspace) == []


def test_runs_share_a_private_mount_until_the_last_ends(mount, workspace):
    script = "echo $0 >> log; echo ready; read line; echo $0 >> log; cat log"
    first, second = (start(mount, "--branch", "try", "sh", "-c", script, name, stdin=subprocess.PIPE) for name in "ab")
    assert [run.stdout.readline() for run in (first, second)] == [b"ready\n"] * 2
    (place,) = private_mounts(workspace)
    assert place not in [record.path for record in all_mounts.wanted()]
    first.communicate(b"\n", 60)
    assert sorted(second.communicate(b"\n", 60)[0].split()) == [b"a", b"a", b"b", b"b"]
    assert (first.returncode, second.returncode, place.exists(), (mount / "log").exists()) == (0, 0, False, False)

    with start(mount, "--branch", "try", "sh", "-c", "echo c >> log; echo $$; exec sleep 60") as killed:
        command = int(killed.stdout.readline())
        killed.kill()
    wait_until(lambda: not is_running(command))
    assert run_command.run(workspace, ["sh", "-c", "exit $(wc -l < log)"], branch="try").exit_status == 5
    assert private_mounts(workspace) == []


def test_statuses_and_signals_are_passed_on(mount, workspace):
    (mount / "script").write_text("exit 7\n")
    assert "Permission denied" in mount.refused("run", "./script", status=126)
    assert "no command absent" in mount.refused("run", "--", "absent", status=127)
    assert "nowhere" in mount.refused("run", "--branch", "nowhere", "--", "true", status=125)
    assert "--bogus" in mount.refused("run", "--bogus", "--", "true", status=125)
    (mount / "script").chmod(0o755)
    assert run_command.run(workspace, ["./script"]).exit_status == 7
    assert run_command.run(workspace, ["sh", "-c", "kill -TERM $$"]).exit_status == 128 + signal.SIGTERM
    for command, actor in (([], None), ("true", None), (["a\0"], None), (["true"], ""), (["true"], "x" * 257)):
        with pytest.raises(PgfsError, match=r"list of words|actor's name"):
            run_command.run(workspace, command, actor=actor)
    (mount / "later").mkdir()
    with Workspace.open(mount / "later") as later, pytest.raises(PgfsError, match=r"Cannot enter .*/later on .*/try"):
        run_command.run(later, ["true"], branch="try")
    assert private_mounts(workspace) == []

    script = "trap 'echo hup' HUP; trap 'exit 9' TERM; echo ready; while :; do sleep 0.02; done"
    with start(mount, "sh", "-c", script) as run:
        for expected, number in ((b"ready\n", signal.SIGHUP), (b"hup\n", signal.SIGTERM)):
            assert run.stdout.readline() == expected
            run.send_signal(number)
    assert run.returncode == 9

    terminal, its_end = pty.openpty()
    command = ["setsid", "--ctty", *PGFS, "-C", mount.path, "run", "sh", "-c", "echo ready; exec sleep 60"]
    with subprocess.Popen(command, env=mount.machine.environment, stdin=its_end, stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        os.write(terminal, b"\x03")
    os.close(terminal), os.close(its_end)
    assert run.returncode == -signal.SIGINT


def test_a_plain_user_keeps_its_identity_and_gains_no_rights(machines):
    """Mounts propagate here, as under systemd: the branch must not leak out, nor the original come back in."""
    top = machines.scratch / "plain"
    top.mkdir()
    os.chown(top, plain_user.ACCOUNT.pw_uid, plain_user.ACCOUNT.pw_gid)
    script = """
        trap 'cd /; pgfs unmount --all --force >&2; pgfs server stop >&2' EXIT
        unset PGFS_HOME XDG_DATA_HOME
        cd; mkfifo started resume
        pgfs mount work >&2 && echo main > work/file && pgfs -C work fork try >&2
        pgfs -C work run --branch try --actor ann -- sh -ec '
            id -u; grep CapEff /proc/self/status; echo try > file; echo > ~/started; read line < ~/resume
            cat ~/work/file; pgfs cat now file' &
        read -t 60 line <> started
        cat work/file > outside
        pgfs unmount --force work >&2 && pgfs mount work >&2
        echo > resume; wait $!
        cat outside work/file
        pgfs -w work sql --json "select actor from pgfs.file_history where text = e'try\\n'" | grep -ow ann
    """
    command = plain_user.command("bash", "-ec", script)
    if os.geteuid() == 0:
        command[2:2] = ["sh", "-c", 'mount --make-rshared / && exec "$@"', "sh"]
    done = machines().execute(command, env={"HOME": str(top)})
    uid = str(plain_user.ACCOUNT.pw_uid)
    assert done.stdout.split() == [uid, "CapEff:", "0" * 16, "try", "try", "main", "main", "ann"]
    assert not list(Path(top, ".local/share/pgfs/runs").glob("*/"))
