"""Work with a distant database, against the same through the same proxy with no delay."""

import shlex
from pathlib import Path

from bench import inputs
from bench.delay import delaying_proxy
from bench.lab import Lab, Samples, expect, unique
from bench.report import HEADER, Table, duration, slowdown
from pgfs.api.connection import ServerConnection, chosen_dsn

_DELAY_SECONDS = 0.010
_TRIP, _UNTAR, _STATUS = "one query", "untar", "`git status` in a new mount"


def one_round(lab: Lab, samples: Samples, place: str, dsn: str, archive: Path, files: int) -> None:
    with ServerConnection(chosen_dsn(dsn)) as connection:
        for _ in range(9):
            query = connection.database.value("select 1")
            with samples.timing(_TRIP, place):
                connection.call(query)
    name = unique("latency")
    with lab.mounted(name, dsn) as (top, _):
        with samples.timing(_UNTAR, place):
            lab.sh(f"tar -xf {shlex.quote(str(archive))}", top)
            lab.make_durable(top)
        expect("files unpacked", lab.count_files(top), files)
        lab.sh("git init -q; git add .; git -c gc.auto=0 commit -qm all; touch json/untracked", top)
    with lab.mounted(name, dsn) as (top, _), samples.timing(_STATUS, place):
        status = lab.sh("git status --short", top)
    expect("git status", status, "?? json/untracked")


def run(lab: Lab) -> Table:
    archive, samples = lab.path("library"), Samples()
    files = inputs.pack_library(archive, lab.scale)
    with delaying_proxy(lab.home, 0) as near, delaying_proxy(lab.home, _DELAY_SECONDS) as far:
        for _ in range(lab.rounds):
            for place, dsn in {"near": near, "far": far}.items():
                one_round(lab, samples, place, dsn, archive, files)
    expect("every query was delayed", min(samples.taken[_TRIP]["far"]) >= _DELAY_SECONDS, True)
    table = Table("A distant database", ["Work", "No delay", f"{duration(_DELAY_SECONDS)} a round trip", *HEADER])
    table.add(_TRIP, *(duration(samples.median(_TRIP, place)) for place in ("near", "far")))
    for work, most in {_UNTAR: 1.5, _STATUS: 3}.items():
        table.add(work, *slowdown(samples.median(work, "near"), samples.median(work, "far"), most))
    table.note = f"The tree has {files:,} files."
    return table
