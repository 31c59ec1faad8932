"""Keys and ciphers, without a database."""

import hashlib
import random
import uuid

import pytest

import pgfs
from pgfs.policy.redaction import redact
from pgfs.store.content import ciphers, encryption, keys

KEY = keys.Key(bytes(range(32)), "a test")
CHECK = encryption.key_check(KEY, uuid.UUID(int=1))
CIPHER = encryption.KeyedCipher(KEY, CHECK)
NOISE = random.Random(0).randbytes(1 << 20)


@pytest.mark.parametrize(
    "data", [b"\0", b"\1", b"\2", b"x\2\0\0", bytes(65536), b"line\n" * 9000, NOISE[:31], NOISE[:65536]], ids=len
)
def test_a_chunk_comes_back_and_never_looks_the_same(data):
    digest = CIPHER.hash(data)
    first, second = CIPHER.encode(digest, data), CIPHER.encode(digest, memoryview(data))
    assert CIPHER.decode(digest, first) == CIPHER.decode(digest, second) == data
    assert first[25:] != second[25:]
    assert digest != hashlib.sha256(data).digest()
    assert len(first) <= (len(data) * 17 // 16 if len(set(data)) > 9 else 64) + 73


def test_any_damage_is_found_with_the_key_and_without():
    digest = CIPHER.hash(b"content")
    stored = CIPHER.encode(digest, b"content")
    assert ciphers.is_intact(digest, stored, True)
    flipped = [stored[:n] + bytes([stored[n] ^ 1]) + stored[n + 1 :] for n in range(len(stored))]
    cut = [stored[:n] for n in range(len(stored))]
    another = CIPHER.encode(CIPHER.hash(b"another"), b"another")
    assert not any(ciphers.is_intact(digest, damaged, True) for damaged in [*flipped, *cut, another])
    for damaged in [*flipped[ciphers.CHECKSUM_BYTES :], *cut, another, b"content", None]:
        with pytest.raises(pgfs.DamageError):
            CIPHER.decode(digest, damaged)


def test_workspaces_with_one_key_share_neither_names_nor_boundaries():
    other = encryption.KeyedCipher(KEY, encryption.key_check(KEY, uuid.UUID(int=2)))
    assert other.hash(b"same") != CIPHER.hash(b"same")
    assert len({tuple(len(p) for _, p in c.pieces(NOISE)) for c in (ciphers.CLEAR, CIPHER, other)}) == 3
    edited = dict(CIPHER.pieces(NOISE[:500_000] + b"an insertion" + NOISE[500_000:]))
    assert 1 <= len(edited.keys() - dict(CIPHER.pieces(NOISE)).keys()) <= 3


def test_a_stored_chunk_stays_readable():
    stored = bytes.fromhex(
        "32bb8d758746ed5c0100000007b46d8301462d493977c8d0b00eab4a78ec03ac6c68c72bbc291e7d"
        "16dd94a83230f0e1e22aedb12751a5fe033e7f7746bf1ebe22f22775493f7f6a25"
    )
    assert CIPHER.decode(CIPHER.hash(b"content"), stored) == b"content"
    assert CHECK[16:].hex() == "f523090d9779d0e4bde4334f747c2bbb674af85fe338eae4fdbd0877d0606640"


def test_a_key_file_is_private_and_never_overwritten(tmp_path):
    file = tmp_path / "key"
    assert pgfs.create_key(file) == str(file)
    text = file.read_text()
    assert file.stat().st_mode & 0o777 == 0o600
    (tmp_path / "link").symlink_to("nowhere")
    for taken in (file, tmp_path / "link"):
        with pytest.raises(pgfs.PgfsError, match="never overwritten"):
            pgfs.create_key(taken)
    assert file.read_text() == text
    assert repr(keys.read(file)) == f"<the key in {file}>"
    assert redact(f"env PGFS_KEY={text.strip()} true; echo {text}") == "env PGFS_KEY=[redacted] true; echo [redacted]\n"
