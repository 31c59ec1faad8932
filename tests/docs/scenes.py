"""What a page's examples need around them. Each file in scenes/ is a `Scene`; props.sh has helpers for its scripts.

PAGE.toml is for the examples from the top of that page. PAGE.ANCHOR.toml starts afresh at the heading with that anchor.
"""

import re
from pathlib import Path

import msgspec
import msgspec.toml

from tests.docs import pages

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
    """Why not, for all examples that hold the key. The key "" is thus the whole scene."""

    def cued(self, examples):
        """Those that run, each with its cue."""
        left = dict(self.on)
        for example in examples:
            if not any(key in example.text for key in self.not_run):
                keys = [key for key in left if key in example.text]
                yield example, left.pop(keys[0]) if keys else Cue()


SCENES = {file.stem: msgspec.toml.decode(file.read_bytes(), type=Scene) for file in sorted(DIRECTORY.glob("*.toml"))}


def examples():
    """All of the manual's, by the name of their scene, which may be missing."""
    found = {}
    for name, page in pages.PAGES.items():
        for example in pages.examples(page):
            begun = [scene for anchor in example.headings if (scene := f"{name}.{anchor}") in SCENES]
            found.setdefault(begun[-1] if begun else name, []).append(example)
    return {name: _with_one_program(each) for name, each in found.items()}


def _with_one_program(examples):
    """Blocks of Python build on each other, so they are one program, in the place of the first."""
    if not (blocks := [example for example in examples if example.language == "python"]):
        return examples
    program = pages.Example("python", "\n".join(block.text for block in blocks))
    return [program if example is blocks[0] else example for example in examples if example not in blocks[1:]]


def replaced(text, replacements):
    for old, new in replacements.items():
        text = text.replace(old, new)
    assert not re.search(r"\bexample\.(com|org|net)|https?://(?!127\.0\.0\.1)", text), f"It names a host: {text}"
    return text
