"""Finds the snapshot that stands for the start or the end of a step or a task.

A step's refs name the trees around its writes to files. Its writes to an attached database reach the tree only later,
with the next snapshot, so these refs go by the step's times instead.
"""

import re
from datetime import datetime
from typing import NamedTuple

from pgfs.api import handle
from pgfs.api.attached.snapshots import Attached, Snapshotter
from pgfs.api.history import History
from pgfs.history.journal import steps, tasks
from pgfs.model import databases
from pgfs.model.databases import MANIFEST, SNAPSHOT
from pgfs.model.versions import tip_of
from pgfs.store.trees import Trees

_WORK = re.compile(r"(?:([^@]+)@)?(step|task):(\w+)(\^?)")


class Moment(NamedTuple):
    branch: str
    at: datetime | None
    """None for the end of work that still runs."""
    is_end: bool


def of_ref(history: History, ref: str) -> Moment | None:
    """None unless the ref names a step or a task."""
    if not (match := _WORK.fullmatch(ref.strip())):
        return None
    history.version(ref)  # for its errors
    (where, kind, spelled, caret), connection, branch = match.groups(), history.connection, history.branch
    if kind == "step":
        (step,) = connection.call(steps.numbered(connection.database, branch.workspace_id, [int(spelled)]))
        return Moment(step.branch, step.started_at if caret else step.ended_at, not caret)
    branch = handle.find(connection, f"{branch.workspace}/{where}") if where else branch
    number = connection.call(tasks.find(connection.database, branch, spelled))
    (task,) = connection.call(tasks.numbered(connection.database, branch, [number]))
    return Moment(task.branch, task.started_at if caret else task.ended_at, not caret)


def version_of(history: History, name: str, ref: str) -> int:
    """The version whose tree has the database as it was at the ref. It may also be one that lives in the branch."""
    version = history.version(ref)
    if not (moment := of_ref(history, ref)) or name not in attached_at(history, version):
        return version
    found = snapshots_at(history, moment).get(name)
    return tip_of(found.view) if found else version


def snapshots_at(history: History, moment: Moment) -> dict[str, Attached]:
    """For a start, the latest snapshots before it. For an end, the next ones, if they may hold the work's changes."""
    version = history.version(f"{moment.branch}@{moment.at.isoformat() if moment.at else 'now'}")
    found, call = attached_at(history, version), history.connection.call
    trees = Trees(history.connection.database, history.branch.workspace_id)
    if not (moment.is_end and moment.at):
        return found
    for name, each in found.items():
        directory = call(trees.find(each.view, f"{databases.directory_of(name)}/{SNAPSHOT}"))
        following = directory and call(trees.next_replacement(moment.branch, version, directory, MANIFEST.encode()))
        later = attached_at(history, following).get(name) if following else None
        if later and later.manifest and later.manifest.since < moment.at.timestamp():
            found[name] = later
    return found


def attached_at(history: History, version: int) -> dict[str, Attached]:
    snapshotter = Snapshotter(handle.WorkspaceHandle(history.connection, history.branch))
    return snapshotter.attached(snapshotter.view(version))
