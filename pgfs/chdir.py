"""Lets a process leave its working directory, so that it does not keep a mount busy.

Relative paths in its environment and in its DSN are made absolute first, so that they keep their meaning. It imports
the DSN's parser late, for the sake of daemon/early_daemon.py.
"""

import contextlib
import os

from pgfs.errors import PgfsError

# Not PATH, PYTHONPATH or TMPDIR: a daemon that looked for those in its own mount would wait for itself.
_PATHS = (
    "PGFS_HOME", "PGFS_KEY_FILE", "PGFS_PG_BIN", "PGFS_CRIU", "XDG_DATA_HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL",
    "PGPASSFILE", "PGSERVICEFILE", "PGSSLCERT", "PGSSLKEY", "PGSSLROOTCERT", "PGSSLCRL",
    "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CA_BUNDLE",
    "SSL_CERT_FILE", "SSL_CERT_DIR", "CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME", "COPILOT_HOME",
)  # fmt: skip


def current_directory() -> str:
    """Works even if the directory has been deleted."""
    try:
        return os.getcwd()
    except OSError:
        return os.readlink("/proc/self/cwd").removesuffix(" (deleted)")


def leave_directory() -> None:
    """Changes to /. The caller must first pass any DSN that it got as an argument through absolute_dsn()."""
    os.environ.update(absolute_paths(dict(os.environ)))
    os.chdir("/")


def absolute_paths(variables: dict[str, str]) -> dict[str, str]:
    """The environment variables, with the paths in them made absolute."""
    changed = {"PGFS_DSN": dsn} if (dsn := absolute_dsn(variables.get("PGFS_DSN"))) else {}
    for name in _PATHS:
        if _is_relative(name, value := variables.get(name, "")):
            changed[name] = os.path.normpath(os.path.join(current_directory(), value))
    return variables | changed


def absolute_dsn(text: str | None) -> str | None:
    """Makes the DSN's file paths absolute. A malformed DSN is returned as it is, to be refused where it is used."""
    if text:
        from pgfs.model import dsn

        if any(key in text for key in (*dsn.FILES, "service")):
            with contextlib.suppress(PgfsError):
                return dsn.Dsn.parse(text).reveal()
    return text


def _is_relative(name: str, value: str) -> bool:
    if name == "PGFS_CRIU" and "/" not in value:  # a program on PATH
        return False
    if value[:1] in ("", "/", "~", "$"):
        return False
    from pgfs.model.dsn import SYSTEM_ROOTS

    return (name, value) != ("PGSSLROOTCERT", SYSTEM_ROOTS)
