import click

from pgfs.cli import output, shell_completion
from pgfs.cli.parsers import Command


@click.command(cls=Command)
@click.argument("shell", type=click.Choice(list(shell_completion.SHELLS)))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that makes Tab work in a shell.

    It completes commands, options, refs and names. Put your shell's example into ~/.bashrc,
    ~/.zshrc (after compinit) or ~/.config/fish/config.fish.

    Examples:
        source <(pgfs completion bash)
        source <(pgfs completion zsh)
        pgfs completion fish | source
    """
    output.write(shell_completion.completer(context.find_root().command, shell).source().encode())
