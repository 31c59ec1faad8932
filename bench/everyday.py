"""An agent's everyday work in a fresh pgfs mount, as multiples of its time on the disk beneath.

    python -m bench.everyday [--rounds 3]

Rounds alternate between the two, and each figure is a median. A step that writes is timed until
its writes are durable. A cold step starts with the kernel's caches dropped, which needs root.
"""

import argparse
import os
import shutil
import sqlite3
import statistics
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from tests.support.harness import GIT_IDENTITY, Machine
from tests.support.trees import fsync

LARGE_FILE_MIB = 256
COMMITS = 500


class Round:
    """The steps, in one directory. Each builds on those before it."""

    def __init__(self, directory, inputs):
        self.directory, self.inputs, self.seconds = directory, inputs, {}

    def run(self):
        read_all = "tar -c --exclude .git tree | wc -c"
        self.writing("unpack the standard library", f"mkdir tree && tar -xf {self.inputs}/library.tar -C tree")
        self.writing("git add and commit", "cd tree && git init -q && git add . && git -c gc.auto=0 commit -m all")
        self.warm("git status", "for _ in $(seq 5); do git -C tree status; done")
        self.warm("stat every file", "for _ in $(seq 5); do du -s tree; done")
        self.warm("read every file", read_all)
        self.cold("read every file, cold", read_all)
        self.writing("create a venv", f"{sys.executable} -m venv venv")
        self.writing(f"write {LARGE_FILE_MIB} MiB", f"dd status=none bs=1M <{self.inputs}/large >large")
        self.cold(f"read {LARGE_FILE_MIB} MiB, cold", "dd status=none bs=1M <large")
        self.writing(f"{COMMITS} SQLite commits", self.commit_often)
        self.writing("rm -rf", "rm -rf tree")
        return self.seconds

    def writing(self, name, work):
        os.sync()
        self.time(name, work, "sync --file-system .", lambda: fsync(self.directory))

    def warm(self, name, work):
        self.time(name, work)
        self.time(name, work)

    def cold(self, name, work):
        os.sync()
        Path("/proc/sys/vm/drop_caches").write_text("3")
        self.time(name, work)

    def time(self, name, *works):
        started = time.perf_counter()
        for work in works:
            if callable(work):
                work()
            else:
                options = {"env": os.environ | GIT_IDENTITY, "stdout": subprocess.DEVNULL, "timeout": 600}
                subprocess.run(["sh", "-ec", work], cwd=self.directory, check=True, **options)
        self.seconds[name] = time.perf_counter() - started

    def commit_often(self):
        database = sqlite3.connect(self.directory / "events.db")
        database.executescript("pragma journal_mode = wal; pragma synchronous = full; create table event (body)")
        for _ in range(COMMITS):
            with database:
                database.execute("insert into event values (randomblob(200))")
        database.close()


def pack_library(archive):
    def sources(member):
        generated = ("site-packages", "__pycache__", "lib-dynload", "config-3")
        return None if Path(member.name).name.startswith(generated) else member

    with tarfile.open(archive, "w", format=tarfile.GNU_FORMAT) as tar:
        tar.add(sysconfig.get_path("stdlib"), ".", filter=sources)
        return len(tar.getmembers())


def measure(scratch, places, rounds):
    times = defaultdict(lambda: defaultdict(list))
    for number in range(rounds):
        with (scratch / "large").open("wb") as large:  # fresh, or it would be deduplicated
            large.writelines(os.urandom(1 << 20) for _ in range(LARGE_FILE_MIB))
        for place, top in places.items():
            directory = top / f"round-{number}"
            directory.mkdir()
            for step, seconds in Round(directory, scratch).run().items():
                times[step][place].append(seconds)
            shutil.rmtree(directory)
    return {step: [statistics.median(each[place]) for place in places] for step, each in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    if os.geteuid() != 0:
        parser.error("dropping the kernel's caches needs root")
    with tempfile.TemporaryDirectory(prefix="pgfs-bench-") as name:
        scratch = Path(name)
        entries = pack_library(scratch / "library.tar")
        machine = Machine(scratch / "home", scratch)
        try:
            medians = measure(scratch, {"disk": scratch, "pgfs": machine.mount().path}, rounds)
        finally:
            machine.close()
    print(f"The tree has {entries:,} entries.\n\n| Step | Disk | pgfs | Ratio |\n|---|--:|--:|--:|")
    for step, (disk, pgfs) in medians.items():
        print(f"| {step} | {disk:.2f} s | {pgfs:.2f} s | {pgfs / disk:.1f} |")
    print(f"| geometric mean | | | {statistics.geometric_mean(pgfs / disk for disk, pgfs in medians.values()):.1f} |")


if __name__ == "__main__":
    main()
