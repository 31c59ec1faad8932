"""The first process of a sandbox. It holds the namespaces, and carries out the daemon's requests inside them.

stdin is the link, a socket to the daemon. With the plan comes a second socket, the tether, which the holder keeps open:
after a takeover, the new daemon sends its own link through it. When the tether closes, the keeper exits, and the kernel
kills every process in the sandbox.
"""

import marshal
import os
import resource
import select
import signal
from _socket import CMSG_SPACE, MSG_CMSG_CLOEXEC, MSG_WAITALL, socket
from typing import Any

from pgfs.sandbox import jobs, messages, syscalls
from pgfs.sandbox.host_filesystem import KIND, HostFilesystem
from pgfs.sandbox.host_fuse_server import HostFuseServer
from pgfs.sandbox.root_filesystem import RootFilesystem


class Keeper:
    """Each public method except serve() is a request.

    Its first argument is the descriptors that came with the request.
    """

    def __init__(self, link: socket, tether: socket, root: RootFilesystem) -> None:
        self._link: socket | None = link
        self._tether, self._root = tether, root
        self._ends: list[bytes] = []
        """The latest reports of ended processes. They are sent again to a new daemon, which may have missed them."""
        self._jobs: dict[int, list[int]] = {}
        """The namespaces of each job, by its tag."""
        self._network: int | None = None

    def serve(self) -> None:
        woken, waking = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waking, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # which the first process of a namespace never gets
        while True:
            sockets = [each.fileno() for each in (self._tether, self._link) if each]
            if woken in (ready := select.select([woken, *sockets], [], [])[0]):
                os.read(woken, 4096)
                self._reap()
            elif self._tether.fileno() in ready:
                self._relink()
            elif self._link:
                self._answer(self._link)

    def open_job(self, _: list[int], is_offline: bool) -> int:
        """Returns a new job's tag: the inode number of its own UTS namespace, which none of its processes can leave."""
        if is_offline and self._network is None:
            self._network = jobs.new_namespace(syscalls.NEWNET, "net")
        tag = os.fstat(own := jobs.new_namespace(syscalls.NEWUTS, "uts")).st_ino
        self._jobs[tag] = [own, self._network] if is_offline and self._network else [own]
        return tag

    def close_job(self, _: list[int], tag: int) -> None:
        os.close(self._jobs.pop(tag)[0])

    def start(self, streams: list[int], tag: int, *arguments: Any) -> tuple[int, int]:
        command, environment, directory, umask = arguments
        return jobs.start(self._jobs[tag], command, environment, directory, umask, streams)

    def start_tool(self, descriptors: list[int], tag: int, command: list[bytes], lowest_pid: int) -> int:
        return jobs.start_tool(self._jobs[tag], command, descriptors, lowest_pid)

    def show(self, _: list[int], places: list[tuple[str, str]], is_in_use: bool) -> None:
        if is_in_use:
            self._root.forget_host()
        self._root.show(places)

    def renew(self, _: list[int]) -> list[str]:
        """Replaces the overlay. Returns the paths of all former overlays."""
        self._root.renew()
        return self._root.former()

    def stand_in_for(self, _: list[int], former: list[str]) -> None:
        self._root.stand_in_for(former)

    def _answer(self, link: socket) -> None:
        if not (received := _receive(link)):
            self._link = None
            return
        (request, *arguments), descriptors = received
        try:
            reply = messages.packed("done", getattr(self, request)(descriptors, *arguments))
        except OSError as error:
            reply = _failure(error)
        for descriptor in descriptors:
            os.close(descriptor)
        self._send(reply)

    def _relink(self) -> None:
        _, (descriptor,) = _receive_or_end(self._tether)
        self._link = socket(fileno=descriptor)
        self._link.setblocking(True)
        self._send(b"".join(self._ends))

    def _reap(self) -> None:
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self._send(report := messages.packed("ended", ended[0], os.waitstatus_to_exitcode(ended[1])))
                self._ends = [*self._ends[-messages.REMEMBERED_ENDS :], report]
        except ChildProcessError:
            self._send(messages.packed("empty"))

    def _send(self, message: bytes) -> None:
        try:
            if self._link:
                self._link.sendall(message)
        except ConnectionError:
            self._link = None


def _receive(link: socket) -> tuple[Any, list[int]] | None:
    """None if the other end is gone."""
    descriptors = []
    try:
        room = CMSG_SPACE(4 * messages.MOST_DESCRIPTORS)
        header, extras, _, _ = link.recvmsg(messages.HEADER_BYTES, room, MSG_CMSG_CLOEXEC)
        descriptors = [number for _, _, data in extras for number in memoryview(data).cast("i")]
        return marshal.loads(link.recv(int.from_bytes(header), MSG_WAITALL) if header else b""), descriptors
    except (ConnectionError, EOFError):
        for descriptor in descriptors:
            os.close(descriptor)
        return None


def _receive_or_end(link: socket) -> tuple[Any, list[int]]:
    return _receive(link) or os._exit(0)


def _failure(error: OSError) -> bytes:
    return messages.packed("failed", error.errno, error.filename and os.fsdecode(error.filename))


def _flatten_host(secrets: list[str]) -> None:
    """Mounts a HostFilesystem at ./host, and forks its server."""
    os.mkdir("host")
    device, server = os.open("/dev/fuse", os.O_RDWR), HostFuseServer(HostFilesystem(secrets))
    options = f"fd={device},rootmode=40000,user_id={os.geteuid()},group_id={os.getegid()},allow_other"
    syscalls.mount("host", "host", syscalls.READ_ONLY | syscalls.NO_DEVICES, KIND, options)
    if not os.fork():
        try:
            syscalls.die_with_parent()
            os.close(0)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most := resource.getrlimit(resource.RLIMIT_NOFILE)[1], most))
            server.serve(device)
        finally:
            os._exit(0)
    os.close(device)


def main() -> None:
    link = socket(fileno=0)
    link.setblocking(True)
    (_, plan), (tether,) = _receive_or_end(link)
    is_root = os.geteuid() == 0
    try:
        os.umask(0o022)
        syscalls.become_mounter()
        syscalls.mount("tmpfs", plan["stage"], 0, "tmpfs", "mode=700")
        os.chdir(plan["stage"])
        if plan["is_flattened"]:
            _flatten_host([plan["home"], *plan["secrets"]])
        syscalls.unshare(syscalls.NEWPID | syscalls.NEWIPC)
        if first := os.fork():
            link.sendall(messages.packed("began", first))
            link.close()
            os.waitpid(first, 0)
            os._exit(0)
        syscalls.die_with_parent()
        os.setsid()
        _receive_or_end(link)  # the daemon has to know this process before it writes to the layer
        syscalls.mount("proc", "/proc", syscalls.NO_SETUID | syscalls.NO_DEVICES | syscalls.NO_EXEC, "proc")
        root = RootFilesystem(plan["source"], plan["home"], is_root)
        lower = "host" if plan["is_flattened"] else "/"
        root.build(lower, plan["emptied"], plan["secrets"], plan["copies"], plan["inside"])
        root.let_in(plan["sockets"])
    except OSError as error:
        link.sendall(_failure(error))
        os._exit(1)
    try:
        link.sendall(messages.packed("done", None))
    except ConnectionError:
        os._exit(0)
    (tethered := socket(fileno=tether)).setblocking(True)
    Keeper(link, tethered, root).serve()
