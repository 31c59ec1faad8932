"""What a sandbox, an agent and another user may do with a development database."""

import pytest

from tests.support import clusters
from tests.support.development import psql


def test_a_sandbox_migrates_its_own_database_and_is_no_superuser(shop, mount, machine):
    tcp = mount.run("db", "url", "shop", "--tcp").stdout.strip()
    mount.run("fork", "try")
    assert shop.sql("show is_superuser") == "on"

    def inside(query, url, *options, status=0):
        done = mount.run("run", "--sandbox", *options, "--", *psql(query), url, status=status)
        return (done.stderr if status else done.stdout).strip()

    migration = "alter table item add price int; create extension citext; show is_superuser"
    assert shop.step(migration, "--sandbox", "--no-network") == "off"
    mount.run("rollback", "first")  # which brings the rights back
    assert inside("show is_superuser", tcp) == "off"
    assert "denied" in inside("select pg_read_file('PG_VERSION')", shop.url, status=1)
    for url in (tcp, shop.url):
        assert "may log in only as shop" in inside("select 1", url.replace("//shop@", "//postgres@"), status=2)
    for url in (f"{shop.url}&port=1", f"{shop.url}/shop"):  # the sockets that pgfs itself uses
        assert "No such file" in inside("select 1", url, status=2)

    for number, url in enumerate((tcp, shop.url)):
        inside(f"insert into item values ('fork {number}')", url, "--branch", "try")
    assert shop.items() == "apple"
    assert shop.step("select count(*) from item", "--branch", "try") == "3"
    fork_tcp = machine.run("-w", f"{mount.workspace}/try", "db", "url", "shop", "--tcp").stdout.strip()
    assert "only its own branch" in inside("select 1", fork_tcp, status=2)
    mount.run("delete", "branch", "try", "--yes")

    said = mount.run("run", "--sandbox", "--", "sh", "-ec", "pgfs db list; pgfs db url shop").stdout
    assert {"DATABASE_URL", shop.url} <= set(said.split())

    shop.sql("grant pg_read_server_files to shop", shop.url.replace("//shop@", "//postgres@"))
    assert "member of a privileged role" in inside("select 1", shop.url, status=2)


def test_the_server_does_not_read_what_agents_may_not(shop, mount):
    mount.sh("echo open > notes; echo secret > .env")
    mount.run("policy", "set", "-", input='unreadable = [".env"]')
    assert shop.sql(f"select pg_read_file('{mount.path}/notes')") == "open"
    assert "Permission denied" in shop.sql(f"select pg_read_file('{mount.path}/.env')", status=1)


@pytest.mark.root
def test_another_user_is_refused(shop, mount):
    tcp = mount.run("db", "url", "shop", "--tcp").stdout.strip()
    assert "another user's" in shop.sql("select 1", tcp, status=2, user=clusters.ACCOUNT.pw_uid)
    assert "Permission denied" in shop.sql("select 1", status=2, user=clusters.ACCOUNT.pw_uid)
