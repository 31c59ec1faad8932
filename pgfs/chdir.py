"""Lets a process leave its working directory, so that it does not keep a mount busy.

Relative paths in its environment and in its DSN are made absolute first, so that they keep their meaning.
"""

import contextlib
import os

from pgfs import config
from pgfs.errors import PgfsError
from pgfs.model import dsn
from pgfs.model.dsn import Dsn

# Not PATH, PYTHONPATH or TMPDIR: a daemon that looked for those in its own mount would wait for itself.
_PATHS = (
    "PGFS_HOME", "PGFS_KEY_FILE", "PGFS_PG_BIN", "PGFS_CRIU", "XDG_DATA_HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL",
    "PGPASSFILE", "PGSERVICEFILE", "PGSSLCERT", "PGSSLKEY", "PGSSLROOTCERT", "PGSSLCRL",
    "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CA_BUNDLE",
    "SSL_CERT_FILE", "SSL_CERT_DIR", "CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME",
)  # fmt: skip


def leave_directory() -> None:
    """Changes to /. The caller must first pass any DSN that it got as an argument through absolute_dsn()."""
    os.environ.update(environment())
    os.chdir("/")


def environment() -> dict[str, str]:
    """This process's environment, with the paths in it made absolute."""
    variables = dict(os.environ)
    if dsn := absolute_dsn(variables.get("PGFS_DSN")):
        variables["PGFS_DSN"] = dsn
    for name in _PATHS:
        if _is_relative(name, value := variables.get(name, "")):
            variables[name] = os.path.normpath(os.path.join(config.current_directory(), value))
    return variables


def absolute_dsn(text: str | None) -> str | None:
    """Makes the DSN's file paths absolute. A malformed DSN is returned as it is, to be refused where it is used."""
    if text and any(key in text for key in (*dsn.FILES, "service")):
        with contextlib.suppress(PgfsError):
            return Dsn.parse(text).reveal()
    return text


def _is_relative(name: str, value: str) -> bool:
    if name == "PGFS_CRIU" and "/" not in value:  # a program on PATH
        return False
    return value[:1] not in ("", "/", "~", "$") and (name, value) != ("PGSSLROOTCERT", dsn.SYSTEM_ROOTS)
