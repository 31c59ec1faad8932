import click

from pgfs import extras
from pgfs.cli import output
from pgfs.cli.options import place_options
from pgfs.cli.parsers import Command


@click.command(cls=Command)
@click.option("--skill", is_flag=True, help="Print the skill that teaches an agent when to use the tools.")
@place_options
@click.pass_context
def mcp(context: click.Context, skill: bool) -> None:
    """Run an MCP server for an agent, on stdin and stdout.

    Its tools let the agent take savepoints, read history, restore, revert, fork and merge. No tool erases
    history or runs a command.

    Examples:
        pgfs -C ~/work mcp
        pgfs mcp --skill > SKILL.md
    """
    if skill:
        from importlib.resources import files

        output.write(files("pgfs.agents").joinpath("SKILL.md").read_bytes())
        return
    with extras.needing("mcp"):
        from pgfs.mcp.server import serve

    # Unchecked: a client hides why its server did not start, but shows the error of a call.
    serve(context.meta.get("pgfs.directory", "."), context.meta.get("pgfs.workspace"), context.meta.get("pgfs.dsn"))
