"""Everything about a tree that a program can see, in a form that compares."""

import contextlib
import hashlib
import os
import stat
import time
from pathlib import Path

from pgfs.model.clock import NANOSECONDS, file_time


def snapshot(root, exact=True):
    """Without `exact` it leaves out what two filesystems may differ in: times, inode numbers, directories' sizes."""
    found, first_names = {}, {}

    def visit(path, name):
        info = os.lstat(path)
        entry = {"mode": oct(info.st_mode), "owner": (info.st_uid, info.st_gid), "links": info.st_nlink}
        if exact:
            entry |= {"mtime": info.st_mtime_ns, "ctime": info.st_ctime_ns, "atime": info.st_atime_ns}
            entry |= {"inode": info.st_ino, "blocks": info.st_blocks}
        if names := os.listxattr(path, follow_symlinks=False):
            entry["xattrs"] = {
                key: os.getxattr(path, key, follow_symlinks=False) for key in names if key[:5] == "user."
            }
        found[name] = entry
        if stat.S_ISDIR(info.st_mode):
            for child in sorted(os.listdir(path)):
                visit(os.path.join(path, child), f"{name.rstrip('/')}/{child}")
            return
        entry |= {"size": info.st_size, "same as": first_names.setdefault(info.st_ino, name), "rdev": info.st_rdev}
        if stat.S_ISLNK(info.st_mode):
            entry["target"] = os.readlink(path)
        elif stat.S_ISREG(info.st_mode):
            with open(path, "rb") as file:
                entry["content"] = hashlib.file_digest(file, "sha256").hexdigest()

    visit(os.fspath(root), "/")
    return found


@contextlib.contextmanager
def returning(root, then, outputs=(), changed=()):
    """Asserts that the block brings back a snapshot, exactly but for the times of the sources that it changes.

    `changed` has the paths that the block itself changes before that.
    """
    left, (second, rest) = snapshot(root), file_time()
    yield
    now = snapshot(root)
    inodes = {entry["inode"] for path, entry in then.items() if left.get(path) != entry or path in changed}
    for path in now.keys() & then.keys():
        entry, is_kept = now[path], path in outputs or "/.git/" in f"{path}/"
        if entry["inode"] in inodes and not is_kept:
            names = [name for name in left if now.get(name, {}).get("inode") == entry["inode"]]
            if entry.get("size", 0) >= 1 << 20 and int(entry["mode"], 8) & 0o111:
                # Such a program counts as a build output, and so gets no new time when it moves back. But it keeps the
                # time that an earlier rollback gave it while it was a source.
                names += [name for name in left if left[name]["inode"] == entry["inode"]]
            stays = any(left[name]["mtime"] == entry["mtime"] > then[path]["mtime"] for name in names)
            if stays or entry["mtime"] >= entry["ctime"] >= second * NANOSECONDS + rest:
                now[path] = entry | {"mtime": then[path]["mtime"], "ctime": then[path]["ctime"]}
    wrong = [path for path in sorted(now.keys() | then.keys()) if now.get(path) != then.get(path)]
    assert not wrong, "".join(
        f"\n{path}\n  wanted {then.get(path)}\n  before {left.get(path)}\n  after  {now.get(path)}"
        for path in wrong[:5]
    )


def fsync(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def commit(path):
    """Waits until the database has all writes to the mount that holds the path."""
    path = Path(path)
    fsync(next(top for top in (path, *path.parents) if top.is_mount()) / ".pgfs")


def timestamp():
    """A ref for this moment."""
    return "@{}.{:09}".format(*divmod(time.time_ns(), 10**9))
