"""Rolls a development database back, or forks it, to a random moment while pgbench and other clients write.

Each time the server must recover, pass pg_amcheck, balance its accounts, and agree with the files that its clients
write after each commit. Each client's file is named by its number.
"""

import contextlib
import os
import signal
import subprocess
import time
from collections import Counter

import pgfs
from bench.rig import HANG_SECONDS, Failure, main
from pgfs.daemon.services import postgres
from tests.support.harness import wait_until
from tests.support.trees import timestamp

_PROGRAMS = postgres.programs()[0]
_NAME, _TELLERS, _LOADER = "bank", 2, 2
_CLIENTS = [*range(_TELLERS), _LOADER]
_RECENT_ROUNDS = 5
SCHEMA = f"""
create extension amcheck;
create table account as select id, 0 as balance, repeat(md5(id::text), 3) as filler from generate_series(1, 20000) id;
alter table account add primary key (id);
create index on account (balance);
create table transfer (id serial primary key, client int, source int, target int, amount int);
create table client as select id, 0 as commits, 0 as loaded from generate_series(0, {_LOADER}) id;
create table bulk (id int primary key, filler text);
"""
_TRANSFER = r"""
\set source random(1, 10000)
\set target random(10001, 20000)
\set amount random(1, 1000)
begin;
update account set balance = balance - :amount where id = :source;
update account set balance = balance + :amount where id = :target;
insert into transfer (client, source, target, amount) values (:client_id, :source, :target, :amount);
update client set commits = commits + 1 where id = :client_id returning commits \gset
commit;
\shell echo :commits >> :client_id
"""
_BULK_LOAD = rf"""
begin;
truncate bulk;
insert into bulk select id, md5(id::text) from generate_series(1, :rows) id;
update client set commits = commits + 1, loaded = :rows where id = {_LOADER} returning commits \gset
commit;
\setenv COMMITS :commits
\! echo $COMMITS >> {_LOADER}
"""
_CHORES = [
    _BULK_LOAD,
    _BULK_LOAD,
    "checkpoint;",
    "select pg_switch_wal();",
    "vacuum account;",
    "vacuum full transfer;",
    "reindex table account;",
    *(f"drop database if exists extra; create database extra strategy {how};" for how in ("wal_log", "file_copy")),
    "drop database if exists extra;",
    "drop database if exists extra;",
]
_WRONG_BALANCES = """
with moved as (select source as id, -amount as amount from transfer union all select target, amount from transfer)
select count(*) from generate_series(1, 20000) id
full join account using (id) left join (select id, sum(amount) from moved group by id) m using (id)
where balance is distinct from coalesce(sum, 0)
"""
_WRONG_COUNTS = f"""
select count(*) from client c
where case when id = {_LOADER} then loaded <> (select count(*) from bulk where filler = md5(bulk.id::text))
           else commits <> (select count(*) from transfer where client = c.id) end
"""
_PLACES = {
    "any version": "true",
    "a change of the log's files": "path ~ '/pg_wal/' and kind not in ('write', 'close')",
    "a checkpoint's end": "path ~ '/pg_control$'",
    "a change of a table's files": "path ~ '/base/' and kind not in ('write', 'close')",
    "a write of a table": "path ~ '/base/' and kind = 'write'",
}
_KINDS = ["the present", "a savepoint", "a step", "a time", "any version", *_PLACES]


def psql(url, script):
    return _run("psql", "-XAtq", "-vON_ERROR_STOP=1", url, given=script)


def _run(program, *arguments, given=""):
    command = [_PROGRAMS / program, *arguments]
    done = subprocess.run(command, input=given, capture_output=True, text=True, cwd="/", timeout=HANG_SECONDS)
    if done.returncode:
        raise Failure(f"{program} failed:\n{(done.stdout + done.stderr)[-2000:]}")
    return done.stdout.strip()


def verify(url, noted):
    """`noted` is the last commit in each client's file. Returns the database's own counts."""
    _run("pg_amcheck", "--heapallindexed", url)
    if psql(url, "select count(*) from pg_database where datname = 'extra' and datconnlimit <> -2") == "1":
        _run("pg_amcheck", "--heapallindexed", "--install-missing", url.replace(f"/{_NAME}?", "/extra?"))
    script = f"{_WRONG_BALANCES}; {_WRONG_COUNTS}; select commits from client order by id"
    balances, counts, *commits = map(int, psql(url, script).split())
    if balances:
        raise Failure(f"{balances} accounts do not balance")
    if counts:
        raise Failure(f"{counts} clients have more or fewer rows than they committed")
    # A client writes its file after the commit, so the database may be one commit ahead.
    if any(found - written not in (0, 1) for found, written in zip(commits, noted, strict=True)):
        raise Failure(f"the database has {commits} commits, and the files say {noted}")
    return commits


def _files(top):
    return [(top / str(client)).read_bytes() for client in _CLIENTS]


def _last(files):
    return [int(content.split()[-1]) for content in files]


class Bank:
    def __init__(self, rig, workspace, random):
        self.rig, self.workspace, self.random = rig, workspace, random
        workspace.create_database(_NAME)
        self.url = workspace.database_url(_NAME)
        # With few buffers, tables are written all the time. The first rollback restarts the server with them.
        psql(self.url, f"{SCHEMA} alter system set shared_buffers = '2MB'; checkpoint")
        (rig.scratch / "transfer.sql").write_text(_TRANSFER)
        self.note([0] * len(_CLIENTS))
        self.since = int(workspace.version())
        self.spans, self.moments = [], {"a savepoint": [], "a step": [], "a time": []}

    def note(self, commits):
        for client, count in zip(_CLIENTS, commits, strict=True):
            with (self.rig.path / str(client)).open("a") as file:
                print(count, file=file)

    @contextlib.contextmanager
    def load(self):
        """Leaves pgbench and one chore running during the block."""
        before, options = _files(self.rig.path), ["-n", f"-c{_TELLERS}", f"-j{_TELLERS}", "-R300", f"-T{HANG_SECONDS}"]
        with self._started("pgbench", *options, "-f", self.rig.scratch / "transfer.sql") as pgbench:
            wait_until(lambda: _files(self.rig.path)[0] != before[0] or pgbench.poll() is not None)
            with self.workspace.step("chore") as step, self._chore() as chore:
                time.sleep(self.random.uniform(0, 0.05))
                self._mark("a savepoint", lambda: self.workspace.savepoint().name)
                self._mark("a time", timestamp)
                has_failed = chore.wait()
            self.moments["a step"] += [(f"step:{step.number}{mark}", None) for mark in ("^", "")]
            if has_failed or pgbench.poll() is not None:
                raise Failure(f"a client failed:\n{(self.rig.scratch / 'clients.log').read_text()[-2000:]}")
            with self._chore():
                time.sleep(self.random.uniform(0, 0.05))
                yield

    def choose(self, kind):
        """A ref, and the least and the most that the files said then, if that was seen."""
        if kind in self.moments:
            return self.random.choice(self.moments[kind][-_RECENT_ROUNDS:])
        if kind == "the present":
            return "now", None
        spans = [*self.spans[-_RECENT_ROUNDS:], (self.since, int(self.workspace.version()))]
        query = "select version from pgfs.operations_between('bank', $1::text, $2::text) where "
        for first, last in self.random.sample(spans, len(spans)):
            if rows := self.rig.fetch(f"{query} {_PLACES[kind]}", f"v{first}", f"v{last}"):
                return f"v{self.random.choice(rows)[0] - self.random.randrange(2)}", None
        return None, None

    def roll_back(self, kind):
        with self.load():
            ref, seen = self.choose(kind)
            if ref is None:
                return False
            report = self.workspace.rollback(ref)
        self.spans.append((self.since, int(report.before)))
        stored = self._stored(report.target, seen)
        commits, shown = verify(self.url, _last(stored)), _files(self.rig.path)
        # A client may note its last commit only after the rollback.
        if not all(b.startswith(a) and b.count(b"\n", len(a)) <= 1 for a, b in zip(stored, shown, strict=True)):
            raise Failure(f"the files show {_last(shown)}, but were {_last(stored)}")
        self.since = int(report.version or report.before)
        self.note(commits)
        if shown != stored:
            self.since = int(self.workspace.version())
        return True

    def fork(self, kind, name):
        place = self.rig.scratch / "fork"
        with self.load():
            ref, seen = self.choose(kind)
            if ref is None:
                return False
            self.workspace.fork(name, at=ref, mount=place)
            try:
                with pgfs.open(place) as fork:
                    url = fork.database_url(_NAME)
                psql(url, "select 1")
            except BaseException:
                pgfs.unmount(place, force=True)
                raise
        try:
            verify(url, _last(self._stored(name, seen)))
        finally:
            pgfs.unmount(place, force=True)
        self._catch_up()
        return True

    def _catch_up(self):
        """Clients that were killed may have committed without noting it."""
        others = "select count(*) from pg_stat_activity where backend_type = 'client backend'"
        wait_until(lambda: psql(self.url, others) == "1")
        self.note(map(int, psql(self.url, "select commits from client order by id").split()))

    def _stored(self, ref, seen):
        files = [self.workspace.read(ref, str(client)) for client in _CLIENTS]
        if seen and not all(least <= n <= most for n, least, most in zip(_last(files), *seen, strict=True)):
            raise Failure(f"the files say {_last(files)}, which is not between {seen[0]} and {seen[1]}")
        return files

    def _mark(self, kind, make):
        before, ref = _last(_files(self.rig.path)), make()
        self.moments[kind].append((ref, (before, _last(_files(self.rig.path)))))

    @contextlib.contextmanager
    def _chore(self):
        """It is connected when the block begins. Otherwise it might run after a rollback."""
        (script := self.rig.scratch / "chore.sql").write_text(f"\\echo connected\n{self.random.choice(_CHORES)}")
        rows = self.random.randrange(60_000)
        with self._started("psql", "-Xq", "-vON_ERROR_STOP=1", f"-vrows={rows}", "-f", script) as chore:
            chore.stdout.readline()
            yield chore

    @contextlib.contextmanager
    def _started(self, program, *arguments):
        command, options = [_PROGRAMS / program, *arguments, self.url], {"cwd": self.rig.path, "process_group": 0}
        with (
            (self.rig.scratch / "clients.log").open("a") as log,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, **options) as process,
        ):
            try:
                yield process
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def campaign(rig, count, random):
    rig.mount("bank")
    totals, plan = Counter(), []
    with pgfs.open(rig.path) as workspace:
        bank = Bank(rig, workspace, random)
        while (done := totals["rollbacks"] + totals["forks"]) < count:
            kind = (plan := plan or random.sample(_KINDS, len(_KINDS))).pop()
            is_fork = kind == "the present" or random.random() < 0.3
            with rig.watched():
                if not (bank.fork(kind, f"fork{done}") if is_fork else bank.roll_back(kind)):
                    continue
            totals.update(["forks" if is_fork else "rollbacks", f"to {kind}"])
            yield totals
        if problems := workspace.check().problems:
            raise Failure(f"pgfs check: {problems}")


if __name__ == "__main__":
    main(campaign, __doc__, 200)
