"""What recording a step's reads costs in time, in the database and in the daemon's memory."""

import contextlib
import re
import shutil
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pgfs
from bench.everyday import Materials, Round
from bench.lab import PROGRAM, Lab, Samples, expect, unique
from bench.report import HEADER, Table, Target, duration, number

_PLACES = _ALONE, _IN_STEP = "alone", "in a step"
_BYTES = Target(100, " B")
_SIZE = "select pg_total_relation_size('pgfs_data.step_read')"
_FIRST_READ, _PER_PROCESS = "read every file, in a new step", "start a process for each file"
_READ_ALL = "tar -c --exclude large . | wc -c"


@contextlib.contextmanager
def in_step(lab: Lab, top: Path) -> Iterator[None]:
    """The lab's commands belong to one `pgfs run`."""
    command = [PROGRAM, "run", "--", "sh", "-c", "echo $PGFS_STEP; cat"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=top, env=lab.machine.environment, text=True, **pipes) as run:  # type: ignore[call-overload]
        lab.machine.environment["PGFS_STEP"] = run.stdout.readline().strip()
        try:
            yield
        finally:
            del lab.machine.environment["PGFS_STEP"]


def time_everyday_work(lab: Lab, table: Table) -> None:
    materials, samples = Materials(lab), Samples()
    materials.extras = []
    with lab.mounted(unique("alone")) as (alone, _), lab.mounted(unique("step")) as (stepped, _):
        for turn in range(lab.rounds):
            materials.renew_large_file()
            for place, top in [(_ALONE, alone), (_IN_STEP, stepped)][:: -1 if turn % 2 else 1]:
                (directory := top / unique("round")).mkdir()
                with in_step(lab, top) if place == _IN_STEP else contextlib.nullcontext():
                    work = Round(lab, materials, samples, place, directory)
                    work.run()
                    work.reading(_PER_PROCESS, f"find venv -name '*.py' | sed -n 1,{lab.sized(300)}p | xargs -n1 cat")
                lab.sh(f"tar -xf {materials.path}/library.tar; {_READ_ALL}", directory)
                lab.settle(top)
                with in_step(lab, top) if place == _IN_STEP else contextlib.nullcontext():
                    work.reading(_FIRST_READ, _READ_ALL)
                shutil.rmtree(directory)
                lab.settle(top)
        with pgfs.open(stepped) as workspace:
            expect("the step's reads are recorded", len(list(workspace.reads(1))) > materials.files, True)
    medians = {work: [samples.median(work, place) for place in _PLACES] for work in samples.taken}
    mean = statistics.geometric_mean(
        after / before for work, (before, after) in medians.items() if work not in (_FIRST_READ, _PER_PROCESS)
    )
    table.add("everyday work, geometric mean", "", "", *Target(1.05).judge(mean))
    for work in ("git status", "read every file", _FIRST_READ, _PER_PROCESS):
        table.add(work, *map(duration, medians[work]), f"{number(medians[work][1] / medians[work][0])}x")


def measure_size(lab: Lab, table: Table) -> None:
    def peak_mib(pid: int) -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024

    materials = Materials(lab)
    with lab.mounted(unique("size")) as (top, pid), pgfs.open(top) as workspace:
        lab.sh(f"mkdir 0; tar -xf {materials.path}/library.tar -C 0; {_READ_ALL}", top)
        files = sorted(path for path in (top / "0").rglob("*") if path.is_file() and not path.is_symlink())
        for each in (1, 10):
            lab.sql("truncate pgfs_data.step_read")
            empty = int(lab.sql(_SIZE))
            steps = lab.sized(3000 // each, 2)
            for turn in range(steps):
                with workspace.step("read"):
                    for index in range(turn * each, (turn + 1) * each):
                        files[index % len(files)].open("rb").close()
            size = int(lab.sql(_SIZE)) - empty
            table.add(f"bytes a file, {steps:,} steps that read {each}", "", "", *_BYTES.judge(size / steps / each))

        lab.sql("truncate pgfs_data.step_read")
        before, names = peak_mib(pid), lab.sized(1_000_000) // len(files) + 1
        with in_step(lab, top):  # a renamed directory gives each file a new path
            lab.sh(f"for n in $(seq {names}); do mv $((n - 1)) $n; {_READ_ALL}; done", top)
        total = sum(1 for _ in workspace.reads(workspace.steps(limit=1)[0].step))
        expect("each path is recorded", total >= names * materials.files * 0.9, True)
        table.add(f"bytes a file, one step that reads {total:,}", "", "", *_BYTES.judge(int(lab.sql(_SIZE)) / total))
        table.add("the daemon's peak memory, before and after that", f"{before:.0f} MiB", f"{peak_mib(pid):.0f} MiB")


def run(lab: Lab) -> Table:
    table = Table("Recording reads", ["Work", "Alone", "In a step", *HEADER])
    time_everyday_work(lab, table)
    measure_size(lab, table)
    return table
