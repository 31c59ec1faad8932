"""Serves /metrics and /health over HTTP."""

import contextlib
import socket
import socketserver
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

import msgspec

from pgfs.api.monitoring import mount_health
from pgfs.errors import PgfsError, UsageError
from pgfs.metrics import prometheus

_Answer = tuple[HTTPStatus, str, bytes]

_CLIENT_SECONDS = 10


class Exporter(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, address: str, workspace: str | None, seconds: float, most_lag: float) -> None:
        """Listens on [HOST:]PORT."""
        self.workspace, self.seconds, self.most_lag = workspace, seconds, most_lag
        host, port = _parse(address)
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except (OSError, TypeError) as error:  # TypeError: the host is not a valid DNS name
            reason = getattr(error, "strerror", None) or error
            raise PgfsError(f"Cannot listen on {address}: {reason}.", "choose another address or port") from None

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _metrics(server: Exporter) -> _Answer:
    return HTTPStatus.OK, prometheus.CONTENT_TYPE, prometheus.exposition(server.workspace, server.seconds)


def _health(server: Exporter) -> _Answer:
    health = mount_health.health(None, server.workspace, server.seconds, server.most_lag)
    status = HTTPStatus.OK if health.ok else HTTPStatus.SERVICE_UNAVAILABLE
    return status, "application/json", msgspec.json.encode(health) + b"\n"


def _not_found(_: Exporter) -> _Answer:
    return HTTPStatus.NOT_FOUND, "text/plain", f"There are {' and '.join(ROUTES)}.\n".encode()


ROUTES = {"/metrics": _metrics, "/health": _health}


class _Handler(BaseHTTPRequestHandler):
    server: Exporter
    timeout = _CLIENT_SECONDS

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        status, kind, body = ROUTES.get(self.path.partition("?")[0], _not_found)(self.server)
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: object) -> None:
        pass


def _parse(address: str) -> tuple[str, int]:
    host, colon, port = address.rpartition(":")
    if not (
        port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 1 << 16 and (host.strip("[]") or not colon)
    ):
        raise UsageError(f'"{address}" is not [HOST:]PORT.', "give 9477 for this machine alone, or 0.0.0.0:9477")
    return host.strip("[]") or "127.0.0.1", int(port)
