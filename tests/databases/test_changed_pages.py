"""A diff reads only the pages that can differ, and still finds every row."""

import subprocess

from pgfs.api.databases import past
from pgfs.api.databases.changed_pages import ChangedPages
from pgfs.api.handle import WorkspaceHandle


def pages_to_read(mount, path, old, new, toast=None):
    with WorkspaceHandle.open(mount.path) as workspace:
        history = workspace.history()
        one, other = (past.database_at(history, "shop", history.version(ref)) for ref in (old, new))
        with one as before, other as after:
            return ChangedPages.of(before, after).ranges(path, [toast])


def test_an_open_transaction_and_a_restore_cost_only_their_own_pages(shop, mount, api):
    shop.sql("alter system set full_page_writes = off")  # recovery then writes no page that is up to date
    shop.sql("alter system set shared_buffers = '128kB'")
    shop.sql("create table wide with (autovacuum_enabled = off) as select generate_series(1, 100000) id")
    mount.run("savepoint", "made")
    shop.sql("insert into item values ('pear')")
    mount.run("rollback", "made")  # restarts the server with those settings
    path = shop.sql("select pg_relation_filepath('wide')")

    for number, pause in enumerate(("", "checkpoint;")):
        shop.sql("vacuum freeze wide")
        shop.sql("checkpoint")
        with subprocess.Popen(["psql", "-XAtq", shop.url], stdin=-1, stdout=-1, text=True) as client:
            evict = "select count(*) from pg_attribute, lateral (select from pg_proc where oid = attrelid) p"
            client.stdin.write(f"begin; delete from wide where ctid = '(3,{number + 1})'; {pause} {evict};\n")
            client.stdin.flush()
            client.stdout.readline()
            shop.sql("select pg_switch_wal()")
            mount.run("savepoint", old := f"during{number}")
            client.communicate("commit;")
        mount.run("savepoint", new := f"after{number}")

        tables = mount.json("db", "diff", "shop", old, new)["tables"]
        assert [(each["table"], each["deleted"]) for each in tables] == [("wide", 1)]
        if not pause:
            assert pages_to_read(mount, path, old, new) == [range(128)]

    mount.run("db", "restore", "shop", "after0")
    shop.sql("delete from wide where ctid = '(200,1)'")
    shop.sql("checkpoint")
    assert pages_to_read(mount, path, "after0", "now") == [range(256)]
    assert pages_to_read(mount, path, "after0", "now", path) == [range(512)]  # as if long values differed too
