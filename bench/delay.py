"""A distant database: a proxy on loopback that adds a delay to each round trip, and does not limit bandwidth."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path


@contextlib.contextmanager
def delaying_proxy(home: Path, seconds: float) -> Iterator[str]:
    """Gives a DSN that leads to the private server."""

    def accept() -> None:
        while True:
            client, server = listener.accept()[0], socket.socket(socket.AF_UNIX)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            server.connect(str(home / "server/cluster/socket/.s.PGSQL.5432"))
            in_flight = queue.SimpleQueue()
            _start(_forward, client, server)
            _start(_receive, server, in_flight, seconds)
            _start(_deliver, in_flight, client)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        _start(accept)
        try:
            yield f"postgresql://pgfs@127.0.0.1:{listener.getsockname()[1]}/pgfs?sslmode=disable"
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def _start(work: Callable[..., None], *arguments: object) -> None:
    def until_closed() -> None:
        with contextlib.suppress(OSError):
            work(*arguments)

    threading.Thread(target=until_closed, daemon=True).start()


def _forward(client: socket.socket, server: socket.socket) -> None:
    try:
        while data := client.recv(1 << 18):
            server.sendall(data)
    finally:
        server.shutdown(socket.SHUT_WR)


def _receive(server: socket.socket, in_flight: queue.SimpleQueue, seconds: float) -> None:
    try:
        while data := server.recv(1 << 18):
            in_flight.put((time.monotonic() + seconds, data))
    finally:
        in_flight.put(None)


def _deliver(in_flight: queue.SimpleQueue, client: socket.socket) -> None:
    for due, data in iter(in_flight.get, None):
        if (wait := due - time.monotonic()) > 0:
            time.sleep(wait)
        client.sendall(data)
    client.shutdown(socket.SHUT_WR)
