"""A SQLite database and its side files are one unit in every edit."""

import os
import shlex
import sqlite3

import pytest

from pgfs import EditConflictError, PgfsError
from pgfs.model import database_files
from tests.support import apps
from tests.support.databases import CREATE, READ, WAL, fill, rows_in, sql
from tests.support.pairs import files

HALF_DONE = ("pragma cache_size = 1", "begin", "update t set v = 0", fill(900), "die")


def step(pair, script, on=None):
    ran = (on or pair.main).run(["bash", "-euc", script], environment=pair.ours.machine.environment)
    assert ran.exit_status == 0
    return ran.step


def changed(edit):
    return [change.path for change in edit.changes]


@pytest.mark.parametrize(
    "statements",
    [
        (WAL, fill(300), "die"),
        (WAL, fill(300), "pragma wal_checkpoint", "delete from t where i > 5", "die"),
        (WAL, "delete from t", "vacuum", "die"),
        (WAL, fill(3), *HALF_DONE),
        HALF_DONE,
        ("pragma synchronous = off", *HALF_DONE),
        ("pragma journal_mode = persist", fill(3), "die"),
    ],
)
def test_side_files_are_read_as_sqlite_reads_them(machine, tmp_path, statements):
    machine.execute(["sh", "-c", sql(CREATE, fill(500), *statements)], cwd=tmp_path)
    main, wal, journal = (
        path.read_bytes() if path.exists() else b""
        for path in (tmp_path / name for name in ("db", "db-wal", "db-journal"))
    )
    assert wal or journal
    pending = database_files.pending(len(main), wal, journal)
    connection = sqlite3.connect(tmp_path / "db")
    connection.execute(READ).fetchall()
    connection.close()
    assert pending.applied(main, 0, pending.size) == (tmp_path / "db").read_bytes()


@pytest.mark.parametrize("path", ["db", "db-wal", "db-shm", "."])
def test_a_restore_of_any_part_takes_the_whole(pair, path):
    pair.ours.sh(sql(WAL, CREATE, fill(500)))
    clean = pair.main.version()
    pair.ours.sh(sql(fill(1000)) + ";" + sql("delete from t where i > 10", "die"))
    with_log = pair.main.version()
    pair.main.restore(clean, path)
    assert (os.listdir(pair.ours), rows_in(pair.ours)) == (["db"], 500)
    pair.main.restore(with_log, path)
    assert rows_in(pair.ours) == 20


def test_a_restore_replaces_a_main_file_whose_log_alone_differs(pair):
    pair.ours.sh(sql(WAL, CREATE, fill(5)))
    then, inode = pair.main.version(), (pair.ours / "db").stat().st_ino
    pair.ours.sh(sql(fill(5), "die"))
    pair.main.restore(then, "db")
    assert (pair.ours / "db").stat().st_ino != inode
    assert rows_in(pair.ours) == 5


def test_a_restore_removes_a_hot_journal_and_an_orphaned_log(pair):
    pair.ours.sh(sql(CREATE, fill(5)))
    then = pair.main.version()
    pair.ours.sh(sql(fill(500), *HALF_DONE))
    pair.main.restore(then, "db")
    assert rows_in(pair.ours) == 5
    pair.ours.sh(sql(WAL, fill(500), "die") + "; rm db")
    pair.main.restore(then, "db")
    assert (os.listdir(pair.ours), rows_in(pair.ours)) == (["db"], 5)


def test_a_duckdb_database_is_restored_without_its_newer_log(pair):
    def duckdb(statement, end):
        script = f"import duckdb, os; c = duckdb.connect('db'); print(c.execute('{statement}').fetchall()); {end}"
        return pair.ours.sh(shlex.join(["python", "-c", script]))

    duckdb("create table t as select 1", "c.close()")
    then = pair.main.version()
    duckdb("insert into t values (2)", "os._exit(0)")
    assert changed(pair.main.restore(then, "db")) == ["/db", "/db.wal"]
    assert duckdb("from t", "c.close()") == "[(1,)]\n"


def test_a_database_that_was_only_read_is_not_restored(pair):
    pair.ours.sh(sql(WAL, CREATE, fill(500), "die"))
    then = pair.main.version()
    for end in (["die"], []):
        pair.ours.sh(sql(READ, *end))
        assert pair.main.restore(then, ".").changes == []


def test_files_that_are_only_named_like_a_database_stay_apart(pair):
    pair.ours.sh("echo 1 | tee notes notes-journal notes-shm")
    then = pair.main.version()
    number = step(pair, "echo 2 > notes-journal")
    pair.ours.sh("echo 3 | tee notes notes-shm")
    pair.main.revert(number)
    pair.main.restore(then, "notes")
    assert files(pair.ours) == {"notes": "1", "notes-journal": "1", "notes-shm": "3"}


def test_a_directory_that_is_named_like_a_side_file_is_none(pair):
    pair.ours.sh(f"{sql(CREATE)}; mkdir db.wal; echo 1 > db.wal/f")
    pair.main.revert(step(pair, f"{sql(fill(5))}; echo 2 > db.wal/f"))
    assert (rows_in(pair.ours), files(pair.ours)["db.wal/f"]) == (0, "1")


@pytest.mark.parametrize(
    ("ignored", "paths"), [("", ()), ("", ("db",)), ("", ("db-wal",)), ("*-wal", ()), ("db-*", ("db",))]
)
def test_a_merge_takes_the_rows_in_their_log(pair, ignored, paths):
    base = f"echo '{ignored}' > .gitignore; {sql(WAL, CREATE, fill(500), 'die')}"
    pair.diverge(base, ours=sql(READ), theirs=sql(fill(7), "die"))
    assert pair.main.merge("side", *paths).ignored == []
    assert rows_in(pair.ours) == 507
    pair.main.undo()
    assert rows_in(pair.ours) == 500
    pair.main.redo()
    assert rows_in(pair.ours) == 507


def test_a_merge_skips_the_log_of_an_ignored_database(pair):
    pair.diverge(f"echo db > .gitignore; {sql(WAL, CREATE, fill(5))}", sql(fill(500)), sql(fill(7), "die"))
    edit = pair.main.merge("side")
    assert (edit.ignored, edit.changes, rows_in(pair.ours)) == (["/db"], [], 505)


@pytest.mark.parametrize(("side", "rows"), [("ours", 1000), ("theirs", 507)])
@pytest.mark.parametrize("ends", [(["die"], []), ([], ["die"])])
def test_a_merge_never_pairs_one_sides_log_with_the_others_file(pair, side, rows, ends):
    pair.diverge(sql(WAL, CREATE, fill(500)), sql(fill(500), *ends[0]), sql(fill(7), *ends[1]))
    with pytest.raises(EditConflictError) as raised:
        pair.main.merge("side")
    assert [conflict.path for conflict in raised.value.edit.conflicts] == ["/db"]
    pair.main.merge("side", prefer=side)
    assert rows_in(pair.ours) == rows


@pytest.mark.parametrize(("move", "path"), [("mv d e", "e/db"), ("mv d/db d/new", "d/new")])
def test_our_log_follows_a_database_that_theirs_moved(pair, move, path):
    pair.diverge(f"mkdir d; cd d; {sql(WAL, CREATE, fill(5))}", sql(fill(7), "die", path="d/db"), move)
    pair.main.merge("side")
    assert (rows_in(pair.ours, path), list(files(pair.ours))) == (12, [path])


def test_a_merge_driver_sees_the_rows_in_the_logs(pair, tmp_path):
    def add_theirs(path, base, ours, theirs):
        (tmp_path / "a").write_bytes(ours)
        (tmp_path / "b").write_bytes(theirs)
        script = sql("attach 'b' as b", "insert into t select * from b.t", path="a")
        pair.ours.machine.execute(["sh", "-c", script], cwd=tmp_path)
        return (tmp_path / "a").read_bytes()

    pair.diverge(sql(WAL, CREATE), sql(fill(5), "die"), sql(fill(7), "die"))
    pair.main.merge("side", drivers={"db": add_theirs})
    assert rows_in(pair.ours) == 12


@pytest.mark.parametrize("reader_ends", [[], ["die"]])
@pytest.mark.parametrize("step_ends", [[], ["die"]])
def test_a_reader_does_not_conflict_with_a_revert(pair, step_ends, reader_ends):
    pair.ours.sh(sql(WAL, CREATE, fill(500), "die"))
    number = step(pair, sql("alter table t drop column v", *step_ends))
    pair.ours.sh(sql(READ, *reader_ends))
    pair.main.revert(number)
    assert (pair.ours.sh(sql("select count(v) from t")), rows_in(pair.ours)) == ("500\n", 500)


def test_a_reader_that_rolls_back_a_journal_does_not_conflict(pair):
    pair.ours.sh(sql(CREATE, fill(500)))
    number = step(pair, sql(fill(5), *HALF_DONE))
    assert rows_in(pair.ours) == 505
    pair.main.revert(number)
    assert rows_in(pair.ours) == 500


def test_a_step_that_only_read_takes_nobodys_rows_with_it(pair):
    pair.ours.sh(sql(WAL, CREATE, fill(5), "die"))
    number = step(pair, sql(READ))
    pair.ours.sh(sql(fill(7), "die"))
    assert (pair.main.revert(number).changes, rows_in(pair.ours)) == ([], 12)


def test_a_revert_regardless_leaves_a_sound_database(pair):
    pair.ours.sh(sql(WAL, CREATE, fill(5)))
    number = step(pair, sql(fill(500)))
    pair.ours.sh(sql("delete from t where i > 400", "die"))
    pair.main.revert(number, prefer="theirs")
    assert rows_in(pair.ours) == 5


@pytest.mark.parametrize("script", ["rm db*", "rm db-wal", "rm db", "mv db old", "echo garbage > db", "rm -r ../d"])
def test_a_revert_brings_back_a_database_with_its_log(pair, script):
    pair.ours.sh(f"mkdir d; cd d; {sql(WAL, CREATE, fill(5))}; {sql(fill(7), 'die')}")
    pair.main.revert(step(pair, f"cd d; {script}"))
    assert (rows_in(pair.ours, "d/db"), list(files(pair.ours))) == (12, ["d/db"])


def test_a_revert_removes_all_files_of_a_new_database(pair):
    number = step(pair, f"mkdir d; cd d; {sql(WAL, CREATE, fill(5))}")
    pair.ours.sh(sql(READ, "die", path="d/db"))
    pair.main.revert(number)
    assert files(pair.ours) == {}


@pytest.mark.parametrize(("glob", "rows"), [("db", 1005), ("*-wal", 1005), ("*-shm", 500)])
def test_excluding_a_part_excludes_the_database(pair, glob, rows):
    pair.ours.sh(sql(WAL, CREATE, fill(500)))
    pair.main.revert(step(pair, f"{sql(fill(500))}; {sql(fill(5), 'die')}"), exclude=[glob])
    assert rows_in(pair.ours) == rows


def test_a_replay_takes_the_log_and_conflicts_with_another(pair):
    pair.diverge(sql(WAL, CREATE, fill(500)), ours=sql(READ, "die"))
    first, second = (step(pair, sql(fill(rows), "die"), pair.side) for rows in (7, 9))
    pair.main.replay(first)
    assert rows_in(pair.ours) == 507
    pair.ours.sh(sql(fill(1)))
    with pytest.raises(EditConflictError):
        pair.main.replay(second)
    pair.main.replay(second, prefer="theirs")
    assert rows_in(pair.ours) == 516


def test_an_import_replaces_a_database_whole(pair, tmp_path):
    pair.ours.sh(f"{sql(WAL, CREATE, fill(500))}; cp db {tmp_path}")
    for later in (sql(fill(5), "die"), f"{sql(fill(1000))}; {sql('delete from t where i > 10', 'die')}"):
        pair.ours.sh(later)
        assert "/db" in changed(pair.main.import_(tmp_path).edit)
        assert rows_in(pair.ours) == 500
    pair.ours.sh(sql(READ, "die"))
    assert pair.main.import_(tmp_path).edit.changes == []

    pair.ours.sh(f"cd {tmp_path}; {sql(fill(7), 'die')}")
    pair.main.import_(tmp_path)
    assert rows_in(pair.ours) == 507
    (tmp_path / "db").unlink()
    with pytest.raises(PgfsError, match="not that database itself"):
        pair.main.import_(tmp_path)


STORES = apps.STORES | {
    "sqlite-memory": apps.STORES["sqlite-wal"].replace("= wal", "= memory"),
    "duckdb-idle": apps.STORES["duckdb"] + "db.execute('checkpoint')\n",
    "lmdb-file": apps.STORES["lmdb"].replace('"data"', '"data/store", subdir=False'),
}
ANEW = sql(CREATE, path="data/store")


def count_in(mount, kind):
    with apps.running(STORES[kind], mount) as app:
        return app.count()


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize(
    ("kind", "script"),
    [
        ("sqlite-wal", f"rm data/*; {ANEW}"),
        ("sqlite-wal", f"{sql('select count(*) from orders', path='data/store')}; rm -r data; mkdir data; {ANEW}"),
        ("sqlite-wal", f"{sql(CREATE)}; rm data/store-*; mv db data/store"),
        ("sqlite-wal", "rm data/store"),
        ("sqlite-wal", "mv data/store old"),
        ("sqlite-delete", f"rm data/*; {ANEW}"),
        ("sqlite-memory", f"{sql(CREATE)}; mv db data/store"),
        ("flock", "cp data/store copy; mv copy data/store"),
        ("lmdb", "rm -r data; python -c 'import lmdb; lmdb.open(\"data\")'"),
        ("duckdb", "rm data/*"),
        ("duckdb-idle", "rm data/*"),
    ],
)
def test_a_revert_keeps_what_was_acknowledged_into_a_replaced_copy(pair, kind, script, is_killed):
    pair.ours.sh("mkdir data")
    with apps.running(STORES[kind], pair.ours) as app:
        orders = sum(app.add() for _ in range(0 if kind == "duckdb-idle" else 2))
        number = step(pair, script)
        orders += sum(app.add() for _ in range(3))
        if is_killed:
            app.process.kill()
            app.process.wait()
        pair.main.revert(number, stop_programs=True)
    assert count_in(pair.ours, kind) == orders >= 2


@pytest.mark.parametrize("then", [":", ANEW])
def test_later_rows_in_a_copy_that_the_step_changed_and_removed_conflict(pair, then):
    pair.ours.sh("mkdir data")
    with apps.running(STORES["sqlite-wal"], pair.ours) as app:
        assert app.add()
        number = step(pair, f"{sql('delete from orders', path='data/store')}; rm data/*; {then}")
        assert all(app.add() for _ in range(3))
    with pytest.raises(EditConflictError) as raised:
        pair.main.revert(number)
    assert [conflict.path for conflict in raised.value.edit.conflicts] == ["/data/store"]
    assert pair.main.revert(number, prefer="ours", dry_run=True).changes == []
    pair.main.revert(number, prefer="theirs")
    assert count_in(pair.ours, "sqlite-wal") == 1


@pytest.mark.parametrize("kind", ["lmdb", "lmdb-file"])
def test_lmdbs_lock_file_is_replaced_only_with_its_data(pair, kind, tmp_path):
    pair.diverge("mkdir data; echo 1 > a; " + shlex.join(["python", "-c", STORES[kind] + "add()"]))
    then = pair.main.version()
    pair.ours.sh(f"cp -r data {tmp_path}; chmod --reference=. {tmp_path}")
    assert count_in(pair.theirs, kind) == 1
    with apps.running(STORES[kind], pair.ours) as app:
        assert app.count() == 1
        pair.ours.sh("echo 2 > a; pgfs savepoint")
        assert changed(pair.main.restore(then, ".")) == ["/a"]
        assert pair.main.merge("side").changes == pair.main.import_(tmp_path).edit.changes == []
        assert app.add()
        pair.main.restore(then, ".", force=True)
        assert count_in(pair.ours, kind) == 1
