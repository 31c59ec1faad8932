"""Services whose data is in the tree, with a real Redis."""

import os
import signal
import urllib.request

import pytest

from tests.support.harness import is_running, wait_until

REDIS = 'exec redis-server --bind 127.0.0.1 --port "${REDIS_PORT:?}" --dir cache'


class Redis:
    """It writes its keys only as it ends, and holds no file open until then."""

    def __init__(self, mount, *options, extra=""):
        self.mount = mount
        words = "--service", *options, "--data", "cache", "--port", "REDIS_PORT", "--", "sh", "-c", f"{REDIS} {extra}"
        self.port = int(mount.run("run", *words).stderr.partition("REDIS_PORT=")[2].partition(".")[0])

    def ask(self, *words):
        client = ["redis-cli", "-h", "127.0.0.1", "-p", self.port, *words]

        def answer():
            done = self.mount.machine.execute(client, status=None)
            return done.returncode == 0 and "LOADING" not in done.stdout and done.stdout

        return wait_until(answer).strip()


@pytest.mark.parametrize("kind", ["--sandbox", "--no-sandbox"])
def test_redis_goes_back_and_forks_with_the_files(mount, machine, kind):
    mount.run("savepoint", "empty")
    redis = Redis(mount, kind)
    redis.ask("set", "fruit", "apple")
    redis.ask("save")
    mount.run("savepoint", "apple")
    redis.ask("set", "fruit", "only in memory")
    mount.run("rollback", "apple")
    assert redis.ask("get", "fruit") == "apple"

    redis.ask("set", "fruit", "pear")
    (mount / "code").touch()
    assert "Would restart the service sh -c exec redis" in mount.run("rollback", "apple", "--dry-run").stderr
    done = mount.json("rollback", "apple")
    assert ([each["service"] for each in done["processes"]["restarted"]], redis.ask("get", "fruit")) == ([1], "apple")
    mount.run("undo")
    assert redis.ask("get", "fruit") == "pear"

    (running,) = mount.json("ps")
    assert (running["sandboxed"], running["data"]) == (kind == "--sandbox", ["/cache"])
    mount.run("restore", "empty", "code")
    assert is_running(running["host_pid"])
    said = mount.run("restore", "apple", "cache").stderr
    assert ("Restarted the service" in said, "(pid" in said) == (True, False)
    assert redis.ask("get", "fruit") == "apple"

    mount.run("fork", "try")
    fork = Redis(mount, kind, "--branch", "try")
    fork.ask("append", "fruit", " pie")
    assert (fork.ask("get", "fruit"), redis.ask("get", "fruit")) == ("apple pie", "apple")
    assert "stop --all" in mount.refused("delete", "branch", "try", "--yes")
    machine.run("-w", f"{mount.workspace}/try", "stop", "--all")
    assert not machine.json("-w", f"{mount.workspace}/try", "status")["mounts"]
    again = Redis(mount, kind, "--branch", "try")
    assert (again.port, again.ask("get", "fruit")) == (fork.port, "apple pie")
    machine.run("-w", f"{mount.workspace}/try", "stop", "--all")

    mount.run("rollback", "empty")  # which has no data directory
    assert redis.ask("dbsize") == "0"
    assert "is in use by" in machine.refused("unmount", mount.path)
    redis.ask("set", "fruit", "plum")
    machine.run("unmount", "--force", mount.path)
    mount.mount()
    assert (mount.json("ps"), b"plum" in (mount / "cache/dump.rdb").read_bytes()) == ([], True)


def test_a_service_that_detaches_itself_outlasts_a_takeover_and_follows_another_machine(mount, machines):
    redis = Redis(mount, "--no-sandbox", "--actor", "cache", extra="--daemonize yes --pidfile ''")
    redis.ask("set", "fruit", "apple")
    redis.ask("save")
    mount.run("savepoint", "apple")
    os.kill(killed := mount.pid, signal.SIGKILL)
    wait_until(lambda: mount.find_daemon() not in (None, killed))
    redis.ask("set", "fruit", "pear")
    redis.ask("save")
    assert mount.json("status")["services"] == [1]
    writers = mount.sql("select distinct actor, step from pgfs.operations where workspace = :ws and path ~ 'cache'")
    assert writers == [{"actor": "cache", "step": 1}]

    dsn = mount.machine.dsn or mount.machine.run("server", "dsn").stdout.strip()
    machines(dsn=dsn).run("-w", mount.workspace, "rollback", "apple")
    wait_until(lambda: redis.ask("get", "fruit") == "apple")
    (running,) = wait_until(lambda: (found := mount.json("ps")) and len(found) == 1 and found)
    mount.run("stop", running["pid"])
    assert (is_running(running["pid"]), mount.json("ps")) == (False, [])


def test_a_dev_server_serves_each_fork_on_its_own_port(mount, machine):
    (mount / "index.html").write_text("original")
    mount.run("fork", "try")
    mount.run("run", "--branch", "try", "--", "sh", "-c", "echo fork > index.html")
    server = "--service", "--no-sandbox", "--port", "PORT", "--", "sh", "-c", 'vite --host 127.0.0.1 --port "${PORT:?}"'

    def page(branch):
        (port,) = {each["ports"]["PORT"] for each in machine.json("-w", f"{mount.workspace}/{branch}", "ps")}
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}") as reply:
                return reply.read().decode()
        except OSError:
            return None

    try:
        mount.run("run", *server)
        mount.run("run", "--branch", "try", *server)
        assert ("original" in wait_until(lambda: page("main")), "fork" in wait_until(lambda: page("try"))) == (
            True,
        ) * 2
    finally:
        machine.run("-w", f"{mount.workspace}/try", "stop", "--all")
        mount.run("stop", "--all")


def test_failures_are_reported(mount):
    outside = "run", "--service", "--no-sandbox"
    mount.run("savepoint", "empty")
    (mount / "link").symlink_to("elsewhere")
    assert "no command nonesuch" in mount.refused(*outside, "--", "nonesuch", status=127)
    assert "Cannot keep data in link" in mount.refused(*outside, "--data", "link", "--", "true", status=125)
    assert "outside the workspace" in mount.refused(*outside, "--data", "..", "--", "true", status=125)
    assert "Only a service" in mount.refused("run", "--data", "cache", "--", "true", status=125)
    assert "not the name of a variable" in mount.refused("run", "--port", "8080", "--", "true", status=125)
    assert mount.json("ps") == []

    mount.sh("printf '#!/bin/sh\\nexec sleep 300\\n' > serve; chmod +x serve")
    mount.run(*outside, "--data", "cache", "--", "./serve")
    assert "in cache already" in mount.refused(*outside, "--data", "cache", "--", "true", status=125)
    assert "may not stop" in mount.refused("stop", "--all", status=3, env={"PGFS_ACTOR": "agent"})
    assert "did not start again. There is no command ./serve" in mount.run("rollback", "empty", status=1).stderr
    assert [each["pid"] for each in mount.json("ps")] == [None]
