"""A mount's scheduled gc. It reads a GcJob as JSON from stdin, and writes to the mount's log."""

import logging
import os
import sys

import msgspec

from pgfs.api.admin import garbage_collection
from pgfs.api.connection import ServerConnection
from pgfs.daemon import logs
from pgfs.daemon.space.gc_schedule import GcJob
from pgfs.errors import PgfsError

log = logging.getLogger("pgfs.gc")


def _main() -> None:
    logs.start()
    os.nice(10)
    job = msgspec.json.decode(sys.stdin.buffer.read(), type=GcJob)
    try:
        with ServerConnection(None if job.server.private else job.server.dsn()) as connection:
            connection.database.key = job.server.key
            done = garbage_collection.on_schedule(connection, job.branch)
    except PgfsError as error:
        log.warning("gc stopped: %s", error.cause)
    else:
        log.info("gc thinned %d versions, and removed %d rows and %d bytes", done.versions, done.rows, done.bytes)
        for note in done.notes:
            log.info("gc: %s", note)


if __name__ == "__main__":
    _main()
