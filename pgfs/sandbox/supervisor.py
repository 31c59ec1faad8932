"""Runs a service outside the sandbox, and lasts until all of its processes have ended.

Orphans become its children, so even a program that detaches itself can be found and stopped. It kills the service on
SIGTERM, and when the mount's lifeline closes. The arguments are the lifeline, `1` if the other processes must end with
the first, and those of plain_run without the parent's pid.
"""

import _signal as signal  # type: ignore[import-not-found]
import os
import sys

from pgfs.sandbox import plain_run, syscalls


def main() -> None:
    lifeline, ends_with_first, failures, *rest = sys.argv[2:]
    os.set_inheritable(int(lifeline), False)
    syscalls.adopt_orphans()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD, signal.SIGTERM])
    own = str(os.getpid())
    if not (first := os.fork()):
        plain_run.start(failures, own, *rest)
    os.close(int(failures))
    _wait(first, int(lifeline), ends_with_first == "1")
    _free_shared_memory(first)


def _wait(first: int, lifeline: int, ends_with_first: bool) -> None:
    import _thread  # these are imported while the service starts

    from pgfs import processes

    def watch() -> None:
        os.read(lifeline, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    _thread.start_new_thread(watch, ())
    own, is_ending = processes.birth_of(os.getpid()), False
    assert own
    while True:
        is_ending |= signal.sigwait([signal.SIGCHLD, signal.SIGTERM]) == signal.SIGTERM
        try:
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                is_ending |= ends_with_first and pid == first
        except ChildProcessError:
            return
        for birth in processes.descendants(own) if is_ending else ():
            processes.send_signal(birth, signal.SIGKILL)


def _free_shared_memory(creator: int) -> None:
    """A killed PostgreSQL leaves System V segments, which would last until the next boot."""
    with open("/proc/sysvipc/shm") as file:
        names, *rows = map(str.split, file)
    for segment in (dict(zip(names, row, strict=False)) for row in rows):
        if (segment["cpid"], segment["nattch"]) == (str(creator), "0"):
            syscalls.remove_shared_memory(int(segment["shmid"]))
