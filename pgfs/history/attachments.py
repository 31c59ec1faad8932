"""Files that are attached to a savepoint. They are stored as chunks, so a growing transcript costs only its growth."""

import hashlib
from collections.abc import AsyncIterator, Collection, Iterable, Mapping

import msgspec

from pgfs.errors import PgfsError, UsageError
from pgfs.model import names
from pgfs.model.branches import Branch
from pgfs.store.content import keyring
from pgfs.store.content.file_content import FileContent
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees

MAX_BYTES = 256 << 20
MAX_COUNT = 100
_CHUNKS_PER_QUERY = 128


class Stored(msgspec.Struct, frozen=True):
    name: str
    size: int
    sha256: str | None
    chunks: list[str]


def require_room(sizes: Iterable[int]) -> None:
    sizes = list(sizes)
    if len(sizes) > MAX_COUNT or sum(sizes) > MAX_BYTES:
        raise UsageError(
            f"A savepoint may have at most {MAX_COUNT} attachments, of {MAX_BYTES >> 20} MiB together.",
            "keep larger files in the tree",
        )


async def store(database: Database, workspace: int, files: Mapping[str, bytes]) -> str:
    """Stores the files' chunks, and returns the JSON for the savepoint's row."""
    require_room(map(len, files.values()))
    stored = []
    for name, content in files.items():
        names.validate(name, "attachment")
        cipher = await keyring.cipher(database, workspace)
        chunks = list(cipher.pieces(content)) if content else []
        await FileContent(database, workspace).store(dict(chunks))
        digest = None if cipher.is_encrypted else hashlib.sha256(content).hexdigest()  # it could verify a guess
        stored.append(Stored(name, len(content), digest, [d.hex() for d, _ in chunks]))
    return msgspec.json.encode(stored).decode()


async def read(database: Database, branch: Branch, savepoint: str, name: str) -> AsyncIterator[bytes]:
    text = await database.value(
        "select attachments from pgfs_data.savepoints_of($1, $2) where name = $3",
        branch.workspace_id, branch.id, savepoint,
    )  # fmt: skip
    if text is None:
        raise PgfsError(f'{branch} has no savepoint named "{savepoint}".', "pgfs savepoints")
    stored = {each.name: each for each in msgspec.json.decode(text, type=list[Stored])}
    if name not in stored:
        hint = f"it has: {', '.join(stored)}" if stored else "pgfs savepoint --attach FILE makes a savepoint with one"
        raise PgfsError(f'Savepoint {savepoint} has no attachment named "{name}".', hint)
    digests = [bytes.fromhex(chunk) for chunk in stored[name].chunks]
    for first in range(0, len(digests), _CHUNKS_PER_QUERY):
        some = digests[first : first + _CHUNKS_PER_QUERY]
        chunks = await Trees(database, branch.workspace_id).chunks(set(some))
        yield b"".join(chunks[digest] for digest in some)


async def missing(database: Database, workspace: int, excused: Collection[bytes]) -> list[tuple[str, str]]:
    """The savepoint and the name of each attachment that lacks a chunk."""
    rows = await database.fetch(
        """
        select s.name, a ->> 'name' from pgfs_data.savepoint s, jsonb_array_elements(s.attachments) a
        where s.workspace = $1 and exists (
            select from jsonb_array_elements_text(a -> 'chunks') wanted
            where not exists (select from pgfs_data.chunk where workspace = $1 and hash = decode(wanted, 'hex'))
              and decode(wanted, 'hex') not in (select unnest($2::bytea[])))
        """,
        workspace,
        list(excused),
    )
    return [(row[0], row[1]) for row in rows]
