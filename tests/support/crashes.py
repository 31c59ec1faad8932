"""Kills the processes of one PGFS_HOME, and damages what they leave behind."""

import contextlib
import os
import signal
from pathlib import Path

from tests.support.harness import children, is_running, serving, wait_until


def kill(*pids):
    """All at once: none sees another die."""
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
    wait_until(lambda: not any(map(is_running, pids)))


def holder(daemon):
    words = Path(f"/proc/{daemon}/cmdline").read_bytes().split(b"\0")
    path = Path(os.fsdecode(words[words.index(b"pgfs.daemon.mount_process") + 1]))
    (pid,) = wait_until(lambda: len(found := serving(path.__eq__, b"holder")) == 1 and found)
    return pid


def end_mount(daemon, *others):
    """Kills its holder too, so that no daemon takes over."""
    kill(holder(daemon), daemon, *others)


def helper(daemon, name):
    """The pid of a daemon's committer or notifier."""

    def find():
        for pid in children(daemon):
            with contextlib.suppress(OSError):
                if f"{name}_process".encode() in Path(f"/proc/{pid}/cmdline").read_bytes():
                    return pid
        return None

    return wait_until(find)


def state(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]


def freeze(pid):
    """Stops a process, and returns it with its children, to which it can add no more."""
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: state(pid) in "TD")
    return [pid, *children(pid)]


def postmaster(home):
    return int((home / "server/cluster/data/postmaster.pid").read_text().split()[0])


def kill_server(home):
    kill(*freeze(postmaster(home)))


def cut_power(home, daemon):
    """What is on the disk stays. A real cut also takes what is not synced."""
    server, committer = freeze(postmaster(home)), helper(daemon, "committer")
    end_mount(daemon, *server, committer)


def spool_files(home):
    return sorted(path for path in home.glob(f"spool/*/{'?' * 32}/*") if path.name.isdigit())
