"""A database on another server, with a password and a role that is no superuser."""

import itertools
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

import pgfs
from tests.support import clusters
from tests.support.agent import Agent
from tests.support.consoles import Console
from tests.support.harness import wait_until
from tests.support.mcp_client import connected

SCHEMA = """
    create extension citext;
    create type state as enum ('new', 'paid');
    create table item (id serial primary key, name citext unique);
    create table sale (item integer references item on delete cascade, state state, day date) partition by range (day);
    create table "sale 2026" partition of sale for values from ('2026-01-01') to ('2027-01-01');
    create index on sale (item);
    create view sold as select name from item join sale on item = id;
    create table bulk as select n, md5(n::text) from generate_series(1, 20000) n;
    insert into item (name) values ('apple'), ('pear');
    alter table item add check (name <> 'pear') not valid;
    grant select on item to clerk;
    insert into sale values (1, 'paid', '2026-05-05');
    select lo_from_bytea(4242, 'large');
"""
PASSWORD = quote(clusters.PASSWORD, safe="")
_numbers = itertools.count()


@pytest.fixture(scope="module")
def provider():
    with clusters.Site("/tmp") as site:
        site.callback(shutil.rmtree, site.directory)
        started = site.primary(autovacuum="off", fsync="off", log_statement="all", log_line_prefix="%a ")
        started.sql("create role clerk")
        yield started


class Remote:
    """A database of its own on the server, which the mount's .env names."""

    def __init__(self, server, mount):
        self.server, self.mount, self.name = server, mount, f"shop{next(_numbers)}"
        server.sql(f"create database {self.name} owner app")
        self.url = f"postgresql://app:{PASSWORD}@127.0.0.1:{server.port}/{self.name}"
        self.sql(SCHEMA)
        self.write_env(f"{self.url}?schema=public")

    def write_env(self, url):
        (self.mount / ".env").write_text(f'# the shop\r\nexport DATABASE_URL="{url}"\r\n')

    def sql(self, statements):
        return self.server.sql("set role app", statements, database=self.name)

    def psql(self, statements):
        """A shell command."""
        return f"psql -XAtq '{self.url}' -c \"{statements}\""

    def items(self):
        return self.sql("select string_agg(name, ' ' order by name) from item")

    def dump(self):
        script = self.mount.machine.execute([self.server.site.programs / "pg_dump", self.url]).stdout
        return re.sub(r"(?m)^\\(un)?restrict .*", "", script)

    def dumps(self):
        """How often the server has been dumped."""
        return self.server.log().count("COPY public.bulk (n, md5) TO stdout")

    def items_at(self, ref):
        """As the snapshot's file has them."""
        at = self.mount / ".pgfs/at" / ref / ".pgfs-layer/db/shop/snapshot"
        script = self.mount.machine.execute(["pg_restore", "-at", "item", "-f-", at]).stdout
        return " ".join(sorted(re.findall(r"^\d+\t(\w+)$", script, re.MULTILINE)))

    def set_policy(self, text):
        (path := self.mount.machine.scratch / "policy.toml").write_text(text)
        self.mount.run("policy", "set", path)


@pytest.fixture
def remote(provider, mount):
    remote = Remote(provider, mount)
    mount.run("db", "attach", "shop", "--url-from", "DATABASE_URL")
    return remote


def test_a_savepoint_takes_a_snapshot_only_of_what_has_changed(remote, mount):
    first, dumps = mount.json("savepoint"), remote.dumps()
    assert (mount.json("savepoint")["version"], remote.dumps()) == (first["version"], dumps)

    remote.sql("update item set name = name where id = 1")
    assert (mount.json("savepoint")["version"], remote.dumps()) == (first["version"], dumps + 1)

    remote.sql("select nextval('item_id_seq')")  # which takes no transaction id
    assert mount.json("savepoint")["version"] != first["version"]

    chunks = (
        "select count(*) from pgfs_data.chunk c join pgfs_data.workspace w on w.id = c.workspace"
        f" where w.name = '{mount.workspace}'"
    )
    before = int(mount.machine.psql(chunks))
    remote.sql("create table added (); insert into item (name) values ('fig')")
    mount.unmount()
    mount.machine.run("-w", mount.workspace, "savepoint", "unmounted")
    mount.mount()
    assert (remote.items_at(first["name"]), remote.items_at("unmounted")) == ("apple pear", "apple fig pear")
    assert int(mount.machine.psql(chunks)) - before <= 4  # the contents, the manifest, and two small tables

    statements = re.findall(r"^pgfs LOG:  [^:]*: \s*(\w+)", remote.server.log(), re.MULTILINE)
    assert {word.lower() for word in statements} <= {"select", "set", "begin", "lock", "prepare", "execute", "with",
                                                     "copy", "declare", "fetch", "show", "close"}  # fmt: skip
    stored = b"".join(path.read_bytes() for path in (mount / ".pgfs-layer").rglob("*") if path.is_file())
    stored += b"".join(path.read_bytes() for path in (mount.machine.home / "attached").glob("*.json"))
    assert b"s3cret" not in stored + mount.log_text().encode()


def test_an_agents_tasks_and_clients_get_snapshots_though_it_cannot_read_the_url(remote, mount, request):
    remote.set_policy('unreadable = [".env"]')
    mount.run("hooks", "install", "claude", "--project")
    request.addfinalizer((agent := Agent(mount, "claude")).close)
    remote.sql("insert into item (name) values ('fig')")
    agent.event("UserPromptSubmit", prompt="go")
    assert agent.shell("cat .env")[0] == 1
    remote.sql("insert into item (name) values ('kiwi')")
    dumps = remote.dumps()
    assert (agent.shell("echo 1 > file"), remote.dumps()) == ((0, ""), dumps)
    assert agent.shell(remote.psql("insert into item (name) values ('lime')")) == (0, "")
    agent.event("Stop")

    saved = mount.json("savepoints")[-1]["name"]
    assert [remote.items_at(ref) for ref in ("step:1^", "step:3^", saved)] == [
        "apple fig pear", "apple fig kiwi pear", "apple fig kiwi lime pear"
    ]  # fmt: skip
    assert "s3cret" not in mount.run("steps", "--json").stdout
    assert agent.told == []

    remote.server.sql("create table secret ()", database=remote.name)
    assert agent.shell(remote.psql("select 1")) == (0, "1\n")
    assert "shop got no snapshot. pg_dump failed: permission denied for table secret" in agent.told[0][1]
    assert "permission denied" in mount.json("db", "list")[0]["failure"]
    remote.set_policy("fail_closed = true")
    assert "permission denied for table secret" in agent.shell(remote.psql("select 1"))
    assert agent.shell("true") == (0, "")
    assert "got no snapshot" in mount.run("run", "--", "true").stderr  # a person goes on

    remote.server.sql(f"drop database {remote.name}")  # the connection that pgfs keeps must not prevent that


def test_what_cannot_be_protected_is_refused(provider, mount):
    remote = Remote(provider, mount)
    assert "--max-size" in mount.refused("db", "attach", "shop", "--max-size", "1MiB", status=3)
    assert "neither in the environment" in mount.refused("db", "attach", "shop", "--url-from", "NONE", status=2)
    assert "s3cret" not in mount.refused("db", "attach", "shop", "--url-from", remote.url, status=2)
    wrong = {"DATABASE_URL": remote.url.replace("s3cret", "s3cret-wrong")}
    refusal = mount.refused("db", "attach", "shop", env=wrong)
    assert "authentication failed" in refusal
    assert "s3cret" not in refusal
    remote.sql("alter table item enable row level security, force row level security")
    assert "BYPASSRLS" in mount.refused("db", "attach", "shop")
    remote.sql("alter table item no force row level security")
    remote.set_policy('unreadable = [".env"]')
    mount.refused("db", "attach", "shop", env={"PGFS_ACTOR": "agent"}, status=3)
    assert mount.json("db", "list") == []


def test_a_fork_takes_a_copy_with_the_variable(remote, mount):
    assert "DATABASE_URL" in mount.refused("db", "url", "shop", status=2)
    assert (
        mount.run("run", "--", "printenv", "DATABASE_URL", env={"DATABASE_URL": remote.url}).stdout == remote.url + "\n"
    )
    assert "--from" in mount.run("fork", "try").stderr
    remote.sql("insert into item (name) values ('fig')")
    mount.machine.run("-w", f"{mount.workspace}/try", "db", "create", "own", "--from", "shop")
    script = 'psql -XAtq "${DATABASE_URL:?}" -c "delete from item where id = 1" -c "select name from item order by 1"'
    done = mount.run("run", "--branch", "try", "--", "sh", "-c", script, env={"DATABASE_URL": remote.url})
    assert (done.stdout, done.stderr, remote.items()) == ("fig\npear\n", "", "apple fig pear")
    mount.machine.run("-w", f"{mount.workspace}/try", "stop", "--all", status=None)


def offered(done):
    """The arguments of the command that a rollback or a revert has printed."""
    found = re.search(r"now differs.*: pgfs .*(db restore shop v\d+)", done.stderr)
    assert found, done.stderr
    return found[1].split()


def test_a_restore_asks_is_all_or_nothing_and_can_be_undone(remote, mount, workspace):
    mount.run("savepoint", "first")
    original = remote.dump()
    remote.sql("drop schema public cascade; create schema other; create table other.kept as select 1 a")
    wrecked = remote.dump()
    command = offered(mount.run("rollback", "first"))

    asked = mount.run(*command, status=2)
    assert "deleted table other.kept" in asked.stdout
    assert "--yes" in asked.stderr
    with pytest.raises(pgfs.PgfsError, match="in production"):
        workspace.restore_database("shop", "first")
    assert remote.dump() == wrecked

    remote.server.sql("alter role clerk rename to gone")  # so the last statement, a grant, fails
    try:
        assert 'Nothing was restored: role "clerk" does not' in mount.run(*command, "-y", status=1).stderr
    finally:
        remote.server.sql("alter role gone rename to clerk")
    assert remote.dump() == wrecked

    done = mount.json(*command, "--yes")
    assert remote.dump() == original
    assert "Nothing differs" in mount.run(*command).stdout
    mount.run(*done["undo"], "--yes")
    assert remote.sql("table other.kept; select to_regclass('item') is null") == "1\nt"


def test_tables_are_restored_with_their_rights_and_an_agent_needs_approval(remote, mount, workspace):
    mount.run("savepoint", "first")
    remote.sql("insert into bulk values (0, 'stays')")
    expected = remote.dump()
    remote.sql("drop table sale cascade; drop type state; delete from item; revoke all on item from clerk")
    previews = []

    def confirm(planned):
        previews.append(planned.diff.summary)
        remote.sql("insert into item (name) values ('late')")
        return True

    done = workspace.restore_database("shop", "first", tables=["item", "sale"], confirm=confirm)
    remote.sql("create view sold as select name from item join sale on item = id")
    assert remote.dump() == expected
    assert re.fullmatch(r"db shop: \d+ schema changes, rows \+3 ~0 -0", *previews)
    assert remote.items_at(done.undo[3]) == "late"

    remote.sql("delete from item")
    with ThreadPoolExecutor() as pool:
        arguments = "db", "restore", "shop", "first", "--yes"
        refusal = pool.submit(mount.run, *arguments, env={"PGFS_ACTOR": "robot"}, status=3)
        wait_until(lambda: refusal.done() or mount.json("approvals"), 90)
        (waiting,) = mount.json("approvals")
        mount.run("approve", str(waiting["id"]), "--deny")
        assert "approval" in refusal.result().stderr
    assert (remote.items(), "rows +3 ~0 -1" in waiting["action"]) == ("", True)


def test_another_server_at_the_address_is_not_overwritten(mount):
    with clusters.Site("/tmp") as first, clusters.Site("/tmp") as second:
        servers = []
        for site in (first, second):
            site.callback(shutil.rmtree, site.directory)
            servers.append(site.primary(fsync="off"))
            servers[-1].sql("set role app", f"create table item as select {len(servers)} as number")
        old, new = servers
        (mount / ".env").write_text(f"DATABASE_URL=postgresql://app:{PASSWORD}@127.0.0.1:{old.port}/shop")
        mount.run("db", "attach", "shop")
        mount.run("savepoint", "first")
        new.stop()
        old.stop()
        assert "may differ" in mount.run("rollback", "first").stderr
        new.port = old.port
        new.start()
        assert "--force" in mount.refused("db", "restore", "shop", "first", "--yes", status=3)
        mount.run("db", "restore", "shop", "first", "--yes", "--force")
        assert new.sql("table item") == "1"


def test_tasks_reviews_and_queries_read_the_snapshots(remote, mount):
    script = remote.psql("insert into sale values (2, 'new', '2026-06-06')") + "; pgfs savepoint; touch file"
    mount.run("run", "--", "sh", "-c", script)
    mount.run("run", "--", "touch", "other")
    remote.sql("insert into item (name) values ('fig')")
    mount.run("savepoint")
    assert [[(t["table"], t["added"]) for each in task["databases"] for t in each["tables"]]
            for task in mount.json("tasks")] == [[("sale", 1)], []]  # fmt: skip
    ref = offered(mount.run("revert", "--task", "1"))[-1]
    assert mount.json("db", "sql", "shop", "--at", ref, "select count(*) from sale") == [{"count": 1}]

    mount.run("fork", "try")
    mount.run("run", "--branch", "try", "--", "sh", "-c", remote.psql("alter table bulk add note text"))
    assert [each["name"] for each in mount.json("review", "try")["databases"][0]["schema"]] == ["bulk.note"]
    with Console(mount.machine, cwd=mount.path) as console:
        assert "<code>sale</code>" in console.get("/task", number=1).body.decode()
        assert "bulk.note" in console.get("/review", source="try").text

    mount.run("run", "--", "sh", "-c", remote.psql("update item set name = 'lime' where name = 'fig'"))
    assert '"fig" -> "lime"' in mount.run("db", "diff", "shop", "task:last^", "task:last", "--rows").stdout
    remote.sql("insert into item (name) values ('kiwi')")
    with connected(mount.machine, cwd=mount.path, PGFS_ACTOR="robot") as agent:
        assert "kiwi" in agent("db_query", name="shop", query="select name from item")
    assert "snapshot" in mount.refused("db", "sql", "shop", "delete from item")
    assert remote.items() == "apple kiwi lime pear"
