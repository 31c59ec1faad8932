"""The command server: a process that has pgfs imported, and keeps a forked worker ready for the next command.

1. The client, main.py, sends its arguments and its environment.
2. The worker takes these on, with the client's directory, umask and priority, and answers with its pid. If it cannot
   stand in for the client, it hangs up, and the client runs the command itself.
3. The client sends its three standard streams, and the worker runs program.py. From here on it dies with the client.
4. The worker answers with the exit status.

The server keeps no state and no connection, so it may be killed at any time. It ends with the last mount of its
PGFS_HOME, when pgfs's files change, or when it has been idle for a while.
"""

import fcntl
import gc
import importlib
import io
import marshal
import os
import pkgutil
import select
import signal
import socket
import struct
import sys
import sysconfig
import time
import traceback
from pathlib import Path
from typing import NoReturn, TextIO

import msgspec

from pgfs import processes
from pgfs.api import command_server, identity
from pgfs.cli import OWN_PROCESS, group, output, program
from pgfs.daemon import mount_table, registry
from pgfs.daemon.control import protocol
from pgfs.model.changes import Rollback
from pgfs.model.savepoints import Savepoint
from pgfs.sandbox import syscalls

_IDLE_SECONDS = 600
_REQUEST_BYTES = 1 << 18
_PACKAGE = Path(__file__).parents[1]
_IMPORTED = (
    "pgfs.cli.diff_output", "pgfs.api.public", "pgfs.api.disk", "pgfs.api.agents.hooks", "pgfs.store.pg.trio_bridge",
    "pgfs.model.git.libgit2", "difflib", "pgfs.api.mounts.early_start", "pgfs.api.databases.catalog",
)  # fmt: skip
_OWN_DESCRIPTORS = (b"/dev/fd/", b"/proc/self/")


def _serve(address: Path, lock: int) -> None:
    packages = [str(file.parent) for file in _PACKAGE.rglob("__init__.py")]
    # The top of a checkout has no module, and tools keep writing their caches there.
    libraries = {*sys.path} - {str(_PACKAGE.parent)} | {sysconfig.get_path("purelib")}
    changes = syscalls.watch_for_changes([*packages, *filter(os.path.isdir, libraries)])
    _import_commands()
    _rehearse()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener, open("/proc/self/mountinfo") as mounts:
        if not (is_wanted := command_server.is_needed()):
            return
        address.unlink(missing_ok=True)
        listener.bind(f"/proc/self/fd/{os.open(address.parent, os.O_PATH)}/{address.name}")
        listener.listen(128)
        while is_wanted:
            ours, theirs = socket.socketpair()
            if not os.fork():
                os.close(lock)
                ours.close()
                _work(listener, changes, theirs)
            theirs.close()
            with ours:
                is_wanted = _await_command(ours, changes, mounts)


def _await_command(worker: socket.socket, changes: int, mounts: TextIO) -> bool:
    """Waits until the worker has taken a command. False if the server should end instead."""
    deadline = time.monotonic() + _IDLE_SECONDS
    while True:
        ready, _, has_remounted = select.select(
            [worker.fileno(), changes], [], [mounts], max(deadline - time.monotonic(), 0)
        )
        if not (has_remounted and command_server.is_needed()):
            return not has_remounted and ready == [worker.fileno()] and bool(worker.recv(1))


def _import_commands() -> None:
    commands = pkgutil.iter_modules([str(_PACKAGE / "cli/commands")], "pgfs.cli.commands.")
    for name in (*_IMPORTED, *(module.name for module in commands)):
        importlib.import_module(name)


def _rehearse() -> None:
    """Does what every command begins with. A forked process must copy each page that it touches, which is slow."""
    processes.has_same_rights(os.getpid())
    mount_table.containing(_PACKAGE)
    registry.records()
    for answer in (protocol.Reply, protocol.Description, Savepoint, Rollback):
        msgspec.json.Decoder(answer)
    with group.pgfs.make_context("pgfs", ["rollback"]) as context:
        for name in ("savepoint", "rollback"):
            if command := group.pgfs.get_command(context, name):
                command.make_context(name, [], context)


def _work(listener: socket.socket, changes: int, server: socket.socket) -> NoReturn:
    try:
        _rehearse()
        if select.select([listener.fileno(), changes, server.fileno()], [], [])[0] != [listener.fileno()]:
            os._exit(0)
        with listener, server:
            link = listener.accept()[0]
            server.send(b".")
        os.close(changes)
        if encoding := _stand_in(link):
            link.send(b"%d" % os.getpid())
            if not (streams := socket.recv_fds(link, 1, 3)[1]):
                os._exit(0)
            _die_with_client(link, True)
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
                os.close(stream)
            answer = OWN_PROCESS if any(map(_is_in_a_mount, range(3))) else _run(*encoding)
            # Whoever waits for the client may next read its output to the end, or unmount its directory.
            os.closerange(0, 3)
            os.chdir("/")
            link.send(answer)
    finally:
        os._exit(0)


def _stand_in(link: socket.socket) -> tuple[str, str] | None:
    """Makes this process like the client. Returns how the client encodes its output, or None if that cannot be done."""
    client, _, _ = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if not processes.has_same_rights(client):
        return None
    arguments, environment, encoding, errors = marshal.loads(request := link.recv(_REQUEST_BYTES))
    if any(path in request for path in _OWN_DESCRIPTORS):
        return None
    may_mount = any(word.startswith("--mount") or word == "db" for word in arguments)
    if may_mount and not processes.has_same_limits(client):
        return None  # a new mount would inherit them
    _die_with_client(link, True)  # entering the directory may wait for a stuck daemon
    os.chdir(f"/proc/{client}/cwd")
    _die_with_client(link, False)
    os.umask(processes.umask(client))
    os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, client))
    os.sched_setaffinity(0, os.sched_getaffinity(client))
    os.environb.clear()
    os.environb.update(environment)
    time.tzset()
    sys.argv[1:] = arguments
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    identity.act_for(client)
    return encoding, errors


def _is_in_a_mount(stream: int) -> bool:
    """A daemon would count the worker as one more program that has this file open."""
    target = os.readlink(f"/proc/self/fd/{stream}")
    return target.startswith("/") and not target.startswith("/dev/") and bool(mount_table.containing(Path(target)))


def _die_with_client(link: socket.socket, is_on: bool) -> None:
    """Has the kernel kill this process when the client hangs up, whatever this process is doing then."""
    fcntl.fcntl(link, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(link, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(link, fcntl.F_SETFL, os.O_ASYNC if is_on else 0)
    hangup = select.poll()
    hangup.register(link, 0)
    if hangup.poll(0):
        os._exit(0)


def _text(number: int, encoding: str, errors: str = "backslashreplace") -> io.TextIOWrapper:
    """A standard stream, buffered as Python would have done it for the client."""
    is_direct = bool(number and os.environ.get("PYTHONUNBUFFERED"))
    raw = open(number, "wb" if number else "rb", 0 if is_direct else -1, closefd=False)  # noqa: SIM115
    return io.TextIOWrapper(raw, encoding, errors, "\n", number == 2 or raw.isatty(), is_direct)


def _run(encoding: str, errors: str) -> bytes:
    sys.stdin, sys.stdout, sys.stderr = _text(0, encoding, errors), _text(1, encoding, errors), _text(2, encoding)
    try:
        status = program.run(sys.argv[1:])
    except output.NeedsOwnProcess:
        return OWN_PROCESS
    except SystemExit as ending:
        status = int(ending.code or 0)
    except KeyboardInterrupt:
        status = output.INTERRUPTED
    except Exception:
        traceback.print_exc()
        status = 1
    return b"%d" % status


if __name__ == "__main__":
    gc.disable()
    if not os.fork():  # so that it is not a child of the command that started it
        _serve(Path(sys.argv[1]), int(sys.argv[2]))
    os._exit(0)
