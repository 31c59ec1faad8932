"""The calls that a program makes on files, such as write and rename, made on a draft instead of a mount.

Each call checks first, so one that raises a PathError has left the draft as it was. Symlinks are followed as the kernel
would follow them, but never out of the tree.
"""

import errno
import os
import stat
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from pgfs.errors import PathError, path_error
from pgfs.history.edits.draft import Draft, DraftEntry
from pgfs.history.trees.tree_reader import kind_of
from pgfs.model import acls, limits, paths
from pgfs.model.blocks import BLOCK_BITS, block_spans
from pgfs.model.operations import Attributes, flat_xattrs
from pgfs.store.content import slices
from pgfs.store.content.file_content import Body, FileContent, has_lost

_MOST_LINKS = 40
_RESERVED = (b"/" + limits.PAST_DIRECTORY, limits.LAYER.encode())
_LISTING_HINT = "ls() shows what is there"


class Content(NamedTuple):
    body: Body
    size: int


class Resolved(NamedTuple):
    path: bytes
    """Without symlinks on the way."""
    entry: DraftEntry | None


class Tree(Protocol):
    """A draft, or a stored tree."""

    async def find(self, path: bytes) -> DraftEntry | None: ...
    async def look_ahead(self, path: bytes) -> None: ...


async def resolve(draft: Tree, path: bytes, follows: bool = True) -> Resolved:
    """`follows` says whether a symlink at the end is followed too. The path need not exist."""
    await draft.look_ahead(path)
    reached, waiting, links = b"", path.split(b"/")[::-1], 0
    while waiting:
        name = waiting.pop()
        if name == b"..":
            if not reached:
                raise _leaves_tree(path)
            reached = paths.split(reached)[0]
        elif name not in (b"", b"."):
            entry = await draft.find(here := reached + b"/" + name)
            if entry and (target := entry.attributes.target) and (waiting or follows):
                if target.startswith(b"/"):
                    raise _leaves_tree(path)
                if (links := links + 1) > _MOST_LINKS:
                    raise path_error(
                        errno.ELOOP, f"{_named(path)} leads into a loop of symlinks.", "remove one of them"
                    )
                waiting += target.split(b"/")[::-1]
                continue
            if entry and waiting and not _is_directory(entry):
                raise path_error(errno.ENOTDIR, f"{_named(here)} is not a directory.", "remove it, or use another path")
            _require_valid(here)
            reached = here
    return Resolved(reached, await draft.find(reached))


async def existing(draft: Draft, path: bytes, follows: bool = True) -> tuple[bytes, DraftEntry]:
    path, entry = await resolve(draft, path, follows)
    if entry is None:
        raise path_error(errno.ENOENT, f"There is nothing at {_named(path)} on {draft.branch}.", _LISTING_HINT)
    return path, entry


async def content_of(draft: Draft, path: bytes, entry: DraftEntry) -> Content:
    _require_file(path, entry)
    if (body := draft.bodies.get(entry.inode)) is None:
        (body,) = await FileContent(draft.database, draft.branch.workspace_id).load(draft.view, [entry])
    if has_lost(body):
        raise slices.thinned(_named(path))
    return Content(body, entry.attributes.size)


def joined(first: Content, second: Content) -> Content:
    """One content after the other. It only moves slices, and reads no chunk."""
    if not first.size:
        return second
    body = {number: list(parts) for number, parts in first.body.items()}
    for number, parts in sorted(second.body.items()):
        for part in parts:
            at, skip = first.size + (number << BLOCK_BITS) + part.start, part.skip
            for block, start, end in block_spans(at, at + part.length):
                body.setdefault(block, []).append(part._replace(start=start, length=end - start, skip=skip))
                skip += end - start
    return Content(body, first.size + second.size)


async def writable(draft: Draft, path: bytes) -> Resolved:
    """Where a write to the path goes."""
    found = await resolve(draft, path)
    if found.entry:
        _require_file(found.path, found.entry)
    return found


async def write(draft: Draft, path: bytes, content: Content, mode: int | None, umask: int) -> None:
    """An existing file keeps its inode, and so its mode, its extended attributes and its other names."""
    path, entry = await writable(draft, path)
    if entry is None:
        new = await _new(draft, path, stat.S_IFREG | 0o666, umask)
        new = replace(new if mode is None else acls.with_mode(new, mode), size=content.size)
        await draft.put(path, new, content.body)
        return
    kept = _without_privileges(entry.attributes)
    await draft.rewrite(
        path, replace(kept if mode is None else acls.with_mode(kept, mode), size=content.size), content.body
    )


async def mkdir(draft: Draft, path: bytes, exist_ok: bool, umask: int) -> None:
    real, entry = await resolve(draft, path)
    if entry is None:
        await draft.put(real, await _new(draft, real, stat.S_IFDIR | 0o777, umask))
    elif not (exist_ok and _is_directory(entry)):
        cause = f"There is a {kind_of(entry.attributes.mode)} at {_named(path)} already."
        raise path_error(errno.EEXIST, cause, "remove it, or use another path")


async def remove(draft: Draft, path: bytes, recursive: bool, missing_ok: bool) -> None:
    if missing_ok and (await resolve(draft, path, follows=False)).entry is None:
        return
    path, entry = await existing(draft, path, follows=False)
    _require_below_root(path, "removed")
    if _is_directory(entry) and not await draft.is_empty(path):
        if not recursive:
            raise path_error(
                errno.ENOTEMPTY, f"{_named(path)} is not empty.", "recursive=True removes all that is in it"
            )
        await draft.prefetch_below(entry.inode)
    await draft.remove(path)


async def rename(draft: Draft, old: bytes, new: bytes, umask: int) -> None:
    """Replaces a file or an empty directory at the new path, as os.replace() does."""
    old, entry = await existing(draft, old, follows=False)
    new, there = await resolve(draft, new, follows=False)
    _require_below_root(old, "renamed")
    if there and there.inode == entry.inode:
        return
    if paths.is_within(new, [old]):
        raise path_error(errno.EINVAL, f"{_named(old)} cannot be moved into itself.", "give a path outside it")
    if there and _is_directory(there) != _is_directory(entry):
        cause = f"{_named(new)} is a {kind_of(there.attributes.mode)}, which a {kind_of(entry.attributes.mode)}"
        code = errno.EISDIR if _is_directory(there) else errno.ENOTDIR
        raise path_error(code, f"{cause} cannot replace.", "give the whole new path, or remove what is there")
    if there and not await draft.is_empty(new):
        raise path_error(errno.ENOTEMPTY, f"{_named(new)} is not empty.", "remove it first, or use another path")
    if there and _is_directory(there):
        await draft.remove(new)
    await mkdir(draft, paths.split(new)[0], True, umask)
    await draft.move(old, new)


async def _new(draft: Draft, path: bytes, mode: int, umask: int) -> Attributes:
    """Makes the missing directories above the path, and returns the attributes that a new file there gets."""

    def inheriting(mode: int, parent: Attributes) -> Attributes:
        gid = os.getegid()
        if parent.mode & stat.S_ISGID:
            gid, mode = parent.gid, mode | stat.S_ISGID * stat.S_ISDIR(mode)
        return acls.inheriting(Attributes.new(mode, os.geteuid(), gid), parent, umask)

    missing, above = [], paths.split(path)[0]
    while (found := await draft.find(above)) is None:
        missing.append(above)
        above = paths.split(above)[0]
    parent = found.attributes
    for directory in reversed(missing):
        await draft.put(directory, parent := inheriting(stat.S_IFDIR | 0o777, parent))
    return inheriting(mode, parent)


def _without_privileges(a: Attributes) -> Attributes:
    """New content must not run with the rights that were given to the old."""
    bits = stat.S_ISUID | stat.S_ISGID * bool(a.mode & stat.S_IXGRP)
    xattrs = flat_xattrs(pair for pair in a.xattrs_by_name().items() if pair[0] != b"security.capability")
    return replace(a, mode=a.mode & ~bits, xattrs=xattrs)


def _require_valid(path: bytes) -> None:
    if path in _RESERVED:
        raise path_error(errno.EACCES, f"{_named(path)} is reserved for pgfs.", "use another name")
    if len(paths.split(path)[1]) > limits.MAX_NAME_BYTES:
        limit = f"a name may have at most {limits.MAX_NAME_BYTES} bytes"
    elif len(path) > limits.MAX_PATH_BYTES or path.count(b"/") > limits.MAX_PATH_NAMES:
        limit = f"a path may have at most {limits.MAX_PATH_BYTES:,} bytes and {limits.MAX_PATH_NAMES:,} names"
    else:
        return
    raise path_error(errno.ENAMETOOLONG, f"{_named(path)} is too long: {limit}.", "use a shorter one")


def _require_file(path: bytes, entry: DraftEntry) -> None:
    if not stat.S_ISREG(mode := entry.attributes.mode):
        code = errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL
        raise path_error(code, f"{_named(path)} is a {kind_of(mode)}, and not a file.", _LISTING_HINT)


def _require_below_root(path: bytes, fate: str) -> None:
    if not path:
        raise path_error(errno.EBUSY, f"The tree's root cannot be {fate}.", "name a path below it")


def _leaves_tree(path: bytes) -> PathError:
    cause = f"{_named(path)} goes through a symlink that is absolute, or leads out of the tree."
    return path_error(errno.EXDEV, cause, "give the real path, or remove the link first")


def _is_directory(entry: DraftEntry) -> bool:
    return stat.S_ISDIR(entry.attributes.mode)


def _named(path: bytes) -> str:
    return paths.spelled(path[:500])
