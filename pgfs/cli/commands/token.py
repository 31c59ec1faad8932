import click

from pgfs.cli import output, values
from pgfs.cli.options import json_option, open_workspace, place_options
from pgfs.cli.parsers import Group
from pgfs.errors import UsageError
from pgfs.model.tokens import Access, Token

_VERBS = {"read": "read", "write": "write to", "admin": "administer"}


@click.group(cls=Group)
@place_options
def token() -> None:
    """Let others read, write or administer a workspace.

    A token is a PostgreSQL role. The database itself restricts that role to one workspace, whether it is used
    for a mount, a command or SQL.

    Examples:
        pgfs token create ci --read
    """


@token.command()
@click.argument("name", required=False)
@click.option("--read", is_flag=True, help="The token may read all history, and mount the past.")
@click.option("--write", is_flag=True, help="The token may also write files, but not change or erase history.")
@click.option(
    "--admin", is_flag=True, help="The token may also erase history, set retention and the policy, and manage tokens."
)
@click.option(
    "--expires", metavar="WHEN", help="When the token expires: a time, or a duration such as 7d. Default: never."
)
@click.option("--role", metavar="ROLE", help="Use this existing role, instead of making one.")
@json_option
@place_options
def create(
    name: str | None, read: bool, write: bool, admin: bool, expires: str | None, role: str | None, as_json: bool
) -> None:
    """Create a token, and print its DSN.

    The DSN contains the password, which pgfs cannot show again.

    Examples:
        pgfs token create ci --read --expires 30d
    """
    from pgfs.api.admin import tenants

    flags: dict[Access, bool] = {"read": read, "write": write, "admin": admin}
    chosen = [each for each, is_set in flags.items() if is_set]
    if len(chosen) != 1:
        raise UsageError("A token has exactly one kind of access.", "give --read, --write or --admin")
    workspace = open_workspace()
    made = tenants.create_token(workspace, chosen[0], name, expires=expires, role=role)
    if as_json:
        output.json(made)
    else:
        output.say(made.dsn or "")
        until = f" until {output.moment(made.expires_at)}" if made.expires_at else ""
        once = " Its password cannot be shown again." * (role is None)
        output.note(f"Token {made.name} may {_VERBS[made.access]} {workspace.branch.workspace}{until}.{once}")
    for warning in made.warnings:
        output.note(f"warning: {warning}")
    if workspace.connection.server is None:
        output.note("The private server asks for no password, so a token there stops accidents, not attacks.")


@token.command("list")
@json_option
@place_options
def list_(as_json: bool) -> None:
    """List the workspace's tokens, oldest first.

    Examples:
        pgfs token list
    """
    from pgfs.api.admin import tenants

    found = tenants.tokens(open_workspace())
    if as_json:
        output.json(found)
    elif found:
        rows = [(t.name, t.access, t.role, output.moment(t.created_at), t.actor, _end(t)) for t in found]
        output.table(rows, ("NAME", "ACCESS", "ROLE", "CREATED", "BY", "EXPIRES"))
    else:
        output.note("There are no tokens. Make one with: pgfs token create --read")


@token.command()
@click.argument("name", type=values.TOKEN)
@click.option("--dry-run", is_flag=True, help="Say what would be revoked, and revoke nothing.")
@json_option
@place_options
def revoke(name: str, dry_run: bool, as_json: bool) -> None:
    """Revoke a token, and end its database sessions.

    Everything that was written with the token stays.

    Examples:
        pgfs token revoke ci
    """
    from pgfs.api.admin import tenants

    revoked = tenants.revoke_token(open_workspace(), name, dry_run=dry_run)
    if as_json:
        output.json(revoked)
        return
    output.say(f"{'Would revoke' if dry_run else 'Revoked'} token {name}.")
    if revoked.sessions_left:
        left = output.count(revoked.sessions_left, "session")
        output.note(f"{left} of {revoked.token.role} could not be ended, but can no longer reach the workspace.")


def _end(token: Token) -> str:
    return "expired" if token.expired else output.moment(token.expires_at) if token.expires_at else "never"
