"""Settings from the environment, and where pgfs keeps its own files."""

import functools
import os
import pwd
from pathlib import Path

import msgspec

from pgfs.errors import PgfsError, UsageError
from pgfs.util.home import home_path

MIB = 1 << 20


def home() -> Path:
    return _resolved(os.path.join(os.getcwd(), path) if (path := home_path())[:1] != "/" else path)


@functools.lru_cache(maxsize=1)
def _resolved(path: str) -> Path:
    return Path(path).resolve()


def private_directory(name: str) -> Path:
    """A directory in pgfs's home that no other user can enter."""
    path = home() / name
    try:
        home().mkdir(mode=0o700, parents=True, exist_ok=True)
        path.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise PgfsError(
            f"Cannot create {path}: {error.strerror}.", "set PGFS_HOME to a directory that you can write"
        ) from None
    return path


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


class Limits(msgspec.Struct, frozen=True):
    """A mount's resource limits. Each is set by an environment variable: PGFS_CACHE_MIB for cache_mib, and so on."""

    cache_mib: int = 192
    cache_inodes: int = 250_000
    queue_mib: int = 64
    queue_operations: int = 50_000
    stall_seconds: int = 60
    reserve_mib: int = 256
    disk_cache_mib: int | None = None
    """0 turns the disk cache off. The default depends on the server."""

    @classmethod
    def from_environment(cls) -> "Limits":
        chosen = {}
        for field in cls.__struct_fields__:
            variable = f"PGFS_{field.upper()}"
            if text := os.environ.get(variable):
                may_be_zero = field == "disk_cache_mib"
                if not (text.isascii() and text.isdigit() and len(text) < 10 and (int(text) or may_be_zero)):
                    wanted = "a whole number" if may_be_zero else "a whole number above 0"
                    raise UsageError(f'{variable} is "{text}", not {wanted}.', f"unset {variable}")
                chosen[field] = int(text)
        return cls(**chosen)
