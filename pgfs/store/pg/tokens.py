"""Tokens in the database. The server gets a SCRAM verifier, and the password only if it refuses that."""

import asyncio
import hashlib
import hmac
import re
import secrets
import time
from base64 import b64encode
from datetime import datetime

import msgspec

from pgfs.errors import PgfsError, RefusedError
from pgfs.model.tokens import Access, Token
from pgfs.store.pg.database import Database, is_from_server

_COLUMNS = "name, role, access::text, created_at, expires_at, actor, coalesce(expires_at <= now(), false)"
_ITERATIONS = 4096  # PostgreSQL's own; a random password needs no more
_ENDING_SECONDS = 1
_ABOUT_PASSWORDS = re.compile(r"password|scram|verifier|(plain|clear).?text", re.IGNORECASE)
"""Each provider words the refusal of a verifier in its own way, and none has a code for it."""
_SENT_PLAIN = "The server refuses SCRAM verifiers, so it was sent the password itself, which its log may keep."


async def create(
    database: Database,
    workspace: int,
    name: str,
    access: Access,
    expires_at: datetime | None,
    actor: str | None,
    role: str | None,
    password: str | None,
) -> Token:
    """For an existing role, or else a new one with this password."""

    async def attempt(credential: str | None, *warnings: str) -> Token:
        row = await database.row(
            f"select {_COLUMNS} from pgfs_data.create_token($1, $2, $3::text::pgfs_data.access, $4, $5, $6, $7)",
            workspace, name, access, expires_at, actor, role, credential,
        )  # fmt: skip
        assert row
        return msgspec.structs.replace(Token(*row), warnings=list(warnings))

    try:
        return await attempt(password and _verifier(password))
    except PgfsError as error:
        if not (password and is_from_server(error) and _ABOUT_PASSWORDS.search(error.cause)):
            raise
    return await attempt(password, _SENT_PLAIN)


async def of(database: Database, workspace: int) -> list[Token]:
    query = f"select {_COLUMNS} from pgfs_data.token where workspace = $1 order by created_at"
    return [Token(*row) for row in await database.fetch(query, workspace)]


async def revoke(database: Database, workspace: int, token: Token) -> int:
    """Returns how many other sessions its role still has."""
    deadline = time.monotonic() + _ENDING_SECONDS
    async with database.connection() as connection:
        sessions = await connection.fetchval(
            "select array(select pid from pg_stat_activity"
            " where usename = $1 and datname = current_database() and pid <> pg_backend_pid())",
            token.role,
        )
        await connection.execute("select from pgfs_data.revoke_token($1, $2)", workspace, token.name)
        while True:
            left: int = await connection.fetchval("select count(*) from pg_stat_activity where pid = any($1)", sessions)
            if not left or time.monotonic() > deadline:
                return left
            await asyncio.sleep(0.01)


async def require(database: Database, workspace: int, access: Access) -> None:
    await database.fetch(
        "select pgfs_data.require($1, $2::text::pgfs_data.access) where pgfs_data.is_tenant()", workspace, access
    )


async def stands_in_for_creating(database: Database, name: str) -> bool:
    """Whether this is a token, whose workspace has that name. Another's name is refused just as a free one is."""
    own = await database.value(
        "select array(select name from pgfs_data.workspace order by name) where pgfs_data.is_tenant()"
    )
    if own is not None and name not in own:
        raise RefusedError(
            f'This token is not for a workspace named "{name}", and cannot create one.',
            f"name its own with -w: {', '.join(own)}",
        )
    return own is not None


def _verifier(password: str) -> str:
    """As RFC 5803 spells it. The password is ASCII, so it needs no SASLprep."""
    salt = secrets.token_bytes(16)
    salted = hashlib.pbkdf2_hmac("sha256", password.encode("ascii"), salt, _ITERATIONS)
    stored = hashlib.sha256(hmac.digest(salted, b"Client Key", "sha256")).digest()
    parts = (b64encode(part).decode() for part in (salt, stored, hmac.digest(salted, b"Server Key", "sha256")))
    return "SCRAM-SHA-256${}:{}${}:{}".format(_ITERATIONS, *parts)
