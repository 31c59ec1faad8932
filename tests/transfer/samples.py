"""Trees to move, and what must survive of them."""

import os
import random
import stat

from tests.support.random_operations import MIB, Generator
from tests.support.trees import snapshot


def kept(root):
    """All but what belongs to a disk: inode numbers, blocks, and the times of access and of change."""
    dropped = ("inode", "blocks", "atime", "ctime")
    return {path: {k: v for k, v in entry.items() if k not in dropped} for path, entry in snapshot(root).items()}


def random_tree(root, seed, operations=120):
    root.mkdir()
    generator = Generator(seed)
    for _ in range(operations):
        generator.next(root)(root)
    return root


def awkward_tree(root):
    deep = root / ("d" * 200) / ("e" * 255)
    deep.mkdir(parents=True)
    (root / "empty directory").mkdir(0o500)
    (root / ".gitignore").write_text(".env\n")
    (root / ".env").write_text("SECRET=1\n")
    (root / "empty").touch(0o400)
    (root / "caf\udce9 \n\\x41 é").write_text("Latin-1")
    (deep / "\udcff").write_bytes(random.Random(0).randbytes(2 * MIB + 17))
    os.link(deep / "\udcff", root / "hard")
    os.symlink("../" * 60 + "\udcfe", root / "dangling")
    os.link(root / "dangling", root / "hard symlink", follow_symlinks=False)
    os.symlink("/etc", root / "outside")
    os.mkfifo(root / "fifo")
    if os.geteuid() == 0:
        os.mknod(root / "null", stat.S_IFCHR | 0o666, os.makedev(1, 3))
        os.chown(root / ".env", 3_000_000, 77)
    with (root / "sparse \udce9").open("wb") as file:
        for offset in (5000, 3 * MIB - 2, 9 * MIB):
            file.seek(offset)
            file.write(b"data")
        file.truncate(20 * MIB)
    (root / "program").write_text("#!/bin/sh\n")
    (root / "program").chmod(0o6755)
    for path, name, value in (
        ("program", "user.a=%3D\udce9", b"\0\xff\n"),
        ("program", "user.e", b""),
        (".", "user.top", b"1"),
    ):
        os.setxattr(root / path, name, value)
    for path, time in (("empty", -1_500_000_001), ("program", 9_000_000_000_123_456_789), ("dangling", 1), (".", 7)):
        os.utime(root / path, ns=(time, time), follow_symlinks=False)
    return root
