"""Renders templates. Every value but pgfs's own markup is escaped, and its control characters are made visible."""

import re
import zlib
from datetime import UTC, datetime

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from starlette.responses import HTMLResponse

from pgfs.api import disk
from pgfs.api.reading import timeline
from pgfs.console.visit import Visit
from pgfs.errors import PgfsError
from pgfs.model import databases, paths
from pgfs.model.limits import LAYER, LAYER_FILES
from pgfs.model.timeline import Pulse
from pgfs.model.versions import spell
from pgfs.util import sizes, text

_COLOURS = 8
_ADVICE_SECONDS = 3
_BEFORE_COMMAND = re.compile(r"(?:^|\. )(?:To|Until) .*?:(?= )")


def render(visit: Visit, template: str, pulse: Pulse | None, status: int = 200, **values: object) -> HTMLResponse:
    """`pulse` must have been read before the page's data, so that the page notices changes made in between."""
    outcome = visit.state.outcomes.get(visit.query.get("done", ""))
    warning = disk.warning(_ADVICE_SECONDS, accepts_stale=True)
    page = _templates.get_template(f"{template}.html").render(
        visit=visit, url=visit.url, here=visit.here, pulse=pulse, outcome=outcome, disk=warning, **values
    )
    return HTMLResponse(page, status)


def pulse_of(visit: Visit) -> Pulse:
    found = timeline.pulse(visit.state.connection, visit.branch)
    return found._replace(stamp=f"{found.stamp}-{visit.state.checks.news}")


def failure(visit: Visit, error: PgfsError, status: int, pulse: Pulse | None = None) -> HTMLResponse:
    return render(visit, "error", pulse, status, error=error, code=status)


def _visible(value: object) -> object:
    return value if isinstance(value, Markup) else text.safe("" if value is None else value)


def _lines(value: object) -> Markup:
    return escape(text.safe(value, keep="\n\t"))


def _clock(at: datetime) -> str:
    return text.moment(at)[11:]


def _day(at: datetime) -> str:
    return text.moment(at)[:10]


def _short_time(at: datetime | None) -> str:
    return _clock(at) if at and _day(at) == _day(datetime.now(UTC)) else text.moment(at)[:16]


def _duration(start: datetime, end: datetime) -> str:
    seconds = abs((end - start).total_seconds())
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _place(path: str) -> str:
    if name := databases.name_in(paths.in_tree(path)):
        return f"database {name}"
    if paths.is_within(paths.in_tree(path), [LAYER.encode()]):
        return f"sandbox:{path.removeprefix(LAYER_FILES).removeprefix(LAYER) or '/'}"
    return path.lstrip("/") or "/"


def _branch(name: str) -> str:
    return f"{name.partition('@')[0]} (deleted)" if "@" in name else name


def _colour(actor: str | None) -> str:
    return f"hue-{zlib.crc32(actor.encode()) % _COLOURS}" if actor else "hue-none"


def _with_command(note: str) -> tuple[str, str | None]:
    """Splits off the command with which a note ends. If a file's name makes that ambiguous, the note stays whole."""
    ends = [found.end() for found in _BEFORE_COMMAND.finditer(note)]
    return (note[: ends[0]], note[ends[0] + 1 :]) if len(ends) == 1 else (note, None)


def _clipped(value: str, width: int) -> str:
    value = " ".join(value.split())
    return value if len(value) <= width else value[: width - 1] + "…"


_templates = Environment(
    loader=PackageLoader("pgfs.console"),
    autoescape=True,
    finalize=_visible,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.tests["in_git"] = lambda path: "/.git/" in path
_templates.filters |= {
    "lines": _lines, "clock": _clock, "day": _day, "short_time": _short_time, "moment": text.moment,
    "duration": _duration, "place": _place, "colour": _colour, "clipped": _clipped, "counted": text.count,
    "size": sizes.spell, "ref": spell, "branch": _branch, "number": "{:,}".format, "with_command": _with_command,
}  # fmt: skip
