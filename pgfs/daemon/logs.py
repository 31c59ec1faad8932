"""The log of a mount's processes: JSON lines, or text for a terminal."""

import json
import logging
import os
import sys
from datetime import UTC, datetime
from types import TracebackType

from pgfs.daemon.registry import Record
from pgfs.errors import UsageError

_FORMAT, _FIELDS = "PGFS_LOG_FORMAT", "PGFS_LOG_FIELDS"
_fields: dict[str, str] = {}


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="microseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "logger": record.name,
            "pid": record.process,
            **_fields,
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def start(mount: Record | None = None) -> None:
    """Sets up logging. A child of the daemon gives no `mount`, and inherits the daemon's fields instead."""
    chosen = os.environ.get(_FORMAT) or ("text" if os.isatty(2) else "json")
    if chosen not in ("json", "text"):
        raise UsageError(f'{_FORMAT} is "{chosen}", not json or text.', f"unset {_FORMAT}")
    if mount:
        _fields.update(workspace=mount.branch.workspace, branch=mount.branch.name, mount=mount.spelled_path)
        os.environ[_FIELDS] = json.dumps(_fields)
    else:
        _fields.update(json.loads(os.environ.get(_FIELDS, "{}")))
    handler = logging.StreamHandler()
    as_text = logging.Formatter("%(asctime)s %(process)d %(levelname)s %(message)s")
    handler.setFormatter(_JsonLines() if chosen == "json" else as_text)
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.captureWarnings(True)
    sys.excepthook = _log_crash


def last_message(log: str) -> str:
    """The message in a log's last line.

    That line is not JSON if it came before logging started, or from a C library.
    """
    line = log.strip().rpartition("\n")[2]
    try:
        return str(json.loads(line)["message"])
    except (ValueError, LookupError, TypeError):
        return line


def _log_crash(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    logging.getLogger("pgfs").critical("%s: %s", kind.__name__, error, exc_info=(kind, error, traceback))
