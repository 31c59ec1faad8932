"""A file's bytes. A picture may be shown in a page; nothing that is stored is ever opened as one."""

import posixpath
from itertools import chain
from urllib.parse import quote

from starlette.responses import Response, StreamingResponse

from pgfs.console import images
from pgfs.console.visit import Visit
from pgfs.model.reports import spell


def raw(visit: Visit) -> Response:
    history = visit.history
    ref = spell(history.version(visit.text("at") or "now"))
    pieces = history.cat(ref, visit.os_path)
    (entry,) = history.ls(ref, visit.os_path)
    first = next(pieces, b"")
    return StreamingResponse(
        chain([first], pieces),
        media_type=images.media_type(visit.path, first) or "application/octet-stream",
        headers={
            "Content-Length": str(entry.size),  # so a download that breaks off is known to be short
            "Content-Disposition": f"attachment; filename*=UTF-8''{quote(posixpath.basename(visit.path), safe='')}",
            "Content-Security-Policy": "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:",
        },
    )
