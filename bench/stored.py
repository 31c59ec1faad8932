"""The tree as the database has it, read without the daemon."""

import stat

from pgfs.history.trees import tree_reader
from pgfs.model.operations import ROOT
from pgfs.store.trees import Trees


def stored_tree(rig):
    """Maps each path to (inode, attributes, content). Parents come before their children."""

    async def read(head):
        trees = Trees(rig.direct.database, rig.branch.workspace_id)
        view = await trees.view(head)
        found, unvisited = {}, [("/", ROOT, (await trees.attributes(view, [ROOT]))[ROOT])]
        while unvisited:
            path, inode, attributes = unvisited.pop()
            content = b"".join([piece async for piece in tree_reader.content(trees, view, inode, attributes)])
            found[path] = (inode, attributes, content)
            if stat.S_ISDIR(attributes.mode):
                listing = await trees.listing(view, inode)
                unvisited += [(f"{path.rstrip('/')}/{name.decode()}", *rest) for name, *rest in listing]
        return found

    return rig.direct.call(read(rig.head()))
