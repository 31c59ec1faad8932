"""Makes one base of several, each of which holds for some paths."""

from collections import defaultdict
from collections.abc import Mapping

from pgfs.history.nodes import Tree
from pgfs.model import paths


def graft(bases: Mapping[bytes, Tree]) -> Tree:
    """Each tree gives what lies at and below its path, except where a deeper path has a tree of its own."""
    parts: defaultdict[bytes, Tree] = defaultdict(dict)
    for tree in {id(tree): tree for tree in bases.values()}.values():
        for path, node in tree.items():
            top = next(above for above in paths.upwards(path) if above in bases)
            if bases[top] is tree:
                parts[top][path] = node
    whole = parts.pop(b"")
    directories = {node.inode: path for path, node in whole.items() if node.is_directory}
    for top in sorted(parts):
        # The directory that a part hangs from may have another name in the rest.
        parent = paths.split(top)[0]
        home = directories.get(bases[top][parent].inode)
        if home is None:
            home = parent
            if any(above in whole and not whole[above].is_directory for above in paths.upwards(parent)):
                continue
            for above in reversed(list(paths.upwards(parent))):
                whole.setdefault(above, bases[top][above])
        if home + top[len(parent) :] not in whole:
            for path, node in parts[top].items():
                whole[home + path[len(parent) :]] = node
                if node.is_directory:
                    directories.setdefault(node.inode, home + path[len(parent) :])
    return whole
