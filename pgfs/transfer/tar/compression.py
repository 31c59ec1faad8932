"""The compression formats of tar archives: their magic numbers, their file suffixes and their streams."""

import bz2
import gzip
import lzma
import zlib
from typing import IO, Literal, cast

from pgfs.store.content.zstandard import zstd

ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)
SIGNATURES = {b"\x1f\x8b": "gzip", b"BZh": "bzip2", b"\xfd7zXZ\0": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
SUFFIXES = {
    ".tar": None, ".tar.gz": "gzip", ".tgz": "gzip", ".tar.bz2": "bzip2", ".tar.xz": "xz", ".tar.zst": "zstd",
}  # fmt: skip


def wrap(kind: str, stream: IO[bytes], mode: Literal["rb", "wb"]) -> IO[bytes]:
    """Returns a stream that compresses into `stream`, or decompresses from it. Closing it leaves `stream` open."""
    if kind == "gzip":
        return cast(IO[bytes], gzip.GzipFile("", mode, 6, stream, mtime=0))
    if kind == "bzip2":
        return bz2.open(stream, mode)
    if kind == "xz":
        return lzma.LZMAFile(stream, mode)
    checksum = {zstd.CompressionParameter.checksum_flag.value: 1} if mode == "wb" else None
    return cast(IO[bytes], zstd.ZstdFile(stream, mode, options=checksum))
