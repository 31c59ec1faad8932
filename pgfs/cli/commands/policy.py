import sys

import click

from pgfs.cli import output, values
from pgfs.cli.options import json_option, open_workspace, place, place_options
from pgfs.cli.parsers import Group
from pgfs.errors import UsageError

_READ_BYTES = 1 << 20  # more than a policy may have


@click.group(cls=Group)
@place_options
def policy() -> None:
    """Show or set what agents may do.

    The policy is stored in the database, outside the tree, so neither a write to a file nor a rollback can
    change it.

    Examples:
        pgfs policy show > policy.toml
        pgfs policy set policy.toml
    """


@policy.command()
@click.option("--rules", is_flag=True, help="Print the built-in risk rules instead.")
@json_option
@place_options
def show(rules: bool, as_json: bool) -> None:
    """Print the policy as TOML, ready to edit.

    Examples:
        pgfs policy show > policy.toml
    """
    from pgfs.api import policy_checks

    found = policy_checks.default_rules() if rules else policy_checks.policy(open_workspace())
    if as_json:
        output.json(found)
    else:
        output.line(output.safe(found.text.replace("\r\n", "\n").rstrip("\n"), keep="\n\t"))


@policy.command("set")
@click.argument("file", type=values.FILE)
@click.option("--dry-run", is_flag=True, help="Only check the file.")
@json_option
@place_options
def set_(file: str, dry_run: bool, as_json: bool) -> None:
    """Replace the policy of all branches with a TOML file.

    A FILE of - reads stdin.

    Examples:
        pgfs policy set policy.toml --dry-run
    """
    from pgfs.api import policy_checks

    try:
        with sys.stdin.buffer if file == "-" else open(place().path(file, "FILE"), "rb") as source:
            content = source.read(_READ_BYTES)
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.", "pgfs policy show > FILE makes one") from None
    name = "The policy" if file == "-" else file
    if dry_run:
        stored = policy_checks.check_policy(content, name)
    else:
        stored = policy_checks.set_policy(open_workspace(), content, source=name)
    if as_json:
        output.json(stored)
    else:
        output.say(f"{name} is valid." if dry_run else "The policy is in force.")
