"""What the disk cache or a pack holds is the chunk that was asked for, or is seen not to be."""

import contextlib
import hashlib

import msgspec
import pytest
from hypothesis import strategies as st

from pgfs.errors import DamageError
from pgfs.model.branches import Branch
from pgfs.store.content.ciphers import Cipher
from pgfs.store.content.disk_cache import CacheLookup, DiskCache
from pgfs.store.content.zstandard import zstd
from pgfs.store.objects import packs
from tests.support.fuzzing import MSGPACK, bounded, fuzz, mutated, outcome

CHUNK = b"some text, " * 100
CHUNKS = {hashlib.sha256(data).digest(): data for data in (b"one", b"two")}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PGFS_HOME", str(tmp_path))
    with contextlib.closing(DiskCache(Branch("work", "main", 1, "u", 1, "1-2"), 1 << 20, 0)) as cache:
        cache._directory = tmp_path
        yield cache


@fuzz(10, mutated(st.just(whole := msgspec.msgpack.encode(CHUNKS)), MSGPACK) | st.just(whole))
def test_any_entry_of_the_cache(cache, tmp_path, content):
    (tmp_path / "1-2-3").write_bytes(content)
    with bounded(50):
        found = CacheLookup(cache, [(1, 2, 3)]).take(set(CHUNKS), Cipher())
    assert found.items() <= CHUNKS.items()
    assert found == CHUNKS or content != whole


@fuzz(10, mutated(st.just(zstd.compress(CHUNK))) | st.integers(0, 1 << 22).map(lambda n: zstd.compress(bytes(n))))
def test_any_piece_of_a_pack(piece):
    stored = outcome(packs._unpacked, piece, len(piece), len(CHUNK), False)
    assert len(stored) <= max(len(piece), len(CHUNK))
    result = outcome(Cipher().decode, hashlib.sha256(CHUNK).digest(), stored)
    assert result == CHUNK or isinstance(result, DamageError)
