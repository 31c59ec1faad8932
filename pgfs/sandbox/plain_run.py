"""Sets up and executes the command of a run without --sandbox.

The arguments are a socket to the parent, the parent's pid, the working directory, a count of bind mounts, a source and
a target for each, and the command. Before the exec it waits for a byte from the parent, which first tells the mount
whose process this is. It reports a failure on the socket as `STAGE ERRNO`; a successful exec closes the socket.
"""

import _signal as signal  # type: ignore[import-not-found]  # `signal` would add a quarter to the start
import os
import sys

from pgfs.sandbox import syscalls


def restore_locale() -> None:
    """Undoes Python's replacement of the C locale in its own environment, which would change what the command does."""
    with open("/proc/self/environ", "rb") as file:
        given = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0"))
    os.environb.pop(b"LC_CTYPE", None)
    if b"LC_CTYPE" in given:
        os.environb[b"LC_CTYPE"] = given[b"LC_CTYPE"]


def _execute(command: list[str], parent: int) -> None:
    # The parent cannot pass on a SIGKILL, and the command must not outlive the parent, which keeps its mount.
    syscalls.die_with_parent()
    if os.getppid() != parent:
        os._exit(1)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
        signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    syscalls.execute([os.fsencode(word) for word in command])


def main() -> None:
    start(*sys.argv[2:])


def start(failures: str, parent: str, directory: str, count: str, *words: str) -> None:
    rest = list(words)
    binds, command = rest[: 2 * int(count)], rest[2 * int(count) :]
    os.set_inheritable(int(failures), False)
    stage = "namespace"
    try:
        restore_locale()
        if binds:
            syscalls.become_mounter()
        stage = "bind"
        for source, target in zip(binds[::2], binds[1::2], strict=True):
            syscalls.mount(source, target, syscalls.BIND)
        stage = "directory"
        os.chdir(directory)
        stage = "command"
        if not os.read(int(failures), 1):
            os._exit(1)
        _execute(command, int(parent))
    except OSError as error:
        os.write(int(failures), f"{stage} {error.errno}".encode())
        os._exit(1)
