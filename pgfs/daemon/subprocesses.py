"""The command line and the environment of a mount's processes. Keep this module light, as early_daemon.py says."""

import os
import sys

from pgfs import chdir
from pgfs.util.home import home_path
from pgfs.util.malloc import KEEP_FREED_MEMORY

_SECRETS = ("PGFS_DSN", "PGPASSWORD", "PGFS_KEY")


def command(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-P", "-m", module, *arguments]


def environment() -> dict[str, str]:
    """The environment for a child process, without the password and the key."""
    kept = {name: value for name, value in os.environ.items() if name not in _SECRETS}
    return KEEP_FREED_MEMORY | chdir.absolute_paths(kept) | {"PGFS_HOME": os.path.realpath(home_path())}
