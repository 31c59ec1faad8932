"""Where pgfs keeps its own files. The `pgfs` program needs this before it imports anything else."""

import os


def home_path() -> str:
    if chosen := os.environ.get("PGFS_HOME"):
        return os.path.expanduser(chosen)
    return os.path.join(os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share"), "pgfs")
