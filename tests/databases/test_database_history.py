"""A development database is one unit in reverts, undos and merges."""

import shlex
import subprocess
import sys

from tests.support.development import psql

HOUSEKEEPING = ("select * from item for update", "analyze item", "vacuum freeze item", "checkpoint")
LAZILY = "set synchronous_commit = off; "
DATABASE = {
    "path": "/.pgfs-layer/db/shop",
    "change": "modified",
    "kind": "database",
    "old_path": None,
    "similarity": None,
}


def insert(name):
    return f"insert into item values ('{name}')"


def keep_house(shop):
    shop.machine.execute([*psql("select 1"), *(word for each in HOUSEKEEPING for word in ("-c", each)), shop.url])


def test_steps_are_reverted_from_the_latest_back_despite_housekeeping(shop, mount):
    shop.step(insert("pear"))
    shop.step("alter table item add price int; " + insert("plum"))
    keep_house(shop)
    assert "step 2 of agent has changed it since" in mount.run("revert", "--step", "1", status=3).stdout
    preview = mount.json("revert", "--step", "2", "--dry-run")
    assert (preview["changes"], preview["effects"]) == ([DATABASE], [])
    keep_house(shop)
    assert "database shop changed" in mount.run("revert", "--step", "2", "--expect", preview["expect"]).stdout
    assert shop.items() == "apple pear"
    keep_house(shop)
    version = mount.json("revert", "--step", "1")["version"]
    assert shop.items() == "apple"

    (mount / "later").touch()
    mount.run("undo", f"v{version}")
    assert shop.items() == "apple pear"
    shop.sql(insert("fig"))
    conflict = mount.run("redo", status=3).stdout
    assert "--ours keeps database shop" in conflict
    assert "loses every change since" in conflict
    assert "stays as it is" in mount.run("revert", "--step", "1", "--ours").stderr
    assert shop.items() == "apple fig pear"
    mount.run("revert", "--step", "1", "--theirs")
    assert shop.items() == "apple"


def test_a_commit_that_the_server_writes_is_not_overlooked(shop, mount):
    shop.step(LAZILY + insert("pear"))
    mount.run("revert", "--step", "1")
    assert shop.items() == "apple"
    shop.step(insert("plum"))
    shop.sql(LAZILY + insert("fig"))
    mount.run("revert", "--step", "2", status=3)
    shop.step("select * from item")
    assert mount.json("revert", "--step", "3")["version"] is None
    assert shop.items() == "apple fig plum"


def test_a_failed_run_and_a_failed_block_take_their_commits_back(shop, mount, machine):
    failing = ["sh", "-c", 'touch made; "$@" "${DATABASE_URL:?}"; exit 1', "sh", *psql(insert("pear"))]
    mount.run("run", "--rollback-on-failure", "--", *failing, status=1)
    assert (shop.items(), (mount / "made").exists()) == ("apple", False)
    block = "import pgfs, subprocess, sys\nwith pgfs.open().atomic():\n subprocess.run(sys.argv[1:]); 1 / 0"
    failed = machine.execute([sys.executable, "-c", block, *psql(insert("plum")), shop.url], cwd=mount.path, status=1)
    assert failed.stderr.endswith("ZeroDivisionError: division by zero\n")
    assert shop.items() == "apple"
    shop.step(insert("fig"), "--inverse", "psql --no-such-option")
    assert mount.json("undo", "step:2")["effects"] == []
    assert shop.items() == "apple"


def test_a_rollback_a_removal_and_a_creation_are_undone(shop, mount):
    (mount / "migration").touch()
    shop.sql(insert("pear"))
    preview = mount.json("rollback", "first", "--dry-run")
    assert DATABASE in preview["changes"]
    keep_house(shop)
    for is_alone in (True, False):
        version = mount.json("rollback", "first", *["--expect", preview["expect"]] * is_alone)["version"]
        keep_house(shop)
        if not is_alone:
            (mount / "later").touch()
        mount.run("undo", f"v{version}")
        assert (shop.items(), (mount / "migration").exists()) == ("apple pear", True)
    version = mount.json("db", "remove", "shop")["version"]
    (mount / "later").unlink()
    mount.run("undo", f"v{version}")
    assert shop.items() == "apple pear"
    created = mount.sql("select min(version) as v from pgfs.operations where workspace = :ws and kind = 'edit'")[0]["v"]
    mount.run("undo", f"v{created}", status=3)
    mount.run("undo", f"v{created}", "--theirs")
    assert mount.json("db", "list") == []
    mount.run("redo")
    assert shop.items() == "apple pear"


def test_a_merge_a_replay_and_a_restore_leave_it_alone(shop, mount):
    mount.run("fork", "try")
    shop.step("analyze item", "--branch", "try")
    assert mount.json("merge", "try")["warnings"] == []
    shop.step(insert("pear"), "--branch", "try")
    assert "db restore shop try" in mount.run("merge", "try").stderr
    assert "db restore shop step:2" in mount.run("replay", "--step", "2").stderr
    for path in (".pgfs-layer", ".pgfs-layer/db/shop/data/base"):
        assert "pgfs db restore" in mount.refused("restore", "try", path, status=2)
    mount.run("restore", "try", ".")
    assert shop.items() == "apple"


def test_an_agent_may_roll_back_housekeeping_but_not_a_persons_commit(shop, mount):
    shop.step(insert("pear"))
    keep_house(shop)
    mount.run("run", "--actor", "agent", "--", "pgfs", "rollback", "first")
    shop.sql(insert("fig"))
    refusal = mount.run("run", "--actor", "agent", "--", "pgfs", "rollback", "first", status=3).stderr
    assert "did to database shop" in refusal
    assert shop.items() == "apple fig"


def test_a_commit_that_a_steps_backend_wrote_for_another_client_is_not_lost(shop, mount):
    shop.sql("alter system set wal_writer_delay = '10s'")
    shop.sql("select pg_reload_conf()")
    shop.step(f"begin; savepoint one; {insert('pear')}; commit")
    command = [*mount.machine.program, "-C", mount.path, "run", "--actor", "agent", "--", "psql", "-XAtq", shop.url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=mount.machine.environment, **pipes) as agent:
        print(f"begin; {insert('plum')} returning name;", file=agent.stdin, flush=True)
        assert agent.stdout.readline() == "plum\n"
        shop.sql(LAZILY + insert("fig"))
        agent.communicate("select pg_switch_wal(); commit;\n")
    refusal = mount.run("revert", "--step", "2", status=3)
    assert "cannot tell" in refusal.stdout
    assert "take back the database too" in refusal.stderr


def test_the_moment_before_a_task_is_before_its_commits_and_repeats_no_id(shop, mount):
    shop.sql("create table seeded (id serial primary key); insert into seeded default values")
    shop.sql("insert into seeded default values")
    lazy = shlex.join([*psql(LAZILY + "delete from item"), "-c", "checkpoint", shop.url])
    mount.run("run", "--actor", "agent", "--", "sh", "-c", f"{lazy} && touch made")
    assert mount.json("tasks", "last")[0]["databases"][0]["tables"][0]["deleted"] == 1
    mount.run("rollback", "task:last^")
    assert shop.items() == "apple"
    assert int(shop.sql("insert into seeded default values returning id")) > 2
