"""A mount's daemon. stdin: its settings. stdout: one reply, when it is mounted or cannot be."""

import contextlib
import gc
import os
import resource
import sys
from collections.abc import Callable

import msgspec
import trio

from pgfs import leaving
from pgfs.daemon import logs, protocol
from pgfs.daemon.launch import Settings
from pgfs.daemon.mount import Mount
from pgfs.errors import PgfsError


def serve(given: Settings, ready: Callable[[], None]) -> None:
    logs.start(given.record)
    leaving.leave_directory()
    with contextlib.suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))
    # The caches are large and hold no cycles, so scanning them often would only add pauses.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    sys.setswitchinterval(0.001)
    trio.run(Mount(given.record, given.server, given.limits).run, ready)


def _main() -> None:
    def reply(line: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(1, line)
        os.dup2(2, 1)

    given = msgspec.json.decode(sys.stdin.buffer.read(), type=Settings)
    if os.fork():  # so that no program is left with a child that it never asked for
        os._exit(0)
    try:
        serve(given, lambda: reply(protocol.encode_result(os.getpid())))
    except PgfsError as error:
        reply(protocol.encode_failure(error))


if __name__ == "__main__":
    _main()
