"""The image's entrypoint, in namespaces that are arranged as docker/compose.yaml's containers are. It needs root."""

import os
import signal
import subprocess
import uuid
from pathlib import Path

import pytest

from tests.support import crashes
from tests.support.harness import children, wait_until

ENTRYPOINT = Path(__file__).parents[2] / "docker/entrypoint"
AGENT = ["setpriv", "--reuid=1000", "--regid=1000", "--clear-groups"]


class Container:
    """Its own pids, /dev/shm and mounts, but for what `propagation` lets through at the share."""

    def __init__(self, machine, host, share, propagation, command, environment):
        self._machine, self._environment = machine, environment
        script = 'mount --make-"$1" "$2" && mount -t tmpfs shm /dev/shm && shift 2 && exec "$@"'
        self._process = subprocess.Popen(
            ["nsenter", f"--target={host}", "--mount",
             "unshare", "--mount", "--propagation=unchanged", "--pid", "--kill-child", "--mount-proc",
             "sh", "-c", script, "sh", propagation, share, *command],
            env=machine.environment | environment, cwd="/", stdin=subprocess.DEVNULL,
        )  # fmt: skip
        (self._init,) = wait_until(lambda: children(self._process.pid))

    def run(self, *command, **options):
        entering = ["nsenter", f"--target={self._init}", "--mount", "--pid"]
        return self._machine.execute([*entering, *command], env=self._environment, **options)

    def crash(self):
        """The kernel kills init's children a moment after init. A daemon that ran in between would unmount cleanly."""
        for pid in children(self._init):
            crashes.freeze(pid)
        self.end(signal.SIGKILL)

    def end(self, number):
        if self._process.poll() is None:
            os.kill(self._init, number)
        return self._process.wait(60)


@pytest.fixture
def containers(machine):
    """The machine is a mount namespace too, so that nothing spreads to the real one."""
    share, started = machine.scratch / "share", []
    share.mkdir()
    script = 'mount --bind "$1" "$1" && mount --make-shared "$1" && echo && exec sleep 600'
    with subprocess.Popen(["unshare", "--mount", "sh", "-c", script, "sh", share], stdout=subprocess.PIPE) as host:
        assert host.stdout.readline()

        def start(propagation, command, **environment):
            started.append(Container(machine, host.pid, share, propagation, command, environment))
            return started[-1]

        start.share = share
        yield start
        for container in started:
            container.end(signal.SIGKILL)
        host.kill()


def use_control_files(sh):
    """Step 1 is a person's."""
    assert sh("cat .pgfs/steps/1/diff").stdout.endswith("+theirs\n")
    assert "may not take back step 1" in sh("echo 1 > .pgfs/revert || cat .pgfs/revert").stdout
    sh("mkdir .pgfs/savepoints/good; echo ruined > second; echo good > .pgfs/rollback")
    assert sh("head -1 .pgfs/rollback").stdout == "# done: rollback good (asked by robot)\n"
    assert sh("for each in .pgfs/history/second/*; do wc -l < $each; done").stdout == "200\n1\n200\n"


@pytest.mark.root
def test_an_agent_in_another_container_keeps_its_writes_through_a_crash_and_a_stop(machine, containers):
    work, name = containers.share / "work", f"contained-{uuid.uuid4().hex[:12]}"
    (password := machine.scratch / "password").write_text("a:b\\c\n")
    settings = {
        "PGFS_DSN": machine.dsn or machine.run("server", "dsn").stdout.strip(),
        "PGFS_HOME": str(machine.scratch / "volume"),
        "PGFS_DIRECTORY": str(work),
        "PGFS_WORKSPACE": name,
        "PGFS_OWNER": "1000:1000",
        "PGFS_OUTSIDE_ACTOR": "robot",
        "PGFS_PASSWORD_FILE": str(password),
    }

    def start_pgfs():
        container = containers("rshared", [ENTRYPOINT], **settings)
        wait_until(lambda: container.run(ENTRYPOINT, "health", status=None).returncode == 0, 60)
        return container

    agent = containers("rslave", ["sleep", "600"])

    def work_as_agent(script, **options):
        return agent.run(*AGENT, "sh", "-ec", f"cd {work}; {script}", **options)

    pgfs = start_pgfs()
    assert pgfs.run("sh", "-c", "stat -c %a /dev/shm/pgpass; cat /dev/shm/pgpass").stdout == "600\n*:*:*:*:a\\:b\\\\c\n"
    work_as_agent("seq 100 > first")
    pgfs.crash()
    assert "not connected" in agent.run(*AGENT, "touch", work / "lost", status=1).stderr

    pgfs = start_pgfs()
    assert work_as_agent("wc -l < first; seq 200 > second").stdout == "100\n"
    pgfs.run("sh", "-ec", f"cd {work}; pgfs run -- sh -c 'echo theirs > third'")
    use_control_files(work_as_agent)
    assert pgfs.end(signal.SIGTERM) == 0
    assert "Permission denied" in work_as_agent("touch unversioned", status=1).stderr
    assert not crashes.spool_files(machine.scratch / "volume")
    assert len(machine.run("-w", name, "cat", "now", "second").stdout.split()) == 200
    query = f"select distinct actor from pgfs.operations where workspace = '{name}' and kind in ('write', 'rollback')"
    query += " and step is null"
    assert machine.sql(query) == [{"actor": "robot"}]
    machine.run("-w", name, "check")


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"PGFS_DSN": ""}, "PGFS_DSN"),
        ({"PGFS_WORKSPACE": ""}, "PGFS_WORKSPACE"),
        ({"PGFS_OWNER": "agent"}, "UID:GID"),
        ({"PGFS_PASSWORD_FILE": "/"}, "Cannot read the password"),
    ],
)
def test_the_entrypoint_names_a_bad_setting(settings, complaint):
    environment = {"PATH": os.defpath, "PGFS_DSN": "unused", "PGFS_WORKSPACE": "work"} | settings
    done = subprocess.run([ENTRYPOINT], env=environment, capture_output=True, text=True, timeout=60)
    assert (done.returncode, complaint in done.stderr) == (2, True)
