"""How searching a file's history depends on the length of that history, and on the rest of the workspace's."""

import pgfs
from bench.lab import Lab, Samples, expect, unique
from bench.report import HEADER, Table, slowdown

_LINE_BYTES, _EDITS = 100, 100


def appended(lab: Lab, count: int) -> str:
    """A new workspace with a file that was opened, extended by a line and closed, so many times."""
    with lab.mounted(name := unique("search")) as (top, _):
        for number in range(count):
            with (top / "server.log").open("ab") as file:
                file.write((b"request %d" % number).ljust(_LINE_BYTES - 1, b".") + b"\n")
    return name


def beside(lab: Lab, others: int) -> str:
    """A new workspace with a file that was saved 100 times, and with so many saves of other files after each."""
    with lab.mounted(name := unique("search")) as (top, _):
        for number in range(_EDITS):
            (top / "wanted").write_text(f"request {number}\n")
            for other in range(others):
                (top / f"other-{other}").write_text(f"request {number}\n")
    return name


def run(lab: Lab) -> Table:
    table, samples = Table("Searching history", ["Search", "Fewer", "More", *HEADER]), Samples()
    few, rows = lab.sized(1000), lab.sized(250)
    logs = {count: appended(lab, count) for count in (few, 10 * few, rows, 4 * rows)}
    trees = {others: beside(lab, others) for others in (1, lab.sized(100, 2))}
    for _ in range(lab.rounds):
        for count in (few, 10 * few):
            with pgfs.open(name=logs[count]) as workspace, samples.timing("grep", str(count)):
                expect("matching lines", len(list(workspace.grep("request"))), count)
        for count in (rows, 4 * rows):
            query = f"select count(*) from pgfs.file_history where workspace = '{logs[count]}' and text like '%.\n'"
            with samples.timing("text", str(count)):
                expect("matching versions", int(lab.sql(query)), count)
        for others, name in trees.items():
            with pgfs.open(name=name) as workspace, samples.timing("path", str(others)):
                expect("matching lines", len(list(workspace.grep("request", "/wanted"))), _EDITS)
    for what, title, sizes, most in (
        ("grep", "`grep` for every line of a file, after {:,} and {:,} appends", (few, 10 * few), 10),
        ("text", "a filter on `text`, after {:,} and {:,} appends (16 times the bytes)", (rows, 4 * rows), 16),
        ("path", "`grep` in one file, beside {:,} and {:,} other saves for each of its own", tuple(trees), 2),
    ):
        fewer, more = (samples.median(what, str(size)) for size in sizes)
        table.add(title.format(*sizes), *slowdown(fewer, more, most))
    return table
