"""Metrics, the health check and the log, while things go wrong."""

import contextlib
import errno
import json
import os
import signal
import socket
import subprocess
import urllib.error
import urllib.request
from datetime import datetime
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from pgfs.daemon import registry
from pgfs.daemon.control.client import socket_path
from pgfs.metrics import prometheus
from tests.support import crashes
from tests.support.harness import PGFS, is_running, wait_until
from tests.support.outcomes import append_lines, errno_of
from tests.support.trees import commit, fsync

_REFUSE_COMMITS = """
    create function refuse() returns trigger language plpgsql as $$ begin raise disk_full; end $$;
    create trigger full_disk before insert on pgfs_data.operation execute function refuse()
"""


def parsed(text, mount):
    """By name, and the values of the labels that do not name the mount."""
    place = {"workspace": mount.workspace, "branch": "main", "mount": str(mount.path)}
    return {
        " ".join(
            [sample.name[5:], *(value for name, value in sample.labels.items() if name not in place)]
        ): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if place.items() <= sample.labels.items()
    }


def metrics(mount, *options):
    return parsed(mount.machine.run("metrics", *options).stdout, mount)


def state(mount, *options):
    done = mount.machine.run("health", mount.path, "--json", *options, status=None)
    report = json.loads(done.stdout)
    (found,) = report["mounts"]
    assert (done.returncode == 0) == report["ok"] == (found["state"] == "ok") == (found["hint"] is None)
    return found["state"]


def get(url):
    try:
        reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, reply.read().decode()


def test_metrics_health_and_the_log_follow_an_outage(machines, network, own_machine):
    machine = machines(dsn=network.dsn.replace("pgfs@", "pgfs:the-password@"))
    assert machine.run("health", status=1).stdout == "Nothing is mounted.\n"
    mount = machine.mount('a "b" \u00e9', "-w", "work")
    append_lines(mount / "journal", range(100))
    assert errno_of((mount / ("x" * 300)).touch) == errno.ENAMETOOLONG
    wait_until(lambda: commit(mount) or metrics(mount)["committed_operations_total"] == 102)
    before = metrics(mount)
    assert (before["up"], before["queue_operations"], before["failing"]) == (1, 0, 0)
    assert before["commit_lag_seconds_count"] == before["commit_lag_seconds_bucket +Inf"] == 102
    assert before["request_duration_seconds_count write"] == 100 < before["cache_hits_total memory"]
    assert before["request_duration_seconds_sum write"] > 0 == before["request_errors_total EIO"]
    assert before["request_errors_total ENAMETOOLONG"] > 0
    assert before["committed_bytes_total"] > 800
    assert before["resident_memory_bytes"] > 20 << 20
    assert state(mount) == "ok"
    network.cut()
    wait_until(lambda: state(mount) == "ok")

    network.refusing = True
    network.cut()
    append_lines(mount / "journal", range(10))
    assert state(mount) == "unreachable"
    wait_until(lambda: metrics(mount)["failing"] and metrics(mount)["queue_operations"] == 11)
    waited = metrics(mount)["queue_age_seconds"]
    network.heal()
    commit(mount)
    after = metrics(mount)
    assert after["commit_lag_seconds_sum"] - before["commit_lag_seconds_sum"] > waited > 0 == after["queue_age_seconds"]
    wait_until(lambda: state(mount) == "ok")  # at its next look at the branch

    own_machine.psql(_REFUSE_COMMITS)
    (mount / "refused").mkdir()
    wait_until(lambda: state(mount) == "failing")
    own_machine.psql("drop trigger full_disk on pgfs_data.operation")
    wait_until(lambda: state(mount) == "ok")

    text = mount.log_text()
    lines = [json.loads(line) for line in text.splitlines()]
    assert {(line["workspace"], line["branch"], line["mount"]) for line in lines} == {("work", "main", str(mount.path))}
    assert all(datetime.fromisoformat(line["time"]).tzinfo for line in lines)
    said = {(line["pid"], line["level"], line["message"].split()[0]) for line in lines}
    assert {(mount.pid, "info", "mounted"), (crashes.helper(mount.pid, "committer"), "warning", "Cannot")} <= said
    assert "the-password" not in text

    mount.remount()
    assert (mount / "journal").read_text()
    assert metrics(mount)["cache_misses_total memory"] > 0 < metrics(mount)["cache_misses_total disk"]
    mount.unmount()
    assert (state(mount), metrics(mount)) == ("unmounted", {})


def test_the_exporter_tells_a_live_daemon_from_a_dead_one(machine):
    mount = machine.mount("work", "-w", f"exported-{os.getpid()}")
    command = [*PGFS, "metrics", "--listen", "0", "-w", mount.workspace]
    with subprocess.Popen(command, env=machine.environment, stdout=subprocess.PIPE, text=True) as exporter:
        try:
            url = exporter.stdout.readline().split()[1].removesuffix("/metrics")
            assert url.startswith("http://127.0.0.1:")
            assert (get(f"{url}/health")[0], get(url)[0]) == (200, 404)
            assert parsed(get(f"{url}/metrics")[1], mount)["up"] == 1
            assert "in use" in machine.refused("metrics", "--listen", url.rpartition(":")[2])
            crashes.end_mount(mount.pid)
            status, body = get(f"{url}/health")
            assert (status, json.loads(body)["mounts"][0]["state"], state(mount)) == (503, "dead", "dead")
            assert parsed(get(f"{url}/metrics")[1], mount) == {"up": 0}
        finally:
            exporter.terminate()
    for address in ("", "web", "65536", ":1", "127.0.0.1:"):
        assert "[HOST:]PORT" in machine.refused("metrics", "--listen", address, status=2)


def test_health_tells_what_hangs_without_hanging(mount_remotely, network, monkeypatch):
    mount = mount_remotely()
    machine, committer = mount.machine, crashes.helper(mount.pid, "committer")
    mount.sh("mkdir a && sync .pgfs")
    network.flowing.clear()
    assert state(mount, "--timeout", 1) == "unreachable"
    network.heal()

    os.kill(committer, signal.SIGSTOP)
    (mount / "queued").mkdir()
    wait_until(lambda: state(mount, "--max-lag", 1) == "stalled")
    os.kill(committer, signal.SIGCONT)
    commit(mount)

    (machine.scratch / "link").symlink_to(mount / "a/unknown")
    os.kill(mount.pid, signal.SIGSTOP)
    assert machine.run("health", "link/x", "--timeout", 1, cwd=machine.scratch, status=1).stdout.startswith("stuck")
    monkeypatch.setenv("PGFS_HOME", str(machine.home))
    with socket_path(registry.records()[0].directory) as path, contextlib.suppress(BlockingIOError):
        while True:  # as hours of checks would
            with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as check:
                check.connect(path)
    assert state(mount, "--timeout", 1) == "stuck"
    assert metrics(mount, "--timeout", 1) == {"up": 0}
    machine.run("unmount", "--force", mount.path)
    assert not is_running(mount.pid)


@contextlib.contextmanager
def locked(machine, statement):
    """Holds what the statement locks."""
    command = ["psql", "-qAtX", "-v", "ON_ERROR_STOP=1", machine.run("server", "dsn").stdout.strip()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as psql:
        print(f"begin; {statement}; select 'locked';", file=psql.stdin, flush=True)
        assert psql.stdout.readline() == "locked\n"
        yield


def test_a_mount_is_healthy_again_after_a_rescue(mount_remotely, network, own_machine):
    mount = mount_remotely()
    assert (metrics(mount)["lease_held"], metrics(mount)["rescues_total"]) == (1, 0)
    network.refusing = True
    network.cut()
    own_machine.psql("delete from pgfs_data.member")
    mount.sh("echo queued > a")
    other = own_machine.mount("other", "-w", "work")
    other.sh("echo other > a && sync .pgfs")
    assert (state(mount), state(other)) == ("unreachable", "ok")
    network.heal()
    wait_until(lambda: metrics(mount)["rescues_total"] == 1)
    wait_until(lambda: state(mount) == "ok")
    (rescue,) = other.json("status")["rescue_branches"]
    assert mount.json("health")["mounts"][0]["rescue_branch"] == rescue
    assert rescue in mount.run("health").stdout
    assert errno_of(fsync, mount / "a") == errno.EIO
    mount.sh("echo again >> a && sync .pgfs")
    after = metrics(mount)
    assert (after["rescues_total"], after["lease_held"], after["failing"], after["queue_operations"]) == (1, 1, 0, 0)


def test_health_tells_when_a_follower_is_behind_cut_off_or_without_a_branch(machines, network, own_machine):
    writer = own_machine.mount("work")
    writer.run("fork", "side")
    follower = machines(dsn=network.dsn).mount("follower", "-w", "work", "--read-only")
    of_side = follower.machine.mount("side", "-w", "work/side", "--read-only")
    assert (state(follower), metrics(follower)["lease_held"], metrics(follower)["failing"]) == ("ok", 0, 0)

    network.refusing = True
    network.cut()
    assert state(follower) == "unreachable"
    wait_until(lambda: metrics(follower)["failing"] and metrics(follower)["staleness_seconds"] > 2)
    writer.sh("touch new && sync .pgfs")
    with locked(own_machine, "lock pgfs_data.entry_version"):
        network.heal()
        wait_until(lambda: state(follower, "--max-lag", 1) == "behind")
    wait_until(lambda: state(follower, "--max-lag", 1) == "ok")
    assert os.listdir(follower) == ["new"]

    writer.run("delete", "branch", "side", "--yes")
    wait_until(lambda: "work/side was deleted" in of_side.machine.run("health", status=None).stdout)
    assert state(of_side) == "failing"


def test_health_names_the_holder_that_writes_wait_for(mount_remotely, own_machine):
    holder, other = mount_remotely(), own_machine.mount("other", "-w", "work")
    holder.sh("touch first && sync .pgfs")
    assert (state(other), metrics(other)["lease_held"], metrics(holder)["lease_held"]) == ("ok", 0, 1)
    os.kill(committer := crashes.helper(holder.pid, "committer"), signal.SIGSTOP)
    (holder / "queued").mkdir()
    with subprocess.Popen(["timeout", "100", "mkdir", other / "waits"]) as waiting:
        try:
            wait_until(lambda: metrics(other)["lease_wait_seconds"] > 11, 60)  # by then the mount reports it
            assert (state(other), state(other, "--max-lag", 5)) == ("ok", "waiting")
            assert str(holder.path) in own_machine.run("health", "--max-lag", 5, status=1).stdout
            assert "Writes are waiting" in other.log_text()
            assert metrics(other)["staleness_seconds"] < 5
            assert (metrics(other)["failing"], state(holder, "--max-lag", 5)) == (0, "stalled")
        finally:
            os.kill(committer, signal.SIGCONT)
    assert (waiting.returncode, state(other, "--max-lag", 5), metrics(other)["lease_wait_seconds"]) == (0, "ok", 0)


def test_the_log_can_be_text(machine):
    name = f"logged-{os.getpid()}"
    refusal = machine.refused("mount", machine.scratch / "work", "-w", name, env={"PGFS_LOG_FORMAT": "xml"}, status=2)
    assert "not json or text" in refusal
    assert f" INFO mounted {name}/main" in machine.mount("work", "-w", name, env={"PGFS_LOG_FORMAT": "text"}).log_text()


def test_each_metric_is_documented():
    page = (Path(__file__).parents[3] / "docs/operating/monitoring.md").read_text()
    for name, (kind, _) in prometheus._FAMILIES.items():
        assert f"`pgfs_{name}{'_total' * (kind == 'counter')}`" in page
