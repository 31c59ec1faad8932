"""Takes the snapshots of a branch's attached databases. It stays between requests, to keep its connections.

It reads a SnapshotJob and then each SnapshotRequest as a line of JSON, and answers each with a line.
"""

import sys

import msgspec

from pgfs.api.attached.snapshots import Snapshotter
from pgfs.api.connection import ServerConnection
from pgfs.api.databases import snapshot_edits
from pgfs.api.handle import WorkspaceHandle
from pgfs.daemon import logs
from pgfs.daemon.steps.database_snapshots import SnapshotJob, SnapshotRequest
from pgfs.errors import PgfsError
from pgfs.model.databases import Snapshots


def _main() -> None:
    logs.start()
    job = msgspec.json.decode(sys.stdin.buffer.readline(), type=SnapshotJob)
    with ServerConnection(None if job.server.private else job.server.dsn()) as connection:
        connection.database.key = job.server.key
        with Snapshotter(workspace := WorkspaceHandle(connection, job.branch)) as snapshotter:
            for line in sys.stdin.buffer:
                request = msgspec.json.decode(line, type=SnapshotRequest)
                snapshotter.environment, snapshotter.remembered = request.environment, request.remembered
                try:
                    workspace.find_daemon()
                    done = snapshot_edits.take_all(snapshotter)
                except PgfsError as error:
                    done = Snapshots([f"The attached databases got no snapshot. {error.cause}"])
                sys.stdout.buffer.write(msgspec.json.encode(done) + b"\n")
                sys.stdout.buffer.flush()


if __name__ == "__main__":
    _main()
