"""Keeps pnpm's store out of git's sight.

pnpm links packages from a store on the project's own filesystem. In a mount, it makes that store at the root, which is
the project. So the store gets a .gitignore of its own, as other tools give their caches.
"""

import stat

from msgspec.structs import replace

from pgfs.model.operations import ROOT, Attributes, Caller, Operation
from pgfs.vfs.state import MountState

PLACE = (ROOT, b".pnpm-store")

_PROGRAMS = ("pnpm", "node", "MainThread")  # the last is the name of Node.js 24
_NAME, _RULES = b".gitignore", b"*\n"


def is_made_by(caller: Caller) -> bool:
    """A copy of a store must get no file that its original lacks."""
    return (caller.process or "").startswith(_PROGRAMS)


def hide(state: MountState, caller: Caller, store: int, inode: int) -> None:
    """Call in the request that has made the store, so that the kernel has cached nothing of it."""
    directory, path = state.tree.attributes(store), b"/%s/%s" % (PLACE[1], _NAME)
    empty = Attributes.new(stat.S_IFREG | directory.mode & 0o666, directory.uid, directory.gid)
    full = replace(empty, size=len(_RULES), allocated=len(_RULES))
    for operation in (
        Operation("create", caller, inode, path, empty, ((inode, empty), (store, directory)), ((store, _NAME, inode),)),
        Operation("write", caller, inode, path, full, ((inode, full),), data=_RULES),
        Operation("close", caller, inode, path, full, change="created"),
    ):
        state.record(operation, is_owed=True)
