"""Keeps linked worktrees within their own tree. git joins a worktree and its repository by absolute paths."""

import os
import stat

from msgspec.structs import replace

from pgfs.history.edits.draft import Draft
from pgfs.history.git.git_files import common_of
from pgfs.history.git.repository_merge import RepositoryMerge
from pgfs.store.content.file_content import Body, cut


async def adopt(draft: Draft, top: bytes, merge: RepositoryMerge) -> None:
    """Joins each worktree that a merge brings to this tree's repository. One whose files do not come is left out."""
    for directory in sorted(merge.added):
        if common_of(directory) == directory or directory not in merge.result.nodes:
            continue
        recorded = (await merge.result.read(directory + b"/gitdir")).strip()
        if not recorded.startswith(b"/"):
            continue
        for path in (recorded[at:] for at in range(len(recorded)) if recorded[at : at + 1] == b"/"):
            if (
                (found := await draft.find(path))
                and stat.S_ISREG(found.attributes.mode)
                and draft.has_made(found.inode)
            ):
                if draft.mount and recorded != (own := os.fsencode(draft.mount) + path):
                    merge.result.write(directory + b"/gitdir", own + b"\n")
                    await _rewrite(draft, path, b"gitdir: %s\n" % (os.fsencode(draft.mount) + top + directory))
                break
        else:
            await merge.leave_out(directory)


async def _rewrite(draft: Draft, path: bytes, data: bytes) -> None:
    found, body = await draft.find(path), Body()
    assert found
    cut(await draft.cipher(), data, 0, body, draft.chunks)
    await draft.put(path, replace(found.attributes, size=len(data)), body)
