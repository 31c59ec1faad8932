"""Paths as text, without losing a byte. pgfs_data.path_text spells them the same way."""

import os
import re
from collections.abc import Container, Iterable, Iterator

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
    return as_text(os.fsencode(path))


def each(given: PathLike | Iterable[PathLike]) -> list[PathLike]:
    """One path where several may be given is not a sequence of its characters."""
    return [given] if isinstance(given, str | os.PathLike) else list(given)


def as_bytes(text: str) -> bytes:
    return _ESCAPE.sub(lambda match: bytes([int(match[1], 16)]), text.encode())


def storable(text: str) -> str:
    """Text from arguments or the environment, which may hold bytes that PostgreSQL would refuse."""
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
    """Of paths as text: whether it is the top, or lies below it."""
    return f"{path}/".startswith(f"{top.rstrip('/')}/")


def topmost(paths: Iterable[bytes]) -> list[bytes]:
    """Those that lie below none of the others, sorted."""
    given = set(paths)
    return sorted(path for path in given if not path or not is_within(split(path)[0], given))


def looks_temporary(path: str, final: str) -> bool:
    """Whether a file with this name was probably written only to be renamed to the final one."""
    name, temporary = final.rpartition("/")[2], path.rpartition("/")[2]
    is_derived = re.fullmatch(rf"[.#]?{re.escape(name)}[.~#_-].*", temporary, re.DOTALL)
    return bool(is_derived or re.search(_TEMPORARY_NAME, temporary))


def looks_like_log(path: str) -> bool:
    return bool(re.search(_LOG_NAME, path))
