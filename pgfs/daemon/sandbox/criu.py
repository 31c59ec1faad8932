"""Finds CRIU, and runs it inside a sandbox's namespaces, where it sees plain processes that have another root."""

import functools
import logging
import os
import re
import shutil
import subprocess
import tempfile

from pgfs.daemon.sandbox import mount_plan
from pgfs.daemon.sandbox.instance import SandboxInstance
from pgfs.daemon.sandbox.jobs import Job
from pgfs.errors import PgfsError

log = logging.getLogger(__name__)

LEAST_VERSION = (4, 2)
FIRST_DESCRIPTOR = 3
"""The number that the first of run()'s descriptors has in CRIU."""

_LOGGED_CHARACTERS = 4000
_HINT = "on Debian or Ubuntu, run pgfs's scripts/install-criu"
_STALE_HINT = "it holds a file from before a rollback: start it again"
_COMMON = ("--no-default-config", "--shell-job", "--tcp-close", "--file-locks", "--manage-cgroups=ignore")


def program() -> str:
    """The path of a usable CRIU. Call in a thread."""
    search = os.environ.get("PATH", "") + ":/usr/local/sbin:/usr/sbin"
    if not (found := shutil.which(name := os.environ.get("PGFS_CRIU") or "criu", path=search)):
        raise PgfsError(f"Saving and restoring processes needs CRIU, and there is no {name}.", _HINT)
    found = os.path.abspath(found)
    if (version := _version(found, os.stat(found).st_mtime_ns)) < LEAST_VERSION:
        known = f"is version {version[0]}.{version[1]}" if version else "does not run"
        raise PgfsError(f"Saving and restoring processes needs CRIU 4.2 or later, and {found} {known}.", _HINT)
    if os.geteuid() != 0:
        raise PgfsError("CRIU needs root to save and restore processes.", "mount the workspace as root")
    return found


async def run(
    instance: SandboxInstance, job: Job, command: list[str], descriptors: list[int], lowest_pid: int = 0
) -> None:
    with tempfile.TemporaryFile() as said:
        words, given = (
            [os.fsencode(word) for word in (*command, *_COMMON)],
            [said.fileno(), said.fileno(), *descriptors],
        )
        if await instance.keeper.ended(
            await instance.keeper.ask("start_tool", job.tag, words, lowest_pid, descriptors=given)
        ):
            said.seek(0)
            text = said.read(1 << 20).decode(errors="replace")
            log.warning("CRIU said: %s", text[-_LOGGED_CHARACTERS:])
            reasons = [each for each in re.findall(r"Error \([^)]*\): (.*)", text) if not each.startswith("rlimit:")]
            reasons = reasons or text.strip().splitlines()[-1:] or ["it gave no reason"]
            hint = _STALE_HINT if "Stale file handle" in text else "docs/guides/sandbox.md lists what it cannot do"
            reason = reasons[0].replace(f"{mount_plan.stage()}/root/".lstrip("/"), "/").replace("//", "/")
            raise PgfsError(f"CRIU failed: {reason.strip().rstrip('.')}.", hint)


@functools.cache
def _version(path: str, _changed: int) -> tuple[int, ...]:
    try:
        text = subprocess.run([path, "--version"], capture_output=True, timeout=10, cwd="/").stdout
    except (OSError, subprocess.TimeoutExpired):
        return ()
    match = re.search(rb"Version: (\d+)\.(\d+)", text)
    return tuple(map(int, match.groups())) if match else ()
