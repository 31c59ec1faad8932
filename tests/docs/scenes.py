"""What a page's examples need around them. scenes/PAGE.toml is a `Scene`; props.sh has helpers for its scripts."""

import re
from pathlib import Path

import msgspec
import msgspec.toml

DIRECTORY = Path(__file__).parent / "scenes"


class Cue(msgspec.Struct, forbid_unknown_fields=True):
    before: str = ""
    """A script for what the page tells in words."""
    answers: list[tuple[str, str]] = []
    """Patterns to wait for, and what to type then."""
    status: int = 0
    prints: str = ""
    """A pattern."""


class Scene(msgspec.Struct, forbid_unknown_fields=True):
    start: str = ""
    end: str = ""
    """A script that fails unless the examples did what the page says."""
    needs_root: bool = False
    remote: str = ""
    """The function in remotes.py that starts what stands for the page's servers."""
    instead: dict[str, str] = {}
    """Text to replace. Rather write the example so that it runs as printed."""
    on: dict[str, Cue] = {}
    """Each is for the first example that holds its key."""
    not_run: dict[str, str] = {}
    """Why not, for all examples that hold the key. The key "" is thus the whole page."""

    def cued(self, examples):
        """Those that run, each with its cue."""
        left = dict(self.on)
        for example in examples:
            if not any(key in example.text for key in self.not_run):
                keys = [key for key in left if key in example.text]
                yield example, left.pop(keys[0]) if keys else Cue()


def of(name):
    file = DIRECTORY / f"{name}.toml"
    return msgspec.toml.decode(file.read_bytes(), type=Scene) if file.exists() else None


def replaced(text, replacements):
    for old, new in replacements.items():
        text = text.replace(old, new)
    assert not re.search(r"\bexample\.(com|org|net)|https?://(?!127\.0\.0\.1)", text), f"It names a host: {text}"
    return text
