"""A database that lives in the branch."""

import ctypes
import mmap
import os
import signal

from pgfs.daemon.services import postgres
from tests.support.development import Shop, psql
from tests.support.harness import wait_until


def test_the_url_outlasts_a_rollback_a_takeover_and_a_remount(shop, mount):
    tcp = mount.run("db", "url", "shop", "--tcp").stdout.strip()
    shop.step("insert into item values ('pear')")
    (mount / "migration.sql").touch()
    assert shop.items(tcp) == "apple pear"
    mount.run("rollback", "first")
    assert (shop.items(), os.listdir(mount)) == ("apple", [])

    started = shop.sql("select pg_postmaster_start_time()")
    os.kill(killed := mount.pid, signal.SIGKILL)
    wait_until(lambda: mount.find_daemon() not in (None, killed))
    shop.sql("insert into item values ('plum')")
    assert shop.sql("select pg_postmaster_start_time()") == started

    mount.remount()
    assert (shop.items(), shop.items(tcp)) == ("apple plum", "apple plum")
    assert Shop(mount).url == shop.url
    assert [(each["name"], each["running"]) for each in mount.json("db", "list")] == [("shop", True)]


def test_a_process_in_a_fork_never_reaches_the_original(shop, mount, machine):
    tcp = mount.run("db", "url", "shop", "--tcp").stdout.strip()
    mount.run("fork", "try")
    shop.step("insert into item values ('variable')", "--branch", "try")
    leaving = ["sh", "-c", 'cd /; exec "$@"', "sh", *psql("insert into item values ('written')"), tcp]
    assert "database of" in mount.run("run", "--branch", "try", "--", *leaving).stderr
    fork = Shop(machine.mount("fork", "-w", f"{mount.workspace}/try"))
    shop.sql("insert into item values ('inside')", cwd=fork.mount.path)
    fork.mount.run(
        "run", "--", "sh", "-c", 'cd /; exec "$@"', "sh", *psql("insert into item values ('left')"), shop.url
    )
    assert (shop.items(), fork.items(cwd=mount.path)) == ("apple", "apple inside left variable written")


def test_a_commit_is_its_clients_and_only_the_server_changes_the_files(shop, mount):
    shop.step("insert into item values ('pear')")
    shop.step("select * from item", actor="reader")
    writers = mount.sql(
        "select distinct actor, step from pgfs.operations where workspace = :ws and step is not null and path ~ 'layer'"
    )
    assert writers == [{"actor": "agent", "step": 1}]
    for attempt in (
        "echo >> $D/data/postgresql.conf",
        "rm $D/database.json",
        "mv .pgfs-layer x",
        "ln $D/database.json x",
    ):
        assert "Permission denied" in mount.sh(f"D=.pgfs-layer/db/shop; {{ {attempt}; }} 2>&1 || true"), attempt


def test_names_and_variables(shop, mount):
    assert "has a database shop already" in mount.refused("db", "create", "shop")
    for name in ("Shop", "a/b", "postgres", 'a"b', ""):
        mount.refused("db", "create", name, status=2)
    assert "secret" not in mount.refused("db", "create", "b", "--variable", "postgres://u:secret@h", status=2)
    assert mount.json("db", "create", "my-logs", "--dry-run")["variable"] == "MY_LOGS_DATABASE_URL"
    assert "has no database 'other'" in mount.refused("db", "url", "other")
    mount.run("db", "remove", "shop")
    assert "has no database 'shop'" in shop.sql("select 1", status=2)
    mount.run("rollback", "first")
    assert shop.items() == "apple"


def test_only_a_long_log_gets_a_checkpoint(shop, mount):
    data = mount / ".pgfs-layer/db/shop/data"
    direct = f"{shop.url}/shop"  # the proxy does not see these clients
    assert not postgres.has_long_log(data)
    for statement in ("insert into item select generate_series(1, 30000)", "select pg_switch_wal(); delete from item"):
        before = shop.sql("checkpoint; select redo_lsn from pg_control_checkpoint()", direct)
        assert not postgres.has_long_log(data)
        shop.sql(statement)
        moved = f"select redo_lsn > '{before}' from pg_control_checkpoint()"
        wait_until(lambda moved=moved: shop.sql(moved, direct) == "t")


def test_the_kernel_keeps_a_tables_pages_through_a_write_and_a_savepoint(shop, mount):
    shop.sql("create table wide as select id, repeat('x', 1000) from generate_series(1, 1000) id")
    file = mount / ".pgfs-layer/db/shop/data" / shop.sql("select pg_relation_filepath('wide')")
    shop.sql("vacuum freeze wide")
    shop.sql("checkpoint")
    size = len(file.read_bytes())

    shop.sql("delete from wide where id = 1; checkpoint")
    mount.run("savepoint")

    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, mmap.MAP_PRIVATE) as mapped:
        opened.read(1)  # here the kernel would notice a new mtime
        pages, start = ctypes.create_string_buffer(size // mmap.PAGESIZE), ctypes.c_char.from_buffer(mapped)
        assert ctypes.CDLL(None).mincore(ctypes.byref(start), size, pages) == 0
        del start
    assert sum(page & 1 for page in pages.raw) > len(pages) / 2
