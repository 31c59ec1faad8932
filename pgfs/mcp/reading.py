"""The tool that reads a file of the past."""

import codecs
import shlex
from typing import Annotated

from msgspec import Meta

from pgfs.api.workspace import Workspace
from pgfs.errors import UsageError
from pgfs.mcp import pages
from pgfs.mcp.spelling import given, shown
from pgfs.mcp.tool import Tool
from pgfs.model.reports import spell
from pgfs.model.text import count

_LONGEST_CHARACTER = 4
_CONTINUATIONS = bytes(range(0x80, 0xC0))


class Read(Tool, frozen=True):
    """Read a text file as it was at a ref, or as it is on another branch. The first line of the result says which
    bytes follow it.
    """

    teaches_refs = True

    ref: str
    path: str
    offset: Annotated[int, Meta(ge=0, description="The byte to start at.")] = 0
    limit: Annotated[int, Meta(ge=_LONGEST_CHARACTER, description="At most so many bytes.")] = pages.BODY_BYTES

    def run(self, workspace: Workspace) -> str:
        length = min(self.limit, pages.BODY_BYTES)
        number, entry, raw = workspace.history().excerpt(self.ref, given(self.path), self.offset, length)
        version, size = spell(number), entry.size
        subject = pages.clipped(f"{shown(entry.path, workspace.path('.'))} at {version}")
        if entry.target:
            return f"{subject} is a symlink to {entry.target}"
        if entry.kind != "file":
            raise UsageError(f"{subject} is a {entry.kind}.", "ls describes it")
        if self.offset > size:
            raise UsageError(f"{subject} has only {count(size, 'byte')}.", "give a smaller offset")
        # An offset may fall inside a character.
        start = self.offset + (min(len(raw) - len(raw.lstrip(_CONTINUATIONS)), 3) if self.offset else 0)
        text = _text(raw[start - self.offset :], is_last=self.offset + len(raw) == size)
        if text is None:
            command = shlex.join(["pgfs", "cat", version, self.path])
            return f"{subject} is binary, or not UTF-8, and has {count(size, 'byte')}. In the shell: {command} > FILE"
        end = start + len(text.encode())
        more = " " + pages.way_on(count(size - end, "byte"), ref=version, offset=end) if end < size else ""
        return f"{subject}, bytes {start} to {end} of {size}.{more}\n{text}"


def _text(raw: bytes, is_last: bool) -> str | None:
    """Up to the end of a line, or else of a character. None if it is not text."""
    if b"\0" in raw:
        return None
    whole_lines = raw if is_last else raw[: raw.rfind(b"\n") + 1]
    try:
        return codecs.getincrementaldecoder("utf-8")().decode(whole_lines or raw, final=is_last)
    except UnicodeDecodeError:
        return None
