"""Cold listing and reading of one directory with a long past, against a fresh workspace with the same files."""

import functools
import os
import time
from pathlib import Path

from msgspec.structs import replace

import pgfs
from bench.lab import Lab, Samples, expect
from bench.report import HEADER, Table, slowdown
from pgfs.api.branches.forks import fork
from pgfs.api.connection import ServerConnection, chosen_dsn
from pgfs.api.handle import WorkspaceHandle, find
from pgfs.api.identity import caller
from pgfs.model.clock import as_microseconds, file_time
from pgfs.model.operations import Operation
from pgfs.store import workspaces
from pgfs.store.log import writers
from pgfs.store.log.operation_clock import OperationClock
from pgfs.store.log.spool import SpoolWriter
from pgfs.store.trees import Trees

_NAMES = [f"file{number}" for number in range(20)]
_QUICK_ROUNDS = 10
_SETTLING_SECONDS = 0.5  # a new mount's committer takes a core while it starts


def content(name: str, edition: int) -> bytes:
    return f"{name:8}{edition:7}\n".encode() * 128


def changed_by(edition: int) -> str:
    return _NAMES[edition % len(_NAMES)]


def files_after(editions: int) -> dict[str, bytes]:
    latest = dict.fromkeys(_NAMES, 0) | {changed_by(edition): edition for edition in range(1, editions + 1)}
    return {name: content(name, edition) for name, edition in latest.items()}


def create(top: Path) -> Path:
    (directory := top / "directory").mkdir()
    for name, data in files_after(0).items():
        (directory / name).write_bytes(data)
    return directory


def fresh(lab: Lab, database: str) -> None:
    with lab.mounted("aged", lab.dsn(database)) as (top, _):
        create(top)


def rollbacks(lab: Lab, count: int, database: str) -> None:
    with lab.mounted("aged", lab.dsn(database)) as (top, _), pgfs.open(top) as workspace:
        directory = create(top)
        for edition in range(1, count + 1):
            name = changed_by(edition)
            if edition % 2:  # half of the files are saved in place, and half as editors do
                (directory / name).write_bytes(content(name, edition))
            else:
                (directory / "saving").write_bytes(content(name, edition))
                (directory / "saving").rename(directory / name)
            workspace.savepoint()
            for mistake in (changed_by(edition + 1), "stray"):
                (directory / mistake).write_text("a mistake")
            workspace.rollback()
    expect_ranges(lab, database, "main", count + 1)


def temporary_names(lab: Lab, count: int, database: str) -> None:
    with lab.mounted("aged", lab.dsn(database)) as (top, _):
        directory = create(top)
        for number in range(count):
            (temporary := directory / f"temporary{number}").touch()
            temporary.unlink()
    expect(
        "removals", int(lab.sql("select count(*) from pgfs_data.entry_version where inode is null", database)), count
    )


def forks(lab: Lab, count: int, database: str, *, chained: bool) -> None:
    """Ends with a fork called `last` that changes nothing, so that it has to look past all the others."""
    fresh(lab, database)
    with ServerConnection(chosen_dsn(lab.dsn(database))) as connection:
        parent = WorkspaceHandle(connection, find(connection, "aged"))
        for edition in range(1, count + 1):
            fork(parent, f"fork-{edition}")
            child = WorkspaceHandle(connection, find(connection, f"aged/fork-{edition}"))
            overwrite(child, [changed_by(edition)] if chained else _NAMES, edition)
            parent = child if chained else parent
        fork(parent, "last")
    expect_ranges(lab, database, "last", count + 2 if chained else 2)
    writes = lab.sql("select count(*) from pgfs_data.operation where change = 'modified'", database)
    expect("files changed by forks", int(writes), count * (1 if chained else len(_NAMES)))


def overwrite(workspace: WorkspaceHandle, names: list[str], edition: int) -> None:
    """Spools what a mount would for a write in place, since a thousand mounts take too long."""
    call, database, branch = workspace.connection.call, workspace.connection.database, workspace.branch
    writer, trees = call(writers.join(database, branch, "a benchmark")), Trees(database, branch.workspace_id)
    head = call(workspaces.head(database, branch))
    version, at, clock = head.version, as_microseconds(head.at), OperationClock()
    spool, paths = SpoolWriter(writer.spool, at), {f"/directory/{name}".encode(): name for name in names}
    for path, (inode, old) in call(trees.find_all(call(trees.view(version)), list(paths))).items():
        seconds, nanoseconds = file_time()
        new = replace(old, mtime=seconds, mtime_ns=nanoseconds, ctime=seconds, ctime_ns=nanoseconds)
        write = Operation("write", caller(), inode, path, new, ((inode, new),), old_size=old.size)
        write.data = content(paths[path], edition)
        for operation in (write, Operation("close", caller(), inode, path, new, change="modified")):
            clock.stamp(at).apply(operation)
            operation.version, at = (version := version + 1), operation.at
            spool.append(operation)
    spool.close()
    call(writers.leave(database, writer))


def expect_ranges(lab: Lab, database: str, branch: str, count: int) -> None:
    query = "select count(*) from pgfs_data.branch, unnest(pgfs_data.view_of(workspace, head)) where name = :'branch'"
    expect("ranges in the view", int(lab.sql(query, database, branch=branch)), count)


def run(lab: Lab) -> Table:
    undone, forked, names = lab.sized(5000), lab.sized(1000), lab.sized(50_000)
    pasts = {  # the database, what fills it, the branch to read, and the editions that this has seen
        "fresh": ("fresh", functools.partial(fresh, lab), "main", 0),
        f"{undone:,} rollbacks": ("rollbacks", functools.partial(rollbacks, lab, undone), "main", undone),
        f"{forked:,} forks of forks": ("chain", functools.partial(forks, lab, forked, chained=True), "last", forked),
        f"{forked:,} sibling forks": ("siblings", functools.partial(forks, lab, forked, chained=False), "last", 0),
        f"{names:,} temporary names": ("names", functools.partial(temporary_names, lab, names), "main", 0),
    }
    databases = {past: lab.kept_database(prefix, fill) for past, (prefix, fill, _, _) in pasts.items()}
    samples = Samples()
    for _ in range(lab.rounds * _QUICK_ROUNDS):
        for past, (_, _, branch, editions) in pasts.items():
            with lab.mounted(f"aged/{branch}", lab.dsn(databases[past])) as (top, _):
                time.sleep(_SETTLING_SECONDS)
                with samples.timing("listing", past):
                    sizes = {entry.name: entry.stat().st_size for entry in os.scandir(top / "directory")}
                with samples.timing("reading", past):
                    found = {name: (top / "directory" / name).read_bytes() for name in sizes}
            expect(f"the files after {past}", found, files_after(editions))
    table = Table(f"A directory of {len(_NAMES)} files with a long past", ["In a new mount", "Fresh", "Aged", *HEADER])
    for past in list(pasts)[1:]:
        for work in samples.taken:
            table.add(f"{work} after {past}", *slowdown(samples.median(work, "fresh"), samples.median(work, past), 2))
    return table
