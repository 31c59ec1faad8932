"""Reads the manual: its examples, links and anchors."""

import functools
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]}


@dataclass(frozen=True)
class Example:
    language: str
    text: str
    """One command of a shell, or a whole block of another language."""
    output: str = ""
    """What a `console` block shows after the command."""
    table: tuple = ()
    """The table that follows a query, header first."""
    headings: tuple = ()
    """The anchors of all headings above it, in their order."""


@functools.cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def commands(script):
    """Cuts a script where a shell would prompt again."""
    found, text = [], ""
    for line in script.splitlines():
        text += line + "\n"
        if line.endswith("\\") or subprocess.run(["bash", "-n"], input=text.encode(), capture_output=True).stderr:
            continue
        if text.strip() and not text.lstrip().startswith("#"):
            found.append(text.strip())
        text = ""
    assert not text, f"bash cannot parse: {text}"
    return found


def _table(tokens):
    rows = []
    for token in tokens if tokens and tokens[0].type == "table_open" else ():
        if token.type == "table_close":
            break
        if token.type == "tr_open":
            rows.append(())
        elif token.type == "inline":
            rows[-1] += (token.content,)
    return tuple(rows)


def _looks_typed(text):
    return text.startswith(("$ ", "pgfs ")) and "->" not in text


@functools.cache
def examples(page):
    """A block without a language is a drawing or a format, unless it looks typed."""
    found, tokens, passed = [], _tokens(page), 0
    for index, block in enumerate(tokens):
        passed += block.type == "heading_open"
        if block.type not in ("fence", "code_block"):
            continue
        example = functools.partial(Example, headings=anchors(page)[:passed])
        if block.info == "sh":
            found += [example("sh", command) for command in commands(block.content)]
        elif block.info == "console":
            stray, *exchanges = re.split(r"^\$ ", block.content, flags=re.MULTILINE)
            assert not stray, f"{page.name}: a console block starts with `$ `, not with: {stray}"
            found += [example("sh", *exchange.split("\n", 1)) for exchange in exchanges]
        elif block.info not in ("", "text") or _looks_typed(block.content):
            found.append(example(block.info, block.content, table=_table(tokens[index + 1 :])))
    return found


def code_spans(page):
    return [token.content for token in _inline(page) if token.type == "code_inline"]


def links(page):
    targets = [token.attrGet("href") or token.attrGet("src") for token in _inline(page)]
    return [target for target in targets if target and not re.match(r"\w+:", target)]


@functools.cache
def anchors(page):
    """As GitHub makes them of the headings, in their order."""
    tokens = _tokens(page)
    headings = [tokens[index + 1] for index, token in enumerate(tokens) if token.type == "heading_open"]
    titles = ["".join(child.content for child in heading.children) for heading in headings]
    names = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    repeats = [names[:index].count(name) for index, name in enumerate(names)]
    return tuple(f"{name}-{repeat}" if repeat else name for name, repeat in zip(names, repeats, strict=True))
