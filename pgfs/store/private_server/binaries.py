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


def find(major: int | None = None) -> tuple[Path, int]:
    """The directory with `postgres` and `initdb` of that major version, or else of the newest.

    PGFS_PG_BIN comes first. It hides the others from a search for the newest, but not from data that needs one.
    """
    if major is None:
        found = max(_installed(_chosen() or _usual()), key=lambda each: each[1], default=None)
        if not found or found[1] < OLDEST_SERVER:
            raise PgfsError(f"No PostgreSQL server of version {OLDEST_SERVER} or later is installed.", INSTALL_HINT)
        return found
    for found in _installed([*_chosen(), *_remembered(major), *_usual()]):
        if found[1] == major:
            return found
    raise PgfsError(f"The private server's data needs PostgreSQL {major}, which is not installed.", _remedy(major))


def remember(directory: Path, major: int) -> None:
    """So that the private server finds these programs again without PGFS_PG_BIN, as after a reboot."""
    if _remembered(major) != [directory]:
        with contextlib.suppress(OSError):  # a full disk must not keep it from starting
            _link(major).unlink(missing_ok=True)
            _link(major).symlink_to(directory)


def own_place(major: int | str) -> Path:
    """For a version that the distribution does not have. Root's server runs as an account that cannot enter /root."""
    return Path("/opt" if os.geteuid() == 0 else os.path.expanduser("~/.local/opt"), f"postgresql-{major}")


def psql() -> str:
    for directory in (None, *map(str, _chosen() or _usual())):
        if found := shutil.which("psql", path=directory):
            return found
    raise PgfsError("psql is not installed.", "apt-get install postgresql-client, or give the query: pgfs sql QUERY")


def _remedy(major: int) -> str:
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
    own = glob(f"{own_place('*').name}/bin", root_dir=own_place("*").parent)  # Path.glob() raises where it may not look
    directories += sorted((own_place("*").parent / place for place in own), reverse=True)
    if on_path := shutil.which("postgres"):
        directories.append(Path(on_path).resolve().parent)
    return directories


def _installed(directories: Iterable[Path]) -> Iterator[tuple[Path, int]]:
    """A build whose libraries have been removed does not count."""
    for directory in dict.fromkeys(directories):
        if all(os.access(directory / program, os.X_OK) for program in ("postgres", "initdb")):
            printed = subprocess.run([directory / "postgres", "--version"], capture_output=True, text=True).stdout
            if match := re.search(r"\(PostgreSQL\) (\d+)", printed):
                yield directory, int(match[1])
