"""However operations are joined into rows, each function of the log gives them back as they were."""

from random import Random
from typing import get_args

import pytest

from pgfs.api.connection import ServerConnection, chosen_dsn
from pgfs.model.clock import as_datetime
from pgfs.model.operations import Attributes, Caller, Kind, Operation
from pgfs.model.versions import first_version
from pgfs.store.log import rows, seals
from pgfs.store.log.row_rewriter import RowRewriter

COLUMNS = "workspace pid version at inode replaced step size mode kind change path old_path actor process"
FIRST = dict.fromkeys([*COLUMNS.split(), "span", "source", "origin", "detail"]) | {
    "workspace": 0, "version": first_version(1), "at": 1_800_000_000_000_000, "inode": 2, "size": 0, "mode": 0o100644,
    "kind": "create", "path": "/d/a",
}  # fmt: skip
RARE = {"replaced": 7, "old_path": "/d/a", "span": 0, "source": 1, "origin": 9, "detail": "{}", "change": "modified"}
SHARED = {"pid": (None, 5), "inode": (2, 3), "step": (None, 1), "path": ("/d/a", "/b"), "actor": (None, "ann")}
SHARED |= {"process": (None, "cp"), "mode": (0o40755, 0o107777, 0o100000), "size": (0, 2**25 - 1, 2**25, 2**62)}


def random_log(seed):
    chance, row, log = Random(seed), dict(FIRST), []
    for _ in range(900):
        is_calm = 300 < len(log) < 750
        row["version"] += 1 if is_calm else chance.choice((1,) * 30 + (2,))
        row["at"] += 1 if is_calm else chance.choice((0, 1, 999) * 10 + (2**22 - 1, 2**22))
        row["kind"] = "write" if is_calm else chance.choice(get_args(Kind)[10:])
        if not is_calm and chance.random() < 0.3:
            name = chance.choice(list(SHARED))
            row[name] = chance.choice(SHARED[name])
        rare = {name: value for name, value in RARE.items() if not is_calm and chance.random() < 0.02}
        log.append(row | rare)
    return log


def as_operation(row):
    same = "change replaced version at span source origin detail"
    return Operation(
        row["kind"], Caller(row["actor"], row["process"], row["pid"], row["step"]), row["inode"], row["path"].encode(),
        Attributes(row["mode"], 0, 0, 0, row["size"], *[0] * 9), old_path=row["old_path"] and row["old_path"].encode(),
        **{name: row[name] for name in same.split()},
    )  # fmt: skip


@pytest.fixture
def with_log(machine):
    """Runs a check on a log of its own, in a transaction that is rolled back."""

    async def run(database, log, check):
        async with database.connection() as connection:
            await connection.execute("begin")
            stored = rows.operation_rows(0, list(map(as_operation, log)))
            query = "insert into pgfs_data.operation select * from unnest($1::pgfs_data.operation[])"
            await connection.execute(query, stored)
            await check(connection, [row | {"at": as_datetime(row["at"])} for row in log])
            await connection.execute("rollback")

    with ServerConnection(chosen_dsn(machine.run("server", "dsn").stdout.strip())) as server:
        yield lambda log, check: server.call(run(server.database, log, check))


async def read(connection, call, *arguments):
    return [dict(row) for row in await connection.fetch(f"select * from pgfs_data.{call}", *arguments)]


@pytest.mark.parametrize("seed", range(3))
def test_each_function_gives_the_operations_back(with_log, seed):
    chance = Random(seed)

    async def check(connection, log):
        async def expect(call, is_wanted, *arguments):
            assert await read(connection, f"{call} order by version", *arguments) == list(filter(is_wanted, log)), call

        assert (
            await connection.fetchval("select max(cardinality(earlier)) from pgfs_data.operation where workspace = 0")
            == 200
        )
        await expect("log_all(0)", bool)
        await expect("log_of_step(0, 1)", lambda o: o["step"])
        await expect("log_under(0, '/d')", lambda o: "/d/a" in (o["path"], o["old_path"]))
        await expect("log_changes_of(0, 2)", lambda o: o["change"] and o["inode"] == 2)
        await expect("log_changes_at(0, '/b')", lambda o: o["change"] and o["path"] == "/b")
        await expect("log_edits(0)", lambda o: o["span"] is not None)
        await expect("log_since(0, $1)", lambda o: o["at"] >= log[400]["at"], log[400]["at"])
        of_step = [o for o in log if o["step"]]
        assert await read(connection, "log_of_step_forwards(0, 1)") == of_step
        assert await read(connection, "log_of_step_backwards(0, 1)") == of_step[::-1]
        for first in range(FIRST["version"], log[-1]["version"] + 2, 3):
            last = first + chance.choice((0, 1, 5, 250))
            between = [o for o in log if first <= o["version"] <= last]
            assert await read(connection, "log_at(0, $1)", first) == [o for o in between if o["version"] == first]
            assert await read(connection, "log_forwards(0, $1, $2)", first, last) == between
            assert await read(connection, "log_backwards(0, $1, $2)", first, last) == between[::-1]
            found = await read(connection, "log_in(0, $1) order by version", ((first, first), (first + 2, last + 2)))
            assert found == [o for o in log if first <= o["version"] <= last + 2 and o["version"] != first + 1]

    with_log(random_log(seed), check)


def test_tallies_do_not_depend_on_how_operations_are_joined(with_log):
    async def check(connection, log):
        async def tallies():
            calls = [(start + low, start + high, cuts) for low, high in ((0, 2000), (333, 600)) for cuts in all_cuts]
            return [await read(connection, "count_runs(0, $1, $2, $3) order by first", *call) for call in calls]

        start = FIRST["version"]
        all_cuts = ((), tuple((start + n, start + n) for n in range(5, 900, 67)))
        joined = await tallies()
        assert sum(row["operations"] for row in joined[0]) == len(log)
        await connection.execute(
            "with gone as (delete from pgfs_data.operation where workspace = 0 returning true as ok)"
            " insert into pgfs_data.operation select * from pgfs_data.log_all(0)"
            " where (select bool_and(ok) from gone)"
        )
        assert await tallies() == joined

    with_log([row | {"span": None} for row in random_log(0)], check)


def test_changing_some_operations_of_a_run_keeps_the_others(with_log, monkeypatch):
    chance = Random(0)
    monkeypatch.setattr("pgfs.store.log.row_rewriter._ROWS_PER_STATEMENT", 7)

    async def check(connection, log):
        async def total():
            return seals.total_of("operation", await connection.fetch(f"{everything} pgfs_data.operation {own}"))

        everything, own, rewrite, wanted = "select * from", "where workspace = 0", RowRewriter(), []
        for row in await connection.fetch(f"{everything} pgfs_data.log {own} order by version"):
            if (fate := chance.randrange(10)) == 0:
                rewrite.remove("operation", row)
            elif fate == 1:
                rewrite.replace("operation", row, path="/other")
            wanted += [dict(row) | ({"path": "/other"} if fate == 1 else {})] * bool(fate)
        before = await total()
        assert before + await rewrite.apply(connection, 0) == await total()
        assert await read(connection, "log_forwards(0, 0)") == wanted

    with_log(random_log(0), check)


WORK = """
    mkdir d; pgfs run -- sh -c 'for n in $(seq 300); do echo $n; done >d/counted'
    ln d/counted linked; mv d e
    pgfs run -- sh -c 'for n in $(seq 300); do echo s3cr3t-token-$n; done >secret; echo x >s3cr3t-token-name'
    for n in $(seq 300); do echo $n; done >gone; sync .pgfs
"""


def moment_inside_a_run(mount, path):
    """A write that is neither the first nor the last of its row: its version, its time and the file's size."""
    return mount.sql(f"""
        select o.version, o.at, o.size from pgfs_data.operation r, pgfs_data.one_of_run(r, 2) o
        where r.workspace = (pgfs_data.find_branch(:ws)).workspace and r.path = '{path}' and cardinality(r.earlier) > 3
        order by r.version limit 1
    """)[0].values()


def test_the_views_do_not_depend_on_how_operations_are_joined(own_machine):
    mount = own_machine.mount()
    mount.sh(WORK)
    (early, at, _), (late, *_) = (moment_inside_a_run(mount, path) for path in ("/d/counted", "/gone"))
    mount.sh(f"pgfs rollback v{late}; pgfs rollback {at}; echo more >>d/counted; pgfs rollback v{late}")
    mount.sh(f"pgfs fork side --at v{early}; pgfs restore v{early} d")
    ws = mount.workspace
    sources = [f"pgfs.{view}" for view in ("operations", "file_history", "branches", "steps")]
    sources += [f"pgfs.history('{ws}', '{path}')" for path in ("e/counted", "d/counted", "linked", "gone")]
    sources += [f"(select pgfs.version('{ws}', pgfs_data.moment_text(at)) from pgfs.operations)"]
    sources += [f"pgfs.operations_between('{ws}', 'v{early}', 'v{late}')", "pgfs_data.step_bounds(1, 1)"]
    survey = "".join(f"select t from {source} t order by t::text;" for source in sources)
    one_row_each = (
        "create temp table single as select * from pgfs_data.log; delete from pgfs_data.operation;"
        " insert into pgfs_data.operation select * from single;"
    )
    joined = own_machine.psql(survey)
    assert joined.count("\n") > 1800
    assert own_machine.psql(f"begin; {one_row_each} {survey} rollback") == joined


def test_a_moment_inside_a_run_survives_purge_gc_and_a_backup(own_machine):
    mount = own_machine.mount()
    mount.sh(WORK)
    whole, head = (mount / "linked").read_text(), mount.json("check")["head"]
    version, at, size = moment_inside_a_run(mount, "/d/counted")
    mount.sh(f"pgfs fork side --at {at}")
    backup = own_machine.scratch / "backup"
    for command in (
        "pgfs purge gone --yes",
        "echo s3cr3t-token | pgfs purge --matching - --yes",
        "pgfs gc --keep 0s",
        f"pgfs backup {backup}; pgfs backup restore {backup} --as copy",
    ):
        mount.sh(command)
        assert mount.run("cat", f"v{version}", "d/counted").stdout == whole[:size], command
        mount.run("check", "--head", head)
    for workspace in (mount.workspace, "copy"):
        own_machine.run("-w", workspace, "check")
        assert own_machine.run("-w", workspace, "cat", at, "/d/counted").stdout == whole[:size]
        assert own_machine.run("-w", workspace, "cat", "now", "/e/counted").stdout == whole
    assert own_machine.psql("select count(*) from pgfs.operations where path ~ 'gone|s3cr3t'") == "0"
