"""`mount --all`, and the unit that runs it."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pgfs import systemd
from pgfs.api.mounts import all_mounts, mounting
from pgfs.daemon import registry
from pgfs.errors import PgfsError
from tests.support import crashes
from tests.support.handles import Workspace
from tests.support.harness import children, mounted_paths
from tests.support.servers import PASSWORD, ForeignServer


@pytest.fixture
def user(new_machine, monkeypatch):
    """A machine of its own, also for calls in this process. Its systemctl only notes how it was called."""
    programs = new_machine.scratch / "bin"
    programs.mkdir()
    (programs / "systemctl").write_text('#!/bin/sh\necho "$@" >> "$0.calls"\necho active\n')
    (programs / "systemctl").chmod(0o755)
    new_machine.environment["PATH"] = f"{programs}:{new_machine.environment['PATH']}"
    new_machine.environment["XDG_CONFIG_HOME"] = str(new_machine.scratch / "config")
    for name in ("PGFS_HOME", "PATH", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, new_machine.environment[name])
    monkeypatch.delenv("PGFS_DSN", raising=False)
    return new_machine


def states(outcomes):
    return {Path(outcome.path).name: outcome.state for outcome in outcomes}


def unit_lines(key):
    return re.findall(f"^{key}=(.*)", Path(systemd.status().file).read_text(), re.MULTILINE)


def act_as_systemd(machine, key):
    """Runs the unit's commands with nothing but the unit's environment."""
    environment = [shlex.split(line)[0] for line in unit_lines("Environment")]
    for line in unit_lines(key):
        machine.execute(["env", "-i", *environment, *shlex.split(line.lstrip("-:"))])


def test_every_mount_that_was_not_unmounted_returns_after_a_power_cut_and_through_the_unit(user, monkeypatch):
    work = cut_the_power_and_mount_all(user, monkeypatch)
    stop_and_start_the_unit(user, work)


def test_status_names_the_mounts_that_are_missing_and_they_return_as_they_were(user):
    work, follower = user.mount(), user.mount("follower", "-w", "work", "--read-only")
    user.run("unmount", "--all")
    assert sorted(work.json("status")["missing_mounts"]) == [str(follower.path), str(work.path)]
    assert f"{work.path} (not mounted; run pgfs mount --all)" in work.run("status").stdout
    health = json.loads(user.run("health", "--json", status=1).stdout)["mounts"]
    assert [(each["state"], "is not mounted" in each["cause"]) for each in health] == [("dead", True)] * 2
    said = sorted(user.run("mount", "--all").stdout.splitlines())
    assert said == [f"Mounted work/main at {follower.path}, read-only.", f"Mounted work/main at {work.path}."]
    follower.unmount()
    assert work.json("status")["missing_mounts"] == []


def cut_the_power_and_mount_all(user, monkeypatch):
    assert all_mounts.mount_all() == []
    assert not (user.home / "server").exists()
    work, past, blocked = (user.scratch / os.fsdecode(name) for name in (b"w \xe9", b"past", b"blocked"))
    with monkeypatch.context() as patch:
        patch.setenv("PGFS_CACHE_MIB", "77")
        options = ("allow_other",) * (os.geteuid() == 0)
        pids = [mounting.mount(work, "work", options=options).pid]
    (work / "a").write_text("then")
    pids += [mounting.mount(past, "work", at="now").pid, mounting.mount(blocked).pid]
    (work / "a").write_text("acknowledged")
    user.daemons += pids

    helpers = [child for pid in pids for child in children(pid)]
    crashes.kill(*crashes.freeze(crashes.postmaster(user.home)), *pids, *helpers)
    for path in (work, blocked):  # a reboot leaves no mount; a crash, as of the past here, leaves a dead one
        subprocess.run(["fusermount3", "-uz", path], check=True)
    blocked.chmod(0o755)
    (blocked / "stray").write_text("mine")

    done = user.run("mount", "--all", "--json", status=1)
    outcomes = json.loads(done.stdout)
    assert [(o["workspace"], o["state"]) for o in outcomes] == [("blocked", "failed"), *[("work", "mounted")] * 2]
    assert f"{blocked} holds files" in done.stderr
    assert "which was mounted there: move them out" in done.stderr
    assert ((work / "a").read_text(), (past / "a").read_text()) == ("acknowledged", "then")
    assert (blocked / "stray").read_text() == "mine"
    assert os.statvfs(past).f_flag & os.ST_RDONLY
    record = registry.read(registry.key_of(work))
    assert (record.options, record.limits.cache_mib) == (options, 77)

    mounting.unmount(blocked)  # gives up on it
    again = [(outcome.state, outcome.pid) for outcome in all_mounts.mount_all()]
    assert again == [("running", outcome["pid"]) for outcome in outcomes[1:]]
    mounting.unmount(past)
    return work


def stop_and_start_the_unit(user, first):
    second = user.scratch / "second"
    with (first / "a").open("w") as still_open:
        still_open.write("precious")
        still_open.flush()
        assert [outcome.state for outcome in all_mounts.unmount_all()] == ["failed"]
        assert "enable-linger" in user.run("service", "install").stderr or systemd.status().lingering
        act_as_systemd(user, "ExecStop")
        with pytest.raises(OSError, match="not connected"):
            os.write(still_open.fileno(), b"too late")
    assert first not in mounted_paths()
    assert not (user.home / "server/cluster/data/postmaster.pid").exists()
    assert not crashes.spool_files(user.home)

    act_as_systemd(user, "ExecStart")
    assert (first / "a").read_text() == "precious"
    assert [path for path in mounted_paths() if path.is_relative_to(user.scratch)] == [first]

    assert [outcome.state for outcome in all_mounts.unmount_all()] == ["unmounted"]
    mounting.mount(second, "work")
    assert len(systemd.status().mounts) == 2
    mounting.unmount(first)
    all_mounts.unmount_all()
    mounting.mount(second, "work", at="now")
    assert [(record.path, record.at is None) for record in all_mounts.wanted()] == [(second, False)]

    removed = systemd.uninstall()
    assert (removed.installed, removed.enabled) == (False, False)
    assert not [path for path in (user.scratch / "config").rglob("*") if not path.is_dir()]
    calls = [call for call in (user.scratch / "bin/systemctl.calls").read_text().splitlines() if "show" not in call]
    assert calls == ["--user daemon-reload", f"--user start --no-block {removed.name}", "--user daemon-reload"]
    assert second in mounted_paths()


def test_each_mount_returns_to_its_own_server_and_no_password_is_stored(user, monkeypatch):
    foreign, path = ForeignServer(user), user.scratch / "work"
    try:
        mounting.mount(path, dsn=foreign.uri())
        (path / "a").write_text("remote")
        assert states(all_mounts.unmount_all()) == {"work": "unmounted"}
        (refused,) = all_mounts.mount_all(dsn=foreign.uri(database="latin"))
        assert "password" in refused.cause
        monkeypatch.setenv("PGFS_DSN", foreign.uri())
        monkeypatch.setenv("PGPASSWORD", PASSWORD)
        installed = systemd.install()
        assert "s3cret" not in Path(installed.file).read_text() + repr(installed)
        monkeypatch.delenv("PGPASSWORD")

        foreign.stop()
        assert states(all_mounts.mount_all()) == {"work": "failed"}
        monkeypatch.setattr(all_mounts, "_PAUSE_SECONDS", 0.1)
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(all_mounts.mount_all, wait=60)
            time.sleep(0.2)
            foreign.start()
            assert states(waiting.result()) == {"work": "mounted"}
        with Workspace.open(path) as workspace:
            assert workspace.connection.server == installed.other_servers[0]
        assert (path / "a").read_text() == "remote"
    finally:
        all_mounts.unmount_all(force=True)
        foreign.stop()


def test_the_unit_quotes_awkward_paths(user, monkeypatch):
    python = user.scratch / "100% $HOME/python"
    python.parent.mkdir()
    python.symlink_to(sys.executable)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setenv("PGFS_HOME", f'{user.scratch}/a "b" \\n %h é')
    installed = systemd.install()
    assert installed == systemd.install()
    assert (installed.enabled, installed.current, installed.state) == (True, True, "active")
    assert unit_lines("Environment")[0] == f'"PGFS_HOME={user.scratch}/a \\"b\\" \\\\n %%h é"'
    assert unit_lines("ExecStart") == [f'-:"{user.scratch}/100%% $HOME/python" -P -m pgfs mount --all --wait 120']

    monkeypatch.setattr(sys, "executable", "/it's/python")
    assert not systemd.status().current
    with pytest.raises(PgfsError, match="cannot start a program"):
        systemd.install()
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setenv("PGFS_HOME", f"{user.scratch}/two\nlines")
    with pytest.raises(PgfsError, match="PGFS_HOME is not printable"):
        systemd.install()
    assert not systemd.status().installed


def test_all_goes_with_nothing_that_describes_one_mount(user):
    for arguments in (["mount"], ["mount", "--all", "--allow-other"], ["unmount", "--all", "dir"]):
        assert "--all" in user.refused(*arguments, status=2)


def test_a_shell_that_is_left_underneath_a_mount_is_told(own_machine):
    mount = own_machine.mount()
    for directory, is_told in ((mount.path, True), ("/", False)):
        own_machine.run("unmount", "--all")
        assert ('cd "$PWD"' in own_machine.run("mount", "--all", cwd=directory).stderr) == is_told
