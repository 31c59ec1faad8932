"""Joins the linked worktrees that a merge brings to this tree's repository. git joins the two by absolute paths."""

import os
import posixpath
import stat

from msgspec.structs import replace

from pgfs.history.edits.draft import Draft
from pgfs.history.git.git_files import common_of
from pgfs.history.git.repository_merge import RepositoryMerge
from pgfs.model.operations import Attributes
from pgfs.store.content.file_content import Body, cut


async def adopt(draft: Draft, top: bytes, merge: RepositoryMerge) -> None:
    """A worktree whose files do not come is left out."""
    for directory in sorted(merge.added):
        recorded = (await merge.result.read(directory + b"/gitdir")).strip()
        if common_of(directory) == directory:
            continue
        if not recorded.startswith(b"/"):  # made with --relative-paths
            if not await draft.find(posixpath.normpath(top + directory + b"/" + recorded)):
                await merge.leave_out(directory)
        elif not (found := await git_files_for(draft, recorded)):
            await merge.leave_out(directory)
        elif draft.mount and recorded != (root := os.fsencode(draft.mount)) + found[0][0]:
            merge.result.write(directory + b"/gitdir", root + found[0][0] + b"\n")
            await write(draft, found[0][0], b"gitdir: %s\n" % (root + top + directory), found[0][1])


async def git_files_for(draft: Draft, recorded: bytes) -> list[tuple[bytes, Attributes]]:
    """The `.git` files that an absolute path may mean, wherever the tree was mounted. The longest path is first."""
    names = recorded.strip().split(b"/")
    ends = (b"/" + b"/".join(names[first:]) for first in range(1, len(names) - 1))
    return [
        (p, found.attributes) for p in ends if (found := await draft.find(p)) and stat.S_ISREG(found.attributes.mode)
    ]


async def write(draft: Draft, path: bytes, data: bytes, like: Attributes) -> None:
    cut(await draft.cipher(), data, 0, body := Body(), draft.chunks)
    await draft.put(path, replace(like, size=len(data)), body)
