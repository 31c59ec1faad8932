"""A fork of a 50 GB tree against a fork of a 50 KB one, in time and in the database's space.

    python -m bench.forks [--gigabytes 50] [--rounds 21]

The large tree has 1,000 files of 1 MB for each GB. Each is a line of its own and then one of a few random bodies, so
it has no holes and takes little disk. Rounds alternate between the two trees, and each figure is a median.
"""

import argparse
import os
import random
import stat
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager

from msgspec.structs import replace

from bench.rig import Failure, Rig
from pgfs.api import editing, mounting
from pgfs.api.workspace import Workspace, caller
from pgfs.model.operations import Attributes
from pgfs.store import bodies, workspaces

MOST_RATIO = 1.5
_FILES_PER_DIRECTORY, _FILES_PER_EDIT = 50, 5000
_BODIES, _LINE_BYTES = 16, 64
_MOUNTS, _FILES_READ = 5, 200


class Tree:
    def __init__(self, name, files, file_bytes):
        self.name, self.files, self.file_bytes = name, files, file_bytes
        self._tails = [random.randbytes(file_bytes - _LINE_BYTES) for _ in range(_BODIES)]

    def path(self, number):
        return f"{number // _FILES_PER_DIRECTORY}/{number}"

    def content(self, number):
        return self._line(number) + self._tails[number % _BODIES]

    def store(self, workspace):
        owner = os.getuid(), os.getgid()
        directory = Attributes.new(stat.S_IFDIR | 0o755, *owner)
        file = replace(Attributes.new(stat.S_IFREG | 0o644, *owner), size=self.file_bytes)
        tails, chunks = [{} for _ in self._tails], {}
        for data, body in zip(self._tails, tails, strict=True):
            bodies.cut(data, _LINE_BYTES, body, chunks)
        workspace.connection.call(
            bodies.Bodies(workspace.connection.database, workspace.branch.workspace_id).store(chunks)
        )
        for first in range(0, self.files, _FILES_PER_EDIT):

            async def build(draft, first=first):
                for number in range(first, min(first + _FILES_PER_EDIT, self.files)):
                    path, body = f"/{self.path(number)}".encode(), {}
                    if number % _FILES_PER_DIRECTORY == 0:
                        await draft.put(os.path.dirname(path), directory)
                    bodies.cut(self._line(number), 0, body, draft.chunks)
                    body[0] += tails[number % _BODIES][0]  # a file fits in one block
                    await draft.put(path, file, body)

            editing.apply(workspace, "import", build)

    def _line(self, number):
        return b"%0*d\n" % (_LINE_BYTES - 1, number)


@contextmanager
def mounted(rig, branch):
    rig.daemon = mounting.mount(rig.path, branch, start="/").pid
    with rig.watched():
        yield rig.path
    rig.unmount()


def stored_bytes(rig):
    """Of all rows in all tables. Their files grow a page at a time, which is too coarse for one fork."""
    tables = rig.fetch("select tablename from pg_tables where schemaname = 'pgfs_data'")
    return sum(rig.fetch(f"select sum(pg_column_size(t.*)) from pgfs_data.{name} t")[0][0] or 0 for (name,) in tables)


def logged_bytes(rig):
    return int(rig.fetch("select pg_current_wal_insert_lsn() - '0/0'")[0][0])


def measure(rig, opened, rounds):
    """Takes each tree with its open workspace."""
    figures = defaultdict(lambda: defaultdict(list))
    for number in range(rounds):
        for tree, workspace in opened.items():
            logged, started = logged_bytes(rig), time.perf_counter()
            workspace.fork(f"timed-{number}")
            figures["fork, ms"][tree].append(1000 * (time.perf_counter() - started))
            figures["write-ahead log of a fork, bytes"][tree].append(logged_bytes(rig) - logged)
    for tree, workspace in opened.items():  # apart, since counting reads every table
        stored = stored_bytes(rig)
        workspace.fork("weighed")
        figures["rows of a fork, bytes"][tree].append(stored_bytes(rig) - stored)
    for number in range(_MOUNTS):
        for tree, workspace in opened.items():
            started = time.perf_counter()
            workspace.fork(f"mounted-{number}")
            with mounted(rig, f"{tree.name}/mounted-{number}") as top:
                next((top / "0").iterdir()).stat()
                figures["fork, mount and list a directory, ms"][tree].append(1000 * (time.perf_counter() - started))
    return {name: [statistics.median(each[tree]) for tree in opened] for name, each in figures.items()}


def verify(rig, tree):
    """A fork must hold the whole tree, and a write to it must stay there."""
    with mounted(rig, f"{tree.name}/weighed") as top:
        found = [file.stat() for directory in os.scandir(top) for file in os.scandir(directory)]
        sizes, taken = sum(info.st_size for info in found), sum(512 * info.st_blocks for info in found)
        if sizes != tree.files * tree.file_bytes or taken < sizes:
            raise Failure(f"a fork of {tree.name} has {sizes:,} bytes, in {taken:,} bytes of blocks")
        for number in random.sample(range(tree.files), min(_FILES_READ, tree.files)):
            if (top / tree.path(number)).read_bytes() != tree.content(number):
                raise Failure(f"{tree.path(number)} is wrong in a fork of {tree.name}")
        (top / tree.path(0)).write_text("changed")
    with mounted(rig, tree.name) as top:
        if (top / tree.path(0)).read_bytes() != tree.content(0):
            raise Failure(f"a write to a fork reached {tree.name}")


def compare(rig, trees, rounds):
    with ExitStack() as stack:
        opened, started = {}, time.monotonic()
        for tree in trees:
            rig.direct.call(workspaces.create(rig.direct.database, tree.name, caller()))
            opened[tree] = stack.enter_context(Workspace.open("/", tree.name))
            tree.store(opened[tree])
        size = rig.fetch("select pg_size_pretty(pg_database_size(current_database()))")[0][0]
        print(f"Stored both trees in {time.monotonic() - started:.0f} s; the database takes {size}.", flush=True)
        medians = measure(rig, opened, rounds)
    for tree in trees:
        verify(rig, tree)
        print(f"A fork of the {tree.name} tree holds {tree.files * tree.file_bytes:,} bytes in {tree.files:,} files.")
    return medians


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    if min(arguments.gigabytes, arguments.rounds) < 1:
        parser.error("--gigabytes and --rounds are at least 1")
    trees, rig = [Tree("small", 50, 1000), Tree("large", 1000 * arguments.gigabytes, 10**6)], Rig()
    try:
        medians = compare(rig, trees, arguments.rounds)
    finally:
        rig.close(keep=False)
    print(f"\n| | 50 KB | {arguments.gigabytes} GB | Ratio |\n|---|--:|--:|--:|")
    for name, (small, large) in medians.items():
        print(f"| {name} | {round(small, 1):,g} | {round(large, 1):,g} | {large / small:.2f} |")
    if dearer := [name for name, (small, large) in medians.items() if large > MOST_RATIO * small]:
        raise Failure(f"the large tree costs over {MOST_RATIO} times as much in: {'; '.join(dearer)}")


if __name__ == "__main__":
    main()
