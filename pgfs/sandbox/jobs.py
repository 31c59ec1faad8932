"""Starts processes in a sandbox. These functions are called by the keeper, and fork."""

import fcntl
import os
import signal
import struct
import termios
from _socket import socket

from pgfs.sandbox import syscalls

# chown, dac_override, fowner, fsetid, kill, setgid, setuid, net_bind_service, audit_write and setfcap:
# enough for a package manager, and none reaches beyond the sandbox's own files and processes.
_ROOTS_CAPABILITIES = {0, 1, 3, 4, 5, 6, 7, 10, 29, 31}
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def new_namespace(kind: int, name: str) -> int:
    """Returns a descriptor of a new namespace. A child makes it, since the keeper could not leave it again."""
    (made, making), (ended, ending) = os.pipe(), os.pipe()
    if not (child := os.fork()):
        try:
            syscalls.unshare(kind)
            if kind == syscalls.NEWNET:
                probe = socket()
                fcntl.ioctl(probe.fileno(), _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
            os.write(making, b"\0")
        except OSError as error:
            os.write(making, bytes([error.errno or 1]))
        os.read(ended, 1)
        os._exit(0)
    try:
        if number := os.read(made, 1)[0]:
            raise OSError(number, os.strerror(number), f"{name} namespace")
        return os.open(f"/proc/{child}/ns/{name}", os.O_RDONLY)
    finally:
        os.write(ending, b".")
        os.waitpid(child, 0)
        for descriptor in (made, making, ended, ending):
            os.close(descriptor)


def start(
    namespaces: list[int],
    command: list[bytes],
    environment: list[bytes],
    directory: bytes,
    umask: int,
    streams: list[int],
) -> tuple[int, int]:
    """Returns the pids of the session's leader, which exits as the command does, and of the command."""
    reading, reports = os.pipe()
    if not (leader := os.fork()):
        try:
            _lead(namespaces, streams, reports)
            _become(command, environment, directory, umask, reports)
        finally:
            os._exit(1)
    os.close(reports)
    with open(reading, "rb") as file:
        lines = dict(line.split() for line in file)
    for stage in (b"directory", b"command", b"sandbox"):
        if stage in lines:
            os.waitpid(leader, 0)
            raise OSError(int(lines[stage]), os.strerror(int(lines[stage])), stage.decode())
    return leader, int(lines[b"pid"])


def start_tool(namespaces: list[int], command: list[bytes], descriptors: list[int], lowest_pid: int) -> int:
    """Runs CRIU with all the keeper's privileges, on the host's files. The descriptors become 1, 2, 3 and so on."""
    with open("/proc/sys/kernel/ns_last_pid", "r+b", buffering=0) as file:
        last = max(int(file.read()), lowest_pid)
        os.pwrite(file.fileno(), b"%d" % last, 0)
    if not (child := os.fork()):
        try:
            for namespace in namespaces:
                syscalls.enter(namespace)
            os.setpgid(0, 0)  # not a session, whose end would send SIGHUP to the restored processes
            _take([os.open("/dev/null", os.O_RDONLY), *descriptors])
            _reset_signals()
            os.execve(command[0], command, {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"})
        finally:
            os._exit(127)
    return child


def _lead(namespaces: list[int], streams: list[int], reports: int) -> None:
    """Becomes the session's leader and forks. Returns only in the child, which is to run the command.

    If the command itself were the leader, its exit would send SIGHUP to the processes that it left running.
    """
    try:
        signal.set_wakeup_fd(-1)
        for namespace in namespaces:
            syscalls.enter(namespace)
        os.setsid()
        os.chroot("root")
        os.chdir("/")
        terminal = next((fcntl.fcntl(s, fcntl.F_DUPFD_CLOEXEC, 3) for s in streams if os.isatty(s)), None)
        if terminal is not None:
            fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        if not (command := os.fork()):
            os.setpgid(0, 0)
            if terminal is not None:
                os.tcsetpgrp(terminal, os.getpid())
            null = os.stat("/dev/null").st_rdev
            # CRIU could not find the host's /dev/null again.
            _take([os.open("/dev/null", os.O_RDWR) if os.fstat(s).st_rdev == null else s for s in streams])
            return
    except OSError as error:
        os.write(reports, b"sandbox %d\n" % (error.errno or 1))
        os._exit(1)
    os.write(reports, b"pid %d\n" % command)
    os.dup2(reports if terminal is None else terminal, 0)
    os.closerange(terminal is not None, 1 << 20)
    while os.WIFSTOPPED(status := os.waitpid(command, os.WUNTRACED)[1]):
        if os.WSTOPSIG(status) != signal.SIGSTOP:  # no shell is there to continue it after Ctrl-Z
            os.killpg(command, signal.SIGCONT)
    try:  # noqa: SIM105  # contextlib is slow to import
        os.tcsetpgrp(0, os.getpid())
    except OSError:
        pass
    if os.WIFSIGNALED(status):
        _reset_signals()
        os.kill(os.getpid(), os.WTERMSIG(status))
    os._exit(os.WEXITSTATUS(status))


def _become(command: list[bytes], environment: list[bytes], directory: bytes, umask: int, reports: int) -> None:
    stage = b"sandbox"
    try:
        syscalls.keep_only(_ROOTS_CAPABILITIES if os.geteuid() == 0 else set())
        stage = b"directory"
        os.chdir(directory)
        stage = b"command"
        os.umask(umask)
        os.environb.clear()
        os.environb.update(entry.partition(b"=")[::2] for entry in environment)
        _reset_signals()
        syscalls.execute(command)
    except OSError as error:
        os.write(reports, b"%s %d\n" % (stage, error.errno or 1))


def _take(descriptors: list[int]) -> None:
    """Makes the descriptors 0, 1, 2 and so on. All others close at the exec."""
    high = [fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, 500) for each in descriptors]
    for number, each in enumerate(high):
        os.dup2(each, number)


def _reset_signals() -> None:
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
