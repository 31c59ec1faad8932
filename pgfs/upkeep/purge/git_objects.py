"""Finds the git objects, present or past, that contain the purged data. They are compressed, so masking misses them."""

import hashlib
import re
import zlib
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from pgfs.model.blocks import BLOCK_BITS, BLOCK_SIZE
from pgfs.model.purges import Remnant
from pgfs.upkeep.purge.secret import Secret
from pgfs.upkeep.purge.transaction import PurgeTransaction

_LARGEST_BLOB = 1 << 30
_FILES_PER_QUERY, _SLICES_PER_FETCH = 500, 200
_LOOSE = re.compile(r"/objects/([0-9a-f]{2})/([0-9a-f]{38}|[0-9a-f]{62})\Z")
_INDEX_HEADER = 8 + 256 * 4

_GIT_FILES = r"""
    select distinct on (inode) inode, version, path from pgfs_data.log_all($1)
    where change <> 'deleted' and mode >> 12 = 8
      and path ~ '/objects/([0-9a-f]{2}/([0-9a-f]{38,62}|tmp_obj_\w+)|pack/([^/]+\.(pack|idx)|tmp_pack_\w+))$'
    order by inode, version desc
"""
_VERSIONS = """
    select inode, version, path from unnest($2::bigint[]) gone, pgfs_data.log_changes_of($1, gone)
    where change <> 'deleted' and mode >> 12 = 8 and size between 1 and $3
"""
_SLICES = """
    select f.n - 1, a.size, block, s.start, s.length, s.skip, s.chunk
    from unnest($2::bigint[], $3::bigint[]) with ordinality f(inode, tip, n), pgfs_data.view_of($1, f.tip) view,
         pgfs_data.inode_at($1, f.inode, view) a, pgfs_data.written_blocks($1, f.inode, a.generation) block,
         pgfs_data.visible_slices($1, f.inode, a.generation, block, view) s
    order by f.n, block, s.start
"""

_OBJECT_HINT = "if no commit needs it, purge that path; else rewrite git's history first"
_PACK_HINT = "rewrite git's history, run git gc --prune=now, and purge the path of each older pack"


class _File(NamedTuple):
    inode: int
    version: int
    path: str


class _Sink(Protocol):
    def update(self, data: bytes) -> None: ...


S = TypeVar("S", bound=_Sink)


async def holding_secret(txn: PurgeTransaction, secret: Secret) -> list[Remnant]:
    """Call before the contents are masked."""
    files = await _git_files(txn)
    loose, found = [file for file in files if "/objects/pack/" not in file.path], []
    async for file, search in _read(txn, loose, lambda _: _ObjectSearch(secret)):
        if search.is_found:
            found.append(Remnant("git-object", "This git object holds it, compressed.", _OBJECT_HINT, file.path))
    detail = "This git pack may hold it, compressed; it was not searched."
    return found + [Remnant("git-pack", detail, _PACK_HINT, path) for path in sorted(_packs(files))]


async def holding_files(txn: PurgeTransaction) -> list[Remnant]:
    """Finds the blobs of any version of `txn.inodes`. Call it before those files are removed."""
    if not (files := await _git_files(txn)):
        return []
    versions = [_File(*row) for row in await txn.fetch(_VERSIONS, list(txn.inodes), _LARGEST_BLOB)]
    blobs = {each.digest() async for _, blob in _read(txn, versions, _Blob) for each in blob.hashes}
    found = [
        Remnant("git-object", "This git object is a version of it.", _OBJECT_HINT, file.path)
        for file in files
        if (name := _LOOSE.search(file.path)) and bytes.fromhex(name[1] + name[2]) in blobs
    ]
    unsure = _packs(files)
    async for file, index in _read(txn, [file for file in files if file.path.endswith(".idx")], _Index):
        if (pack := file.path.removesuffix("idx") + "pack") in unsure and (listed := index.lists(blobs)) is not None:
            unsure.remove(pack)
            found += [Remnant("git-pack", "This git pack has a version of it.", _PACK_HINT, pack)] * listed
    detail = "This git pack may have a version of it, but has no readable index to check."
    return found + [Remnant("git-pack", detail, _PACK_HINT, path) for path in sorted(unsure)]


async def _git_files(txn: PurgeTransaction) -> list[_File]:
    files = [_File(*row) for row in await txn.fetch(_GIT_FILES)]
    return sorted((file for file in files if file.inode not in txn.inodes), key=lambda file: file.path)


def _packs(files: Sequence[_File]) -> set[str]:
    return {file.path for file in files if "/objects/pack/" in file.path and not file.path.endswith(".idx")}


async def _read(
    txn: PurgeTransaction, files: Sequence[_File], begin: Callable[[int], S]
) -> AsyncIterator[tuple[_File, S]]:
    """Feeds the content of each non-empty file to a sink, which `begin` makes from the file's size."""
    for first in range(0, len(files), _FILES_PER_QUERY):
        some = files[first : first + _FILES_PER_QUERY]
        sinks: dict[int, tuple[S, int, int]] = {}
        arguments = [file.inode for file in some], [file.version for file in some]
        async for page in txn.pages("looking in git", _SLICES, *arguments, size=_SLICES_PER_FETCH):
            chunks = await txn.reader.some(row["chunk"] for row in page)
            for number, size, block, start, length, skip, chunk in page:
                if number not in sinks and sinks:
                    yield _finished(some, sinks)
                sink, _, reached = sinks.get(number) or (begin(size), size, 0)
                _feed_hole(sink, (start := start + (block << BLOCK_BITS)) - reached)
                sink.update(chunks[chunk][skip : skip + length])
                sinks[number] = sink, size, start + length
        if sinks:
            yield _finished(some, sinks)


def _finished(files: Sequence[_File], sinks: dict[int, tuple[S, int, int]]) -> tuple[_File, S]:
    number, (sink, size, reached) = sinks.popitem()
    _feed_hole(sink, size - reached)
    return files[number], sink


def _feed_hole(sink: _Sink, length: int) -> None:
    for done in range(0, min(length, _LARGEST_BLOB), BLOCK_SIZE):
        sink.update(bytes(min(length - done, BLOCK_SIZE)))


class _ObjectSearch:
    """Searches a loose object for the secret while decompressing it."""

    def __init__(self, secret: Secret) -> None:
        self._secret, self._inflater, self._tail = secret, zlib.decompressobj(), b""
        self.is_found = self._is_broken = False

    def update(self, data: bytes) -> None:
        try:
            while not (self.is_found or self._is_broken or self._inflater.eof):
                if not (inflated := self._inflater.decompress(data, BLOCK_SIZE)):
                    return
                self.is_found = self._secret.is_in(window := self._tail + inflated)
                data, self._tail = self._inflater.unconsumed_tail, window[-self._secret.longest :]
        except zlib.error:
            self._is_broken = True


class _Blob:
    """Computes a blob's SHA-1 and SHA-256 ids."""

    def __init__(self, size: int) -> None:
        self.hashes = [hashlib.new(name, b"blob %d\0" % size, usedforsecurity=False) for name in ("sha1", "sha256")]

    def update(self, data: bytes) -> None:
        for each in self.hashes:
            each.update(data)


class _Index:
    def __init__(self, _: int) -> None:
        self._data = bytearray()

    def update(self, data: bytes) -> None:
        self._data += data

    def lists(self, blobs: set[bytes]) -> bool | None:
        """Whether this pack index lists any of the blobs. None unless its format is version 2."""
        data = bytes(self._data)
        if not data.startswith(b"\xfftOc\0\0\0\2"):
            return None
        count = min(int.from_bytes(data[_INDEX_HEADER - 4 : _INDEX_HEADER]), len(data))
        starts = (
            (at, width) for width in (20, 32) for at in range(_INDEX_HEADER, _INDEX_HEADER + count * width, width)
        )
        return any(data[at : at + width] in blobs for at, width in starts)
