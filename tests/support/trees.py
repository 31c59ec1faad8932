"""Everything about a tree that a program can see, in a form that compares."""

import hashlib
import os
import stat
import time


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


def fsync(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def timestamp():
    """A ref for this moment."""
    return "@{}.{:09}".format(*divmod(time.time_ns(), 10**9))
