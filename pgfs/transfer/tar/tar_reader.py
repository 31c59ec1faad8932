"""Reads a tar archive as a stream, without seeking. tarfile is used only to parse the headers."""

import io
import itertools
import os
import re
import stat
import tarfile
from collections.abc import Mapping
from decimal import Decimal
from typing import IO, Any, cast
from urllib.parse import unquote_to_bytes

from pgfs.errors import PgfsError
from pgfs.model import acls, limits, paths
from pgfs.model.clock import NANOSECONDS
from pgfs.store.content.file_content import Body
from pgfs.transfer.ingest import Ingest
from pgfs.transfer.source_items import AttributeFilter, Items, SourceItem
from pgfs.transfer.tar import compression, tar_acls

XATTR = "SCHILY.xattr."

_KINDS = {
    tarfile.REGTYPE: stat.S_IFREG, tarfile.AREGTYPE: stat.S_IFREG, tarfile.CONTTYPE: stat.S_IFREG,
    tarfile.GNUTYPE_SPARSE: stat.S_IFREG, tarfile.DIRTYPE: stat.S_IFDIR, b"D": stat.S_IFDIR,
    tarfile.SYMTYPE: stat.S_IFLNK, tarfile.FIFOTYPE: stat.S_IFIFO, tarfile.CHRTYPE: stat.S_IFCHR,
    tarfile.BLKTYPE: stat.S_IFBLK,
}  # fmt: skip
_LABEL = b"V"
_RECORD = tarfile.BLOCKSIZE
_MOST_HEADER_BYTES, _MOST_FILE_BYTES, _MOST_TARGET_BYTES = 16 << 20, 1 << 50, 4095
_TIME = re.compile(r"-?\d{1,18}(\.\d{0,30})?")


def read(stream: IO[bytes], ingest: Ingest) -> Items:
    """Returns the archive's members, and passes their content to `ingest`.

    It refuses a truncated or damaged archive. tarfile alone would treat the damage as the archive's end.
    """
    try:
        source = _Source(_decompressed(stream))
        members = _Members(source, ingest)
        archive = tarfile.TarFile(fileobj=cast(IO[bytes], source), encoding="utf-8", errors="surrogateescape")
        while member := archive.next():
            cast(Any, archive).members.clear()
            members.add(member)
            if member.sparse is not None:  # tarfile misplaces the next header after 8 GiB of sparse data
                archive.offset = source.tell() + -source.tell() % _RECORD
            source.allow_header()
        source.require_end()
    except (tarfile.TarError, ValueError, IndexError, RecursionError, *compression.ERRORS) as error:
        raise PgfsError(
            f"This is not a whole tar archive ({error}), so nothing was imported.", "test it with tar -tf FILE"
        ) from None
    for path in members.items:
        members.require_directories_above(path)
    return members.items


class _Members:
    """Checks the archive's members, and collects them as items."""

    def __init__(self, source: "_Source", ingest: Ingest) -> None:
        self.items: Items = {}
        self._source, self._ingest = source, ingest
        self._filter = AttributeFilter(ingest.tally)
        self._identities = itertools.count()
        self._checked_parents: set[bytes] = set()

    def add(self, member: tarfile.TarInfo) -> None:
        """A later member replaces an earlier one of the same name, as it does when tar extracts them."""
        if member.type == _LABEL:
            return
        path = _confined(member.pax_headers.get("GNU.sparse.name", member.name))
        if member.islnk():
            item = self.items.get(_confined(member.linkname))
            if item is None or stat.S_ISDIR(item.attributes.mode):
                raise _refusal(
                    path, f"is a hard link to {member.linkname[:500]}, which is not an earlier file in the archive"
                )
        else:
            item = self._item(path, member)
        if not path and not stat.S_ISDIR(item.attributes.mode):
            raise _refusal(path, "is not a directory")
        self.items[path] = item
        self._ingest.tally.add_entry()

    def require_directories_above(self, path: bytes) -> None:
        """Refuses a path that leads through a member which is not a directory, such as a symlink."""
        for above in paths.upwards(paths.split(path)[0]):
            if above in self._checked_parents:
                return
            if above in self.items and not stat.S_ISDIR(self.items[above].attributes.mode):
                raise _refusal(path, f"leads through {paths.spelled(above)}, which is not a directory")
            self._checked_parents.add(above)

    def _item(self, path: bytes, member: tarfile.TarInfo) -> SourceItem:
        kind, headers = _KINDS.get(member.type), member.pax_headers
        if kind is None:
            raise _refusal(path, f"has the unknown type {member.type.decode('latin-1')}")
        target = _raw(member.linkname) if kind == stat.S_IFLNK else None
        if target is not None and (not 0 < len(target) <= _MOST_TARGET_BYTES or b"\0" in target):
            raise _refusal(path, "is a symlink with an impossible target")
        if not (0 <= member.uid < 2**32 - 1 and 0 <= member.gid < 2**32 - 1):
            raise _refusal(path, "has an impossible owner")
        major, minor = (member.devmajor, member.devminor) if kind in (stat.S_IFCHR, stat.S_IFBLK) else (0, 0)
        if not (0 <= major < 1 << 12 and 0 <= minor < 1 << 20):
            raise _refusal(path, "has an impossible device number")
        size = int(headers.get("GNU.sparse.realsize", headers.get("GNU.sparse.size", member.size)))
        mtime = _nanoseconds(path, headers.get("mtime", str(member.mtime)))
        atime = _nanoseconds(path, headers["atime"]) if "atime" in headers else mtime
        xattrs = {_xattr_name(key): _raw(value) for key, value in headers.items() if key.startswith(XATTR)}
        xattrs |= _acls(path, headers, xattrs)
        if tar_acls.NFS4_HEADER in headers:
            self._ingest.tally.omit("an NFSv4 ACL", path)
        mode = kind | (0o777 if target else member.mode & 0o7777)
        attributes = self._filter.attributes(
            path, mode, (member.uid, member.gid), size, (atime, mtime), os.makedev(major, minor), target, xattrs
        )
        return SourceItem(
            next(self._identities), attributes, self._body(path, member, size) if kind == stat.S_IFREG else None
        )

    def _body(self, path: bytes, member: tarfile.TarInfo, size: int) -> Body:
        if not 0 <= size <= _MOST_FILE_BYTES:
            raise _refusal(path, "has an impossible size")
        body: Body = {}
        reached = 0
        self._source.seek(member.offset_data)
        for start, length in [(0, size)] if member.sparse is None else cast(list[tuple[int, int]], member.sparse):
            if length:
                if not reached <= start < start + length <= size:
                    raise _refusal(path, "has an impossible map of holes")
                reached = start + length
                if not self._ingest.add_range(self._source.content, start, reached, size, body):
                    raise EOFError(f"it ends inside {paths.spelled(path[:500])}")
        return body


class _Source:
    """The stream that tarfile reads. It seeks only forward, and limits the size of each member's headers.

    tarfile calls read() for headers, and keeps them in memory. The files' data is read through content().
    """

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._position = 0
        self._last = b""
        self.allow_header()

    def allow_header(self) -> None:
        self._allowance = _MOST_HEADER_BYTES

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise ValueError("its members overlap")
        while self._position < position and self.content(min(position - self._position, 1 << 20)):
            continue

    def read(self, count: int) -> bytes:
        self._allowance -= count
        if count < 0 or self._allowance < 0:
            raise ValueError(f"a header has more than {_MOST_HEADER_BYTES >> 20} MiB")
        self._last = self.content(count)
        return self._last

    def content(self, count: int) -> bytes:
        data = self._stream.read(count)
        self._position += len(data)
        return data

    def require_end(self) -> None:
        """Checks that the archive has its end marker, followed by nothing but zeros.

        Reading to the end also makes a decompressor verify its checksum.
        """
        if self._last != bytes(_RECORD):
            raise ValueError("a header is damaged" if len(self._last) == _RECORD else "it is cut short")
        while rest := self.content(1 << 20):
            if any(rest):
                raise ValueError("it has more data after its end")


class _Rejoined(io.RawIOBase):
    """A stream that gives the bytes that were already read from `rest`, and then the remainder."""

    def __init__(self, start: bytes, rest: IO[bytes]) -> None:
        self._start, self._rest = io.BytesIO(start), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._start.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _decompressed(stream: IO[bytes]) -> IO[bytes]:
    start = b""
    while len(start) < _RECORD and (more := stream.read(_RECORD - len(start))):
        start += more
    whole = io.BufferedReader(_Rejoined(start, stream), 1 << 16)
    try:
        tarfile.TarInfo.frombuf(start, "utf-8", "surrogateescape")  # a member's name may look like a magic number
    except tarfile.HeaderError:
        for signature, kind in compression.SIGNATURES.items():
            if start.startswith(signature):
                return compression.wrap(kind, whole, "rb")
    return whole


def _confined(name: str) -> bytes:
    """A member's path below the target directory. A leading slash is ignored, as tar ignores it."""
    names = [part for part in _raw(name).split(b"/") if part not in (b"", b".")]
    path = b"".join(b"/" + part for part in names)
    if b".." in names:
        raise _refusal(path, "has .. in its name")
    if len(path) > limits.MAX_PATH_BYTES or len(names) > limits.MAX_PATH_NAMES:
        raise _refusal(path, "has too long a path")
    return path


def _nanoseconds(path: bytes, text: str) -> int:
    if not _TIME.fullmatch(text):
        raise _refusal(path, "has an impossible time")
    return int(Decimal(text) * NANOSECONDS)


def _acls(path: bytes, headers: Mapping[str, str], xattrs: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """A member's ACLs. `tar --xattrs` also stores them in binary, as extended attributes.

    The binary form is preferred, because it has numeric ids where the text has names.
    """
    found = {}
    try:
        for name, header in tar_acls.HEADERS.items():
            if value := xattrs.get(name) or (headers.get(header) and tar_acls.from_text(_raw(headers[header]))):
                acls.decode(value)
                found[name] = value
    except ValueError:
        raise _refusal(path, "has an impossible ACL") from None
    return found


def _xattr_name(key: str) -> bytes:
    return re.sub(rb"%25|%3D", lambda match: unquote_to_bytes(match[0]), _raw(key.removeprefix(XATTR)))


def _raw(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _refusal(path: bytes, fault: str) -> PgfsError:
    return PgfsError(
        f"The archive's member {paths.as_text(path[1:500]) or '.'} {fault}, so nothing was imported.",
        "create the archive again without that member",
    )
