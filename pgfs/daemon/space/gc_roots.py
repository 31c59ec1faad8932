"""Tells gc which versions and inodes a mount still needs."""

from pgfs.model.retention import InUse
from pgfs.model.versions import tip_of
from pgfs.vfs.past.requests import Past
from pgfs.vfs.state import MountState


def of(state: MountState, past: Past) -> InUse:
    """For a gc on this machine, which asks through the control socket."""
    inodes = {handle.inode for handle in state.handles.values()}
    views = [state.loader.view, *(origin.view for inode in inodes for origin in state.known.origins(inode))]
    return InUse([*map(tip_of, views), *past.open_versions()], list(inodes))


def settled(state: MountState) -> int | None:
    """For a gc on another machine: the committed version, or None while a file that is not in its tree is open."""
    return state.queue.readable if all(_is_in_tree(state, h.inode) for h in state.handles.values()) else None


def _is_in_tree(state: MountState, inode: int) -> bool:
    attributes = state.tree.cached_attributes(inode)
    return attributes is not None and attributes.nlink > 0 and not state.known.origins(inode)
