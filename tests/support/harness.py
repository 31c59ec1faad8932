"""Runs the real `pgfs` program, on real mounts."""

import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

from pgfs import processes
from tests.support import starter

COMMAND_SECONDS = 120
_FORKS, _FORKED_CHARACTERS = not os.environ.get("PGFS_TEST_EXEC"), 8000
PGFS = [sys.executable, "-P", "-m", "pgfs"]
AGENT_HOMES = ("CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME", "COPILOT_HOME")
NO_CREDENTIALS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": "/dev/null",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
    "BOTO_CONFIG": "/dev/null",
}
GIT_IDENTITY = {
    "GIT_AUTHOR_NAME": "test",
    "GIT_AUTHOR_EMAIL": "test@example.com",
    "GIT_COMMITTER_NAME": "test",
    "GIT_COMMITTER_EMAIL": "test@example.com",
    "GIT_CONFIG_GLOBAL": "/dev/null",
}


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s in vain"
        time.sleep(0.02)
    return result


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def children(pid):
    found = []
    for task in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += map(int, task.read_text().split())
    return found


def serving(is_wanted, role=b"(holder|mount)"):
    """The holders and daemons of the mount points that it accepts."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            match = re.search(
                rb"%s_process(?:\.py)?\0(?P<path>[^\0]*)" % role, Path(f"/proc/{pid}/cmdline").read_bytes()
            )
            if match and is_wanted(Path(os.fsdecode(match["path"]))):
                found.append(int(pid))
    return found


def command_servers(home):
    """The processes of its command servers, with their workers."""
    wanted = f"{home}/commands/"
    return [pid for pid in processes.pids() if any(word.startswith(wanted) for word in processes.arguments(pid))]


def mounted_paths():
    lines = Path("/proc/self/mounts").read_bytes().splitlines()
    paths = [line.split()[1] for line in lines if line.split()[2] == b"fuse.pgfs"]
    return [Path(os.fsdecode(path.decode("unicode_escape").encode("latin-1"))) for path in paths]


def _ended_with(status, done):
    assert status is None or done.returncode == status, f"{done.args}: {done.returncode}\n{done.stdout}{done.stderr}"
    return done


class Machine:
    """One user's pgfs: a PGFS_HOME, maybe a DSN, and a scratch directory for mount points."""

    def __init__(self, home, scratch, dsn=None, **environment):
        self.home, self.scratch, self.dsn = Path(home), Path(scratch), dsn
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PG", "AWS_"))}
        inherited |= NO_CREDENTIALS
        inherited |= dict.fromkeys(AGENT_HOMES, str(self.scratch / "agent-settings"))
        inherited |= {name: os.environ[name] for name in ("PGFS_PG_BIN",) if name in os.environ}
        inherited["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.environment = inherited | GIT_IDENTITY | {"PGFS_HOME": str(home), "PGFS_DEBUG": "1"} | environment
        if dsn:
            self.environment["PGFS_DSN"] = dsn
        self.program, self.daemons = PGFS, []
        # Other variables may be read as Python starts, or from /proc.
        self.may_fork = _FORKS and all(name.startswith("PGFS_") and name != "PGFS_ACTOR" for name in environment)

    def execute(self, command, status=0, cwd="/", env=None, text=True, timeout=COMMAND_SECONDS, **options):
        done = subprocess.run(
            [str(word) for word in command],
            cwd=cwd,
            env=self.environment | (env or {}),
            capture_output=True,
            timeout=timeout,
            **({"encoding": "utf-8", "errors": "surrogateescape"} if text else {}),
            **({} if "input" in options else {"stdin": subprocess.DEVNULL}),
            **options,
        )
        return _ended_with(status, done)

    def run(self, *arguments, status=0, cwd="/", text=True, timeout=COMMAND_SECONDS, **options):
        words = [str(word) for word in arguments]
        if options or not self.may_fork or sum(map(len, words)) > _FORKED_CHARACTERS:
            return self.execute([*self.program, *words], status, cwd, text=text, timeout=timeout, **options)
        return _ended_with(status, starter.run(words, cwd, self.environment, timeout, text))

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout)

    def refused(self, *arguments, status=1, **options):
        """Asserts the form of an error, and returns it."""
        done = self.run(*arguments, status=status, **options)
        lines = done.stderr.splitlines()
        assert done.stdout == ""
        assert [line.split(": ")[0] for line in lines] == ["pgfs", "hint"], done.stderr
        assert "bug" not in lines[0]
        return done.stderr

    def sql(self, query, **options):
        return self.json("sql", query, **options)

    def psql(self, query, status=0, **options):
        """Through stock psql, which may also write."""
        dsn = self.dsn or self.run("server", "dsn").stdout.strip()
        done = self.execute(["psql", "-XAtq", "-v", "ON_ERROR_STOP=1", dsn, "-c", query], status=status, **options)
        return done.stdout.strip() if status == 0 else done.stderr

    def mount(self, name="work", *arguments, **options):
        mount = Mount(self, self.scratch / name, arguments, options)
        mount.mount()
        return mount

    def patching_daemons(self, code):
        """Variables under which each daemon first runs this code."""
        (directory := self.scratch / "patch").mkdir()
        condition = 'if "pgfs.daemon.mount_process" in __import__("sys").orig_argv:'
        (directory / "sitecustomize.py").write_text(f"{condition}\n    exec({code!r})\n")
        return {"PYTHONPATH": str(directory)}

    def abort(self):
        """Kills this machine's daemons and their holders, which frees whatever hangs in their mounts."""
        pids = [*self.daemons, *serving(lambda path: path.is_relative_to(self.scratch))]
        for number, pid in itertools.product((signal.SIGSTOP, signal.SIGKILL), pids):
            with contextlib.suppress(OSError):
                if b"pgfs" in Path(f"/proc/{pid}/cmdline").read_bytes():
                    os.kill(pid, number)

    def unmount_all(self):
        for path in reversed(mounted_paths()):
            if path.is_relative_to(self.scratch) and self.run("unmount", "--force", path, status=None).returncode:
                subprocess.run(["fusermount3", "-uz", path], capture_output=True, timeout=COMMAND_SECONDS)

    def close(self):
        """For a machine with a home of its own."""
        self.unmount_all()
        self.run("server", "stop", "--force")


class Mount:
    def __init__(self, machine, path, arguments=(), options=None):
        self.machine, self.path, self._arguments, self._options = machine, path, arguments, options or {}

    def __truediv__(self, name):
        return self.path / name

    def __fspath__(self):
        return str(self.path)

    def mount(self):
        report = self.machine.json("mount", self.path, *self._arguments, **self._options)
        self.workspace, self.pid = report["workspace"], report["pid"]
        self.machine.daemons.append(self.pid)

    def find_daemon(self):
        """After a takeover."""
        (self.pid,) = [each["pid"] for each in self.json("status")["mounts"] if each["path"] == str(self.path)]
        return self.pid

    def unmount(self):
        self.machine.run("unmount", self.path)

    def remount(self):
        self.unmount()
        self.mount()

    def run(self, *arguments, **options):
        return self.machine.run("-C", self.path, *arguments, **options)

    def json(self, *arguments, **options):
        return self.machine.json("-C", self.path, *arguments, **options)

    def refused(self, *arguments, **options):
        return self.machine.refused("-C", self.path, *arguments, **options)

    def sh(self, script, **options):
        return self.machine.execute(["bash", "-euo", "pipefail", "-c", script], cwd=self.path, **options).stdout

    def sql(self, query, **options):
        """`:ws` stands for this workspace's name."""
        return self.machine.sql(query.replace(":ws", f"'{self.workspace}'"), **options)

    def check(self):
        done = self.machine.run("-w", self.workspace, "check", "--json", status=None)
        assert done.returncode == 0, done.stdout + done.stderr

    def log_text(self):
        return Path(self.json("status")["mounts"][0]["log"]).read_text()
