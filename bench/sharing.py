"""Several machines on one branch: how soon they see each other's changes, and what taking turns costs."""

import itertools
import os
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pgfs
from bench.lab import Lab, Samples, expect, unique
from bench.report import HEADER, Table, Target, duration, number
from tests.support import crashes
from tests.support.harness import Machine
from tests.support.trees import fsync

_VISIBLE_MS = 250


def _until(is_so: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 30
    while not is_so():
        expect("whether the change arrives", time.monotonic() < deadline, True)
        time.sleep(0.001)


def _appends_per_second(tops: list[Path], seconds: float) -> float:
    name = unique("log")

    def append(top: Path) -> int:
        end = time.monotonic() + seconds
        with open(top / name, "ab", buffering=0) as log:
            written = sum(log.write(b"x" * 79 + b"\n") for _ in iter(lambda: time.monotonic() < end, False))
            os.fsync(log.fileno())
        return written

    began = time.monotonic()
    with ThreadPoolExecutor(len(tops)) as pool:
        total = sum(pool.map(append, tops))
    rate = total / 80 / (time.monotonic() - began)
    _until(lambda: all((top / name).stat().st_size == total for top in tops))
    return rate


def run(lab: Lab) -> Table:
    name, dsn, samples, seconds = unique("shared"), lab.dsn("pgfs"), Samples(), lab.sized(10, least=2)
    others = [Machine(lab.path("home"), lab.work, dsn) for _ in range(3)]
    with lab.mounted(name) as (top, _), pgfs.open(top) as workspace:
        (top / "file").write_text("first")
        workspace.savepoint()
        alone = _appends_per_second([top], seconds)
        workspace.rollback()
        second, third = (machine.mount(unique("writer"), "-w", name) for machine in others[:2])
        follower = others[2].mount(unique("follower"), "-w", name, "--read-only")
        try:
            watchers = {"a mount that may write": second.path, "a read-only mount": follower.path}
            for turn, (where, watcher) in itertools.product(range(lab.sized(50, least=2)), watchers.items()):
                file, text = watcher / "file", f"turn {turn}"
                _until(lambda: file.read_text() == "first")  # noqa: B023
                time.sleep(random.random() / 5)
                (top / "file").write_text(text)
                with samples.timing("a write, with no fsync, shows in", where):
                    _until(lambda: file.read_text() == text)  # noqa: B023
                time.sleep(random.random() / 5)
                workspace.rollback()
                with samples.timing("a rollback shows in", where):
                    _until(lambda: file.read_text() == "first")  # noqa: B023
            for _, each in itertools.product(range(lab.sized(50, least=2)), (second.path, top)):
                with samples.timing("a write waits for the lease of", "an idle mount"):
                    (each / unique("file")).touch()
                time.sleep(random.random() / 20)
            together = _appends_per_second([top, second.path, third.path], seconds)
            for _ in range(lab.rounds):
                (second / unique("file")).touch()
                fsync(second)
                crashes.kill(*crashes.freeze(second.pid))
                with samples.timing("a write waits for the lease of", "a dead machine"):
                    (top / unique("file")).touch()
                second.mount()
        finally:
            for machine, mount in zip(others, (second, third, follower), strict=True):
                machine.run("unmount", "--force", mount.path, status=None)

    table = Table("One branch on several machines", ["", "Times", "Median", "Worst", *HEADER])
    for what, places in samples.taken.items():
        for where, times in places.items():
            verdict = Target(_VISIBLE_MS, " ms").judge(1000 * max(times)) if "shows" in what else []
            table.add(
                f"{what} {where}", str(len(times)), *map(duration, (statistics.median(times), max(times))), *verdict
            )
    table.note = (
        f"Three mounts that append lines of 80 bytes to one file make {number(together)} a second together,"
        f" {number(together / alone)}x what one makes alone. Each machine is a PGFS_HOME of its own."
    )
    return table
