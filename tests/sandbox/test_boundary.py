import json
import shlex
import sys

import pytest

from tests.support.agent import installed_hooks
from tests.support.harness import PGFS, wait_until

CONNECT = "import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])"


def test_the_database_and_the_credentials_are_out_of_reach(machine, mount, box):
    home = machine.scratch / "home-of-user"
    home.mkdir()
    (home / ".pgpass").write_text("secret")
    (machine.scratch / "passwords").write_text("secret")
    variables = {"HOME": str(home), "PGPASSFILE": str(machine.scratch / "passwords"), "PGPASSWORD": "secret"}
    other = machine.mount("other", "-w", f"{mount.workspace}-other")
    other.sh("echo secret > f")
    server = machine.home / "server/cluster/socket/.s.PGSQL.5432"
    mount.sh(f"{sys.executable} -c '{CONNECT}' {server}")
    said = box.sh(
        f"""cd {machine.home}; find . ! -type d; ls -A ~ {other.path} | wc -l; env | grep -c secret || true
        for attempt in "cat {machine.scratch}/passwords" "umount ." "touch f" "ls /proc/1/root/" \\
            "cat /proc/1/environ" "kill -0 {mount.pid}" \\
            "chroot / true" "unshare -U true" "mknod /tmp/disk b 8 0" "chmod 600 /dev/null" \\
            "tee /proc/sys/kernel/core_pattern" "mkdir /sys/fs/cgroup/x"
        do ! $attempt >/dev/null 2>&1 || echo $attempt; done
        ! {sys.executable} -c '{CONNECT}' {server} 2>/dev/null""",
        env=variables,
    ).split()
    assert sorted(name.rpartition("/")[2] for name in said[:2]) == ["control.sock", "hook"]
    assert said[2:] == ["3", "0"]


@pytest.mark.parametrize("message", [{"type": "Describe"}, {"type": "Unmount", "force": True}, {"type": "Borrow"}])
def test_its_socket_takes_no_other_request(box, message):
    program = (
        "import os, socket, sys; s = socket.socket(socket.AF_UNIX); os.chdir(os.environ['PGFS_SANDBOX']);"
        "s.connect('control.sock'); s.send(sys.stdin.buffer.read()); print(s.recv(999).decode())"
    )
    reply = json.loads(box.sh(f'{sys.executable} -c "{program}"', input=json.dumps(message) + "\n"))
    assert reply["failure"]["kind"] == "RefusedError"


def test_pgfs_inside_has_an_agents_rights_and_no_way_to_the_host(machine, mount, box):
    other = machine.mount("other", "-w", f"{mount.workspace}-other")
    other.sh("echo secret > f")
    mount.run("savepoint", "before")
    mount.sh("echo person > theirs")
    mount.run("run", "--sandbox", "--inverse", f"touch {machine.scratch}/ran", "--", "touch", "mine")
    refused = [
        "rollback before", "revert --actor $(id -un)", "revert --step 1", "gc", "delete savepoint before -y",
        "approve 1", "policy set x", "sql 'select 1'", "export now /tmp/out", "run -- true", "server dsn",
        "savepoint --attach /etc/passwd", "savepoint -m -- --processes", "savepoint --processes",
        "fork x --mount /tmp/x",
        "merge main --driver '*=true'", "effect x --inverse true",
        f"-w {other.workspace} cat now /f", "log --dsn postgresql://localhost/x",
    ]  # fmt: skip
    script = "".join(f"PGFS_ACTOR= pgfs {command} >/dev/null 2>&1 || echo $?\n" for command in refused)
    assert dict(zip(refused, box.sh(script).split(), strict=True)) == dict.fromkeys(refused, "3")
    assert not (machine.scratch / "ran").exists()
    assert box.sh(f"ln -s {other.path} way; pgfs -C way cat now f 2>/dev/null || echo refused") == "refused\n"
    assert box.sh("cd /tmp; pgfs savepoint own >&2; pgfs cat own theirs") == "person\n"
    assert mount.json("savepoints")[-1]["actor"] == "sandbox"


def test_no_process_inside_gets_at_an_unreadable_file(machine, mount, box):
    policy = machine.scratch / "policy.toml"
    policy.write_text('unreadable = [".env"]\n[agents]\npeople = "ann"\n')
    mount.sh("echo hunter2 > .env; cat .env")
    mount.run("policy", "set", policy)
    for attempt in (
        "cat .env",
        "cat .pgfs/at/now/.env",
        "pgfs cat now .env",
        "pgfs grep hunter",
        "pgfs sql 'select 1'",
    ):
        printed = box.sh(f"PGFS_ACTOR=ann {attempt} 2>&1 || echo refused")
        assert ("hunter2" in printed, printed.endswith("refused\n")) == (False, True), attempt
    assert box.sh("echo own > /tmp/.env; cat /tmp/.env") == "own\n"


def test_no_process_inside_can_shed_its_actor(machine, mount, box):
    policy = machine.scratch / "policy.toml"
    policy.write_text('protected = ["guarded"]\n')
    mount.sh("echo kept > guarded")
    mount.run("policy", "set", policy)
    box.sh(
        """setsid env -i PGFS_ACTOR=$(id -un) sh -c '
            sleep 0.3; echo lost > guarded; touch /tmp/guarded done' >/dev/null 2>&1 &""",
        "--actor",
        "ann",
    )
    wait_until((mount / "done").exists)
    assert (mount / "guarded").read_text() == "kept\n"
    touched = mount.sql(
        "select distinct actor, step from pgfs.operations where workspace = :ws and path ~ 'done|tmp/guarded'"
    )
    assert touched == [{"actor": "ann", "step": 1}]


def test_a_layer_that_holds_symlinks_leads_nothing_to_the_host(machine, mount, box):
    target = machine.scratch / "target"
    target.mkdir()
    box.sh("true")
    mount.run("savepoint", "sound")
    for name in ("files", "files/proc"):
        box.sh(f"rm -rf .pgfs-layer/{name}; ln -s {target} .pgfs-layer/{name}")
        assert "roll back" in mount.refused("run", "--sandbox", "--", "touch", "/probe", status=125)
        mount.run("rollback", "sound")
    assert list(target.iterdir()) == []


def test_an_agents_hooks_make_steps_inside(mount, box):
    mount.run("hooks", "install", "claude")
    hooks = installed_hooks("claude", mount.path, mount.machine.environment)

    def fire(event, command):
        fields = {"session_id": "s", "hook_event_name": event, "cwd": str(mount.path), "tool_name": "Bash"}
        text = json.dumps(fields | {"tool_use_id": "c1", "tool_input": {"command": command}})
        return f"run([{hooks[event][0]['hooks'][0]['command']!r}], input={text!r}, shell=True, text=True)\n"

    command = "touch /tmp/by-tool"
    call = f"run(['bash', '-c', {command!r}])\n"
    agent = f"from subprocess import run\n{fire('PreToolUse', command)}{call}{fire('PostToolUse', command)}"
    box.sh(sys.executable, input=agent)
    outer, inner = mount.json("steps")
    assert (inner["tool"], inner["actor"], inner["parent"], inner["files"] > 0) == (
        "Bash",
        "sandbox",
        outer["step"],
        True,
    )
    mount.run("revert", "--step", inner["step"])
    box.sh("test ! -e /tmp/by-tool")


def test_a_file_on_stdin_is_read_but_cannot_be_opened_again(machine, mount):
    (prompt := machine.scratch / "prompt").write_text("text\n" * 100_000)
    script = "wc -l; echo lost > /dev/stdin; chmod 0 /dev/stdin"
    assert mount.sh(f"{shlex.join(PGFS)} run --sandbox -- sh -c '{script}' < {prompt}").split() == ["100000"]
    assert (prompt.read_text(), prompt.stat().st_mode & 0o600) == ("text\n" * 100_000, 0o600)
