"""Converts paths between bytes and text without losing a byte. The SQL function pgfs_data.path_text does the same."""

import os
import re
from collections.abc import Container, Iterable, Iterator

from pgfs.errors import UsageError

PathLike = str | os.PathLike[str]
_LOOKS_ESCAPED = re.compile(rb"\\(?=x(?:5c|[89a-f][0-9a-f]))")
_ESCAPE = re.compile(rb"\\x(5c|[89a-f][0-9a-f])")
_TEMPORARY_NAME = r"(?i)(?<![a-z])te?mp(?![a-z])|^\.?tmp\w{6,}$|^sed\w{6}$|^\.goutputstream-"
_LOG_NAME = r"(?is)(?<!/\d{6})\.log$|/nohup\.out$|/logs?/[^/]+$"  # 000003.log is a LevelDB's data


def as_text(raw: bytes) -> str:
    r"""A byte that is not UTF-8 becomes \xNN, and a backslash that would read as such an escape \x5c."""
    if b"\\" in raw:
        raw = _LOOKS_ESCAPED.sub(rb"\\x5c", raw)
    return raw.decode("utf-8", "backslashreplace")


def from_disk(path: PathLike) -> str:
    try:
        return as_text(os.fsencode(path))
    except UnicodeEncodeError:
        raise UsageError("A path holds half a character.", "remove it: a file name cannot contain one") from None


def each(given: PathLike | Iterable[PathLike]) -> list[PathLike]:
    """Makes a list of one path or of several. A single string is one path, not a sequence of characters."""
    return [given] if isinstance(given, str | os.PathLike) else list(given)


def as_bytes(text: str) -> bytes:
    return _ESCAPE.sub(lambda match: bytes([int(match[1], 16)]), text.encode())


def storable(text: str) -> str:
    """Escapes what PostgreSQL would refuse in text from arguments or the environment: NULs and invalid UTF-8."""
    try:
        raw = text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:  # half a character, as JSON can spell one
        raw = text.encode("utf-8", "backslashreplace")
    return raw.decode("utf-8", "backslashreplace").replace("\0", r"\x00")


# As bytes, a path in a tree is b"/src/app.py", and the root's is empty.


def in_tree(text: str) -> bytes:
    return as_bytes(text).rstrip(b"/")


def spelled(path: bytes) -> str:
    return as_text(path) or "/"


def split(path: bytes) -> tuple[bytes, bytes]:
    parent, _, name = path.rpartition(b"/")
    return parent, name


def upwards(path: bytes) -> Iterator[bytes]:
    """The path, and each directory above it."""
    while path:
        yield path
        path = path[: path.rindex(b"/")]
    yield b""


def is_within(path: bytes, tops: Container[bytes]) -> bool:
    return any(above in tops for above in upwards(path))


def contains(top: str, path: str) -> bool:
    """Whether `path` is `top` or lies below it. Both are text."""
    return f"{path}/".startswith(f"{top.rstrip('/')}/")


def topmost(paths: Iterable[bytes]) -> list[bytes]:
    """The paths that are not below any of the others, sorted."""
    given = set(paths)
    return sorted(path for path in given if not path or not is_within(split(path)[0], given))


def looks_temporary(path: str, final: str) -> bool:
    """Whether a file with this name was probably written only to be renamed to the final one."""
    name, temporary = final.rpartition("/")[2], path.rpartition("/")[2]
    is_derived = re.fullmatch(rf"[.#]?{re.escape(name)}[.~#_-].*", temporary, re.DOTALL)
    return bool(is_derived or re.search(_TEMPORARY_NAME, temporary))


def looks_like_log(path: str) -> bool:
    return bool(re.search(_LOG_NAME, path))
