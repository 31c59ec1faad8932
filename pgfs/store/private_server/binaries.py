"""Finds the installed PostgreSQL programs."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from glob import glob
from pathlib import Path

from pgfs import config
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


def find(major: int | None = None, user: str = "The private server's data") -> tuple[Path, int]:
    """Returns the directory that has `postgres` and `initdb` of that major version, and the version.

    Without `major`, it returns the newest version, and looks only in PGFS_PG_BIN if that is set. With `major`, it tries
    PGFS_PG_BIN first and then the other places, since existing data can run on no other version.
    """
    if major is None:
        found = max(_installed(_chosen() or _usual()), key=lambda each: each[1], default=None)
        if not found or found[1] < OLDEST_SERVER:
            raise PgfsError(f"No PostgreSQL server of version {OLDEST_SERVER} or later is installed.", INSTALL_HINT)
        return found
    for found in _installed([*_chosen(), *_remembered(major), *_usual()]):
        if found[1] == major:
            return found
    raise PgfsError(f"{user} needs PostgreSQL {major}, which is not installed.", remedy(major))


def remember(directory: Path, major: int) -> None:
    """Records the directory, so that the server can start without PGFS_PG_BIN later, as after a reboot."""
    if _remembered(major) != [directory]:
        with contextlib.suppress(OSError):  # a full disk must not keep the server from starting
            _link(major).unlink(missing_ok=True)
            _link(major).symlink_to(directory)


def likely(major: int) -> Path | None:
    """What find() would most likely return, without the time that it takes to run a program."""
    return next(iter(_chosen() or _remembered(major)), None)


def own_place(major: int | str) -> Path:
    """Where to unpack a version that the distribution does not have.

    For root that is in /opt, because root's server runs under an account that cannot enter /root.
    """
    return Path("/opt" if os.geteuid() == 0 else os.path.expanduser("~/.local/opt"), f"postgresql-{major}")


def psql() -> str:
    for directory in (None, *map(str, _chosen() or _usual())):
        if found := shutil.which("psql", path=directory):
            return found
    raise PgfsError("psql is not installed.", "apt-get install postgresql-client, or give the query: pgfs sql QUERY")


def client(program: str, major: int) -> Path:
    """The oldest such program of that major version or later: a newer one writes SQL that the server may not know."""
    places = filter(None, (shutil.which(program, path=each) for each in (*map(str, [*_chosen(), *_usual()]), None)))
    for path in (found := list(map(Path, places))):
        if major_of(path) == major:
            return path
    if newer := [path for path in found if major_of(path) > major]:
        return min(newer, key=major_of)
    raise PgfsError(f"That needs {program} {major} or later, which is not installed.", remedy(major))


def major_of(program: Path) -> int:
    """0 if it does not run."""
    printed = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    return int(match[1]) if (match := re.search(r"\(PostgreSQL\) (\d+)", printed)) else 0


def remedy(major: int) -> str:
    """The hint that says how to get that version."""
    other = f"set PGFS_PG_BIN to the bin directory of a build of {major} that has lz4"
    if not shutil.which("apt-get"):
        return f"install version {major} from https://www.postgresql.org/download/, or {other}"
    script = Path(__file__).with_name("unpack-postgresql.sh")
    return f"run {shlex.join(['bash', str(script), str(major), str(own_place(major))])}, or {other}"


def _chosen() -> list[Path]:
    return [Path(chosen).absolute()] if (chosen := os.environ.get("PGFS_PG_BIN")) else []


def _link(major: int) -> Path:
    return config.home() / f"server/postgresql-{major}"


def _remembered(major: int) -> list[Path]:
    return [_link(major).readlink()] if _link(major).is_symlink() else []


def _usual() -> list[Path]:
    directories = [Path(place) for pattern in _USUAL_PLACES for place in sorted(glob(pattern), reverse=True)]
    # Not Path.glob(), which raises if it may not read a directory.
    own = glob(f"{own_place('*').name}/bin", root_dir=own_place("*").parent)
    directories += sorted((own_place("*").parent / place for place in own), reverse=True)
    if on_path := shutil.which("postgres"):
        directories.append(Path(on_path).resolve().parent)
    return directories


def _installed(directories: Iterable[Path]) -> Iterator[tuple[Path, int]]:
    """Yields each directory whose `postgres` runs, with its major version. One that lacks a library is skipped."""
    for directory in dict.fromkeys(directories):
        is_whole = all(os.access(directory / program, os.X_OK) for program in ("postgres", "initdb"))
        if is_whole and (major := major_of(directory / "postgres")):
            yield directory, major
