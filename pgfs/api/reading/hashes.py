"""Hashes a tree, so that trees in any workspaces on any servers can be compared."""

from pgfs.api.history import History
from pgfs.api.transfer.import_export import require_readable, stored_tree
from pgfs.model.paths import PathLike
from pgfs.model.progress import Show, unseen
from pgfs.model.transfers import TreeHash
from pgfs.transfer import tree_hash as digest
from pgfs.transfer.tally import Tally


def tree_hash(history: History, ref: str = "now", path: PathLike | None = None, *, progress: Show = unseen) -> TreeHash:
    """The hash of the whole tree, or of `path`. It covers names, kinds, content, modes and extended attributes."""
    version, spelled = history.version(ref), "/" if path is None else history.tree_path(path)
    tree = stored_tree(history, version, spelled, ref)
    require_readable(history, tree, spelled, "hash")  # a hash would confirm a guess
    return TreeHash(digest.of_tree(tree, Tally("Hashing", progress)).hex(), str(version), spelled)
