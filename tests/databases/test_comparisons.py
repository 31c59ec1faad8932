"""db sql, db diff and db restore, and the counts in reports. The tests share one database, and fork or restore it."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

import pgfs
from pgfs.api.databases import past, summaries
from pgfs.api.stored_file import StoredFile
from tests.support.consoles import Console
from tests.support.harness import wait_until
from tests.support.mcp_client import connected

BRANCHES = "select count(*) from pgfs_data.branch b, pgfs_data.workspace w where w.id = b.workspace and w.name = :ws"
ODD = '''"Odd {x}"."we'ird""; t"'''
SCHEMA = f"""
    create type mood as enum ('good', 'bad');
    create table customer (id serial primary key, name text not null, mood mood default 'good');
    create table orders (
        id bigint generated always as identity primary key, customer int references customer, total numeric);
    create index on orders (total);
    create view large as select * from orders where total > 5;
    create schema "Odd {{x}}";
    create table {ODD} (t int, digest text);
    create table event (day int primary key, note text) partition by range (day);
    create table early partition of event for values from (0) to (10);
    create table late partition of event for values from (10) to (20);
    create function one() returns int language sql as $$ select 1; $$;
    insert into customer (name) values ('ann'), ('bob');
    insert into orders (customer, total) values (1, 9.5), (2, 1);
    insert into {ODD} values (1, 'same'), (1, 'same'), (2, e'a\\nb');
    insert into event select generate_series(0, 19), 'note';
"""


def cached_summaries(mount):
    """Other tests' workspaces share the home."""
    (workspace,) = mount.sql("select uuid from pgfs_data.workspace where name = :ws")
    return list((mount.machine.home / "cache").glob(f"*-{workspace['uuid']}/*/db-shop-*"))


class Store:
    def __init__(self, mount, workspace):
        self.mount, self.workspace = mount, workspace

    def sql(self, query, at=None):
        return self.workspace.query_database("shop", query, at=at).rows

    def diff(self, old="base", new="now"):
        """The schema's changes, and (added, changed, deleted) by table."""
        found = self.workspace.diff_database("shop", old, new)
        counts = {found.label(t.database, t.table): (t.added, t.changed, t.deleted) for t in found.tables}
        return {f"{each.change} {each.kind} {each.name}" for each in found.schema}, counts


@pytest.fixture(scope="module")
def made(mounted_pair):
    mount = mounted_pair.ours
    with pgfs.open(mount.path) as workspace:
        workspace.create_database("shop")
        workspace.query_database("shop", SCHEMA)
        workspace.savepoint("base")
        yield Store(mount, workspace)


@pytest.fixture
def store(made):
    yield made
    made.workspace.restore_database("shop", "base")


def test_the_past_is_read_only_and_leaves_nothing_behind(store):
    mount, typed = store.mount, "select id, total, null::date as day, e'a\\tb' as text from orders order by 1 limit 1"
    assert mount.run("db", "sql", "shop", "update orders set total = 0; delete from orders").stdout == "DELETE 2\n"
    assert mount.json("db", "sql", "shop", "--at", "base", typed) == [
        {"id": 1, "total": 9.5, "day": None, "text": "a\tb"}
    ]
    assert mount.json("db", "sql", "shop", typed) == []
    assert "read-only" in mount.refused("db", "sql", "shop", "--at", "base", "delete from orders")
    for attack, refusal in [
        ("commit; set default_transaction_read_only = off; commit; delete from orders", "denied"),
        ("copy orders to program 'true'", "pg_execute_server_program"),
    ]:
        with pytest.raises(pgfs.PgfsError, match=refusal):
            store.sql(attack, "base")
    with pytest.raises(pgfs.PgfsError, match="no_such"):
        store.sql("delete from event; select no_such")
    assert store.sql("select count(*) /* ; */ from event; -- ;") == [(20,)]

    branches = mount.sql(BRANCHES)
    command = [*mount.machine.program, "-C", mount.path, "db", "sql", "shop", "--at", "base"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=mount.machine.environment, text=True
    ) as shell:
        shell.stdin.write("\\echo :HOST\n")
        shell.stdin.flush()
        top = Path(shell.stdout.readline().strip())
        assert (top / "data/PG_VERSION").exists()
        shell.kill()
        wait_until(lambda: not os.path.lexists(top))
    assert mount.sql(BRANCHES) == branches


def test_a_diff_follows_renames_partitions_duplicates_and_further_databases(store):
    store.sql(f"""
        alter table customer rename to client; alter table client rename name to title;
        alter table client add age int default 3; update client set title = 'Bob' where id = 2;
        delete from {ODD} where ctid = '(0,1)'; update {ODD} set t = 3 where t = 2;
        delete from event where day < 3; update event set day = 1 where day = 15; update event set note = note;
        drop table orders cascade; alter type mood add value 'fine';
        create or replace function one() returns int language sql as 'select 2'
    """)
    store.sql("create database other")
    url = store.workspace.database_url("shop").replace("/shop?", "/other?")
    store.mount.machine.execute(["psql", "-X", url, "-c", "create table note as select 1 as n"])
    schema, counts = store.diff()
    assert counts == {
        "client": (0, 1, 0),
        ODD: (1, 0, 2),
        "event": (0, 0, 3),
        "orders": (0, 0, 2),
        "note (in other)": (1, 0, 0),
    }
    assert schema == {
        "renamed table client", "renamed column client.title", "added column client.age", "deleted table orders",
        "deleted view large", "deleted index orders.orders_total_idx", "deleted sequence orders_id_seq",
        "deleted constraint orders.orders_pkey", "deleted constraint orders.orders_customer_fkey",
        "changed type mood", "changed function one()", "added database other", "added table note",
    }  # fmt: skip
    rows = store.mount.json("db", "diff", "shop", "base", "--rows")["rows"]
    assert len(rows) == sum(map(sum, counts.values()))
    (changed,) = (row for row in rows if row["change"] == "changed")
    assert (changed["old"], changed["new"]["title"]) == ({"id": 2, "name": "bob", "mood": "good"}, "Bob")
    assert "no database 'stock'" in store.mount.refused("db", "diff", "stock", "base")


def test_a_diff_reads_only_the_pages_that_can_differ(store, monkeypatch):
    store.sql("create table bulk as select n as id, repeat('x', 900) as filler from generate_series(1, 16000) n")
    store.sql("vacuum (freeze) bulk")
    store.sql("checkpoint")
    store.workspace.savepoint("loaded")
    store.sql("delete from bulk where ctid = '(1000,1)'; insert into customer (name) values ('cy')")
    (path,), read, original = store.sql("select pg_relation_filepath('bulk')")[0], [], StoredFile.read

    def counted(file, offset, length):
        read.append(length * file.entry.path.endswith(path))
        return original(file, offset, length)

    monkeypatch.setattr(StoredFile, "read", counted)
    assert store.diff("loaded") == (set(), {"bulk": (0, 0, 1), "customer": (1, 0, 0)})
    assert 0 < sum(read) < 6 << 20  # of twice 16 MiB


def test_rows_can_change_while_their_pages_do_not(store):
    url = store.workspace.database_url("shop")
    with subprocess.Popen(["psql", "-XAtq", url], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as client:
        client.stdin.write("begin; delete from event where day = 4; checkpoint; select 'written';\n")
        client.stdin.flush()
        assert client.stdout.readline() == "written\n"
        store.workspace.savepoint("open")
        client.communicate("commit;\n")
    assert store.diff("open") == (set(), {"event": (0, 0, 1)})
    store.sql("checkpoint")
    store.workspace.savepoint("closed")
    store.sql("alter table event drop note; alter table event add note text")
    assert store.diff("closed")[1] == {"event": (0, 19, 0)}


def test_tables_come_back_with_all_that_they_need_or_not_at_all(store):
    def restore(*tables, ref="base"):
        return store.workspace.restore_database("shop", ref, tables=tables)

    store.sql("delete from orders where customer = 2; delete from customer where id = 2")
    store.sql("insert into customer (name) values ('cy'); insert into orders (customer) select max(id) from customer")
    store.workspace.savepoint("edited")
    for table, other in [("orders", "customer"), ("customer", "orders")]:
        with pytest.raises(pgfs.ConflictError) as refusal:
            restore(table)
        assert refusal.value.hint == f"add --table {other}"
    assert store.diff("edited") == (set(), {})
    restore("customer", "public.orders")
    assert store.diff() == (set(), {})  # the view is there too

    store.sql('drop view large; drop table orders, customer; drop type mood; drop schema "Odd {x}" cascade')
    store.sql("truncate event; create table extra (n int)")
    store.workspace.savepoint("dropped")
    assert "add --table customer" in store.mount.refused("db", "restore", "shop", "base", "--table", "orders", status=3)
    preview = store.workspace.restore_database("shop", "base", tables="event", dry_run=True)
    assert [(each.table, each.added) for each in preview.diff.tables] == [("event", 20)]
    options = [f"--table={each}" for each in ("orders", "customer", "event", "extra", "Odd {x}.we'ird\"; t")]
    said = store.mount.run("db", "restore", "shop", "base", *options).stdout
    assert store.diff() == ({"deleted view large"}, {})
    assert store.sql("insert into orders (customer) values (1) returning id > 2") == [(True,)]
    undo = shlex.split(said.partition("To take that back: ")[2])
    store.mount.run(*undo[undo.index("db") :])
    assert store.diff("dropped") == ({"added type mood", 'added schema "Odd {x}"'}, {})


def test_a_restored_table_loses_nothing_in_silence(store):
    store.sql("""
        create statistics both_columns on name, mood from customer; create publication feed for table customer (id);
        comment on constraint orders_customer_fkey on orders is 'kept';
        create sequence shared; create table ticket (id int primary key default nextval('shared'));
        insert into ticket default values; create unlogged table cache as select 1 as n
    """)
    store.workspace.savepoint("rich")
    store.sql("delete from ticket; alter sequence shared restart")
    assert store.workspace.restore_database("shop", "rich", tables=["customer", "ticket"]).warnings == []
    with pytest.raises(pgfs.PgfsError, match="unlogged"):
        store.workspace.restore_database("shop", "rich", tables="cache")
    assert store.sql("table cache") == [(1,)]
    store.sql("insert into ticket default values; alter table orders set unlogged")
    assert store.diff("rich") == (
        {"changed table orders", "changed sequence orders_id_seq"}, {"ticket": (1, 0, 0)}
    )  # fmt: skip
    store.sql("create view named as table customer")
    store.workspace.savepoint("viewed")
    store.sql("drop table customer cascade")
    said = store.mount.run("db", "restore", "shop", "viewed", "--table", "customer").stderr
    assert "foreign key orders_customer_fkey of orders, view named" in said


def test_a_forks_changes_are_counted_once_and_can_be_taken(store, monkeypatch):
    mount, workspace = store.mount, store.workspace
    workspace.fork("try")
    mount.run(
        "run",
        "--branch",
        "try",
        "--actor",
        "bot",
        "--",
        "pgfs",
        "db",
        "sql",
        "shop",
        "delete from event where day > 12",
    )
    assert store.sql("select count(*) from event", "try") == [(13,)]
    assert re.search(r"Database shop.*\nTABLE.*\nevent +0 +0 +7\n", mount.run("review", "try").stdout)

    mount.run("run", "--", "touch", "file")
    mount.run("run", "--", "pgfs", "db", "sql", "shop", "insert into customer (name) values ('a secret')")
    started, original = [], past.database_at
    monkeypatch.setattr(past, "database_at", lambda *given: started.append(given) or original(*given))
    assert [task.summary for task in workspace.tasks(limit=2)] == ["A file", "db shop: rows +1 ~0 -0"]
    (task,) = workspace.tasks("last")
    assert len(started) == 2
    with Console(mount.machine, cwd=mount.path) as console:
        for page in (console.get("/task", number=task.task), console.get("/step", number=task.steps[0])):
            assert "customer" in page.text.partition("Database shop")[2]
        assert "event" in console.get("/review", source="try").text.partition("Database shop")[2]
    with connected(mount.machine, cwd=mount.path, PGFS_ACTOR="robot") as agent:
        assert "db shop: rows +1 ~0 -0" in agent("tasks", limit=1)
        assert 'name="a secret"' in agent("db_diff", name="shop", old="base", rows=True)
        assert '["off"]' in agent("db_query", name="shop", query="show is_superuser")
    cached = cached_summaries(mount)
    assert cached
    assert not any(b"secret" in each.read_bytes() for each in cached)

    monkeypatch.setattr(summaries, "_PER_LISTING", 1)
    for day in (1, 2):
        mount.run("run", "--", "pgfs", "db", "sql", "shop", f"delete from event where day = {day}")
    assert [task.summary for task in workspace.tasks(limit=2)] == ["db shop: not compared", "db shop: rows +0 ~0 -1"]

    workspace.savepoint("own")
    done = workspace.restore_database("shop", "try")
    assert store.sql("select count(*) from event") == [(13,)]
    mount.run(*done.undo)
    assert store.diff("own") == (set(), {})


def test_an_agent_is_bound_by_the_policy_and_is_no_superuser(shop, mount):
    def agent(*words, status=0, sandbox=False):
        return mount.run("run", "--actor", "bot", *["--sandbox"] * sandbox, "--", "pgfs", "db", *words, status=status)

    mount.run("fork", "try")
    mount.run("policy", "set", "-", input="approval_timeout = 0\n[review]\nrequired = true\n")
    assert "drop or truncate" in agent("sql", "shop", "drop table item", status=3).stderr
    assert "argument" in agent("sql", "shop", status=3).stderr
    assert "off" in agent("sql", "shop", "insert into item values ('fig'); show is_superuser", sandbox=True).stdout
    assert mount.json("tasks", "last")[0]["databases"][0]["tables"][0]["added"] == 1
    assert "apple" in agent("sql", "shop", "--at", "first", "table item", sandbox=True).stdout
    agent("sql", "shop", "--at", "first", status=3, sandbox=True)
    agent("restore", "shop", "first", sandbox=True)
    assert shop.items() == "apple"

    shop.sql("insert into item values ('pear')")
    mount.run("run", "--branch", "try", "--", "touch", "file")
    for tables in ([], ["--table", "item"]):
        assert "take back what" in agent("restore", "shop", "first", *tables, status=3).stderr
        assert "review" in mount.refused("db", "restore", "shop", "try", *tables, status=3)
    assert shop.items() == "apple pear"

    mount.run("tasks")
    assert (cached := cached_summaries(mount))
    mount.run("purge", "--yes", "file")
    assert not any(each.exists() for each in cached)
