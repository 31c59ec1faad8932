"""The files of one `.git` in one tree, and the parts that they make up."""

import posixpath
import re
import stat
from collections.abc import Iterable, Iterator
from typing import Self

from msgspec.structs import replace

from pgfs.history.trees.changed_subtrees import ChangedSubtrees, Listing
from pgfs.history.trees.nodes import Node, Tree
from pgfs.model import paths
from pgfs.model.git import git_index, locks, refs, reftable
from pgfs.model.git.git_index import Index
from pgfs.model.git.refs import Refs
from pgfs.model.versions import View
from pgfs.store.trees import Trees

NAME = b".git"
STORES = (b"/objects", b"/lfs/objects", b"/annex/objects")
"""Below a git directory, the directories whose files are named after their content."""

_LARGEST_PART = 256 << 20
_MOST_SEARCHES = 50
_TABLES, _STUB_HEAD = b"/reftable/tables.list", b"ref: refs/heads/.invalid\n"
_IN_REFTABLE = re.compile(
    rb"refs(/[^/.\0][^/\0]*)+|(?!FETCH_|MERGE_)([A-Z_]+_)?HEAD|AUTO_MERGE|BISECT_EXPECTED_REV|MERGE_AUTOSTASH"
    rb"|NOTES_MERGE_(PARTIAL|REF)"
)


def is_repository(name: bytes, node: Node) -> bool:
    return name == NAME and node.is_directory


def may_be_bare(name: bytes) -> bool:
    """Bare repositories are found by their usual name, as in `site.git`."""
    return name != NAME and name.endswith(NAME)


async def looks_like_repository(trees: Trees, view: View, inode: int) -> bool:
    return {refs.HEAD, b"objects", b"refs"} <= {name for name, _, _ in await trees.listing(view, inode)}


class _StorePruner:
    """Saves listing the objects."""

    def __init__(self) -> None:
        self._holders = {b""}

    async def enter(self, directories: dict[bytes, list[Listing | None]]) -> None:
        self._holders.update(path for path, (listing,) in directories.items() if listing and refs.HEAD in listing)

    async def prunes(self, path: bytes, node: Node) -> bool:
        holders = (path.removesuffix(store) for store in STORES if path.endswith(store))
        return any(holder in self._holders and not re.search(rb"/(refs|logs)(/|$)", holder) for holder in holders)


class Reader:
    """Reads files for all the GitFiles of one edit, each only once."""

    def __init__(self, subtrees: ChangedSubtrees) -> None:
        self.subtrees = subtrees.unnarrowed()
        self.contents = subtrees.contents
        self._data: dict[Node, bytes] = {}
        self._indexes: dict[bytes, Index | None] = {}

    async def read(self, nodes: Iterable[Node | None]) -> list[bytes]:
        """Anything but a regular file reads as empty."""
        nodes = list(nodes)
        files = [n for n in nodes if n and n not in self._data and n.is_file and n.attributes.size <= _LARGEST_PART]
        self._data.update(zip(files, await self.contents.read(files) if files else (), strict=True))
        return [self._data.get(node, b"") if node else b"" for node in nodes]

    async def index(self, node: Node | None) -> Index | None:
        (data,) = await self.read([node])
        if data not in self._indexes:
            self._indexes = dict(list(self._indexes.items())[-4:]) | {data: git_index.parse(data)}
        return self._indexes[data]


class GitFiles:
    """Paths are relative to the `.git`, whose own is empty. A store is there, but not the objects in it.

    The refs and logs of a reftable appear as loose files, so that only this class knows of that format.
    """

    def __init__(self, reader: Reader, nodes: Tree) -> None:
        self.reader, self.nodes = reader, nodes
        self.stored = nodes
        """The files as they were loaded."""
        self._stacks: dict[bytes, reftable.Stack] = {}

    @classmethod
    async def load(cls, reader: Reader, top: Node | None) -> Self:
        (nodes,) = await reader.subtrees.load([top and Node(top.inode, top.attributes, top.view)], _StorePruner())
        return await cls.of(reader, nodes)

    @classmethod
    async def of(cls, reader: Reader, nodes: Tree) -> Self:
        """From the files as they are stored."""
        files = cls(reader, {path: node for path, node in nodes.items() if not locks.is_lock(b"/" + NAME + path)})
        files.stored = dict(files.nodes)
        for directory in files.git_directories():
            if directory + _TABLES in nodes and await files.read(directory + b"/HEAD") == _STUB_HEAD:
                await files._unpack(directory)
        return files

    async def _unpack(self, directory: bytes) -> None:
        """A damaged stack stays as it is."""
        names = (await self.read(directory + _TABLES)).split()
        tables = await self.reader.read(self.nodes.get(b"%s/reftable/%s" % (directory, name)) for name in names)
        if stack := reftable.read(tables):
            self._stacks[directory] = stack
            self._drop_refs(directory)
            logs = stack.logs()
            for name in filter(_IN_REFTABLE.fullmatch, stack.refs):
                self.write(directory + b"/" + name, stack.refs[name] + b"\n")
            for name in filter(_IN_REFTABLE.fullmatch, logs):
                self.write(directory + b"/logs/" + name, logs[name])

    async def to_store(self, original: "GitFiles") -> Tree:
        """The files that git needs for this changed copy of `original`."""
        files = self.copy()
        for directory in self.git_directories():
            if directory + b"/reftable" not in self.nodes or directory + _TABLES in self.nodes:
                continue
            names = {path[len(directory) + 1 :]: path for path in self.below(directory) if self.nodes[path].is_file}
            logs = {n.removeprefix(b"logs/"): await self.read(p) for n, p in names.items() if n.startswith(b"logs/")}
            values = {n: (await self.read(p)).strip() for n, p in names.items() if _IN_REFTABLE.fullmatch(n)}
            files._drop_refs(directory)
            if stack := original._stacks.get(directory):
                files.nodes |= {p: node for p, node in original.stored.items() if _holds_refs(directory, p)}
            else:
                files.write(directory + b"/HEAD", _STUB_HEAD)
                files.write(directory + b"/refs/heads", b"this repository uses the reftable format\n")
            is_long = re.search(rb"(?i)objectformat = \"?sha256", await self.read(common_of(directory) + b"/config"))
            unknown = {n: v for n, v in (stack.refs if stack else {}).items() if not _IN_REFTABLE.fullmatch(n)}
            values = unknown | await self.own_refs(directory) | values
            if table := reftable.next_table(stack or reftable.Stack(), values, logs, 32 if is_long else 20):
                files.write(b"%s/reftable/%s" % (directory, table[0]), table[1])
                files.write(directory + _TABLES, await files.read(directory + _TABLES) + table[0] + b"\n")
        return files.nodes

    def _drop_refs(self, directory: bytes) -> None:
        self.nodes = {path: node for path, node in self.nodes.items() if not _holds_refs(directory, path)}

    def copy(self) -> "GitFiles":
        return GitFiles(self.reader, dict(self.nodes))

    def git_directories(self) -> set[bytes]:
        found = {b""} if self.nodes else set()
        marked = (path for path, node in self.nodes.items() if node.is_file and path.endswith((b"/HEAD", b"/config")))
        for directory in sorted(paths.split(path)[0] for path in marked):
            within = directory.removeprefix(owner(directory, found))
            if re.fullmatch(rb"/modules/.+|/worktrees/[^/]+", within, re.DOTALL):
                found.add(directory)
        return found

    def below(self, directory: bytes) -> Iterator[bytes]:
        return (path for path in list(self.nodes) if path.startswith(directory + b"/"))

    async def read(self, path: bytes) -> bytes:
        return (await self.reader.read([self.nodes.get(path)]))[0]

    async def own_refs(self, directory: bytes) -> Refs:
        """With HEAD. A linked worktree has hardly any others."""
        loose = [p for p in (directory + b"/HEAD", *self.below(directory + b"/refs")) if p in self.nodes]
        loose = [path for path in loose if self.nodes[path].is_file]
        wanted = (self.nodes.get(path) for path in (directory + b"/packed-refs", *loose))
        packed, *values = await self.reader.read(wanted)
        names = (path[len(directory) + 1 :] for path in loose)
        return refs.unpacked(packed) | {name: value.strip() for name, value in zip(names, values, strict=True)}

    async def refs(self, directory: bytes) -> Refs:
        """All that git sees in that directory."""
        own = await self.own_refs(directory)
        if (common := common_of(directory)) == directory:
            return own
        return {name: value for name, value in (await self.own_refs(common)).items() if name != refs.HEAD} | own

    async def is_bare(self, directory: bytes) -> bool:
        return bool(re.search(rb"(?m)^\s*bare = \"?true", await self.read(directory + b"/config")))

    def is_rebasing(self, directory: bytes) -> bool:
        return any(directory + name in self.nodes for name in (b"/rebase-merge", b"/rebase-apply"))

    async def index(self, directory: bytes) -> Index | None:
        """Empty if there is none, and None if it is damaged."""
        if not (node := self.nodes.get(directory + b"/" + git_index.NAME)):
            return Index([], 20, b"")
        index = await self.reader.index(node)
        if not (index and index.shared_name):
            return index
        shared = await self.reader.index(self.nodes.get(directory + b"/" + index.shared_name))
        return shared and index.joined(shared)

    def put(self, path: bytes, node: Node | None) -> None:
        """Replaces what is there, and makes the directories above it. None removes it."""
        there = self.nodes.pop(path, None)
        if there and there.is_directory and not (node and node.is_directory):
            for below in self.below(path):
                del self.nodes[below]
        if node:
            for above in list(paths.upwards(path))[1:]:
                if not (above in self.nodes and self.nodes[above].is_directory):
                    self.nodes[above] = Node(0, self.nodes[b""].attributes, ())
            self.nodes[path] = node

    def write(self, path: bytes, data: bytes, like: Node | None = None) -> None:
        """The file gets the mode and the times of `like`, or of the file that it replaces."""
        if (like := like or self.nodes.get(path)) and like.is_file:
            attributes = like.attributes
        else:
            top = self.nodes[b""].attributes
            attributes = replace(top, mode=stat.S_IFREG | top.mode & 0o666, xattrs=None)
        self.put(path, Node(0, replace(attributes, size=len(data)), (), data=data))


class Tracked:
    """What the index of one work tree lists. Parsing a large index is slow, so a few questions are put to its bytes."""

    def __init__(self, files: GitFiles) -> None:
        self._files = files
        self._searches = 0
        self._names: set[bytes] | None = None

    @classmethod
    async def load(cls, subtrees: ChangedSubtrees, top: bytes, git: Node) -> Self:
        """For the work tree at `top`. Its `.git` may be a file, as a submodule's is."""
        reader, directory = Reader(subtrees), git
        if git.is_file:
            (text,) = await reader.read([git])
            if not (path := _in_tree(top, text.removeprefix(b"gitdir:").strip())):
                return cls(GitFiles(reader, {}))
            directory = (await subtrees.find(git.view, [path])).get(path, git)
        entries = await subtrees.trees.listing(git.view, directory.inode)
        return cls(GitFiles(reader, {b"/" + name: Node(i, a, git.view) for name, i, a in entries}))

    async def names(self) -> list[bytes]:
        index = await self._files.index(b"")
        return [entry.name.rstrip(b"/") for entry in index.entries] if index else []

    async def has(self, path: bytes) -> bool:
        """Whether it lists the path, or a file below it. The path starts at the work tree's top, with a slash."""
        if self._names is None:
            self._searches += 1
            if self._searches <= _MOST_SEARCHES and await self._lacks(path[1:]):
                return False
            self._names = {above for name in await self.names() for above in paths.upwards(b"/" + name)}
        return path in self._names

    async def _lacks(self, name: bytes) -> bool:
        nodes = self._files.nodes
        parts = [
            nodes[path] for path in nodes if path[1:] == git_index.NAME or path[1:].startswith(git_index.SHARED_PREFIX)
        ]
        return all(git_index.surely_lacks(data, name) for data in await self._files.reader.read(parts))


def _holds_refs(directory: bytes, path: bytes) -> bool:
    name = path[len(directory) + 1 :]
    is_part = name in (b"logs", b"packed-refs") or name.startswith((b"refs/", b"logs/", b"reftable/"))
    return path.startswith(directory + b"/") and (is_part or bool(_IN_REFTABLE.fullmatch(name)))


def _in_tree(top: bytes, pointer: bytes) -> bytes | None:
    names = posixpath.normpath(posixpath.join(top[1:], pointer))
    return None if names.startswith((b"/", b"../")) else b"/" + names


def owner(path: bytes, directories: set[bytes]) -> bytes:
    """The innermost git directory above the path."""
    return next((above for above in paths.upwards(paths.split(path)[0]) if above in directories), b"")


def common_of(directory: bytes) -> bytes:
    """The git directory that has the refs and the objects of this one."""
    parent, name = paths.split(paths.split(directory)[0])
    return parent if name == b"worktrees" and not parent.endswith(b"/modules") else directory
