"""Starts `pgfs` by forking a process that has its libraries loaded. Importing them is most of a command's time."""

import atexit
import contextlib
import functools
import gc
import importlib
import io
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import time

_LOADED = (
    "click",
    "pgfs.api.public",
    "pgfs.api.connection",
    "pgfs.api.mounts.mounting",
    "pgfs.api.reading.sql",
    "pgfs.api.monitoring.status",
)
_MESSAGE_BYTES = 1 << 17


def run(arguments, cwd, environment, timeout, text):
    """Like subprocess.run, with no input and with the output captured."""
    pipes, (ours, theirs) = [os.pipe(), os.pipe()], socket.socketpair(type=socket.SOCK_SEQPACKET)
    request = json.dumps([arguments, os.fspath(cwd), environment]).encode()
    with theirs:
        socket.send_fds(_starter(), [request], [theirs.fileno(), *(writing for _, writing in pipes)])
    for _, writing in pipes:
        os.close(writing)
    with ours:
        pid, deadline = int(ours.recv(32)), time.monotonic() + timeout
        received = {descriptor: [] for descriptor in (ours.fileno(), *(reading for reading, _ in pipes))}
        try:
            _receive(received, deadline)
        except TimeoutError:
            if not received[ours.fileno()]:
                os.kill(pid, signal.SIGKILL)
            raise subprocess.TimeoutExpired(arguments, timeout) from None
        finally:
            for reading, _ in pipes:
                os.close(reading)
    status, *output = map(b"".join, received.values())
    if text:
        output = [io.TextIOWrapper(io.BytesIO(each), "utf-8", "surrogateescape").read() for each in output]
    return subprocess.CompletedProcess(arguments, int(status), *output)


def _receive(received, deadline):
    poll, left = select.poll(), len(received)
    for descriptor in received:
        poll.register(descriptor, select.POLLIN)
    while left:
        if not (ready := poll.poll(max(0, deadline - time.monotonic()) * 1000)):
            raise TimeoutError
        for descriptor, _ in ready:
            if data := os.read(descriptor, 1 << 16):
                received[descriptor].append(data)
            else:
                poll.unregister(descriptor)
                left -= 1


@functools.cache
def _starter():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        process = subprocess.Popen([sys.executable, "-P", __file__], stdin=theirs, stdout=subprocess.DEVNULL, cwd="/")
    atexit.register(lambda: (process.kill(), process.wait(), ours.close()))
    return ours


def _serve():
    """Returns only in a command's process, with its request."""
    link = socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while (message := socket.recv_fds(link, _MESSAGE_BYTES, 3))[0]:
        request, (reports, *streams), _, _ = message
        if not os.fork():
            link.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for number, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), *streams]):
                os.dup2(descriptor, number)
                os.close(descriptor)
            if not (command := os.fork()):
                os.close(reports)
                return json.loads(request)
            with contextlib.suppress(OSError):
                os.write(reports, b"%d" % command)
                os.write(reports, b"%d" % os.waitstatus_to_exitcode(os.waitpid(command, 0)[1]))
            os._exit(0)
        for descriptor in (reports, *streams):
            os.close(descriptor)
    sys.exit()


if __name__ == "__main__":
    for name in _LOADED:
        importlib.import_module(name)
    gc.freeze()
    sys.argv[1:], directory, variables = _serve()
    sys.orig_argv = [sys.executable, "-P", "-m", "pgfs", *sys.argv[1:]]
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(variables)
    runpy.run_module("pgfs", run_name="__main__", alter_sys=True)
