import click

from pgfs.cli import output, shell_completion
from pgfs.cli.parsers import Command


@click.command(cls=Command)
@click.argument("shell", type=click.Choice(list(shell_completion.SHELLS)))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the tab completion script for a shell.

    The script completes commands, options, refs and names. Add the example for your shell to ~/.bashrc,
    ~/.zshrc (after compinit) or ~/.config/fish/config.fish.

    Examples:
        source <(pgfs completion bash)
        source <(pgfs completion zsh)
        pgfs completion fish | source
    """
    output.write(shell_completion.completer(context.find_root().command, shell).source().encode())
