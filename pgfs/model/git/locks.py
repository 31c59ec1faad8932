"""Recognises git's lock files. While one exists, git refuses to change what it guards."""

import re

_LOCK = re.compile(
    rb"(/modules/.+|/worktrees/[^/]+)*/"
    rb"((index|config|packed-refs|shallow|gc|next-index|[A-Z_]+)[^/]*\.lock|(refs|logs|objects|info|reftable)/.*\.lock"
    rb"|packed-refs\.new)",
    re.DOTALL,
)


def is_lock(path: bytes) -> bool:
    """For a path in a tree."""
    start = path.rfind(b"/.git/")
    return start >= 0 and bool(_LOCK.fullmatch(path, start + len(b"/.git")))
