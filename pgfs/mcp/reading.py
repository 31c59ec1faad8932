"""The tool that reads a file of the past."""

import codecs
import shlex
import stat
from typing import Annotated

from msgspec import Meta

from pgfs.api.history import History
from pgfs.api.workspace import Workspace
from pgfs.errors import UsageError
from pgfs.history import files
from pgfs.mcp import pages
from pgfs.mcp.spelling import given, shown
from pgfs.mcp.tool import Tool
from pgfs.model import paths
from pgfs.model.blocks import block_spans
from pgfs.model.operations import Attributes
from pgfs.model.reports import spell
from pgfs.model.text import count
from pgfs.model.versions import View
from pgfs.store.trees import Trees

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
        history, path = workspace.history(), workspace.path(given(self.path))
        version, trees = (
            spell(history.version(self.ref)),
            Trees(history.connection.database, history.branch.workspace_id),
        )
        view = history.view(version)
        inode, attributes = history.connection.call(files.locate(trees, view, path, self.ref))
        subject, size = pages.clipped(f"{shown(path, workspace.path('.'))} at {version}"), attributes.size
        if attributes.target:
            return f"{subject} is a symlink to {paths.as_text(attributes.target)}"
        if not stat.S_ISREG(attributes.mode):
            raise UsageError(f"{subject} is a {files.kind_of(attributes.mode)}.", "ls describes it")
        if self.offset > size:
            raise UsageError(f"{subject} has only {count(size, 'byte')}.", "give a smaller offset")

        end = min(self.offset + min(self.limit, pages.BODY_BYTES), size)
        raw = _stretch(history, trees, view, inode, attributes, self.offset, end)
        # An offset may fall inside a character.
        start = self.offset + (min(len(raw) - len(raw.lstrip(_CONTINUATIONS)), 3) if self.offset else 0)
        text = _text(raw[start - self.offset :], is_last=end == size)
        if text is None:
            command = shlex.join(["pgfs", "cat", version, self.path])
            return f"{subject} is binary, or not UTF-8, and has {count(size, 'byte')}. In the shell: {command} > FILE"
        end = start + len(text.encode())
        more = " " + pages.way_on(count(size - end, "byte"), ref=version, offset=end) if end < size else ""
        return f"{subject}, bytes {start} to {end} of {size}.{more}\n{text}"


def _stretch(
    history: History, trees: Trees, view: View, inode: int, attributes: Attributes, start: int, end: int
) -> bytes:
    """Fetches only the blocks that it lies in, however far into the file."""
    if start == end:
        return b""
    spans = list(block_spans(start, end))
    numbers = range(spans[0][0], spans[-1][0] + 1)
    blocks = history.connection.call(trees.blocks(view, inode, attributes.generation, numbers))
    return b"".join(blocks[number].read(low, high) for number, low, high in spans)


def _text(raw: bytes, is_last: bool) -> str | None:
    """Up to the end of a line, or else of a character. None if it is not text."""
    if b"\0" in raw:
        return None
    whole_lines = raw if is_last else raw[: raw.rfind(b"\n") + 1]
    try:
        return codecs.getincrementaldecoder("utf-8")().decode(whole_lines or raw, final=is_last)
    except UnicodeDecodeError:
        return None
