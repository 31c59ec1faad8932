"""libpq's password file. asyncpg's own reader keeps the backslashes of escapes, and fails on a short line."""

import getpass
import os
import re
import stat

from pgfs.model.dsn import Dsn

_FIELD = r"((?:[^:\\]|\\.)*)"
_LINE = re.compile(":".join([_FIELD] * 5))


def find(host: Dsn) -> str | None:
    """The file is read for each connection, so a password can be changed under a running mount."""
    settings = host.settings
    if given := settings.get("password") or os.environ.get("PGPASSWORD"):
        return given
    if host.private or _why_unread(host):
        return None
    user = settings.get("user") or getpass.getuser()
    name = settings.get("host") or settings.get("hostaddr", "localhost")
    names = {name, "localhost"} if name.startswith("/") else {name}
    wanted = (names, {settings.get("port", "5432")}, {settings.get("dbname", user)}, {user})
    with open(_path(host), encoding="utf-8", errors="replace") as file:
        for line in file:
            if not line.startswith("#") and (match := _LINE.match(line.rstrip("\r\n"))):
                *fields, password = match.groups()
                if all(field == "*" or _unescaped(field) in among for field, among in zip(fields, wanted, strict=True)):
                    return _unescaped(password)
    return None


def _why_unread(host: Dsn) -> str | None:
    path = _path(host)
    try:
        mode = os.stat(path).st_mode
    except OSError as error:
        return f"{path}: {error.strerror}"
    if not (stat.S_ISREG(mode) and os.access(path, os.R_OK)):
        return f"{path} is not a file that you can read"
    return f"{path} is ignored while others have access: chmod 600 it" if mode & 0o077 else None


def advice(host: Dsn) -> str:
    """For a password that was refused."""
    if host.settings.get("password") or os.environ.get("PGPASSWORD"):
        return "check the user and the password"
    if reason := _why_unread(host):
        return f"give the password in the DSN, in PGPASSWORD or in a password file ({reason})"
    return f"check the line for {host.place} in {_path(host)}"


def _path(host: Dsn) -> str:
    return host.settings.get("passfile") or os.path.expanduser("~/.pgpass")


def _unescaped(field: str) -> str:
    return re.sub(r"\\(.)", r"\1", field)
