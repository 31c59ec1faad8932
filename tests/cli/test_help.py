"""Help, the reference, and the rules that all commands follow."""

import re
import shlex
from datetime import datetime

import click
import msgspec
import pytest

from pgfs.cli import group, sandbox_relay
from scripts import reference

ALL = dict(reference.commands())
LEAVES = {name: context for name, context in ALL.items() if not isinstance(context.command, click.Group)}


def options(name):
    return {spelling: option for option in ALL[name].command.params for spelling in option.opts}


def parsed(words):
    """The name of the command that would run."""
    context = group.pgfs.make_context("pgfs", words)
    while isinstance(context.command, click.Group):
        name, command, rest = context.command.resolve_command(context, [*context._protected_args, *context.args])
        context = command.make_context(name, rest, context)
    return context.command_path.removeprefix("pgfs ")


def test_each_command_has_examples_of_itself_that_parse():
    for name, command in {"": group.pgfs, **{name: context.command for name, context in ALL.items()}}.items():
        assert command.examples, name
        for example in command.examples:
            call = re.search(r"\bpgfs ((?:\"[^\"]*\"|[^|<>)\"])*)", example)[1]
            assert f"{parsed(shlex.split(call))} ".startswith(f"{name} ".lstrip()), example


def test_help_lists_each_command_once_and_whole(capsys):
    assert group.run(["--help"]) == 0
    shown = capsys.readouterr().out
    modules = {file.stem.strip("_") for file in (reference.PAGE.parents[2] / "pgfs/cli/commands").glob("[a-z]*.py")}
    assert sorted(name for names in group.COMMANDS.values() for name in names) == sorted(modules)
    assert modules >= sandbox_relay.COMMANDS
    for name in modules:
        assert re.search(rf"^  {name} +{re.escape(ALL[name].command.help.split('.')[0])}\.$", shown, re.MULTILINE), name


def test_a_commands_help_ends_with_its_examples(capsys):
    assert group.run(["hooks", "install", "-h"]) == 0
    assert capsys.readouterr().out.endswith(
        "\nExamples:\n  pgfs hooks install claude\n  pgfs hooks install codex --project\n"
    )


def test_the_reference_is_current():
    assert reference.PAGE.read_text() == reference.page(), "run: .venv/bin/python scripts/reference.py"


def test_all_that_report_take_json():
    without = {name for name in LEAVES if "--json" not in options(name)}
    assert without == {"cat", "attachment", "completion", "run", "mcp", "console"}  # bytes, or another program's output
    assert LEAVES.keys() - without == reference.SHAPES.keys() & LEAVES.keys()


def test_all_that_rewrite_or_erase_have_a_dry_run_that_shows_in_json():
    having = {name for name in LEAVES if "--dry-run" in options(name)}
    assert having == {
        "init", "eject", "import", "rollback", "restore", "undo", "redo", "merge", "revert", "replay", "gc", "delete",
        "purge", "token revoke", "objects off", "policy set", "hooks install", "hooks uninstall", "server upgrade",
        "backup restore", "db create", "db attach", "db restore", "db remove",
    }  # fmt: skip
    assert all("dry_run" in reference.SHAPES[name].__struct_fields__ for name in having)


def test_an_option_is_spelled_alike_everywhere():
    seen = {}
    for name, context in LEAVES.items():
        assert {"-C", "-w", "--dsn"} <= options(name).keys() or name.split()[0] in ("server", "service", "completion")
        for option in context.command.params:
            if isinstance(option, click.Option) and not option.hidden:
                assert option.help.endswith("."), (name, option.opts)
                assert option.opts == ["-C"] or option.opts[-1].startswith("--")
                seen.setdefault(option.opts[-1], set()).add(
                    (*option.opts, option.is_flag or option.make_metavar(context))
                )
    assert {option for option, forms in seen.items() if len(forms) > 1} == {"--since", "--service", "--path", "--port"}


def test_a_json_field_has_the_form_that_its_name_promises():
    for struct in reference.structs(tuple[*reference.SHAPES.values()]).values():
        for field in msgspec.structs.fields(struct):
            if field.name == "at" or field.name.endswith("_at"):
                assert field.type in (datetime, datetime | None), (struct, field.name)
            if field.name in ("version", "before", "base", "source"):
                assert field.type in (str, str | None), (struct, field.name)
            if field.name in ("size", "bytes", "step", "pid", "exit_status"):
                assert field.type in (int, int | None), (struct, field.name)
            assert not field.name.startswith(("is_", "was_")), (struct, field.name)


@pytest.mark.parametrize("words", [["health", "--timeout", "soon"], ["metrics", "--max-lag", "2d"]])
def test_a_bad_duration(words):
    with pytest.raises(group.UsageError, match=r"not a duration|cannot be 2d"):
        parsed(words)


def test_a_mistyped_command_names_the_nearest():
    with pytest.raises(group.UsageError, match='no command "umount"') as raised:
        parsed(["umount"])
    assert raised.value.hint == "did you mean unmount or mount? pgfs --help lists them all"
