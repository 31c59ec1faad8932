"""A network that misbehaves on request: a TCP proxy on loopback, in front of a private server's Unix socket."""

import contextlib
import math
import re
import socket
import struct
import threading
import time

BATCH = rb"pgfs_data\.commit_batch"
ROLLBACK = rb"(?s)pgfs_data\.open_segment.*;commit$"
SAVEPOINT = rb"insert into pgfs_data\.savepoint"

_READY_FOR_QUERY = re.compile(rb"Z\x00{3}\x05[ITE]\Z")


class Proxy:
    def __init__(self, home):
        self._server = str(home / "server/cluster/socket/.s.PGSQL.5432")
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.dsn = f"postgresql://pgfs@127.0.0.1:{self._listener.getsockname()[1]}/pgfs?sslmode=disable"
        self.delay = 0
        """Seconds added to each reply."""
        self.replied_bytes = 0
        self.refusing = False
        self.idle_seconds = math.inf
        """A connection that was idle for longer leads nowhere, and neither end is told."""
        self.swallowed = 0
        self.flowing = threading.Event()
        """Clear it to stall every connection, new ones too."""
        self.flowing.set()
        self._links = set()
        self._trap = None
        self._lock = threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.refusing = True
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()
        self.flowing.set()

    def cut(self):
        for link in list(self._links):
            link.close()

    def heal(self):
        self.delay, self.refusing, self._trap = 0, False, None
        self.flowing.set()

    def lose_reply(self, statement, then_refuse=False):
        """The next such statement runs, but its connection is cut before the reply. Returns an event for that."""
        self._trap = _Trap(statement, True, then_refuse)
        return self._trap.sprung

    def lose_request(self, statement):
        """The next such statement never arrives, and the server is not told that its client has gone."""
        self._trap = _Trap(statement, False, False)
        return self._trap.sprung

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                link = _Link(client)
                try:
                    if self.refusing:
                        raise ConnectionRefusedError
                    link.server.connect(self._server)
                except OSError:
                    link.close()
                    continue
                self._links.add(link)
                for pump in (self._pump_requests, self._pump_replies):
                    threading.Thread(target=self._run, args=(pump, link), daemon=True).start()

    def _run(self, pump, link):
        with contextlib.suppress(OSError):
            pump(link)
        if not link.abandoned:
            link.close()
            self._links.discard(link)

    def _pump_requests(self, link):
        used = time.monotonic()
        while data := link.client.recv(1 << 18):
            if time.monotonic() - used > self.idle_seconds:
                self.swallowed += 1
                continue
            used = time.monotonic()
            self.flowing.wait()
            for statement in link.statements(data):
                with self._lock:
                    if self._trap and re.search(self._trap.statement, statement):
                        link.trap, self._trap = self._trap, None
            if link.trap and not link.trap.delivers:
                link.abandoned = True
                link.client.shutdown(socket.SHUT_RDWR)
                link.trap.sprung.set()
                return
            link.server.sendall(data)

    def _pump_replies(self, link):
        while data := link.server.recv(1 << 18):
            self.flowing.wait()
            time.sleep(self.delay)
            with self._lock:
                self.replied_bytes += len(data)
            if not link.trap:
                link.client.sendall(data)
            elif _READY_FOR_QUERY.search(data):
                if link.trap.then_refuse:
                    self.refusing = True
                    self.cut()
                link.trap.sprung.set()
                return


class _Trap:
    def __init__(self, statement, delivers, then_refuse):
        self.statement, self.delivers, self.then_refuse = statement, delivers, then_refuse
        self.sprung = threading.Event()


class _Link:
    def __init__(self, client):
        self.client, self.server = client, socket.socket(socket.AF_UNIX)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.trap, self.abandoned = None, False
        self._unparsed = bytearray(b"\0")  # the first message alone has no type byte
        self._prepared = {}
        self._transaction = []

    def statements(self, data):
        """The text of each statement that these bytes execute. A commit comes with the rest of its transaction."""
        for statement in self._executed(data):
            if self._transaction or statement.startswith(b"begin"):
                self._transaction.append(statement)
            if statement in (b"commit", b"rollback"):
                statement, self._transaction = b";".join(self._transaction), []
            yield statement

    def _executed(self, data):
        self._unparsed += data
        while len(self._unparsed) >= 5:
            kind, length = struct.unpack_from(">cI", self._unparsed)
            if len(self._unparsed) <= length:
                return
            words = bytes(self._unparsed[5 : min(length + 1, 4096)]).split(b"\0", 2)
            del self._unparsed[: length + 1]
            if kind == b"P":
                self._prepared[words[0]] = words[1]
            elif kind == b"B":
                yield self._prepared[words[1]]
            elif kind == b"Q":
                yield words[0]

    def close(self):
        for end in (self.client, self.server):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
