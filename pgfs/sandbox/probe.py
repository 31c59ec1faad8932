"""Tries the kernel features that a keeper needs, in temporary namespaces, and prints the first one that fails."""

import os
import tempfile

from pgfs.sandbox import syscalls


def main() -> None:
    need = "a mount namespace" if os.geteuid() == 0 else "a user namespace"
    try:
        syscalls.become_mounter()
        need = "namespaces for processes and the network"
        syscalls.unshare(syscalls.NEWPID | syscalls.NEWIPC | syscalls.NEWUTS | syscalls.NEWNET)
        need = "overlayfs, and Linux 5.12 or later"
        syscalls.mount("tmpfs", top := tempfile.gettempdir(), 0, "tmpfs")
        os.chdir(top)
        for name in "abc":
            os.mkdir(name)
        syscalls.mount("overlay", "c", 0, "overlay", "lowerdir=a:b")
        syscalls.make_read_only("c")
    except OSError as error:
        print(f"{need}: {error.strerror}")
