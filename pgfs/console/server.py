"""Runs the console's HTTP server on the loopback interface, until a signal stops it."""

import errno
import logging
import os
import signal
import socket
from collections.abc import Callable

import trio
from hypercorn.config import Config
from hypercorn.trio import serve as run_server

from pgfs import chdir
from pgfs.api.handle import WorkspaceHandle
from pgfs.console import app
from pgfs.console.access import Keys
from pgfs.console.state import ConsoleState
from pgfs.errors import PgfsError

USUAL_PORT = 7437
_HOST = "127.0.0.1"
_LONGEST_REQUEST_LINE = 1 << 18  # two of the longest paths, escaped


def serve(workspace: WorkspaceHandle, port: int | None, announce: Callable[[str], None]) -> None:
    """Without a port it takes the usual one, or else a free one. `announce` gets the URL once it can be opened."""
    workspace.require_access("read")
    listener = _listen(port)
    chosen = listener.getsockname()[1]
    keys = Keys()
    state = ConsoleState(workspace.connection, workspace.branch, keys.read_key)
    chdir.leave_directory()
    config = Config()
    config.bind, config.include_server_header = [f"fd://{listener.detach()}"], False
    config.graceful_timeout, config.h11_max_incomplete_size = 1, _LONGEST_REQUEST_LINE
    config.errorlog = logging.getLogger(__name__)

    async def run() -> None:
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:

            async def until_signal() -> None:
                await anext(signals)

            announce(f"http://{_HOST}:{chosen}/?token={keys.token}")
            await run_server(app.build(state, keys), config, shutdown_trigger=until_signal)  # type: ignore[arg-type]

    try:
        trio.run(run)
    finally:
        state.checks.finish()


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server((_HOST, USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return _listen(0)
        cause = f"Cannot listen on port {port or USUAL_PORT}: {os.strerror(error.errno or 0)}."
        raise PgfsError(cause, "--port 0 picks a free one") from None
