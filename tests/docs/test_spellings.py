"""Commands that the manual names in a sentence or a table, and so does not run."""

import re

import click

from pgfs.cli.group import pgfs
from tests.docs import pages

CONTEXT = click.Context(pgfs, **pgfs.context_settings)  # click caches the help option that it first builds


def options(command):
    own = {name for option in command.get_params(CONTEXT) for name in (*option.opts, *option.secondary_opts)}
    return own.union(*map(options, getattr(command, "commands", {}).values()))


def unknown(span):
    """`span` is like `pgfs log --deleted`, or like `log --deleted`."""
    ours, name, rest = re.match(r"(pgfs (?:-[wC] \S+ )?)?(\S*)(.*)", span.partition(" -- ")[0]).groups()
    if command := pgfs.get_command(CONTEXT, name):
        return set(re.findall(r"--[a-z-]+", rest)) - options(command) - options(pgfs)
    is_magic = span.endswith(r"\n")  # the first line of a format
    return {name} if ours and re.fullmatch(r"[a-z]+", name) and not is_magic else set()


def test_each_command_and_option_exists():
    assert [unknown(span) for span in ("pgfs lag", "log --gone", "git log --graph")] == [{"lag"}, {"--gone"}, set()]
    spans = [(page.name, span) for page in pages.PAGES.values() for span in pages.code_spans(page)]
    assert [(name, span) for name, span in spans if unknown(span)] == []
