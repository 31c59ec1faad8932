"""An agent's everyday work in a mount with default settings, as multiples of its time on the disk beneath.

A step that writes is timed until its writes are durable. A cold step starts with the kernel's caches dropped,
but not a daemon's.
"""

import contextlib
import os
import shlex
import shutil
import sqlite3
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from bench import chart, inputs
from bench.lab import Lab, Samples, digest_of, drop_kernel_caches, expect, unique, write_random
from bench.report import Table, Target, duration, number

MEAN = "geometric mean"
_STEP_TARGET, _MEAN_TARGET = Target(6), Target(2)
_NPM, _PIP, _BUILD = "npm install", "pip install", "parallel C build"
_NEEDS = {_NPM: ["npm"], _PIP: [], _BUILD: ["make", "cc"]}
"""The steps outside the mean, and their programs."""
_READ_ALL = "tar -c --exclude .git tree | wc -c"


class Materials:
    def __init__(self, lab: Lab) -> None:
        self.path = lab.path("inputs")
        self.path.mkdir()
        self.files = inputs.pack_library(self.path / "library.tar", lab.scale)
        self.mebibytes, self.commits = lab.sized(256), lab.sized(500)
        self.packages, self.units = lab.sized(50), lab.sized(200)
        self.extras = [step for step, programs in _NEEDS.items() if all(map(shutil.which, programs))]
        inputs.npm_packages(self.path / "npm", self.packages)
        inputs.wheels(self.path / "wheels", self.packages)
        inputs.c_project(self.path / "c", self.units)
        self.archive_bytes = lab.sh(f"mkdir tree; tar -xf library.tar -C tree; {_READ_ALL}", self.path)

    def renew_large_file(self) -> None:
        """Or pgfs would have its chunks already."""
        self.digest = write_random(self.path / "large", self.mebibytes)


class Round:
    """The steps, in one directory. Each builds on those before it."""

    def __init__(self, lab: Lab, materials: Materials, samples: Samples, place: str, directory: Path) -> None:
        self.lab, self.materials, self.samples, self.place, self.directory = lab, materials, samples, place, directory
        self.source = shlex.quote(str(materials.path))

    def run(self) -> None:
        self.tree_steps()
        self.writing("create a venv", f"{shlex.quote(sys.executable)} -m venv venv")
        expect("the venv has pip", (self.directory / "venv/bin/pip").exists(), True)
        self.large_file_steps()
        self.writing(f"{self.materials.commits} SQLite commits", self.commit_often)
        with contextlib.closing(sqlite3.connect(self.directory / "events.db")) as database:
            expect(
                "SQLite's rows", database.execute("select count(*) from event").fetchone()[0], self.materials.commits
            )
        self.writing("rm -rf", "rm -rf tree")
        expect("the tree is left", (self.directory / "tree").exists(), False)
        for step in self.materials.extras:
            {_NPM: self.npm_install, _PIP: self.pip_install, _BUILD: self.build}[step]()

    def tree_steps(self) -> None:
        self.writing("untar", f"mkdir tree; tar -xf {self.source}/library.tar -C tree")
        self.writing("git add and commit", "cd tree; git init -q; git add .; git -c gc.auto=0 commit -qm all")
        expect("git status", self.warm("git status", "for _ in {1..5}; do git -C tree status --short; done"), "")
        sizes = self.warm("stat every file", "for _ in {1..5}; do find tree -printf '%s\\n'; done")
        expect("the walk saw every file", len(sizes.split()) > 5 * self.materials.files, True)
        expect("bytes read", self.warm("read every file", _READ_ALL), self.materials.archive_bytes)
        expect("bytes read", self.cold("read every file, cold", _READ_ALL), self.materials.archive_bytes)
        expect("files unpacked", self.lab.count_files(self.directory / "tree"), self.materials.files)

    def large_file_steps(self) -> None:
        size = f"{self.materials.mebibytes} MiB"
        self.writing(f"write {size}", f"dd status=none bs=1M <{self.source}/large >large")
        self.cold(f"read {size}, cold", "dd status=none bs=1M <large >/dev/null")
        expect("the large file", digest_of(self.directory / "large"), self.materials.digest)

    def npm_install(self) -> None:
        self.lab.sh("mkdir app; echo {} >app/package.json", self.directory)
        options = f"--offline --no-audit --no-fund --no-update-notifier --cache {self.source}/npm-cache"
        self.lab.sh(f"[ -d npm-cache ] || npm cache add {options} ./npm/*.tgz", self.materials.path)
        self.writing(_NPM, f"cd app; npm install {options} {self.source}/npm/*.tgz")
        self.expect_modules("app/node_modules", "m*.js")

    def pip_install(self) -> None:
        options = "--isolated --no-index --no-cache-dir --disable-pip-version-check"
        self.writing(_PIP, f"venv/bin/python -m pip install {options} {self.source}/wheels/*.whl")
        self.expect_modules("venv/lib/*/site-packages/package*", "m*.py")

    def expect_modules(self, top: str, pattern: str) -> None:
        found = self.lab.sh(f"find {top} -name '{pattern}' | wc -l", self.directory)
        expect(f"modules in {top}", int(found), self.materials.packages * inputs.MODULES)

    def build(self) -> None:
        self.lab.sh(f"cp -r {self.source}/c c", self.directory)
        self.lab.settle(self.directory)
        self.writing(_BUILD, "make -s -C c -j $((2 * $(nproc)))")
        expect("the program's answer", self.lab.sh("c/program", self.directory), str(self.materials.units))

    def commit_often(self) -> None:
        with contextlib.closing(sqlite3.connect(self.directory / "events.db")) as database:
            database.executescript("pragma journal_mode = wal; pragma synchronous = full; create table event (body)")
            for _ in range(self.materials.commits):
                with database:
                    database.execute("insert into event values (randomblob(200))")

    def writing(self, step: str, work: str | Callable[[], None]) -> None:
        os.sync()
        with self.samples.timing(step, self.place):
            work() if callable(work) else self.lab.sh(work, self.directory)
            self.lab.make_durable(self.directory)
        self.lab.settle(self.directory)

    def warm(self, step: str, script: str) -> str:
        self.lab.sh(script, self.directory)
        return self.reading(step, script)

    def cold(self, step: str, script: str) -> str:
        drop_kernel_caches()
        return self.reading(step, script)

    def reading(self, step: str, script: str) -> str:
        with self.samples.timing(step, self.place):
            return self.lab.sh(script, self.directory)


@contextlib.contextmanager
def bindfs(lab: Lab) -> Iterator[Path]:
    beneath, top = unique("beneath"), unique("bindfs")
    lab.sh(f"mkdir {beneath} {top}; bindfs --no-allow-other {beneath} {top}", lab.work)
    try:
        yield lab.work / top
    finally:
        lab.sh(f"umount --lazy {top}", lab.work)


def tabulate(samples: Samples, places: list[str]) -> tuple[Table, dict[str, dict[str, float]]]:
    """Also returns the ratios for the chart. The first place is the baseline."""
    disk, *others = places
    core = [step for step in samples.taken if step not in _NEEDS]
    ratios = {}
    for place in others:
        each = {step: samples.median(step, place) / samples.median(step, disk) for step in samples.taken}
        mean = statistics.geometric_mean(each[step] for step in core)
        ratios[place] = {step: each[step] for step in core} | {MEAN: mean} | each
    table = Table("Everyday work", ["Step", *places, "Target for pgfs", "Met"])
    for step, ratio in ratios["pgfs"].items():
        if step == MEAN:
            cells = [f"**{number(ratios[place][step])}x**" for place in others]
            table.add(f"**{MEAN} of the above**", "", *cells, *_MEAN_TARGET.judge(ratio)[1:])
        else:
            cells = [f"{duration(samples.median(step, place))}, {number(ratios[place][step])}x" for place in others]
            verdict = _STEP_TARGET.judge(ratio)[1:] if step in core else []
            table.add(step, duration(samples.median(step, disk)), *cells, *verdict)
    return table, ratios


def run(lab: Lab) -> Table:
    materials, samples = Materials(lab), Samples()
    with contextlib.ExitStack() as stack:
        places = {"disk": lab.work, "pgfs": stack.enter_context(lab.mounted(unique("everyday")))[0]}
        if shutil.which("bindfs"):
            places["bindfs"] = stack.enter_context(bindfs(lab))
        places |= lab.others
        for _ in range(lab.rounds):
            materials.renew_large_file()
            for place, top in places.items():
                (directory := top / unique("round")).mkdir()
                try:
                    Round(lab, materials, samples, place, directory).run()
                finally:
                    shutil.rmtree(directory, ignore_errors=True)
                lab.settle(top)
    table, ratios = tabulate(samples, list(places))
    table.note = (
        f"The tree has {materials.files:,} files. Each install is of {materials.packages} packages of"
        f" {inputs.MODULES} modules, and the build of {materials.units} sources."
    )
    for program in ("bindfs", "npm", "make", "cc"):
        table.note += "" if shutil.which(program) else f" {program} is not installed, so it is left out."
    if lab.chart:
        remark = "shorter is better" if lab.scale == 1 else f"a smoke run at {lab.scale:g} of the size"
        lab.chart.write_text(chart.draw(f"Time as a multiple of the plain disk's ({remark})", ratios))
    return table
