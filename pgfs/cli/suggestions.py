"""Finds the values that tab completion offers, such as refs and branches. On any error it offers none."""

import glob
import os
import select
import signal
from collections.abc import Callable

import click
import msgspec
from click.shell_completion import CompletionItem

from pgfs.model.sandboxes import INSIDE
from pgfs.util.text import safe

_SECONDS = 2
_LEFT_TO_THE_SHELL = {"path": "file", "file": "file", "dir": "dir"}


def suggest(context: click.Context, kind: str, start: str) -> list[CompletionItem]:
    if kind == "former" and (INSIDE in os.environ or glob.glob(glob.escape(os.path.expanduser(start)) + "*")):
        kind = "path"  # bash cannot offer its own files and other words at once
    if kind in _LEFT_TO_THE_SHELL:
        return [CompletionItem(start, _LEFT_TO_THE_SHELL[kind])]
    if kind == "agent":
        from pgfs.agents.vendors import VENDORS

        return [CompletionItem(vendor.name) for vendor in VENDORS if vendor.name.startswith(start)]
    if INSIDE in os.environ:  # a sandbox has no database
        return []
    from pgfs.api.reading import completion

    wanted = context.params.get("kind") or "" if kind == "kind" else kind
    directory, workspace, dsn = (context.meta.get(f"pgfs.{name}") for name in ("directory", "workspace", "dsn"))
    found = _in_time(lambda: completion.names(wanted, start, os.path.expanduser(directory or "."), workspace, dsn))
    return [
        CompletionItem(name, help=about and safe(" ".join(about.split())))
        for name, about in found.items()
        if name.isprintable()
    ]


def _in_time(look: Callable[[], dict[str, str | None]]) -> dict[str, str | None]:
    """Looks up in a child process, with a timeout. A thread that hung in a mount would keep the shell waiting."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            for number in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), number)
            signal.alarm(2 * _SECONDS)  # in case Ctrl-C ends its parent first
            answer = msgspec.json.encode(look())
            with open(writing, "wb") as pipe:
                pipe.write(answer)
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read() if select.select([pipe], [], [], _SECONDS)[0] else b""
    os.kill(child, signal.SIGKILL)
    return msgspec.json.decode(answer or b"{}", type=dict[str, str | None])
