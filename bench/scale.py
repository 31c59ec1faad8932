"""What must not slow down with size, through the Python API, in a large workspace and in a small one."""

import pgfs
from bench import generated
from bench.generated import EDITIONS, WORKSPACE
from bench.lab import Lab, Samples, expect, unique
from bench.report import HEADER, Table, slowdown
from pgfs.api.connection import ServerConnection, chosen_dsn

_SMALL, _QUICK_ROUNDS, _CALLS = 1000, 2, 3
_EDITED, _STUDIED = "0/3/30", "0/7/70"
_MIDDLE = """
    select to_char(at at time zone 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"') from pgfs_data.operation
    where path = '/' || :'path' and kind = 'close' order by version offset 1 limit 1
"""


def mounts(lab: Lab, samples: Samples, database: str) -> None:
    middle = lab.sql(_MIDDLE, database, path=_STUDIED)
    for work, at, edition in [("mount", None, 2), ("`mount --at` a time", middle, 1)]:
        path = lab.path("mount")
        with samples.timing(work, database):
            pgfs.mount(path, WORKSPACE, at=at, dsn=lab.dsn(database))
            found = (path / _STUDIED).read_text()
        expect(f"a file after {work}", found, EDITIONS[edition])
        pgfs.unmount(path)


def changes(lab: Lab, samples: Samples, database: str) -> None:
    with lab.mounted(WORKSPACE, lab.dsn(database)) as (top, _), pgfs.open(top) as workspace:
        for _ in range(_CALLS):
            (top / _EDITED).write_text(saved := unique("saved"))
            with samples.timing("savepoint", database):
                workspace.savepoint()
            with samples.timing("fork", database):
                workspace.fork(fork := unique("fork"))
            (top / _EDITED).write_text("a mistake")
            with samples.timing("rollback of one edit", database):
                workspace.rollback()
            expect("the file after a rollback", (top / _EDITED).read_text(), saved)
            expect("the file in a fork", workspace.read(fork, _EDITED), saved.encode())


def histories(lab: Lab, samples: Samples, database: str) -> None:
    dsn = lab.dsn(database)
    with ServerConnection(chosen_dsn(dsn)) as connection, pgfs.open("/", name=WORKSPACE, dsn=dsn) as workspace:
        for _ in range(_CALLS):
            query = connection.database.fetch("select * from pgfs.history($1, $2)", WORKSPACE, f"/{_STUDIED}")
            with samples.timing("`pgfs.history()` of one file", database):
                versions = connection.call(query)
            with samples.timing("log of one file", database):
                entries = list(workspace.log(_STUDIED))
            expect("versions in the history", len(versions), len(EDITIONS))
            expect("operations in the log", len(entries), 10)


def run(lab: Lab) -> Table:
    files, samples = generated.large_count(lab), Samples()
    databases = [generated.database(lab, "small", _SMALL), generated.database(lab, "large", files)]
    for _ in range(lab.rounds * _QUICK_ROUNDS):
        for measure in (changes, mounts, histories):
            for database in databases:
                measure(lab, samples, database)
    table = Table("Size", ["Work", f"{_SMALL:,} files", f"{files:,} files", *HEADER])
    for work in samples.taken:
        table.add(work, *slowdown(*(samples.median(work, database) for database in databases), 2))
    table.note = "Each file has ten operations. Calls go through the Python API, and a mount includes reading one file."
    return table
