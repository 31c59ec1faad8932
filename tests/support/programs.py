"""Finds the programs that `scripts/setup --dev` installs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

# Root's home is closed to the account that PostgreSQL runs as.
_CACHES = "/var/cache" if os.geteuid() == 0 else os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
CACHE = Path(os.environ.get("PGFS_TEST_PROGRAMS") or Path(_CACHES) / "pgfs-test").absolute()
BIN = CACHE / "bin"
NODE_MODULES = CACHE / "npm/node_modules"


def put_on_path():
    """Also takes Rust's programs from behind rustup, which finds no toolchain under a test's scratch HOME."""
    first = [os.path.dirname(sys.executable), str(BIN)]  # a bare Debian has no `python` of its own
    if shutil.which("rustup"):
        cargo = subprocess.run(["rustup", "which", "cargo"], capture_output=True, text=True).stdout.strip()
        first += [os.path.dirname(cargo)] * bool(cargo)
    os.environ["PATH"] = os.pathsep.join([*first, os.environ["PATH"]])


def find(name):
    """`postgres` is conda-forge's newest. For the one that pgfs would use, see pgfs.store.private_server.binaries."""
    places = CACHE / "postgresql/bin" if name == "postgres" else f"{BIN}:{os.environ['PATH']}:/usr/sbin"
    if not (found := shutil.which(name, path=places)):
        raise FileNotFoundError(f"This test needs {name}, which is not installed.\nhint: scripts/setup --dev")
    return Path(found)
