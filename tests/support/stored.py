"""Reads whole trees from the database, with every attribute and byte."""

import stat

from pgfs.errors import ThinnedError
from pgfs.model.operations import ROOT
from pgfs.store.content.file_content import FileContent, has_lost
from pgfs.store.trees import Trees

LOST = "lost"


class Reader:
    """Content is fetched once for each arrangement of chunks, so make a new one after gc or purge."""

    def __init__(self, workspace):
        self._call, database = workspace.connection.call, workspace.connection.database
        self._trees, self._bodies = (kind(database, workspace.branch.workspace_id) for kind in (Trees, FileContent))
        self._contents = {}
        self.chunks = set()
        """Those that the trees read so far need."""

    def tree(self, version):
        """{path: (inode, attributes, content)}, or None if it is refused as thinned."""
        try:
            return self._call(self._tree(version))
        except ThinnedError:
            return None

    async def _tree(self, version):
        view = await self._trees.view(version)
        found = [(b"", ROOT, (await self._trees.attributes(view, [ROOT]))[ROOT])]
        async for page in self._trees.walk(view, ROOT):
            found += page
        files = [(inode, a) for _, inode, a in found if stat.S_ISREG(a.mode)]
        contents = {}
        for (inode, a), body in zip(files, await self._bodies.load(view, files), strict=True):
            self.chunks.update(part.chunk for parts in body.values() for part in parts)
            if (key := repr((body, a.size))) not in self._contents:
                self._contents[key] = LOST if has_lost(body) else (await self._bodies.read([(body, a.size)]))[0]
            contents[inode] = self._contents[key]
        return {path: (inode, a, contents.get(inode)) for path, inode, a in found}


def database_bytes(machine):
    return int(machine.psql("select sum(pg_total_relation_size(oid)) from pg_class"
                            " where relnamespace = 'pgfs_data'::regnamespace and relkind = 'r'"))  # fmt: skip
