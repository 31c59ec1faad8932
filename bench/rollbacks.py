"""Rolls back under busy readers and writers. After each rollback, the kernel must show the database's tree."""

import errno
import os
import stat
import time
from collections import Counter
from itertools import zip_longest

from bench.busy_worker import NAMES, Error
from bench.rig import Failure, main
from bench.stored import stored_tree
from bench.workers import Workers
from pgfs.api.branches import rollbacks
from pgfs.api.handle import WorkspaceHandle
from pgfs.model.clock import NANOSECONDS
from tests.support.trees import commit

_ROLES = ["reader"] * 3 + ["writer"] * 3
_RECENT_VERSIONS = 30
_REMOVALS_OF_DIRECTORY = """
    select true from pgfs_data.operation
    where pgfs_data.kind_of(mode) = 'directory' and (kind = 'rmdir' and inode = $1 or replaced = $1)
"""


def campaign(rig, count, random):
    rig.mount("busy")
    totals, versions = Counter(), [rig.head()]
    arguments = [(rig.path, role, random.random()) for role in _ROLES]
    with Workers("bench.busy_worker", arguments) as workers, WorkspaceHandle.open(rig.path) as workspace:
        while totals["rollbacks"] < count:
            with rig.watched():
                workers.go()
                time.sleep(random.uniform(0, 0.04))
                started = time.monotonic()
                report = rollbacks.rollback(workspace, f"v{random.choice(versions[-_RECENT_VERSIONS:])}")
                ended = time.monotonic()
                time.sleep(random.choice([0, 0, 0, 0.02]))  # not always: the workers may overwrite what is stale
                reports = workers.halt()
                commit(rig.path)
                tree = stored_tree(rig)
                problems = list(_differences(rig.path, tree))
            errors = [Error(*error) for _, errors in reports for error in errors]
            excuses = [_excuse(rig, error, started, ended) for error in errors]
            problems += [error.text for error, excuse in zip(errors, excuses, strict=True) if not excuse]
            if problems:
                raise Failure(f"after rollback {totals['rollbacks'] + 1}, to {report.target}:\n" + "\n".join(problems))
            totals.update(excuses)
            totals["calls"] += sum(calls for calls, _ in reports)
            totals["paths compared"] += len(tree)
            if report.version:
                versions.append(int(report.before))
                totals.update({"rollbacks": 1, "operations undone": report.operations_undone})
                yield totals
        if problems := workspace.history().check().problems:
            raise Failure(f"pgfs check: {problems}")


def _excuse(rig, error, started, ended):
    """Names the two errors that the kernel leaves no way to prevent."""
    # It gives up on a path if it meets a directory that moved, twice, during somebody's rename.
    if error.number == errno.ESTALE and error.started < ended and error.ended > started:
        return "ESTALE during a rollback"
    # It never revives a directory that it removed, so the one that comes back is another to it.
    if error.number == errno.EIO and rig.fetch(_REMOVALS_OF_DIRECTORY, error.held_inode):
        return "EIO on a handle of a removed directory"
    return None


def _differences(root, tree):
    """Listing a directory refreshes its names and attributes, so that comes last."""
    directories = [path for path, (_, attributes, _) in tree.items() if stat.S_ISDIR(attributes.mode)]
    numbers = {}
    for path in ["/", *(os.path.join(directory, name) for directory in directories for name in NAMES)]:
        stored = _stored_attributes(*tree[path][:2]) if path in tree else None
        shown = _shown_attributes(f"{root}{path}")
        # A file that was restored under a mapping shows another number, but the same one by all its names.
        if shown and stored and stat.S_ISREG(stored["mode"]) and shown["inode"] not in numbers.values():
            numbers.setdefault(stored["inode"], shown["inode"])
        if stored and stored["inode"] in numbers:
            stored["inode"] = numbers[stored["inode"]]
        if shown != stored:
            yield f"{path} shows {shown}, but is {stored}"
        elif stored and (content := _shown_content(f"{root}{path}", stored["mode"])) != tree[path][2]:
            wrong = [n for n, (a, b) in enumerate(zip_longest(content, tree[path][2])) if a != b]
            yield f"{path} shows stale bytes from {wrong[0]} to {wrong[-1]}, and is {stored}"
    for directory in filter(lambda path: os.path.isdir(f"{root}{path}"), directories):
        stored = [name for name in NAMES if os.path.join(directory, name) in tree]
        if (shown := sorted(os.listdir(f"{root}{directory}"))) != stored:
            yield f"{directory} lists {shown}, but holds {stored}"


def _stored_attributes(inode, a):
    return {
        "inode": inode, "mode": a.mode, "links": a.nlink, "size": a.size,
        "mtime": a.mtime * NANOSECONDS + a.mtime_ns, "ctime": a.ctime * NANOSECONDS + a.ctime_ns,
    }  # fmt: skip


def _shown_attributes(path):
    try:
        s = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return {
        "inode": s.st_ino, "mode": s.st_mode, "links": s.st_nlink, "size": s.st_size,
        "mtime": s.st_mtime_ns, "ctime": s.st_ctime_ns,
    }  # fmt: skip


def _shown_content(path, mode):
    if stat.S_ISREG(mode):
        with open(path, "rb") as file:
            return file.read()
    return os.fsencode(os.readlink(path)) if stat.S_ISLNK(mode) else b""


if __name__ == "__main__":
    main(campaign, __doc__, 2000)
