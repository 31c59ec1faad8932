"""The share of a core that a mount takes while nothing uses it."""

import ctypes
import time
from pathlib import Path

import pgfs
from bench.lab import Lab, expect, unique
from bench.report import HEADER, Table, Target
from tests.support.harness import children, command_servers


def processor_seconds(pid: int) -> float:
    """Of all its threads. /proc counts in ticks, which are too coarse."""
    clock = ctypes.c_int()
    expect(f"the clock of process {pid}", ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)), 0)
    return time.clock_gettime(clock.value)


def _own_share_of_memory(pid: int) -> int:
    """In MiB. A page that several processes use is divided among them."""
    return int(Path(f"/proc/{pid}/smaps_rollup").read_text().partition("Pss:")[2].split()[0]) >> 10


def run(lab: Lab) -> Table:
    seconds = lab.sized(30, least=3)
    with lab.mounted(unique("idle")) as (top, daemon):
        with pgfs.open(top) as workspace:  # a rollback starts the last of a mount's processes
            (top / "file").write_text("saved")
            workspace.savepoint()
            (top / "file").write_text("a mistake")
            workspace.rollback()
        lab.start_command_server(top)
        time.sleep(1)
        server = command_servers(lab.home)
        processes = [daemon, *children(daemon), *server]
        before, started = sum(map(processor_seconds, processes)), time.monotonic()
        time.sleep(seconds)
        share = (sum(map(processor_seconds, processes)) - before) / (time.monotonic() - started)
        memory = sum(map(_own_share_of_memory, server))
        expect("the file after the pause", (top / "file").read_text(), "saved")
    table = Table("An idle mount", ["Share of a core", *HEADER])
    table.add(f"its {len(processes)} processes, over {seconds} s", *Target(1, "%").judge(100 * share))
    table.note = f"They include the command server and its worker, which all mounts share and which take {memory} MiB."
    return table
