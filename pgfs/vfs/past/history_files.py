"""Answers for .pgfs/history/PATH/, which has one file for each version of PATH."""

import re
import stat

from msgspec.structs import replace

from pgfs.history.search import path_operations, path_versions
from pgfs.history.search.path_versions import PathVersion
from pgfs.model import names, paths
from pgfs.model.branches import Branch
from pgfs.store.pg.database import Database
from pgfs.vfs.callers import Credentials
from pgfs.vfs.past.access import Access, is_other_user
from pgfs.vfs.past.nodes import Node, Nodes
from pgfs.vfs.past.reader import PastReader
from pgfs.vfs.past.resolver import RefResolver

_VERSION_NAME = re.compile(rb"\d{4,}_.{18}_v\d{11,}.*")
_LONGEST_ACTOR = 40


class HistoryFiles:
    def __init__(
        self,
        nodes: Nodes,
        source: PastReader,
        resolver: RefResolver,
        access: Access,
        database: Database,
        branch: Branch,
    ) -> None:
        self._nodes, self._source, self._resolver, self._access = nodes, source, resolver, access
        self._database, self._branch = database, branch

    async def lookup(self, credentials: Credentials, number: int, name: bytes) -> Node | None:
        """A name is a version of the directory's path, or else leads to the history of a path below that."""
        node = self._nodes.known(number, name) or await self._find(number, name)
        if node and node.kind == "history" and is_other_user(credentials):
            await self._access.require_readable(credentials, await self._resolver.present(), [node.path])
        return node

    async def versions(self, number: int) -> list[Node]:
        if not (path := self._nodes[number].path):
            return []
        await self._resolver.present()
        found = await self._source.fetch(lambda: path_versions.of(self._database, self._branch, paths.as_text(path)))
        digits = max(4, len(str(len(found))))
        return [_node(number, f"{index:0{digits}}", each) for index, each in enumerate(found, 1)]

    async def admit(self, credentials: Credentials, node: Node) -> None:
        await self._access.require_readable(credentials, node.version, [node.path])
        if node.attributes.target is None:
            await self._access.require_policy_allows(credentials, node.inode)
        # Under this name, a review can tell that it was a secret file.
        await self._access.note_read(credentials, node.inode, b"at/v%d%s" % (node.version, node.path))

    async def read(self, node: Node, offset: int, length: int) -> bytes:
        if (target := node.attributes.target) is not None:
            return target[offset : offset + length]
        return await self._source.read(await self._source.tree(node.version), node.inode, offset, length)

    async def _find(self, number: int, name: bytes) -> Node | None:
        for node in await self.versions(number) if _VERSION_NAME.fullmatch(name) else ():
            if node.name == name:
                return node
        await self._resolver.present()
        path, workspace = self._nodes[number].path + b"/" + name, self._branch.workspace_id
        exists = await self._source.fetch(
            lambda: path_operations.has_existed(self._database, workspace, paths.as_text(path))
        )
        return Node.directory("history", number, name, path) if exists else None


def _node(directory: int, index: str, found: PathVersion) -> Node:
    """A symlink becomes a file that holds its target, which would lead nowhere from here."""
    words = [index, f"{found.at:%Y-%m-%dT%H%M%SZ}", f"v{found.version}"]
    words += [f"step-{found.step}"] if found.step else []
    words += [names.derive(found.actor[:_LONGEST_ACTOR]).replace(" ", "-")] if found.actor else []
    was = found.attributes
    mode = stat.S_IFREG | (0o444 if stat.S_ISLNK(was.mode) else was.mode & 0o777)
    return Node(
        "version", directory, "_".join(words).encode(), replace(was, mode=mode, nlink=1),
        path=paths.as_bytes(found.path), version=found.version, inode=found.inode,
    )  # fmt: skip
