"""Finds the programs that scripts/install-cluster installs."""

import os
import shutil
from pathlib import Path

_FROM_CONDA_FORGE = {"weed": "seaweedfs", "postgres": "postgresql"}


def find(name):
    """`postgres` is conda-forge's newest. For the one that pgfs would use, see pgfs.store.binaries."""
    if name in _FROM_CONDA_FORGE:
        places = str(_cache() / _FROM_CONDA_FORGE[name] / "bin")
    else:
        places = os.environ["PATH"] + ":/usr/sbin"
    if not (found := shutil.which(name, path=places)):
        raise FileNotFoundError(f"This test needs {name}, which is not installed.\nhint: scripts/install-cluster")
    return Path(found)


def _cache():
    usual = "/var/cache" if os.geteuid() == 0 else os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("PGFS_TEST_PROGRAMS") or Path(usual) / "pgfs-test")
