"""A development database in listings, and under gc, purge, backups, quotas and eject."""

import json
import re

from tests.support.development import Shop

SECRET = "hunter2-hunter2"


def test_listings_name_the_database_and_not_its_files(shop, mount):
    shop.step("insert into item values ('pear')")
    shop.sql("checkpoint")
    mount.run("savepoint", "second")
    shop.sql("checkpoint")
    status = mount.json("status")
    assert (status["operations_since_savepoint"], status["changed_databases"]) == (0, [])
    shop.sql("insert into item values ('plum')")
    lines = re.sub(r" \[auto-\d+]", "", mount.run("log").stdout).splitlines()
    assert [line.partition("database shop ")[2] for line in lines[:4]] == [
        "changed", "changed (step 1) [second]", "changed [first]", "created",
    ]  # fmt: skip
    assert len(lines) == 5
    for command in (["steps"], ["steps", "1"], ["status"], ["rollback"]):
        assert "database shop changed" in mount.run(*command).stdout, command
    assert "(database shop)" in mount.run("du").stdout
    assert mount.json("log", "--deleted") == mount.json("steps", "1", "--reads") == []
    assert mount.run("grep", "apple", status=1).stdout == ""


def test_gc_thins_old_states_and_never_leaves_half_of_one(shop, mount):
    shop.step("create table big as select md5(n::text) from generate_series(1, 20000) n")
    shop.sql("checkpoint")
    moment = f"v{mount.json('status')['version']}"
    shop.step("update big set md5 = ''; insert into item values ('pear')")
    shop.sql("vacuum full big")
    shop.sql("checkpoint")
    latest = f"v{mount.json('status')['version']}"
    (mount / "file").touch()
    mount.run("retention", "databases=0s")
    assert mount.json("gc")["bytes"] > 0
    assert "gc has thinned database shop" in mount.refused("rollback", moment)
    assert "gc has thinned database shop" in mount.refused("db", "sql", "shop", "--at", moment, "select 1")
    mount.run("fork", "whole", "--at", latest)
    assert "Database shop was left out" in mount.run("fork", "then", "--at", moment).stderr
    assert mount.json("-w", f"{mount.workspace}/then", "db", "list") == []
    assert mount.json("export", moment, str(mount.path.parent / "out"))["omissions"] == []
    mount.run("check")
    mount.remount()
    assert shop.items() == "apple pear"
    mount.run("rollback", "first")
    assert shop.items() == "apple"


def test_a_purge_a_backup_and_an_eject_leave_a_working_database(shop, mount, machine):
    shop.sql(f"insert into item values ('{SECRET}')")
    shop.sql("checkpoint")
    (mount / "env").write_text(SECRET)
    done = json.loads(mount.run("purge", "--matching", "-", "--yes", "--json", input=SECRET).stdout)
    assert (done["paths"], (mount / "env").read_text()) == (["/env"], "*" * len(SECRET))
    (named,) = [each["detail"] for each in done["remnants"] if each["kind"] == "development-database"]
    assert named.startswith("Database shop has it")
    mount.run("purge", "--matching", "-", "--yes", input="postgresql.conf")
    assert "work only together" in mount.refused("purge", ".pgfs-layer/db/shop/data/pg_wal", "--yes", status=2)
    assert shop.items() == f"apple {SECRET}"

    file = str(mount.path.parent / "backup")
    mount.run("backup", file)
    mount.run("backup", "restore", file, "--as", f"{mount.workspace}-copy")
    copy = machine.mount("copy", "-w", f"{mount.workspace}-copy")
    assert Shop(copy).items() == f"apple {SECRET}"
    copy.run("check")
    command = machine.run("eject", str(copy.path)).stderr.partition("To get a dump: ")[2].partition(" > ")[0]
    assert SECRET in machine.execute(["sh", "-c", command]).stdout


def test_a_full_quota_refuses_only_growth(shop, mount):
    mount.run("quota", "1M")
    mount.remount()
    growth = "create table big as select md5(n::text) from generate_series(1, 100000) n"
    assert "quota exceeded" in shop.sql(growth, status=1)
    shop.sql("truncate item")
    mount.run("rollback", "first")
    assert shop.items() == "apple"
