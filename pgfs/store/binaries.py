"""Finds the installed PostgreSQL programs."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from glob import glob
from pathlib import Path

from pgfs.errors import PgfsError
from pgfs.model.limits import OLDEST_SERVER

_USUAL_PLACES = (
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/usr/lib/postgresql*/bin",
    "/usr/libexec/postgresql*",
)
INSTALL_HINT = (
    "install it (apt-get install postgresql), or set PGFS_PG_BIN to its bin directory or PGFS_DSN to a server"
)


def find(major: int | None = None) -> tuple[Path, int]:
    """The directory with `postgres` and `initdb` of that major version, or else of the newest."""
    installed = {version: directory for directory, version in reversed(list(_installed()))}
    if major is not None and major not in installed:
        raise PgfsError(f"The private server's data needs PostgreSQL {major}, which is not installed.", INSTALL_HINT)
    major = major or max(installed, default=0)
    if major < OLDEST_SERVER:
        raise PgfsError(f"No PostgreSQL server of version {OLDEST_SERVER} or later is installed.", INSTALL_HINT)
    return installed[major], major


def psql() -> str:
    for directory in (None, *map(str, _directories())):
        if found := shutil.which("psql", path=directory):
            return found
    raise PgfsError("psql is not installed.", "apt-get install postgresql-client, or give the query: pgfs sql QUERY")


def _directories() -> list[Path]:
    if chosen := os.environ.get("PGFS_PG_BIN"):
        return [Path(chosen).absolute()]
    directories = [Path(place) for pattern in _USUAL_PLACES for place in sorted(glob(pattern), reverse=True)]
    if on_path := shutil.which("postgres"):
        directories.append(Path(on_path).resolve().parent)
    return list(dict.fromkeys(directories))


def _installed() -> Iterator[tuple[Path, int]]:
    for directory in _directories():
        if all(os.access(directory / program, os.X_OK) for program in ("postgres", "initdb")):
            printed = subprocess.run([directory / "postgres", "--version"], capture_output=True, text=True).stdout
            if match := re.search(r"\(PostgreSQL\) (\d+)", printed):
                yield directory, int(match[1])
