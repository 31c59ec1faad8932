"""A fork of a 50 GB tree against a fork of a 50 KB one, in time and in the database's space.

The large tree has 1,000 files of 1 MB for each GB. Each is a line of its own and then one of a few random bodies, so
it has no holes and takes little disk. Rounds alternate between the two trees, and each figure is a median.
"""

import os
import random
import stat
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack

from msgspec.structs import replace

from bench import report
from bench.lab import Lab, expect
from bench.report import HEADER, Table, Target
from bench.rig import Failure
from pgfs.api.branches import forks
from pgfs.api.connection import ServerConnection
from pgfs.api.edits import atomic_edit
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.identity import caller
from pgfs.model.operations import Attributes
from pgfs.store import workspaces
from pgfs.store.content import file_content
from pgfs.store.content.ciphers import CLEAR

_TARGET, _QUICK_ROUNDS = Target(1.5), 7
_FILES_PER_DIRECTORY, _FILES_PER_EDIT = 50, 5000
_BODIES, _LINE_BYTES = 16, 64
_FILES_READ = 200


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
            file_content.cut(CLEAR, data, _LINE_BYTES, body, chunks)
        workspace.connection.call(
            file_content.FileContent(workspace.connection.database, workspace.branch.workspace_id).store(chunks)
        )
        for first in range(0, self.files, _FILES_PER_EDIT):

            async def build(draft, first=first):
                for number in range(first, min(first + _FILES_PER_EDIT, self.files)):
                    path, body = f"/{self.path(number)}".encode(), {}
                    if number % _FILES_PER_DIRECTORY == 0:
                        await draft.put(os.path.dirname(path), directory)
                    file_content.cut(CLEAR, self._line(number), 0, body, draft.chunks)
                    body[0] += tails[number % _BODIES][0]  # a file fits in one block
                    await draft.put(path, file, body)

            atomic_edit.apply(workspace, "import", build)

    def _line(self, number):
        return b"%0*d\n" % (_LINE_BYTES - 1, number)


def stored_bytes(lab: Lab) -> int:
    """Of all rows in all tables. Their files grow a page at a time, which is too coarse for one fork."""
    script = """select format('select coalesce(sum(pg_column_size(t.*)), 0) from pgfs_data.%I t', tablename)
        from pg_tables where schemaname = 'pgfs_data' \\gexec"""
    return sum(map(int, lab.sql(script).split()))


def logged_bytes(connection: ServerConnection) -> int:
    return int(connection.call(connection.database.value("select pg_current_wal_insert_lsn() - '0/0'")))


def measure(lab: Lab, opened: dict[Tree, WorkspaceHandle]) -> dict[str, list[float]]:
    figures = defaultdict(lambda: defaultdict(list))
    for turn in range(lab.rounds * _QUICK_ROUNDS):
        for tree, workspace in opened.items():
            logged, started = logged_bytes(workspace.connection), time.perf_counter()
            forks.fork(workspace, f"timed-{turn}")
            figures["fork, ms"][tree].append(1000 * (time.perf_counter() - started))
            figures["write-ahead log of a fork, bytes"][tree].append(logged_bytes(workspace.connection) - logged)
    for tree, workspace in opened.items():  # apart, since counting reads every table
        stored = stored_bytes(lab)
        forks.fork(workspace, "weighed")
        figures["rows of a fork, bytes"][tree].append(stored_bytes(lab) - stored)
    for turn in range(lab.rounds):
        for tree, workspace in opened.items():
            started = time.perf_counter()
            forks.fork(workspace, f"mounted-{turn}")
            with lab.mounted(f"{tree.name}/mounted-{turn}") as (top, _):
                next((top / "0").iterdir()).stat()
                figures["fork, mount and list a directory, ms"][tree].append(1000 * (time.perf_counter() - started))
    return {name: [statistics.median(each[tree]) for tree in opened] for name, each in figures.items()}


def verify(lab: Lab, tree: Tree) -> None:
    """A fork must hold the whole tree, and a write to it must stay there."""
    with lab.mounted(f"{tree.name}/weighed") as (top, _):
        found = [file.stat() for directory in os.scandir(top) for file in os.scandir(directory)]
        sizes, taken = sum(info.st_size for info in found), sum(512 * info.st_blocks for info in found)
        if sizes != tree.files * tree.file_bytes or taken < sizes:
            raise Failure(f"a fork of {tree.name} has {sizes:,} bytes, in {taken:,} bytes of blocks")
        for file in random.sample(range(tree.files), min(_FILES_READ, tree.files)):
            expect(f"{tree.path(file)} in a fork", (top / tree.path(file)).read_bytes(), tree.content(file))
        (top / tree.path(0)).write_text("changed")
    with lab.mounted(tree.name) as (top, _):
        expect("the origin after a write to its fork", (top / tree.path(0)).read_bytes(), tree.content(0))


def run(lab: Lab) -> Table:
    trees = [Tree("small", 50, 1000), Tree("large", lab.sized(50_000), 10**6)]
    lab.new_database("pgfs")
    with ExitStack() as stack:
        opened, connection = {}, stack.enter_context(ServerConnection(None))
        for tree in trees:
            connection.call(workspaces.create(connection.database, tree.name, caller()))
            opened[tree] = stack.enter_context(WorkspaceHandle.open("/", tree.name))
            tree.store(opened[tree])
        medians = measure(lab, opened)
    for tree in trees:
        verify(lab, tree)
    table = Table("Forks", ["Cost", "50 KB", f"{trees[1].files / 1000:g} GB", *HEADER])
    for name, (small, large) in medians.items():
        table.add(name, report.number(small), report.number(large), *_TARGET.judge(large / small))
    return table
