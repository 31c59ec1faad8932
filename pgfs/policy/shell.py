"""Splits a shell script into the simple commands that it would run. Nothing is expanded, and nothing is run."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from pgfs.policy.wrappers import unwrap

if TYPE_CHECKING:
    from tree_sitter import Language, Node

LONGEST = 256 * 1024
_MOST_TEXT = 4 * LONGEST
_MOST_NODES = 5000
_DEEPEST = 64
_MOST_PIPES = 1000
_PARSING_SECONDS = 0.1
_CHUNK = 256

_REDIRECTS = frozenset({"file_redirect", "heredoc_redirect", "herestring_redirect"})
_SUBSTITUTIONS = frozenset({"command_substitution", "process_substitution"})
_HARMLESS_TARGETS = frozenset({"/dev/null", "/dev/stdout", "/dev/stderr", "/dev/tty"})
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}


class ShellCommand(NamedTuple):
    program: str
    """Without its directory. Empty for a bare redirection."""
    arguments: tuple[str, ...]
    text: str
    """Its words, after the commands that are piped into it, and before its here-document."""
    outputs: tuple[str, ...] = ()
    """The files that it is redirected to."""
    is_wrapper: bool = False
    """What it runs is listed too."""
    wrapper: ShellCommand | None = None
    has_input: bool = False
    """A pipe or a redirection feeds it."""


class Script(NamedTuple):
    commands: list[ShellCommand]
    is_whole: bool
    """Otherwise it is too large, too deep or malformed, and may run more than is listed."""


class _Streams(NamedTuple):
    """A command's input and output, as the pipeline and redirections around it set them."""

    upstream: str = ""
    document: str = ""
    content: str | None = None
    """Of its standard input, where the script itself spells that out."""
    outputs: tuple[str, ...] = ()
    arguments: tuple[str, ...] = ()
    """The grammar counts words after a redirection to the redirection."""
    wrapper: ShellCommand | None = None


class _Output(NamedTuple):
    text: str = ""
    content: str | None = None


class _TooMuch(Exception):
    pass


def split(script: str) -> Script:
    splitter = _Splitter()
    try:
        splitter.script(script, _Streams(), 0)
    except _TooMuch:
        splitter.is_whole = False
    return Script(splitter.commands, splitter.is_whole)


@cache
def _bash() -> Language:
    import tree_sitter_bash
    from tree_sitter import Language

    return Language(tree_sitter_bash.language())


class _Splitter:
    def __init__(self) -> None:
        self.commands: list[ShellCommand] = []
        self.is_whole = True
        self._nodes_left = _MOST_NODES
        self._text_left = _MOST_TEXT
        self._source = b""
        _bash()
        self._deadline = time.thread_time() + _PARSING_SECONDS

    def script(self, script: str, streams: _Streams, depth: int) -> _Output:
        outer = self._source
        self._source = script[:LONGEST].encode("utf-8", "replace").replace(b"\0", b"").replace(b"\r\n", b"\n") + b"\n"
        root = self._parse(self._source)
        if root.has_error or len(script) > LONGEST:
            self.is_whole = False
        output = self._visit(root, streams, depth)
        self._source = outer
        return output

    def _parse(self, source: bytes) -> Node:
        from tree_sitter import Parser

        # The grammar takes quadratic time on some malformed input. It is stopped by ending the input early.
        def read(offset: int, _point: object) -> bytes:
            if time.thread_time() > self._deadline:
                self.is_whole = False
                return b""
            end = offset + _CHUNK
            while end < len(source) and source[end] & 0xC0 == 0x80:
                end += 1
            return source[offset:end]

        # That does not help with a long pipeline, where the time goes after the input has ended.
        if source.count(b"|") > _MOST_PIPES:
            self.is_whole = False
            source = b"|".join(source.split(b"|", _MOST_PIPES)[:-1])
        return Parser(_bash()).parse(read).root_node

    def _spend(self, nodes: int, text: int = 0) -> None:
        self._nodes_left -= nodes
        self._text_left -= text
        if self._nodes_left < 0 or self._text_left < 0:
            raise _TooMuch

    def _visit(self, node: Node, streams: _Streams, depth: int) -> _Output:
        self._spend(1)
        if depth > _DEEPEST:
            self.is_whole = False
            return _Output()
        depth += 1
        match node.type:
            case "command" | "redirected_statement":
                return self._statement(node, streams, depth)
            case "pipeline":
                return self._pipeline(node.named_children, streams, depth)
            case "list":
                return self._list(node, streams, depth)
            case kind if kind in _SUBSTITUTIONS:
                streams = _Streams()
        outputs = [self._visit(child, streams, depth) for child in node.named_children]
        contents = [output.content for output in outputs if output.content is not None]
        return _Output("; ".join(output.text for output in outputs if output.text), "\n".join(contents) or None)

    def _list(self, node: Node, streams: _Streams, depth: int) -> _Output:
        """A chain of && nests to the left, and the grammar hangs the last command's redirections on all of it."""
        members: list[Node] = []
        while node.type == "list":
            self._spend(1)
            node, *rest = node.named_children
            members += reversed(rest)
        *others, last = [node, *reversed(members)]
        for member in others:
            self._visit(member, streams._replace(document="", outputs=(), arguments=()), depth)
        return self._visit(last, streams, depth)

    def _pipeline(self, stages: Sequence[Node], streams: _Streams, depth: int) -> _Output:
        output = _Output(streams.upstream, streams.content)
        for stage in stages:
            if stage.type != "comment":
                own = streams if stage is stages[-1] else _Streams(wrapper=streams.wrapper)
                content = own.content if own.document else output.content
                output = self._visit(stage, own._replace(upstream=output.text, content=content), depth)
        return output

    def _statement(self, node: Node, streams: _Streams, depth: int) -> _Output:
        words: list[str] = []
        sequels: list[Node] = []
        body = node.child_by_field_name("body")
        for child in node.named_children:
            if child.type in _REDIRECTS:
                streams = self._redirect(child, streams, sequels, depth)
            elif child.type == "variable_assignment" or child.type == "subshell":
                if child != body:
                    self._visit(child, _Streams(), depth)
            elif child != body and child.type != "comment":
                words.append(self._word(child, depth))
        if body is None:
            output = self._run([*words, *streams.arguments], streams._replace(arguments=()), depth)
        else:
            count = len(self.commands)
            output = self._visit(body, streams, depth)
            if count == len(self.commands) and streams.outputs:
                self._run([], streams, depth)
        for sequel in sequels:
            piped = _Streams(output.text, content=output.content) if sequel.type == "pipeline" else _Streams()
            output = self._visit(sequel, piped, depth)
        return output

    def _redirect(self, node: Node, streams: _Streams, sequels: list[Node], depth: int) -> _Streams:
        """`sequels` gets the commands that follow on a here-document's first line."""
        if node.type == "heredoc_redirect":
            for index, child in enumerate(node.children):
                field = node.field_name_for_child(index)
                if child.type == "heredoc_body":
                    self._visit(child, _Streams(), depth)
                    streams = streams._replace(document=self._text(child), content=self._text(child))
                elif child.type in _REDIRECTS:
                    streams = self._redirect(child, streams, sequels, depth)
                elif field == "argument":
                    streams = streams._replace(arguments=(*streams.arguments, self._word(child, depth)))
                elif field == "right" or child.type in ("pipeline", "ERROR"):
                    sequels.append(child)
            return streams
        words = [self._word(child, depth) for child in node.named_children if child.type != "file_descriptor"]
        if not words:
            return streams
        target, streams = words[0], streams._replace(arguments=(*streams.arguments, *words[1:]))
        if node.type == "herestring_redirect":
            return streams._replace(document=target, content=target)
        operator = next((child.type for child in node.children if not child.is_named), "")
        if ">" not in operator:
            return streams._replace(document=target, content=None)
        if target in _HARMLESS_TARGETS or (operator == ">&" and target.isdigit()):
            return streams
        return streams._replace(outputs=(*streams.outputs, target))

    def _text(self, node: Node) -> str:
        self._spend(0, node.end_byte - node.start_byte)
        return self._source[node.start_byte : node.end_byte].decode("utf-8", "replace")

    def _word(self, node: Node, depth: int) -> str:
        """Without its quotes. The commands that are substituted into it are listed on the way."""
        self._spend(1)
        match node.type:
            case "command_name" | "concatenation" | "translated_string":
                return "".join(self._word(child, depth) for child in node.children)
            case "word" | "number":
                return _without_escapes(self._text(node), r"\\(.)")
            case "raw_string":
                return self._text(node)[1:-1]
            case "ansi_c_string":
                return _interpreted(self._text(node)[2:-1])
        self._visit(node, _Streams(), depth)
        if node.type == "string":
            return _without_escapes(self._text(node)[1:-1], r'\\([$`"\\\n])')
        return self._text(node)

    def _run(self, words: Sequence[str], streams: _Streams, depth: int) -> _Output:
        program, arguments = (_program(words[0]), list(words[1:])) if words else ("", [])
        text = " ".join([program, *arguments])
        if streams.upstream:
            text = f"{streams.upstream} | {text}"
        if streams.document:
            text = f"{text} < {streams.document}"
        self._spend(1 + len(words) // 8, len(text))
        wrapped = unwrap(program, arguments)
        if wrapped and wrapped.runs_input and streams.content is None:
            wrapped = None
        command = ShellCommand(
            program, tuple(arguments), text, streams.outputs, wrapped is not None, streams.wrapper,
            bool(streams.upstream or streams.document),
        )  # fmt: skip
        self.commands.append(command)
        if wrapped is None:
            return _Output(text, _printed(program, arguments, streams.content))
        if depth > _DEEPEST:
            self.is_whole = False
            return _Output(text)
        inner, output = streams._replace(wrapper=command, outputs=()), _Output()
        if wrapped.runs_input:
            output = self.script(streams.content or "", _Streams(wrapper=command), depth + 1)
        elif wrapped.script is not None:
            output = self.script(wrapped.script, inner, depth + 1)
        for inner_words in wrapped.commands:
            output = self._run(inner_words, inner, depth + 1)
        return _Output(text, output.content)


def _program(word: str) -> str:
    """`npx prisma@5` runs prisma."""
    return word.rpartition("/")[2].partition("@")[0].lower().removesuffix(".exe") or word


def _without_escapes(text: str, escape: str) -> str:
    if "\\" not in text:
        return text
    return re.sub(escape, lambda match: match[1].strip("\n"), text, flags=re.DOTALL)


def _interpreted(text: str) -> str:
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), text)


def _printed(program: str, arguments: Sequence[str], content: str | None) -> str | None:
    if program == "echo":
        return " ".join(word for word in arguments if word not in ("-n", "-e", "-ne", "-en")).replace("\\n", "\n")
    if program == "printf":
        return "\n".join(arguments).replace("\\n", "\n")
    return content if program in ("cat", "tee") else None
