"""What gc takes and gives back on a tree that is installed again and again, and what a writer feels of it."""

import contextlib
import json
import statistics
import subprocess
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from bench.cost import node_modules
from bench.lab import PROGRAM, Lab, expect
from bench.memory import peak_mebibytes
from bench.report import Table, duration, number
from tests.support.trees import commit

_INSTALLS, _PAUSE_SECONDS = 4, 0.02
_SIZE = "select pg_database_size(current_database())"


def commits(file: Path, until: "Future[object]") -> list[float]:
    times = []
    with file.open("ab", buffering=0) as output:
        while not (times and until.done()):
            started = time.perf_counter()
            output.write(b"line\n")
            commit(file)
            times.append(time.perf_counter() - started)
            time.sleep(_PAUSE_SECONDS)
    return times


def collect(lab: Lab, top: Path, *arguments: str) -> tuple[float, float]:
    """Seconds, and the peak of its memory in MiB. ru_maxrss would be at least that of this process."""
    started, peak = time.perf_counter(), 0.0
    command = [PROGRAM, "-C", top, "gc", *arguments]
    with subprocess.Popen(command, env=lab.machine.environment, stdout=subprocess.DEVNULL) as child:
        while child.poll() is None:
            with contextlib.suppress(TypeError):  # it has just ended
                peak = peak_mebibytes(child.pid)
            time.sleep(_PAUSE_SECONDS)
    expect("the status of gc", child.returncode, 0)
    return time.perf_counter() - started, peak


def run(lab: Lab) -> Table:
    files, source = lab.sized(20_000), lab.path("modules")
    table = Table(
        "gc", ["Run", "Time", "Against the work", "Memory", "Database after", "A commit beside it", "Its worst"]
    )
    node_modules(source, files)
    lab.new_database("pgfs")
    with lab.mounted("thinning") as (top, _), ThreadPoolExecutor(1) as pool:

        def add(title: str, work: "Future[tuple[float, float]]") -> None:
            beside = commits(top / "journal", work)
            seconds, memory = work.result()
            table.add(
                title, duration(seconds), f"{number(seconds / installing)}x", f"{memory:.0f} MiB" if memory else "",
                f"{number(int(lab.sql(_SIZE)) / 1e6)} MB", duration(statistics.median(beside)), duration(max(beside)),
            )  # fmt: skip

        def install() -> tuple[float, float]:
            started = time.perf_counter()
            lab.sh(f"for i in $(seq {_INSTALLS}); do rm -rf node_modules; cp -r {source} node_modules; done", top)
            commit(top)
            return time.perf_counter() - started, 0

        first = pool.submit(install)
        installing = first.result()[0]
        add(f"the work: {_INSTALLS} installs of {files:,} files", first)
        wanted = json.loads(lab.command(top, "hash", "now", "node_modules", "--json"))["hash"]
        add("`gc`, with nothing old enough", pool.submit(collect, lab, top))
        add("`gc --keep 0s`", pool.submit(collect, lab, top, "--keep", "0s"))
        add("the same again", pool.submit(collect, lab, top, "--keep", "0s"))
        install()
        add("the same after the work once more", pool.submit(collect, lab, top, "--keep", "0s"))
        expect("the tree", json.loads(lab.command(top, "hash", "now", "node_modules", "--json"))["hash"], wanted)
        lab.command(top, "check")
    table.note = "The first row's commit is that of an idle mount."
    return table
