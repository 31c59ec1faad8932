"""A sandbox's start against `pgfs --version`, and saving and restoring a small server against CRIU alone."""

import os
import shlex
import signal
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pgfs
from bench.lab import PROGRAM, Lab, Samples, expect, unique
from bench.report import HEADER, Table, duration, number, slowdown
from pgfs.daemon.sandbox import criu
from tests.support.counter import Counter
from tests.support.harness import wait_until

_QUICK_ROUNDS = 7


def time_starts(lab: Lab, table: Table, title: str, prepare: str = "") -> None:
    """In a mount namespace, where `prepare` can give the host another filesystem."""
    samples, top = Samples(), lab.path("starts")
    script = f"{prepare}\n{PROGRAM} mount {top} >/dev/null; echo; read _; {PROGRAM} unmount {top} >/dev/null"
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(["unshare", "--mount", "sh", "-ec", script], env=lab.machine.environment, **pipes) as holder:
        holder.stdout.readline()
        inside = ["nsenter", f"--target={holder.pid}", "--mount", f"--wdns={top}", PROGRAM]
        for _ in range(lab.sized(lab.rounds * _QUICK_ROUNDS, 2)):
            for what, arguments in (("version", ["--version"]), ("run", ["run", "--sandbox", "--", "true"])):
                with samples.timing(title, what):
                    lab.machine.execute([*inside, *arguments])
        holder.communicate(b"\n")
    table.add(f"{title}; `pgfs --version`", *slowdown(*(samples.median(title, each) for each in ("version", "run")), 3))


def alone(lab: Lab, samples: Samples, counter: Counter, pid: int) -> None:
    (images := lab.path("images")).mkdir()
    options = [f"--images-dir={images}", "--tcp-close", "--manage-cgroups=ignore"]
    saved, program = counter.count(), criu.program()
    with samples.timing("save", "criu"):
        lab.machine.execute([program, "dump", f"--tree={pid}", "--leave-running", *options])
    counter.count()
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not Path(f"/proc/{pid}").exists())
    with samples.timing("restore", "criu"):
        lab.machine.execute([program, "restore", "--restore-detached", *options])
    expect("the count after CRIU's restore", counter.count(), saved + 1)


def sandboxed(samples: Samples, counter: Counter, who: str, save: Callable, restore: Callable) -> None:
    saved = counter.count()
    with samples.timing("save", who):
        save()
    counter.count()
    with samples.timing("restore", who):
        restore()
    expect("the count after the rollback", counter.count(), saved + 1)


def time_savepoints(lab: Lab, table: Table) -> None:
    samples = Samples()
    (plain := lab.path("plain")).mkdir()
    with lab.mounted(unique("processes")) as (top, _), pgfs.open(top) as workspace:
        ways = {
            "commands": [partial(lab.command, top, *words) for words in (["savepoint", "--processes"], ["rollback"])],
            "Python API": [partial(workspace.savepoint, processes=True), workspace.rollback],
        }
        outside, inside = Counter(plain), Counter(top)
        pid = int(lab.sh(f"setsid {outside.server} </dev/null >/dev/null 2>&1 & echo $!", plain))
        try:
            lab.command(top, "run", "--service", "--", *shlex.split(inside.server))
            for _ in range(lab.sized(lab.rounds * _QUICK_ROUNDS, 2)):
                alone(lab, samples, outside, pid)
                for who, calls in ways.items():
                    sandboxed(samples, inside, who, *calls)
        finally:
            lab.command(top, "stop", "--all")
            if outside.is_serving():
                os.kill(pid, signal.SIGKILL)
    for who in ways:
        times = [[samples.median(what, each) for each in ("criu", who)] for what in ("save", "restore")]
        for title, (theirs, ours) in zip(("saving", "restoring"), times, strict=True):
            table.add(f"{title}, {who}; CRIU alone", duration(theirs), duration(ours), f"{number(ours / theirs)}x")
        table.add(f"both, {who}; CRIU alone", *slowdown(*map(sum, zip(*times, strict=True)), 2))


def run(lab: Lab) -> Table:
    table = Table("Sandbox", ["Work; against", "That", "pgfs", *HEADER])
    time_starts(lab, table, "`run --sandbox -- true`")
    (other := lab.path("other")).mkdir()
    time_starts(lab, table, "the same over several filesystems", f"mount -t tmpfs tmpfs {other}; touch {other}/f")
    time_savepoints(lab, table)
    return table
