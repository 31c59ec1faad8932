"""A development database against the same server, with the same settings, on the plain disk.

The data is pgbench's. A fork or a rollback is timed from the command's start until psql has read a row.
"""

import contextlib
import re
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from bench.lab import Lab, Samples, expect, say, unique
from bench.report import HEADER, Table, Target, duration, number
from pgfs.daemon.services import postgres
from tests.support.harness import wait_until
from tests.support.trees import commit

_NAME = "shop"
_ACCOUNTS = {"10 MB": 65_000, "1 GB": 6_800_000, "pgbench": 1_000_000}
_ACCOUNTS_PER_SCALE = 100_000
_FIRST_QUERY = "select aid from pgbench_accounts where aid = 300"
_LOADS = {"1 client": ("-c1", 5000), "4 clients": ("-c4", 3000), "4 clients, reads only": ("-c4 -S", 25_000)}
"""pgbench's options, and the transactions of each client."""
_RESTARTING = ("revert --task", "db restore")
_COMMANDS = ("db url", "db sql", "db sql --at", "db diff", "tasks", *_RESTARTING, "db restore --table")
_IDLE_SECONDS, _SETTLING_SECONDS = 30, 20
_QUICK_ROUNDS = 3
_PATH = f"PATH={postgres.programs()[0]}:$PATH"


class Comparison:
    def __init__(self, lab: Lab) -> None:
        self.lab, self.samples = lab, Samples()
        self.accounts = {label: lab.sized(count, 500) for label, count in _ACCOUNTS.items()}
        self.accounts["pgbench"] = max(self.accounts["pgbench"], _ACCOUNTS_PER_SCALE)
        # Through a DSN, each fsync would wait for its commit. So work on a copy in the default place.
        lab.new_database("pgfs", template=lab.kept_database("databases", self._fill))

    def sh(self, script: str, directory: Path | None = None) -> str:
        return self.lab.sh(f"{_PATH}; {script}", directory or self.lab.work)

    def sql(self, url: str, *statements: str) -> str:
        commands = [f"--command={statement}" for statement in statements]
        command = [postgres.programs()[0] / "psql", "-XAtq", "-vON_ERROR_STOP=1", *commands, url]
        return self.lab.machine.execute(command, timeout=600).stdout.strip()

    def load(self, url: str, label: str) -> None:
        scale, missing = divmod(self.accounts[label], _ACCOUNTS_PER_SCALE)
        self.sh(f"pgbench -iq -s {scale + bool(missing)} '{url}'")
        if missing:
            self.sql(url, f"delete from pgbench_accounts where aid > {self.accounts[label]}", "vacuum full")
        self.sql(url, "checkpoint")

    def url(self, mount: Path, *options: str) -> str:
        return self.lab.command(mount, *options, "db", "url", _NAME).strip()

    def _fill(self, store: str) -> None:
        for label in _ACCOUNTS:
            with self.lab.mounted(_workspace(label), self.lab.dsn(store)) as (mount, _):
                self.lab.command(mount, "db", "create", _NAME)
                self.load(self.url(mount), label)

    @contextlib.contextmanager
    def mounted(self, label: str) -> Iterator[tuple[Path, str]]:
        """Gives the mount point and the URL. The server runs."""
        with self.lab.mounted(_workspace(label)) as (mount, _):
            self.lab.start_command_server(mount)
            yield mount, self.url(mount)

    @contextlib.contextmanager
    def plain_server(self) -> Iterator[str]:
        """Gives a URL with a gap for the database's name."""
        (host := self.lab.path("plain")).mkdir()
        postgres.initialise(host / "data", _NAME)
        command = [postgres.programs()[0] / "postgres", "-D", host / "data", "-k", host, "-c", "listen_addresses="]
        with subprocess.Popen(postgres.unprivileged(command), stderr=subprocess.DEVNULL, cwd="/", env={}) as server:
            try:
                url = f"postgresql://{_NAME}@/{{}}?host={host}"
                wait_until(lambda: self.sh(f"pg_isready -q -d '{url.format(_NAME)}' && echo ready || true"))
                yield url
            finally:
                server.send_signal(signal.SIGQUIT)

    def first_query(self, url: str) -> None:
        expect("the first query", self.sql(url, _FIRST_QUERY), "300")

    def copy_on_disk(self, plain: str) -> None:
        control, original, copy = map(plain.format, (_NAME, "original", "copy"))
        dump = self.lab.path("dump")
        self.sql(control, "create database original")
        self.load(original, "1 GB")
        for _ in range(self.lab.rounds):
            for what, options in (("template", ""), ("file copy", "strategy file_copy")):
                with self.samples.timing(what, "disk"):
                    self.sql(control, f"create database copy template original {options}")
                    self.first_query(copy)
                self.sql(control, "drop database copy")
            with self.samples.timing("dump and restore", "disk"):
                self.sh(f"pg_dump -Fc -Z0 -f {dump} '{original}'")
                with self.samples.timing("restore", "disk"):
                    self.sql(control, "create database copy")
                    self.sh(f"pg_restore -d '{copy}' {dump}")
                    self.first_query(copy)
            self.sql(control, "drop database copy")
        self.sql(control, "drop database original")
        dump.unlink()

    def fork(self, mount: Path, what: str, label: str) -> None:
        with self.samples.timing(what, label):
            self.lab.command(mount, "fork", name := unique("fork"), "--mount", place := self.lab.path("fork"))
            self.first_query(self.url(place))
        expect("the fork's branch", name in self.lab.command(place, "status"), True)
        self.lab.command(mount, "unmount", place)

    def fork_and_roll_back(self) -> None:
        with self.mounted("10 MB") as (small, _), self.mounted("1 GB") as (large, url):
            self.lab.command(large, "savepoint", "whole")
            for _ in range(self.lab.rounds * self.lab.sized(_QUICK_ROUNDS)):
                self.fork(small, "fork", "10 MB")
                self.fork(large, "fork", "1 GB")
                self.sql(url, "drop table pgbench_accounts")
                with self.samples.timing("rollback", "1 GB"):
                    self.lab.command(large, "rollback", "whole")
                    self.first_query(url)
            expect("the accounts", self.sql(url, "select count(*) from pgbench_accounts"), str(self.accounts["1 GB"]))

    def run_commands(self, label: str) -> None:
        """They all work on one task, which updates 99 accounts."""
        with self.mounted(label) as (mount, url):

            def timed(what: str, *words: str) -> str:
                with self.samples.timing(what, label):
                    printed = self.lab.command(mount, *words)
                    if what in _RESTARTING:
                        self.first_query(url)
                return printed

            changed = "select count(*) from pgbench_accounts where aid < 100 and abalance = 1"
            update = "update pgbench_accounts set abalance = 1 where aid < 100"
            for _ in range(self.lab.rounds):
                self.lab.command(mount, "savepoint", before := unique("before"))
                self.lab.command(mount, "run", "--", postgres.programs()[0] / "psql", "-Xc", update, url)
                self.lab.command(mount, "savepoint", after := unique("after"))
                timed("db url", "db", "url", _NAME)
                expect("the present", timed("db sql", "db", "sql", _NAME, changed).split()[-1], "99")
                expect("the past", timed("db sql --at", "db", "sql", _NAME, "--at", before, changed).split()[-1], "0")
                expect("the diff", timed("db diff", "db", "diff", _NAME, before).split()[-3:], ["0", "99", "0"])
                expect("the task", "~99" in timed("tasks", "tasks", "--limit", "1"), True)
                timed("revert --task", "revert", "--task", "last")
                expect("the revert", self.sql(url, changed), "0")
                timed("db restore", "db", "restore", _NAME, after)
                expect("the restore", self.sql(url, changed), "99")
                timed("db restore --table", "db", "restore", _NAME, before, "--table", "pgbench_branches")
                self.lab.command(mount, "rollback", before)

    def pgbench(self, url: str, load: str) -> float:
        options, transactions = _LOADS[load]
        report = self.sh(f"pgbench -n {options} -t {self.lab.sized(transactions)} '{url}'")
        return float(re.findall(r"tps = ([\d.]+)", report)[0])

    def run_pgbench(self, plain: str) -> None:
        self.load(plain, "pgbench")
        with self.mounted("pgbench") as (mount, url):
            for target in (plain, url):  # both start with warm caches
                self.sql(
                    target, "select count(filler) from pgbench_accounts", "select count(aid) from pgbench_accounts"
                )
            for what in [*_LOADS] * self.lab.rounds:
                for where, target in (("disk", plain), ("pgfs", url)):
                    self.samples.taken[what][where].append(self.pgbench(target, what))
                    self.sql(target, "checkpoint")
                    self.lab.settle(mount)
            for _ in range(self.lab.rounds):
                self.pgbench(url, "4 clients")
                self.fork(mount, "fork", "after load")
                self.sql(url, "checkpoint")

    def create_and_idle(self) -> int:
        """Returns the operations that were logged while the server was idle."""
        with self.lab.mounted("new") as (mount, _):
            for name in [*(f"other{n}" for n in range(1, self.lab.rounds)), _NAME]:
                with self.samples.timing("create", "pgfs"):
                    self.lab.command(mount, "db", "create", name)
            self.sql(self.url(mount), "create table item as select 1 as id")
            counts = []
            for seconds in (_SETTLING_SECONDS, _IDLE_SECONDS):
                time.sleep(self.lab.sized(seconds))
                commit(mount)
                counts.append(int(self.lab.sql("select count(*) from pgfs.operations where workspace = 'new'")))
            return counts[1] - counts[0]


def _workspace(label: str) -> str:
    return f"db-{label.replace(' ', '').lower()}"


def run(lab: Lab) -> Table:
    comparison = Comparison(lab)
    idle = comparison.create_and_idle()
    say("forks and rollbacks")
    comparison.fork_and_roll_back()
    for label in ("10 MB", "1 GB"):
        comparison.run_commands(label)
    with comparison.plain_server() as plain:
        say("pgbench")
        comparison.run_pgbench(plain.format(_NAME))
        say("copies on the plain disk")
        comparison.copy_on_disk(plain)
    median = comparison.samples.median
    fork, small, rollback = median("fork", "1 GB"), median("fork", "10 MB"), median("rollback", "1 GB")
    table = Table("Development databases", ["What", "Against", "That takes", "pgfs", *HEADER])
    for what, seconds, against, baseline, times in (
        ("fork of 1 GB", fork, "`CREATE DATABASE ... TEMPLATE`", median("template", "disk"), 2),
        ("fork of 1 GB", fork, "the same with `STRATEGY FILE_COPY`", median("file copy", "disk"), 2),
        ("fork of 1 GB", fork, "dump and restore", median("dump and restore", "disk"), 20),
        ("rollback of `DROP TABLE` in 1 GB", rollback, "restoring a dump", median("restore", "disk"), 20),
    ):
        verdict = Target(times, "x faster", at_least=True).judge(baseline / seconds)
        table.add(what, against, duration(baseline), duration(seconds), *verdict)
    table.add("fork of 1 GB", "fork of 10 MB", duration(small), duration(fork), *Target(2).judge(fork / small))
    for what in _LOADS:
        disk, own = median(what, "disk"), median(what, "pgfs")
        rates = f"{number(disk)} tps", f"{number(own)} tps"
        table.add(f"pgbench, {what}", "the plain disk", *rates, *Target(3).judge(disk / own))
    table.add("fork just after pgbench", "", "", duration(median("fork", "after load")))
    for what in _COMMANDS:
        table.add(f"`{what}` on 1 GB", "on 10 MB", duration(median(what, "10 MB")), duration(median(what, "1 GB")))
    table.add("`db create`", "", "", duration(median("create", "pgfs")))
    table.add(f"operations in {lab.sized(_IDLE_SECONDS)} idle seconds", "", "", "", *Target(0, "").judge(idle))
    return table
