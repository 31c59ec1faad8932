"""Programs that are hard on a filesystem, in a mount and on the disk beneath: uv, SQLite and PostgreSQL."""

import contextlib
import os
import re
import shlex
import shutil
import sqlite3
import sys
from pathlib import Path

from bench.lab import COMMAND_SECONDS, Lab, Samples, expect, unique
from bench.report import HEADER, Table, slowdown
from pgfs.store.private_server import binaries
from tests.support import apps
from tests.support.harness import wait_until

_TARGET = 3
_UV = shlex.quote(str(Path(sys.executable).with_name("uv")))
_AS_USER = {"user": "nobody"} if os.geteuid() == 0 else {}  # PostgreSQL refuses root


def uv_install(lab: Lab, samples: Samples, place: str, directory: Path) -> None:
    """By default it links files from its cache. Into a mount it has to copy them."""
    packages = ["pandas", "numpy", "pytest"] if lab.scale == 1 else ["pytest"]
    uv = f"{_UV} --quiet --cache-dir {shlex.quote(str(lab.kept / 'uv'))}"
    create = f"{uv} venv --clear --python {shlex.quote(sys.executable)}"
    install = f"{uv} pip install --python .venv {' '.join(packages)}"
    if not (filled := lab.work / "uv").exists():
        filled.mkdir()
        lab.sh(f"{create}; {install}", filled)
    for mode in ("hardlink", "copy"):
        lab.sh(create, directory)
        lab.settle(directory)
        with samples.timing(f"`uv pip install {' '.join(packages)}`, with `--link-mode {mode}`", place):
            lab.sh(f"{install} --offline --link-mode {mode}", directory)
            lab.make_durable(directory)
        lab.sh(f".venv/bin/python -B -c 'import {', '.join(packages)}'", directory)


def sqlite_commits(lab: Lab, samples: Samples, place: str, directory: Path) -> None:
    count = lab.sized(1000)
    for journal in ("wal", "delete"):
        lab.settle(directory)
        with contextlib.closing(sqlite3.connect(directory / f"{journal}.db", isolation_level=None)) as database:
            database.executescript(f"pragma journal_mode = {journal}; pragma synchronous = full; create table t (v)")
            with samples.timing(f"{count:,} SQLite commits, with `journal_mode = {journal}`", place):
                for _ in range(count):
                    database.execute("insert into t values (randomblob(200))")
            expect("SQLite's rows", database.execute("select count(*) from t").fetchone()[0], count)


def pgbench(lab: Lab, samples: Samples, place: str, directory: Path) -> None:
    count, programs, data = lab.sized(5000), binaries.find()[0], directory / "data"

    def execute(program: str, *arguments: object) -> str:
        command = [programs / program, "-U", "bench", *arguments]
        return lab.machine.execute(command, timeout=COMMAND_SECONDS, **_AS_USER).stdout

    directory.chmod(0o777)
    execute("initdb", "--no-sync", data)
    command = [programs / "postgres", "-D", data, "-h", "", "-k", directory, "-c", "log_min_messages=panic"]
    with apps.started(command, "/", **_AS_USER) as server:
        wait_until(lambda: not lab.machine.execute([programs / "pg_isready", "-h", directory], status=None).returncode)
        execute("pgbench", "-h", directory, "--initialize", "postgres")
        lab.settle(directory)
        with samples.timing(f"{count:,} transactions of pgbench, with one client", place):
            report = execute("pgbench", "-h", directory, "--transactions", count, "postgres")
        expect("pgbench's transactions", re.findall(r"actually processed: (\d+)", report), [str(count)])
        server.process.terminate()
        server.process.wait(COMMAND_SECONDS)


def run(lab: Lab) -> Table:
    samples = Samples()
    with lab.mounted(unique("programs"), allow_other=bool(_AS_USER)) as (mount, _):
        for _ in range(lab.rounds):
            for work in (uv_install, sqlite_commits, pgbench):
                for place, top in (("disk", lab.work), ("pgfs", mount)):
                    (directory := top / unique("round")).mkdir()
                    work(lab, samples, place, directory)
                    shutil.rmtree(directory)
                    lab.settle(top)
    table = Table("Demanding programs", ["Work", "disk", "pgfs", *HEADER])
    for what in samples.taken:
        table.add(what, *slowdown(samples.median(what, "disk"), samples.median(what, "pgfs"), _TARGET))
    return table
