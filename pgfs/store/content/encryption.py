"""The cipher of an encrypted workspace. docs/internals/storage.md gives the format."""

import hmac
import os
import struct
from uuid import UUID

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from pgfs.store.content.ciphers import CHECKSUM_BYTES, Buffer, Cipher, checksum, damage
from pgfs.store.content.keys import Key
from pgfs.store.content.zstandard import zstd

_SALT_BYTES, _NONCE_BYTES = 16, 12
_FORMAT = 1
_HEADER = struct.Struct(f">BI{_NONCE_BYTES}s")
"""The format, the length of the content, and the nonce."""
_RAW, _COMPRESSED = b"\x01", b"\x02"
_LEVEL = 1
_LEAST_PADDING_STEP = 32


def key_check(key: Key, workspace: UUID) -> bytes:
    """The value of `workspace.key_check`, which tells whether a key is the right one.

    It includes its salt, so a copy of the workspace under another UUID still opens with the same key.
    """
    return workspace.bytes + _derive(key, workspace.bytes, b"check")


def fits(key: Key, check: bytes) -> bool:
    """Whether `check` was made with this key."""
    return hmac.compare_digest(check[_SALT_BYTES:], _derive(key, check[:_SALT_BYTES], b"check"))


class KeyedCipher(Cipher):
    """Names each chunk by an HMAC, and stores it compressed, padded and encrypted with AES-GCM."""

    is_encrypted = True

    def __init__(self, key: Key, check: bytes) -> None:
        salt = check[:_SALT_BYTES]
        # Chunk boundaries depend on the key. Otherwise anyone could recognize a known file by its chunks' lengths.
        super().__init__(seed=int.from_bytes(_derive(key, salt, b"boundaries")[:8]) >> 1)
        self.key = key
        self._hash_key, self._content_key = _derive(key, salt, b"hash"), _derive(key, salt, b"content")

    def hash(self, data: Buffer) -> bytes:
        return hmac.digest(self._hash_key, data, "sha256")

    def encode(self, digest: bytes, data: Buffer) -> bytes:
        packed = zstd.compress(data, _LEVEL)
        body, mark = (packed, _COMPRESSED) if len(packed) < len(data) else (data, _RAW)
        padded = b"".join((body, mark, bytes(_padding(len(body) + 1))))
        nonce = os.urandom(_NONCE_BYTES)
        header = _HEADER.pack(_FORMAT, len(data), nonce)
        rest = header + self._aead(digest).encrypt(nonce, padded, digest + header)
        return checksum(digest, rest) + rest

    def decode(self, digest: bytes, stored: bytes | None) -> bytes:
        start = CHECKSUM_BYTES + _HEADER.size
        if stored is None or len(stored) < start:
            raise damage(digest, stored)
        header = stored[CHECKSUM_BYTES:start]
        try:
            marked = self._aead(digest).decrypt(header[-_NONCE_BYTES:], stored[start:], digest + header).rstrip(b"\0")
        except InvalidTag:
            raise damage(digest, stored) from None
        return zstd.decompress(marked[:-1]) if marked.endswith(_COMPRESSED) else marked[:-1]

    def _aead(self, digest: bytes) -> AESGCM:
        """Each chunk has its own key, so random nonces cannot collide, however many chunks a workspace has."""
        return AESGCM(hmac.digest(self._content_key, digest, "sha256"))


def _derive(key: Key, salt: bytes, purpose: bytes) -> bytes:
    return HKDF(SHA256(), 32, salt, b"pgfs 1 " + purpose).derive(key.secret)


def _padding(length: int) -> int:
    """The number of bytes that round `length` up to five significant bits, and to a multiple of 32.

    That hides exactly how well the content compressed. Beyond 512 bytes, it adds at most a sixteenth.
    """
    return -length % max(1 << max(length.bit_length() - 5, 0), _LEAST_PADDING_STEP)
