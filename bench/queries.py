"""What it costs to ask a long log for a few operations in SQL."""

import pgfs
from bench.lab import Lab, Samples, expect, unique
from bench.report import Table, duration
from pgfs.api.connection import ServerConnection, chosen_dsn

_WRITES = 4
_OPERATIONS = "select * from pgfs.operations where workspace = $1 and "
_QUERIES = {
    "`pgfs.operations_between`": "select * from pgfs.operations_between($1, 'almost')",
    "a filter on `path`": _OPERATIONS + "path = '/last'",
    "a join on `path`": "select * from pgfs.operations join (values ('/last'), ('/none')) wanted(path) using (path)"
    " where workspace = $1",
    "a filter on `at`": _OPERATIONS + "at > (select created_at from pgfs.savepoints where workspace = $1"
    " and name = 'almost')",
    "`version > (select pgfs.version(…))`": _OPERATIONS + "version > (select pgfs.version($1, 'almost'))",
    "`version > pgfs.version(…)`": _OPERATIONS + "version > pgfs.version($1, 'almost')",
}


def run(lab: Lab) -> Table:
    saves, samples = lab.sized(50_000), Samples()
    lab.new_database("pgfs")
    with lab.mounted(name := unique("queries")) as (top, _), pgfs.open(top) as workspace:
        for number in range(saves):
            with (top / str(number % 1000)).open("ab", buffering=0) as file:
                for _ in range(_WRITES):
                    file.write(b"line\n")
        workspace.savepoint("almost")
        (top / "last").write_text("text")
    lab.sql("analyze")
    with ServerConnection(chosen_dsn(lab.dsn("pgfs"))) as connection:
        for _ in range(lab.rounds):
            for title, query in _QUERIES.items():
                with samples.timing(title, "log"):
                    found = connection.call(connection.database.fetch(query, name))
                expect(title, sorted(row["kind"] for row in found), ["close", "create", "write"])
    table = Table("Querying the log", [f"The last 3 of {saves * (_WRITES + 1):,} operations, by", "Time", "Ratio"])
    least = samples.median(next(iter(_QUERIES)), "log")
    for title in _QUERIES:
        table.add(title, duration(taken := samples.median(title, "log")), f"{taken / least:.2f}x")
    return table
