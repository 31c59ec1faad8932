"""Tells, after work was taken back, which attached databases did not go back with it."""

import shlex

from pgfs.api.attached import moments
from pgfs.api.attached.snapshots import Attached, Snapshotter
from pgfs.api.handle import WorkspaceHandle
from pgfs.errors import PgfsError
from pgfs.model.versions import spell, tip_of


def warnings(workspace: WorkspaceHandle, before: str, target: str, is_whole: bool) -> list[str]:
    """`before` is the version before the change, and `target` the ref whose snapshots the user would expect.

    `is_whole` says that the tree has become the target's, with its attachments.
    """
    pgfs = "pgfs" if workspace.location else shlex.join(["pgfs", "-w", str(workspace.branch)])
    found = []
    try:
        with Snapshotter(workspace) as snapshotter:
            moment = moments.of_ref(history := workspace.history(), target)
            wanted = (
                moments.snapshots_at(history, moment)
                if moment
                else moments.attached_at(history, history.version(target))
            )
            for name, now in snapshotter.attached(snapshotter.view(int(before))).items():
                if (then := wanted.get(name)) and then.attachment.address == now.attachment.address:
                    found += [] if now.is_replaced else _compared(snapshotter, now, then, pgfs)
                elif is_whole:
                    found.append(
                        f"Database {name} was attached later than this tree, so pgfs has stopped protecting it."
                        f" To go on: {pgfs} db attach {name} --url-from {now.variable}"
                    )
    except PgfsError as error:  # the change itself is done
        found.append(f"The attached databases were left alone, and could not be compared. {error.cause}")
    return found


def _compared(snapshotter: Snapshotter, now: Attached, then: Attached, pgfs: str) -> list[str]:
    assert then.manifest
    way = f"To take it back too: {pgfs} db restore {now.name} {spell(tip_of(then.view))}"
    try:
        if snapshotter.digest_now(now, snapshotter.url_of(now)) == then.manifest.digest:
            return []
    except PgfsError as error:
        return [f"Database {now.name} was left alone, and may differ from what it held then. {error.cause} {way}"]
    return [f"Database {now.name} was left alone, and now differs from what it held then. {way}"]
