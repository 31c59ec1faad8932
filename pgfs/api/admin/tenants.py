"""Creates, lists and revokes tokens, which give a PostgreSQL role access to one workspace."""

import itertools
import secrets
from datetime import datetime
from typing import get_args
from urllib.parse import quote

import msgspec

from pgfs.api import policy_checks
from pgfs.api.branches import savepoint_data
from pgfs.api.handle import WorkspaceHandle
from pgfs.errors import PgfsError, UsageError
from pgfs.model import dsn, names, paths
from pgfs.model.dsn import SECRETS, Dsn
from pgfs.model.tokens import Access, Revocation, Token
from pgfs.store import server_info
from pgfs.store.pg import tokens as stored

# Settings that describe the client rather than the server.
_PERSONAL = SECRETS | {"user", "passfile", "sslcert", "sslkey", "options", "application_name", "service", "servicefile"}


def create_token(
    workspace: WorkspaceHandle,
    access: Access,
    name: str | None = None,
    *,
    expires: datetime | str | None = None,
    role: str | None = None,
) -> Token:
    """Gives a new role, or `role`, access to all the workspace's branches. Only this call returns the token's `dsn`.

    `expires` is a time, or a duration such as "7d".
    """
    if access not in get_args(Access):
        raise UsageError(f"{access!r} is not a kind of access.", "choose read, write or admin")
    if name is not None:
        names.validate(name, "token")
    expires_at = savepoint_data.expiry(expires)
    if expires_at and expires_at <= datetime.now(expires_at.tzinfo):
        raise UsageError("That token would have expired already.", "give a time in the future, or a duration like 7d")
    policy_checks.require(workspace, "set-policy", "create a token")
    if name is None:
        taken = {token.name for token in tokens(workspace)}
        name = next(free for number in itertools.count(1) if (free := f"{access}-{number}") not in taken)
    database, call = workspace.connection.database, workspace.connection.call
    role, password = (None, secrets.token_hex(24)) if role is None else (paths.storable(role), None)
    actor, database_name = workspace.caller().actor, call(server_info.database_name(database))
    token = call(
        stored.create(database, workspace.branch.workspace_id, name, access, expires_at, actor, role, password)
    )
    return msgspec.structs.replace(token, dsn=_dsn(database.dsn, database_name, token.role, password))


def tokens(workspace: WorkspaceHandle) -> list[Token]:
    """The workspace's tokens, oldest first. The holder of a read or write token sees only its own."""
    return workspace.connection.call(stored.of(workspace.connection.database, workspace.branch.workspace_id))


def revoke_token(workspace: WorkspaceHandle, name: str, *, dry_run: bool = False) -> Revocation:
    """Revokes a token, ends its sessions, and drops its role if pgfs created that. Its holder's writes stay."""
    policy_checks.require(workspace, "set-policy", f"revoke token {name}")
    token = next((token for token in tokens(workspace) if token.name == name), None)
    if token is None:
        raise PgfsError(f'{workspace.branch.workspace} has no token named "{name}".', "pgfs token list")
    if dry_run:
        return Revocation(token, True, 0)
    connection = workspace.connection
    return Revocation(
        token, False, connection.call(stored.revoke(connection.database, workspace.branch.workspace_id, token))
    )


def _dsn(own: Dsn, database: str, role: str, password: str | None) -> str:
    """The DSN for a token. Settings from a service file are written out, since the token's holder lacks that file."""
    settings = dsn.of_service(own.settings) | own.settings
    place = {key: value for key, value in settings.items() if key not in _PERSONAL}
    spelled = str(Dsn(place | {"dbname": database, "user": role}))
    user = quote(role, safe="")
    return spelled.replace(f"//{user}@", f"//{user}:{password}@", 1) if password else spelled
