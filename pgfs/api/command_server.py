"""Decides when a command server may run, and starts it. cli/command_server.py is the server itself."""

import os
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path

from pgfs import config, processes
from pgfs.daemon import mount_table, registry
from pgfs.daemon.control.client import lock_holder
from pgfs.store.locks import try_lock

_KEPT_VARIABLES = ("HOME", "LANG", "LC_ALL", "LC_CTYPE", "PYTHONUTF8", "PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX")


def is_needed() -> bool:
    """Whether this PGFS_HOME has a mount."""
    return any(mounted.key and mounted.source.startswith(registry.source_prefix()) for mounted in mount_table.table())


def start(address: str, variables: Collection[str]) -> None:
    """Starts a server without waiting for it. It gets these variables, and none that names an actor or a secret.

    A server would keep alive the namespaces of a run or a sandbox, so only a process that is like a daemon starts one.
    It would also keep busy a mount that Python or pgfs is installed in.
    """
    if not is_needed() or any(mount_table.containing(Path(path)) for path in (__file__, sys.prefix, *sys.path)):
        return
    if not any(processes.has_same_rights(lock_holder(record)) for record in registry.records()):
        return
    path = config.private_directory("commands") / os.path.basename(address)
    if (lock := try_lock(path.with_suffix(".lock"))) is not None:
        kept = {name: os.environ[name] for name in (*variables, *_KEPT_VARIABLES) if name in os.environ}
        subprocess.Popen(
            [sys.executable, "-P", "-m", "pgfs.cli.command_server", path, str(lock)],
            stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, pass_fds=[lock], cwd="/",
            env=kept | {"PGFS_HOME": str(config.home())}, start_new_session=True,
        )  # fmt: skip
        os.close(lock)
