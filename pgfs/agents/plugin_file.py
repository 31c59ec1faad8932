"""Keeps hooks in a plugin for OpenCode, as `settings_file` does in JSON. pgfs owns this file whole."""

import json
from collections.abc import Iterable
from pathlib import Path

from pgfs.agents import settings_file, user_files
from pgfs.agents.jsonc import JsonError
from pgfs.agents.settings_file import OriginalLayout
from pgfs.errors import PgfsError

_HEAD = "// Written by `pgfs hooks install opencode`, which overwrites any change.\nconst settings = "
_END = ";\n\n"
_CODE = Path(__file__).with_name("opencode.js")


def load(path: Path, events: Iterable[str] | None = None) -> str | None:
    """The file's text, or None if there is no file. With `events`, it also checks that pgfs may replace the file."""
    if (content := user_files.read_settings(path)) is None:
        return None
    text = content.decode(errors="replace").replace("\r\n", "\n")  # git may have converted it
    if events is not None and text.strip() and not text.startswith(_HEAD):
        raise PgfsError(f"{path} is not what pgfs wrote.", "give it another name, and install again")
    return text


def ours(text: str | None) -> dict[str, list[object]]:
    if not (text and text.startswith(_HEAD)):
        return {}
    try:
        return settings_file.ours(text.removeprefix(_HEAD).partition(_END)[0])
    except JsonError:
        return {}


def with_hooks(
    text: str, entries: dict[str, object], traces: OriginalLayout, required: dict[str, object] | None = None
) -> str:
    settings = {"hooks": {event: [entry] for event, entry in entries.items()}}
    return _HEAD + json.dumps(settings, indent=2) + _END + _CODE.read_text()


def without_hooks(text: str, traces: OriginalLayout, kept: dict[str, object] | None = None) -> str:
    return text if kept or not text.startswith(_HEAD) else ""
