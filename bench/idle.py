"""The share of a core that a mount takes while nothing uses it."""

import ctypes
import time

import pgfs
from bench.lab import Lab, expect, unique
from bench.report import HEADER, Table, Target
from tests.support.harness import children


def processor_seconds(pid: int) -> float:
    """Of all its threads. /proc counts in ticks, which are too coarse."""
    clock = ctypes.c_int()
    expect(f"the clock of process {pid}", ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)), 0)
    return time.clock_gettime(clock.value)


def run(lab: Lab) -> Table:
    seconds = lab.sized(30, least=3)
    with lab.mounted(unique("idle")) as (top, daemon):
        with pgfs.open(top) as workspace:  # a rollback starts the last of a mount's processes
            (top / "file").write_text("saved")
            workspace.savepoint()
            (top / "file").write_text("a mistake")
            workspace.rollback()
        time.sleep(1)
        processes = [daemon, *children(daemon)]
        before, started = sum(map(processor_seconds, processes)), time.monotonic()
        time.sleep(seconds)
        share = (sum(map(processor_seconds, processes)) - before) / (time.monotonic() - started)
        expect("the file after the pause", (top / "file").read_text(), "saved")
    table = Table("An idle mount", ["Share of a core", *HEADER])
    table.add(f"its {len(processes)} processes, over {seconds} s", *Target(1, "%").judge(100 * share))
    return table
