"""Migrates a workspace that the first release wrote, and compares all that SQL shows of it before and after.

The first attempt is refused, since the first release has mounts. The second is killed just before its commit. The
third runs while one of those mounts is frozen, as on a sleeping laptop, and that mount then goes on writing.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from bench.cost import node_modules
from bench.lab import expect, say
from tests.support import crashes
from tests.support.harness import Machine, Mount

_SECONDS = 3600
_FILES_PER_ROUND, _APPENDS_PER_ROUND, _MOMENTS = 4000, 70_000, 12
_ROUND = r"""
    cp -a {modules} modules{n}; pgfs savepoint before{n}
    python -c 'f = open("server{n}.log", "ab", 0); [f.write(b"%d\n" % n) for n in range({appends})]'
    pgfs run --actor agent -- sh -c 'echo wrong >notes; mv server{n}.log moved; chmod 600 moved'
    pgfs rollback before{n}; pgfs fork side{n}
    pgfs run --branch side{n} -- sh -c 'echo {n} >>notes; mkdir new{n}; echo text >new{n}/file'
    pgfs merge side{n}
"""
_COUNTING = "for n in $(seq 1000000); do echo $n; [ -e ../stop ] && break; sleep 0.01; done >count; echo $n"
_IS_BLOCKED = "select count(*) from pg_locks where locktype = 'transactionid' and not granted"


class Survey:
    """Checksums of every public view, and of the tree at some moments. It uses only psql, which migrates nothing."""

    def __init__(self, machine: Machine, workspace: str) -> None:
        self._machine = machine
        views = self._lines(
            "select format('select %s from pgfs.%I', string_agg(quote_ident(column_name), ', '), table_name)"
            " from information_schema.columns where table_schema = 'pgfs' group by table_name"
        )
        moments = self._lines(
            f"select 'v' || version, at from pgfs.operations where workspace = '{workspace}' and branch = 'main'"
            f" and not thinned order by md5(version::text) limit {_MOMENTS}"
        )
        self._queries = [f"{view} where workspace = '{workspace}'" for view in views]
        for version, at in (moment.split("|") for moment in moments):
            content = f"case when inode % 50 = 0 or inode < 50 then pgfs.read('{workspace}', path, '{version}') end"
            self._queries += [
                f"select *, md5({content}) from pgfs.tree('{workspace}', '{version}')",
                f"select pgfs.version('{workspace}', '{at}')",
            ]
        self.views, self.moments, self._sums = len(views), len(moments), self._take()

    def require_same(self) -> None:
        for query, found, wanted in zip(self._queries, self._take(), self._sums, strict=True):
            expect(query, found, wanted)

    def _take(self) -> list[str]:
        template = "select count(*), sum(hashtextextended(t::text, 0)) from ({}) t"
        return [self._lines(template.format(query))[0] for query in self._queries]

    def _lines(self, query: str) -> list[str]:
        return self._machine.psql(query, timeout=_SECONDS).splitlines()


def kill_before_commit(machine: Machine) -> None:
    """An uncommitted row with the last migration's name stops the migration when it has done all its work."""
    before = machine.psql("select max(name) from pgfs_data.migration")
    last = max((Path(__file__).parent.parent / "schema").glob("*.sql")).stem
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": machine.environment, "text": True}
    with subprocess.Popen(["psql", "-XAtq", machine.dsn], **pipes) as blocker:
        insert = f"begin; insert into pgfs_data.migration values ('{last}', now()) returning 1;"
        print(insert, file=blocker.stdin, flush=True)
        expect("the blocker's answer", blocker.stdout.readline(), "1\n")
        with subprocess.Popen([*machine.program, "workspaces"], stderr=subprocess.DEVNULL, **pipes) as command:
            while machine.psql(_IS_BLOCKED) == "0":
                expect("the command's exit status", command.poll(), None)
            command.kill()
    expect("the last migration", machine.psql("select max(name) from pgfs_data.migration"), before)


def migrate(machine: Machine) -> float:
    """Returns the seconds that the command took."""
    started = time.monotonic()
    progress = machine.execute([*machine.program, "workspaces"], timeout=_SECONDS).stderr.splitlines()
    seconds, steps = time.monotonic() - started, machine.psql("select count(*) - 15 from pgfs_data.migration")
    expect("the last progress", progress[-1], f"Upgrading the database: {steps} of {steps} steps done.")
    return seconds


@contextlib.contextmanager
def frozen(mount: Mount, direct: Machine) -> Iterator[None]:
    """From when the database takes the mount for dead."""
    pids = crashes.freeze(mount.pid)
    try:
        while direct.psql("select count(*) from pgfs_data.member where pgfs_data.is_alive(seen_at)") != "0":
            time.sleep(0.5)
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def campaign(old: Machine, new: Machine, operations: int) -> None:
    node_modules(modules := old.scratch / "modules", min(_FILES_PER_ROUND, operations // 25))
    work, busy, rounds = old.mount("work"), old.mount("busy"), 0
    direct = Machine(old.scratch / "elsewhere", old.scratch, old.run("server", "dsn").stdout.strip())
    work.run("retention", "every=off")
    while (count := int(direct.psql("select count(*) from pgfs_data.operation"))) < operations:
        say(f"{count:,} operations")
        appends, rounds = min(_APPENDS_PER_ROUND, operations // 2), rounds + 1
        work.sh(_ROUND.format(modules=modules, n=rounds, appends=appends), timeout=_SECONDS)
    head = work.json("check", timeout=_SECONDS)["head"]
    say("surveying")
    survey = Survey(direct, "work")
    expect("a refusal", "first release is still using" in new.refused("workspaces"), True)
    busy.sh("echo synced >file; sync file")
    new.run("unmount", work.path)
    size = int(direct.psql("select pg_database_size(current_database())"))
    with subprocess.Popen(["bash", "-ec", _COUNTING], cwd=busy.path, stdout=subprocess.PIPE) as writer:
        try:
            with frozen(busy, direct):
                kill_before_commit(direct)
                seconds = migrate(direct)
            time.sleep(1)
        finally:
            (old.scratch / "stop").touch()
        written = int(writer.stdout.read())
    growth = int(direct.psql("select pg_database_size(current_database())")) - size
    say("surveying again")
    survey.require_same()
    new.run("unmount", "--force", busy.path)
    busy = new.mount("busy")
    expect("what the old mount wrote", (busy / "count").read_text().split(), [str(n + 1) for n in range(written)])
    new.run("-w", "busy", "check")
    new.execute([*new.program, "-w", "work", "check", "--head", head], timeout=_SECONDS)
    print(
        f"{count:,} operations migrated in {seconds:.1f} s, and the database grew by {growth / 1e6:.1f} MB."
        f" {survey.views} views and {survey.moments} moments are unchanged, and the old head verifies."
        f" The old mount lost none of {written} writes."
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.migration", description=__doc__)
    parser.add_argument("release", type=Path, help="a checkout of the first release")
    parser.add_argument("--count", type=int, default=1_000_000, help="of operations")
    arguments = parser.parse_args()
    if not (arguments.release / "pgfs/__main__.py").exists():
        parser.error(f"{arguments.release} is not a checkout of pgfs")
    with tempfile.TemporaryDirectory(prefix="pgfs-campaign-") as name:
        (scratch := Path(name).resolve()).chmod(0o755)
        (program := scratch / "bin/pgfs").parent.mkdir()
        program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -P -m pgfs "$@"\n')
        program.chmod(0o755)
        new = Machine(scratch / "home", scratch)
        path = f"{program.parent}:{new.environment['PATH']}"
        old = Machine(new.home, scratch, PYTHONPATH=str(arguments.release.resolve()), PATH=path)
        old.program = [program]
        with contextlib.closing(new):
            campaign(old, new, arguments.count)


if __name__ == "__main__":
    main()
