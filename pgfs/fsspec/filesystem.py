"""The filesystem's methods."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from glob import has_magic
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.compression import compr
from fsspec.core import get_compression

from pgfs.api import shared_connections
from pgfs.api.connection import ServerConnection
from pgfs.api.edits.open_edits import Manner, OpenEdit, Upload
from pgfs.api.reading.browsing import Browser, Node
from pgfs.errors import PathError, path_error
from pgfs.fsspec.addresses import Address
from pgfs.fsspec.files import CompressingWriter, Reader, TextWriter, Writer
from pgfs.fsspec.os_errors import ABSENCE, as_os_errors
from pgfs.fsspec.transactions import Changes, Transaction
from pgfs.model.clock import NANOSECONDS
from pgfs.model.paths import PathLike

Details = dict[str, Any]

_MANNERS: dict[str, Manner] = {"wb": "overwrite", "ab": "append", "xb": "create"}
_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "link"}
_in_call: ContextVar[tuple[AbstractFileSystem, Changes] | None] = ContextVar("in_call", default=None)


class PgfsFileSystem(AbstractFileSystem):
    """Reads any ref of a pgfs workspace, and writes to its branches. A path is WORKSPACE[@REF]/PATH.

    `dsn` and `key_file` mean what they mean for pgfs.open().
    """

    protocol = "pgfs"
    transaction_type = Transaction

    def __init__(self, dsn: str | None = None, key_file: PathLike | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._dsn, self._key_file = dsn, key_file

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        stripped = super()._strip_protocol(path)
        return stripped if isinstance(stripped, list) else stripped.lstrip("/")

    def _server(self) -> ServerConnection:
        return shared_connections.connection(self._dsn, self._key_file)

    # Reading

    @contextmanager
    def _browsing(self, name: str, version: str | None = None) -> Iterator[tuple[Browser, bytes]]:
        with as_os_errors():
            address = Address.parse(name)
            yield shared_connections.browse(self._server(), address.workspace, version or address.ref), address.path

    def info(self, path: str, **_: Any) -> Details:
        """Of a symlink, it describes the target, if there is one."""
        if not (name := self._strip_protocol(path)):
            return _top(name)
        with self._browsing(name) as (tree, place):
            return _details(tree, name, tree.find(place, follows=False), enters_links=True)

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Details] | list[str]:
        if name := self._strip_protocol(path):
            found = self._below(name, 1)
            found = found[1:] if found[0]["type"] == "directory" else found
        else:
            with as_os_errors():
                found = [_top(each) for each in shared_connections.workspace_names(self._server())]
        return found if detail else [each["name"] for each in found]

    def find(
        self, path: str, maxdepth: int | None = None, withdirs: bool = False, detail: bool = False, **options: Any
    ) -> Any:
        """Lists one version of the tree, with a query for each level and not for each directory."""
        if not (name := self._strip_protocol(path)) or (maxdepth is not None and maxdepth < 1):
            return super().find(name, maxdepth, withdirs, detail, **options)
        try:
            found = self._below(name, maxdepth)
        except OSError as error:
            _raise_unless_absent(error)
            found = []
        chosen = {each["name"]: each for each in found if withdirs or each["type"] != "directory"}
        return chosen if detail else list(chosen)

    def _below(self, name: str, depth: int | None) -> list[Details]:
        """The path's own details, and then those of all below it."""
        with self._browsing(name) as (tree, place):
            found = [_details(tree, name, tree.find(place, follows=False), enters_links=True)]
            if found[0]["type"] == "directory":
                top = tree.find(place)
                for node in tree.below(top, depth):
                    found.append(_details(tree, name + os.fsdecode(node.path.removeprefix(top.path)), node))
        return sorted(found, key=lambda each: each["name"])

    # fsspec's own forms of the next four take any failure, such as an outage, to mean that nothing is there.

    def walk(self, path: str, maxdepth: int | None = None, topdown: bool = True, **options: Any) -> Any:
        if options.get("on_error", "omit") == "omit":
            options["on_error"] = _raise_unless_absent
        return super().walk(path, maxdepth, topdown, **options)

    def exists(self, path: str, **_: Any) -> bool:
        return self._type(path) not in (None, "link")

    def isdir(self, path: str) -> bool:
        return self._type(path) == "directory"

    def isfile(self, path: str) -> bool:
        return self._type(path) == "file"

    def lexists(self, path: str, **_: Any) -> bool:
        return self._type(path) is not None

    def _type(self, path: str) -> str | None:
        try:
            return str(self.info(path)["type"])
        except OSError as error:
            _raise_unless_absent(error)
            return None

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(self.info(path)["mtime"], UTC)

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **options: Any) -> bytes:
        with self.open(path, "rb", **options) as file:
            first, last, _ = slice(start, end).indices(file.size)
            file.seek(first)
            return bytes(file.read(max(last - first, 0)))

    # Opening

    def open(
        self,
        path: str,
        mode: str = "rb",
        block_size: int | None = None,
        cache_options: Details | None = None,
        compression: str | None = None,
        **options: Any,
    ) -> Any:
        """A `with` block that raises an exception discards what it has written."""
        if "r" in mode:
            return super().open(path, mode, block_size, cache_options, compression, **options)
        name, binary = self._strip_protocol(path), mode.replace("t", "").replace("b", "") + "b"
        compress = compr[found] if (found := get_compression(name, compression)) else None
        file = writer = self._open(name, binary, autocommit=options.get("autocommit", not self._intrans))
        try:
            if compress:
                file = CompressingWriter(compress(writer, mode=binary[0]), writer)
            if "b" not in mode:
                file = TextWriter(file, **{key: options.get(key) for key in ("encoding", "errors", "newline")})
        except BaseException:
            writer.discard()
            raise
        if self._intrans:
            self.transaction.files.append(file)
        return file

    def _open(
        self, path: str, mode: str = "rb", autocommit: bool = True, version: str | None = None, **options: Any
    ) -> Any:
        if mode == "rb":
            with self._browsing(path, version) as (tree, place):
                node = tree.find(place)
                return Reader(self, path, tree.open(node), _details(tree, path, node), **options)
        if mode not in _MANNERS:
            raise NotImplementedError(f'The mode "{mode}" is not supported. Use r, w, a or x.')
        changes = (shared := self._shared_changes()) or Changes()
        with as_os_errors():
            address = Address.parse(path)
            upload = Upload(self._edit(changes, address), address.os_path, _MANNERS[mode])
        return Writer(self, path, mode, upload, None if shared else changes, autocommit)

    # Changing

    def _shared_changes(self) -> Changes | None:
        if self._intrans:
            changes: Changes = self.transaction.changes
            return changes
        return call[1] if (call := _in_call.get()) and call[0] is self else None

    @contextmanager
    def _together(self) -> Iterator[Changes]:
        """Makes one edit of all that a call changes on a branch, unless it is part of a larger one."""
        if changes := self._shared_changes():
            yield changes
            return
        token, is_whole = _in_call.set((self, changes := Changes())), False
        try:
            yield changes
            is_whole = True
        finally:
            _in_call.reset(token)
            changes.end(is_whole)

    def _edit(self, changes: Changes, address: Address) -> OpenEdit:
        return changes.edit(self._server(), address.workspace, address.branch)

    @contextmanager
    def _editing(self, path: str) -> Iterator[tuple[OpenEdit, str]]:
        with self._together() as changes, as_os_errors():
            address = Address.parse(self._strip_protocol(path))
            with (edit := self._edit(changes, address)).lock:
                yield edit, address.os_path

    def mkdir(self, path: str, create_parents: bool = True, **_: Any) -> None:
        with self._editing(path) as (edit, place):
            if not create_parents:
                edit.is_directory(os.path.dirname(place))  # raises if nothing is there
            edit.mkdir(place, exist_ok=False)

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        with self._editing(path) as (edit, place):
            edit.mkdir(place, exist_ok=exist_ok)

    def rmdir(self, path: str) -> None:
        with self._editing(path) as (edit, place):
            if not edit.is_directory(place):
                raise path_error(errno.ENOTDIR, f"{place} is not a directory.", "rm() removes a file")
            edit.remove(place)

    def rm_file(self, path: str) -> None:
        with self._editing(path) as (edit, place):
            if edit.is_directory(place):
                raise path_error(errno.EISDIR, f"{place} is a directory.", "rm() removes it with recursive=True")
            edit.remove(place)

    def rm(self, path: str | list[str], recursive: bool = False, maxdepth: int | None = None) -> None:
        """Removes a symlink itself, and never what it leads to."""
        _refuse_depth(maxdepth)
        with self._together():
            for name in reversed(self.expand_path(path)):
                if recursive:
                    with self._editing(name) as (edit, place):
                        edit.remove(place, recursive=True)
                else:
                    self.rm_file(name)

    def pipe_file(self, path: str, value: bytes, mode: str = "overwrite", **options: Any) -> None:
        with self.open(path, {"create": "xb", "append": "ab"}.get(mode, "wb"), **options) as file:
            file.write(value)

    def put_file(self, lpath: str, rpath: str, *arguments: Any, mode: str = "overwrite", **options: Any) -> None:
        with self._together():
            if mode == "create" and not os.path.isdir(lpath):
                self.pipe_file(rpath, b"", "create")  # so that the commit checks it
            super().put_file(lpath, rpath, *arguments, **options)

    def touch(self, path: str, truncate: bool = True, **options: Any) -> None:
        self.pipe_file(path, b"", "overwrite" if truncate else "append", **options)

    def cp_file(self, path1: str, path2: str, **_: Any) -> None:
        """Within a workspace it copies no content, from whichever ref."""
        with self._browsing(name := self._strip_protocol(path1)) as (tree, place):
            node = tree.find(place)
            is_local = Address.parse(name).workspace == Address.parse(self._strip_protocol(path2)).workspace
            file = None if node.is_directory else tree.open(node)
        with self._editing(path2) as (edit, destination):
            if file is None:
                edit.mkdir(destination)
            elif is_local:
                edit.copy(os.fsdecode(node.path), destination, ref=tree.version)
            else:
                edit.write(destination, map(bytes, file.pieces()))

    def mv(self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **_: Any) -> None:
        """It renames, so a file keeps its history."""
        _refuse_depth(maxdepth)
        with self._together():
            if isinstance(path1, list) or (has_magic(str(path1)) and not self.lexists(path1)):
                sources = path1 if isinstance(path2, list) else self.expand_path(path1)
                targets = path2 if isinstance(path2, list) else [_inside(path2, each) for each in sources]
            else:
                sources, is_into = [path1], str(path2).endswith("/") or self.isdir(path2)
                is_same = self._strip_protocol(path1) == self._strip_protocol(path2)
                targets = [_inside(path2, path1) if is_into and not is_same else path2]
            for source, target in zip(sources, targets, strict=True):
                self._move(source, target)

    def _move(self, source: str, target: str) -> None:
        with self._editing(source) as (edit, old), self._editing(target) as (other, new):
            if edit is not other:
                raise path_error(errno.EXDEV, "A move cannot leave its branch.", "use copy(), and then rm()")
            edit.rename(old, new)

    def pipe(self, *arguments: Any, **options: Any) -> None:
        with self._together():
            super().pipe(*arguments, **options)

    def put(self, *arguments: Any, **options: Any) -> None:
        with self._together():
            super().put(*arguments, **options)

    def copy(self, *arguments: Any, **options: Any) -> None:
        with self._together():
            super().copy(*arguments, **options)


def _refuse_depth(maxdepth: int | None) -> None:
    if maxdepth is not None:
        raise NotImplementedError("A directory is moved or removed whole. In place of maxdepth, use a glob.")


def _inside(directory: str, path: str) -> str:
    return f"{str(directory).rstrip('/')}/{str(path).rstrip('/').rpartition('/')[2]}"


def _raise_unless_absent(error: OSError) -> None:
    if error.errno not in ABSENCE:
        raise error


def _top(name: str) -> Details:
    return {"name": name, "size": 0, "type": "directory"}


def _details(tree: Browser, name: str, node: Node, enters_links: bool = False) -> Details:
    """In a listing, a symlink to a directory has the type "link", so that no walk goes in circles."""
    link: Details = {"islink": False}
    if target := node.attributes.target:
        link = {"islink": True, "destination": os.fsdecode(target)}
        try:
            if not (reached := tree.find(node.path)).is_directory or enters_links:
                node = reached
        except PathError:
            pass
    a = node.attributes
    return link | {
        "name": name, "size": 0 if node.is_directory else a.size, "type": _TYPES.get(stat.S_IFMT(a.mode), "other"),
        "mode": a.mode, "uid": a.uid, "gid": a.gid, "ino": node.inode,
        "mtime": a.mtime + a.mtime_ns / NANOSECONDS, "ctime": a.ctime + a.ctime_ns / NANOSECONDS,
    }  # fmt: skip
