"""Small disks for root, another program that fills them, and power cuts."""

import contextlib
import errno
import fcntl
import os
import struct
import subprocess

from tests.support.harness import wait_until

_SHUTDOWN, _WITHOUT_FLUSHING = 0x8004587D, 2  # EXT4_IOC_SHUTDOWN


@contextlib.contextmanager
def small_disk(path, mib):
    """ext4 in a sparse file. It has no blocks for root alone, so it is full for all accounts at once."""
    image = path.with_suffix(".image")
    path.mkdir(exist_ok=True)
    with image.open("wb") as file:
        file.truncate(mib << 20)
    options = "lazy_itable_init=1,lazy_journal_init=1,nodiscard"
    subprocess.run(["mkfs.ext4", "-q", "-b", "4096", "-m", "0", "-J", "size=16", "-E", options, image], check=True)
    _mount(path)
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)
        image.unlink()


def _mount(path):
    subprocess.run(["mount", "-o", "loop,noinit_itable,nobarrier", path.with_suffix(".image"), path], check=True)


def cut_power(path):
    """The disk loses all that is not synced yet. End its users first."""
    descriptor = os.open(path, os.O_RDONLY)
    fcntl.ioctl(descriptor, _SHUTDOWN, struct.pack("I", _WITHOUT_FLUSHING))
    os.close(descriptor)
    wait_until(lambda: not subprocess.run(["umount", path], capture_output=True).returncode)
    # Another test's mount namespace may still hold the dead filesystem, and the same image would lead back to it.
    image, copy = path.with_suffix(".image"), path.with_suffix(".copy")
    subprocess.run(["cp", "--sparse=always", image, copy], check=True)
    copy.replace(image)
    _mount(path)


def fill(file):
    """Adds every free block of its disk to a file."""
    with open(file, "ab") as filler:
        step = 1 << 40
        while step >= 4096:
            free = os.fstatvfs(filler.fileno()).f_bavail * 4096
            try:
                os.posix_fallocate(filler.fileno(), os.fstat(filler.fileno()).st_size, step := min(step, free or 4096))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
                step = step // 8192 * 4096
