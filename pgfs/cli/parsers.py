"""The click classes that pgfs's commands use. They add examples to the help, and paths after --."""

import inspect
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

PLACE_OPTIONS = ("directory", "workspace", "dsn")


class Command(click.Command):
    """A command whose docstring ends with "Examples:", followed by one example on each line."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.help, _, examples = inspect.cleandoc(self.help or "").partition("\n\nExamples:\n")
        self.examples = [line.strip() for line in examples.splitlines()]

    def own_options(self, ctx: click.Context) -> list[tuple[str, str]]:
        """The options except -C, -w and --dsn, which only `pgfs --help` explains."""
        own = [each for each in self.params if isinstance(each, click.Option) and not self._is_shared(ctx, each)]
        return [record for option in own if (record := option.get_help_record(ctx))]

    def _is_shared(self, ctx: click.Context, option: click.Parameter) -> bool:
        return ctx.parent is not None and option.name in PLACE_OPTIONS

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = self.own_options(ctx)
        if shared := [option.opts[0] for option in self.params if self._is_shared(ctx, option)]:
            rows.append((", ".join(shared), "Choose the directory, workspace or server. See pgfs --help."))
        if rows:
            with formatter.section("Options"):
                formatter.write_dl(rows)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if self.examples:
            with formatter.section("Examples"):
                for example in self.examples:  # not wrapped, so that each can be copied
                    formatter.write(f"{'':{formatter.current_indent}}{example}\n")


class Group(Command, click.Group):
    command_class = Command

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_commands(ctx, formatter)
        super().format_options(ctx, formatter)


class PathsAfterDashes(Command):
    """Sets the arguments after -- aside as paths. click would drop the --, which separates refs from paths."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        if "--" in args:
            ctx.meta["pgfs.paths"] = args[split + 1 :]
        return super().parse_args(ctx, args[:split])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> "list[CompletionItem]":
        if has_dashes(ctx):
            return click.Path().shell_complete(ctx, click.Argument(["path"]), incomplete)
        return super().shell_complete(ctx, incomplete)


def has_dashes(ctx: click.Context) -> bool:
    return "pgfs.paths" in ctx.meta


def paths_after_dashes() -> list[str]:
    given: list[str] = click.get_current_context().meta.get("pgfs.paths", [])
    return given
