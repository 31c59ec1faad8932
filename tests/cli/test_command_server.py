"""The installed `pgfs` hands everyday commands to the command server. `python -m pgfs` shows what they must do."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pgfs import processes
from tests.support.agent import Agent
from tests.support.harness import PGFS, command_servers, is_running, wait_until

# It names on stderr each module that it imports, and only a command that runs in its own process imports click.
TRACED = [sys.executable, "-X", "importtime", str(Path(sys.executable).with_name("pgfs"))]
# A client gives up on a server that is slow to answer, which a test machine may well be.
_PATIENT = "import pgfs.cli.main as client; client._ANSWER_SECONDS = 100; client.main()"
PATIENT = [sys.executable, "-P", "-X", "importtime", "-c", _PATIENT]


def run(mount, *arguments, program=PATIENT, **options):
    """Whether it was served, its status, and what it printed."""
    done = mount.machine.execute([*program, *arguments], **{"status": None, "cwd": mount.path} | options)
    said = [line for line in done.stderr.splitlines() if not line.startswith("import time:")]
    return " click\n" not in done.stderr, done.returncode, done.stdout, said


@pytest.fixture
def served(mount):
    wait_until(lambda: run(mount, "status")[0])
    return mount


def test_the_installed_program_starts_a_server_and_then_imports_no_library(mount):
    wait_until(lambda: run(mount, "savepoint", program=TRACED)[:2] == (True, 0))


def test_a_command_prints_and_exits_as_in_its_own_process(served):
    served.sh("mkdir sub; echo one >sub/é; pgfs savepoint first; echo two >>sub/é; printf '\\xff' >$'\\xfe'")
    commands = [
        "log --json", "diff first", "diff --stat first -- é", "cat first é", "ls now ..", "blame é", "savepoints",
        "rollback --dry-run --json", "savepoint first", "savepoint a b", "rollback nowhere", "rollback --help",
        "-C /nowhere status", "-w nothing log", "savepoint --expires soon", "log --limit x",
    ]  # fmt: skip
    for words in map(shlex.split, commands):
        options = {"cwd": served / "sub", "env": {"TZ": "Asia/Tokyo"}}
        assert run(served, *words, **options) == (True, *run(served, *words, program=PGFS, **options)[1:]), words


def test_an_attachment_is_read_by_the_client_which_has_the_callers_rights(served):
    script = 'echo notes | "$@" savepoint kept --attach notes=-'
    assert run(served, program=["bash", "-c", script, "-", *PATIENT])[:2] == (False, 0)
    assert served.run("attachment", "kept", "notes").stdout == "notes\n"


def test_a_worker_has_the_clients_directory_umask_and_priority(served):
    script = 'umask 027; cd ..; nice "$@" "${FORK[@]}"'
    fork = "FORK=(-C work fork side --mount ../deep/side)"
    assert run(served, program=["bash", "-c", f"{fork}; {script}", "-", *PATIENT])[:2] == (True, 0)
    (daemon,) = [
        each["pid"] for each in served.machine.json("-C", served.machine.scratch / "deep/side", "status")["mounts"]
    ]
    assert os.getpriority(os.PRIO_PROCESS, daemon) == min(os.nice(0) + 10, 19)
    assert (served.machine.scratch / "deep").stat().st_mode & 0o777 == 0o750


def test_a_rollback_works_in_a_directory_that_was_deleted(served):
    served.sh("mkdir sub; echo one >sub/a; pgfs savepoint")
    script = 'cd sub; rm -r ../sub; "$@" rollback'
    assert run(served, program=["bash", "-c", script, "-", *PATIENT])[:2] == (True, 0)
    assert (served / "sub/a").read_text() == "one\n"


def test_changes_are_logged_under_the_clients_actor_step_and_pid(served):
    def last_rollback():
        query = "select actor, step, pid from pgfs.operations where workspace = :ws and kind = 'rollback'"
        return served.sql(f"{query} order by version desc limit 1")[0]

    command = f"echo changed >>a; echo $$ >../pid; exec {shlex.join(PATIENT)} rollback"
    served.run("savepoint")
    assert run(served, program=["sh", "-c", command], env={"PGFS_ACTOR": "robot"})[:2] == (True, 0)
    assert last_rollback() == {"actor": "robot", "step": None, "pid": int((served / "../pid").read_text())}

    # Without its variables, only the client's ancestors tell whose it is.
    bare = ["env", "-u", "PGFS_ACTOR", "-u", "PGFS_STEP", "sh", "-c", command]
    assert run(served, "run", "--actor", "runner", "--", *bare, program=PGFS)[:2] == (True, 0)
    assert last_rollback().items() >= {"actor": "runner", "step": 1}.items()

    served.run("hooks", "install", "gemini")
    served.run("savepoint")
    agent = Agent(served, "gemini")
    try:
        status, printed = agent.shell(command)
    finally:
        agent.close()
    assert (status, " click\n" in printed) == (0, False)
    assert last_rollback().items() >= {"actor": agent.actor, "step": 2}.items()


@pytest.mark.parametrize(
    "script",
    [
        'setpriv --no-new-privs "$@" savepoint',
        'unshare --user --map-current-user --mount "$@" savepoint',
        '"$@" savepoint >in-the-mount',
        '"$@" savepoint --attach notes=<(echo notes)',
        '"$@" savepoint <&-',
        'LD_PRELOAD=libm.so.6 "$@" savepoint',
        'ulimit -S -n 999; "$@" fork side --mount ../side',
    ],
)
def test_a_client_that_a_worker_cannot_stand_in_for_runs_the_command_itself(served, script):
    assert run(served, program=["bash", "-c", script, "-", *PATIENT])[:2] == (False, 0)


def test_an_inverse_runs_once_and_as_a_child_of_the_command(served):
    served.run("run", "--inverse", f"echo $PPID >>{served.path}/../parents", "--", "touch", "a")
    script = 'echo $$ >../pid; exec "$@" revert --step 1'
    assert run(served, program=["sh", "-c", script, "-", *PATIENT])[:2] == (False, 0)
    parents = (served / "../parents").read_text().split()
    assert (parents, os.listdir(served)) == ((served / "../pid").read_text().split(), [])


@pytest.mark.parametrize(
    ("victim", "number", "status"),
    [("client", signal.SIGINT, 130), ("client", signal.SIGKILL, -signal.SIGKILL), ("worker", signal.SIGKILL, 1)],
)
def test_a_client_and_its_worker_end_together(served, victim, number, status):
    (served / "large").write_bytes(bytes(1 << 20))
    command = [*PATIENT, "-C", served.path, "cat", "now", "large"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=served.machine.environment, **pipes) as client:
        assert client.stdout.read(1)  # the rest does not fit in the pipe
        output = os.readlink(f"/proc/{client.pid}/fd/1")
        (worker,) = [
            pid
            for pid in command_servers(served.machine.home)
            if os.path.realpath(f"/proc/{pid}/fd/1").endswith(output)
        ]
        os.kill(client.pid if victim == "client" else worker, number)
        wait_until(lambda: not is_running(worker))
        said = client.communicate()[1]
    assert (client.returncode, b"pgfs: The process that ran the command was killed" in said) == (status, status == 1)


def test_a_stuck_server_is_passed_over(served):
    stopped = command_servers(served.machine.home)

    def send(number):
        for pid in stopped:
            with contextlib.suppress(ProcessLookupError):  # the last command's worker may be among them
                os.kill(pid, number)

    try:
        send(signal.SIGSTOP)
        assert run(served, "savepoint", program=TRACED)[1] == 0
    finally:
        send(signal.SIGCONT)
    assert len(served.json("savepoints")) == 1


def test_the_server_ends_when_code_changes_and_with_the_last_mount(own_machine):
    (code := own_machine.scratch / "code").mkdir()
    mount, changed = own_machine.mount(), {"env": {"PYTHONPATH": str(code)}}
    wait_until(lambda: run(mount, "status", **changed)[0])
    (code / "module.py").touch()
    assert run(mount, "status", **changed)[:2] == (False, 0)
    wait_until(lambda: run(mount, "status", **changed)[0])
    assert command_servers(own_machine.home)
    mount.unmount()
    wait_until(lambda: not command_servers(own_machine.home))
    assert run(mount, "workspaces", cwd="/")[:2] == (False, 0)
    assert not command_servers(own_machine.home)


def test_a_daemon_that_was_started_early_in_vain_does_not_stay(mount):
    side = mount.machine.scratch / "side"
    mount.refused("fork", "main", "--mount", side)
    assert not [pid for pid in processes.pids() if str(side) in processes.arguments(pid)]


def test_a_run_on_a_branch_uses_or_ends_the_daemon_that_was_started_before_its_imports(own_machine):
    def early():
        return [pid for pid in processes.pids() if runs in processes.arguments(pid)]

    mount = own_machine.mount()
    mount.sh("echo forked >a; pgfs fork side; echo later >a")
    runs, count = f"{mount.machine.home}/runs", "sum(runs in processes.arguments(pid) for pid in processes.pids())"
    script = f"from pgfs import processes; runs = {runs!r}; print(open('a').read(), {count})"
    assert run(mount, "run", "--branch", "side", "--", sys.executable, "-c", script)[1:3] == (0, "forked\n 1\n")
    wait_until(lambda: not early())
    assert run(mount, "run", "--branch=main", "--", sys.executable, "-c", script)[1:3] == (0, "later\n 0\n")
    assert run(mount, "run", "--branch", "side", "--no-such-option", "--", "true")[1] != 0
    wait_until(lambda: not early())
