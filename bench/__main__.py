"""Measures pgfs side by side with a plain disk, bindfs and git, and prints Markdown tables."""

import argparse
import contextlib
import importlib
import os
import platform
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import pgfs
from bench.lab import Lab, say
from pgfs.store.locks import try_lock

PARTS = (
    "everyday", "programs", "savepoints", "aging", "latency", "memory", "idle", "fairness", "scale", "forks",
    "cost", "queries", "thinning", "search", "history", "agents", "sandbox", "sharing", "fleet", "console", "commands",
    "git", "datasets", "unmounted", "reads", "databases", "attached",
)  # fmt: skip
_PART_SECONDS = 3600
_MARK = "pgfs-bench"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default all")
    parser.add_argument("--scale", type=float, default=1, metavar="F", help="multiplies every size, for a smoke run")
    parser.add_argument("--rounds", type=int, default=3, help="of slow work; quick work gets several times as many")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="work there, and keep the fixtures for the next run")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw `everyday` there, as SVG")
    parser.add_argument("--dir", action="append", default=[], metavar="LABEL=PATH", help="adds a column to `everyday`")
    arguments = parser.parse_args()
    arguments.parts = arguments.parts or PARTS
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part called {min(unknown)}; choose from {', '.join(PARTS)}")
    if not 0 < arguments.scale <= 1 or arguments.rounds < 1:
        parser.error("--scale is above 0 and at most 1, and --rounds is at least 1")
    if (cold := {"everyday", "reads"}.intersection(arguments.parts)) and os.geteuid() != 0:
        parser.error(f"`{min(cold)}` drops the kernel's caches, which needs root")
    if "sandbox" in arguments.parts and os.geteuid() != 0:
        parser.error("`sandbox` runs CRIU, which needs root")
    if "everyday" not in arguments.parts and (arguments.chart or arguments.dir):
        parser.error("--chart and --dir need the part `everyday`")
    if arguments.chart and not arguments.chart.parent.is_dir():
        parser.error(f"--chart: {arguments.chart.parent} is not a directory")
    if (keep := arguments.keep) and keep.exists() and not (keep / _MARK).exists() and any(keep.iterdir()):
        parser.error(f"--keep: {keep} holds other files; give a new or empty directory")
    arguments.others = {}
    for given in arguments.dir:
        label, _, path = given.partition("=")
        if not path or not Path(path).is_dir() or label in ("", "disk", "pgfs", "bindfs", *arguments.others):
            parser.error(f"--dir {given}: give a label of its own and a directory, as in nfs=/mnt/nfs")
        arguments.others[label] = Path(path).resolve()
    return arguments


def heading(lab: Lab) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    facts = [
        f"# pgfs {pgfs.__version__} on {len(os.sched_getaffinity(0))} cores of {model[1] if model else 'unknown make'}",
        f"{memory:.0f} GiB",
        lab.sh("findmnt --noheadings --output FSTYPE --target . | tail -1", lab.work),
        f"Linux {platform.release()}",
        f"PostgreSQL {lab.sql('show server_version').split()[0]}",
        f"Python {platform.python_version()}",
        lab.sh("git --version", lab.work).replace(" version", ""),
    ]
    smoke = f" **A smoke run at {lab.scale:g} of the full sizes, for which the targets are set.**" * (lab.scale != 1)
    return f"{', '.join(facts)}\n\nTimes are medians of alternating rounds, and ratios are within this run.{smoke}\n"


@contextlib.contextmanager
def deadline(lab: Lab, part: str) -> Iterator[None]:
    def give_up() -> None:
        say(f"{part} did not end within {_PART_SECONDS} s")
        lab.machine.abort()  # nothing else ends a call that hangs in a mount
        os.kill(os.getpid(), signal.SIGTERM)

    timer, started = threading.Timer(_PART_SECONDS, give_up), time.monotonic()
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
    say(f"{part} took {time.monotonic() - started:.0f} s\n")


def main() -> None:
    arguments = parse()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    scratch = (arguments.keep or Path(tempfile.mkdtemp(prefix=f"{_MARK}-"))).resolve()
    scratch.mkdir(parents=True, exist_ok=True)
    scratch.chmod(0o755)  # under root, the server runs as another user
    if try_lock(scratch / _MARK) is None:
        sys.exit(f"another run is using {scratch}")
    lab = Lab(scratch, arguments.scale, arguments.rounds, arguments.others, arguments.chart)
    try:
        lab.start()
        print(heading(lab), flush=True)
        for part in arguments.parts:
            with deadline(lab, part):
                print(importlib.import_module(f"bench.{part}").run(lab).markdown(), flush=True)
    finally:
        lab.close()
        if not arguments.keep:
            shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
