"""Stores a sandbox's processes with a savepoint. CRIU's files form one attachment, in ordinary shared chunks."""

import asyncio
import hashlib
import hmac
import itertools
import os
from collections import ChainMap
from collections.abc import Awaitable, Container, Iterable, Iterator
from pathlib import Path
from typing import TypeVar, cast

import msgspec

from pgfs.errors import PgfsError
from pgfs.model.sandboxes import IMAGE
from pgfs.store.content import keyring
from pgfs.store.content.ciphers import Cipher
from pgfs.store.content.file_content import Buffer, FileContent
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees

MAX_BYTES = 4 << 30
_BYTES_AT_ONCE, _CHUNKS_PER_QUERY, _QUERIES_AT_ONCE = 8 << 20, 48, 2

T = TypeVar("T")


class Image(msgspec.Struct, frozen=True):
    """An entry of a savepoint's attachments."""

    name: str
    size: int
    sha256: None
    chunks: list[str]
    files: dict[str, int]
    """The number of chunks of each file. `chunks` lists them in the order of the files' names."""
    signature: str
    """Whoever writes an image chooses what root will run. So a machine restores only images that it has signed."""


async def store(database: Database, workspace: int, directory: Path, secret: bytes) -> Image:
    """The caller must hold a Pin for chunks, or gc could remove them before the savepoint refers to them."""
    found = [path for path in directory.rglob("*") if path.is_file()]
    files = dict.fromkeys(sorted(str(path.relative_to(directory)) for path in found), 0)
    if (size := sum(path.stat().st_size for path in found)) > MAX_BYTES:
        raise PgfsError(
            f"A savepoint's processes may have {MAX_BYTES >> 30} GiB of memory.", "stop the largest: pgfs ps"
        )
    groups, hashes = _cut(await keyring.unlocked(database, workspace), directory, files), list[bytes]()
    cutting = asyncio.Lock()

    async def store_groups() -> None:
        while True:
            async with cutting:
                if not (group := await asyncio.to_thread(next, groups, None)):
                    return
                hashes.extend(digest for digest, _ in group)
            await _store_missing(database, workspace, dict(group))

    await _concurrently(store_groups() for _ in range(_QUERIES_AT_ONCE))
    chunks = [digest.hex() for digest in hashes]
    return Image(IMAGE, size, None, chunks, files, _signature(secret, files, chunks))


async def find(database: Database, workspace: int, ref: str, version: int) -> Image | None:
    """The image of the savepoint that the ref names. None if the ref names no savepoint with an image."""
    text = await database.value(
        "select a from pgfs_data.savepoint s, jsonb_array_elements(s.attachments) a"
        " where s.workspace = $1 and s.version = $3 and s.name = $2 and a ->> 'name' = $4"
        " order by created_at desc limit 1",
        workspace, ref.rpartition("@")[2].strip(), version, IMAGE,
    )  # fmt: skip
    try:
        return text and msgspec.json.decode(text, type=Image)
    except msgspec.DecodeError:
        return Image(IMAGE, 0, None, [], {}, "")


async def unpack(
    database: Database, workspace: int, image: Image, names: Container[str], directory: Path, secret: bytes
) -> None:
    """Checks the signature, and writes the image's files that are in `names` into the directory."""
    files = dict(sorted(image.files.items()))  # jsonb has its own order
    if not hmac.compare_digest(image.signature.encode(), _signature(secret, files, image.chunks).encode()):
        raise PgfsError("They were saved on another machine, or have been changed since.", "start them again")
    owners = (name for name, count in files.items() for _ in range(count))
    wanted = [(name, bytes.fromhex(chunk)) for name, chunk in zip(owners, image.chunks, strict=True) if name in names]
    for name in (name for name in files if name in names):
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).touch()
    trees = Trees(database, workspace)
    for first in range(0, len(wanted), step := _CHUNKS_PER_QUERY * _QUERIES_AT_ONCE):
        some = wanted[first : first + step]
        shares = ({digest for _, digest in some[n::_QUERIES_AT_ONCE]} for n in range(_QUERIES_AT_ONCE))
        chunks = ChainMap(*await _concurrently(map(trees.chunks, shares)))
        for name, run in itertools.groupby(some, lambda each: each[0]):
            with (directory / name).open("ab") as file:
                file.writelines(chunks[digest] for _, digest in run)


async def _store_missing(database: Database, workspace: int, chunks: dict[bytes, Buffer]) -> None:
    missing = await database.value(
        "select array(select wanted from unnest($2::bytea[]) wanted"
        " where (select true from pgfs_data.chunk where workspace = $1 and hash = wanted) is null)",
        workspace, list(chunks),
    )  # fmt: skip
    await FileContent(database, workspace).store({digest: chunks[digest] for digest in missing})


async def _concurrently(work: Iterable[Awaitable[T]]) -> list[T]:
    """Raises a failure only after all the work has ended."""
    results = await asyncio.gather(*work, return_exceptions=True)
    for error in (each for each in results if isinstance(each, BaseException)):
        raise error
    return cast(list[T], results)


def _cut(cipher: Cipher, directory: Path, files: dict[str, int]) -> Iterator[list[tuple[bytes, Buffer]]]:
    """Yields the files' chunks in groups, and counts each file's chunks in `files`."""
    group: list[tuple[bytes, Buffer]] = []
    for name in files:
        with open(os.path.join(directory, name), "rb") as file:
            while data := file.read(_BYTES_AT_ONCE):
                for piece in cipher.pieces(data):
                    group.append(piece)
                    files[name] += 1
                    if len(group) == _CHUNKS_PER_QUERY:
                        yield group
                        group = []
    yield group


def _signature(secret: bytes, files: dict[str, int], chunks: list[str]) -> str:
    return hmac.new(secret, msgspec.json.encode([files, chunks]), hashlib.sha256).hexdigest()
