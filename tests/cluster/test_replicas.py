"""Reading from a hot standby, also while it lags."""

import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import clusters
from tests.support.fleets import contents
from tests.support.harness import wait_until
from tests.support.outcomes import errno_of
from tests.support.trees import timestamp


def save(mount, name, script):
    mount.sh(script)
    return "v" + mount.json("savepoint", name)["version"]


def test_a_lagging_replica_shows_whole_trees_and_refuses_what_it_has_not_reached(machines, site):
    primary = site.primary()
    standby = site.standby(primary)
    mount, reader = machines(dsn=primary.dsn()).mount(), machines(dsn=standby.dsn())
    save(mount, "first", "mkdir d; echo one >d/a")
    standby.catch_up(primary)
    past = reader.mount("past", "-w", "work", "--at", "first")
    assert (past / "d/a").read_text() == "one\n"

    standby.pause()
    second = save(mount, "second", "echo two >d/a; echo new >b")
    moment = timestamp()
    assert past.sh("cat .pgfs/at/now/d/a; ls .pgfs/savepoints") == "one\nfirst\n"
    assert "ask the primary" in reader.refused("-w", "work", "cat", "second", "d/a")
    for ref in (second, moment):
        assert "has not reached" in reader.psql(f"select * from pgfs.tree('work', '{ref}')", status=1)
    view = f"pgfs_data.view_of(1, {second[1:]})"
    assert "has not reached" in reader.psql(f"select pgfs_data.readable(1, {view})", status=1)

    refusals = standby.log().count("has not reached")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(reader.run, "-w", "work", "cat", second, "d/a")
        wait_until(lambda: standby.log().count("has not reached") > refusals)
        standby.resume()
        assert waiting.result().stdout == "two\n"
    mount.sh("sleep 1; pgfs savepoint")  # the branch has not changed since, but the replica can now tell
    assert (past / f".pgfs/at/{moment}/b").read_text() == "new\n"
    past.unmount()
    assert "read-only transaction" not in standby.log()


@pytest.mark.parametrize("is_pooled", [False, True])
def test_commands_that_read_write_nothing_and_the_others_are_refused(machines, site, is_pooled):
    primary, here = site.primary(), machines.scratch
    standby = site.standby(primary)
    mount = machines(dsn=primary.dsn()).mount()
    reader = machines(dsn=(site.pooler(standby) if is_pooled else standby).dsn())
    assert "Asynchronous" in mount.machine.run("doctor").stdout
    save(mount, "first", "mkdir d; echo one >d/a; head -c 3M /dev/urandom >big")
    save(mount, "second", "pgfs run -- sh -c 'echo two >d/a'")
    mount.unmount()
    standby.catch_up(primary)

    for words in (
        "log", "log d/a", "cat first d/a", "diff first second", "ls first d", "grep one", "blame d/a", "hash first",
        "savepoints", "branches", "workspaces", "steps", "cat step:1 d/a", "check", "du d", "token list",
    ):  # fmt: skip
        ours, theirs = (machine.run("-w", "work", *words.split()).stdout for machine in (mount.machine, reader))
        assert ours == theirs or words == "workspaces"
    reader.run("-w", "work", "export", "first", here / "out")
    assert (here / "out/d/a").read_text() == "one\n"
    reader.run("-w", "work", "backup", here / "backup")
    assert reader.sql("select count(*) as n from pgfs.tree('work', 'first')") == [{"n": 3}]
    assert "is a standby" in reader.run("doctor").stdout
    assert "read-only transaction" not in standby.log()

    for words in ("savepoint", "rollback first", "fork side", "gc --keep 0s", f"mount {here}/writable"):
        assert "name the primary" in reader.refused("-w", "work", *words.split())
    assert not (here / "writable").exists()


def test_a_ref_that_stays_out_of_reach_is_refused_everywhere(machines, site):
    primary = site.primary()
    standby = site.standby(primary)
    mount, reader = machines(dsn=primary.dsn()).mount(), machines(dsn=standby.dsn())
    save(mount, "first", "echo one >a")
    standby.catch_up(primary)
    past = reader.mount("past", "-w", "work", "--at", "first")
    standby.pause()
    second, moment = save(mount, "second", "echo two >a"), timestamp()
    commands = [("cat", moment, "a"), ("diff", "first", second), ("mount", machines.scratch / "later", "--at", moment)]
    commands += [("sql", f"select pgfs.read('work', '/a', '{moment}')"), ("export", moment, machines.scratch / "out")]
    with ThreadPoolExecutor(len(commands)) as pool:
        said = pool.map(lambda words: reader.refused("-w", "work", *words), commands)
        assert not (past / f".pgfs/at/{moment}/a").exists()
        assert all("has not reached" in text for text in said)

    # A snapshot from before the replay must not be vouched for by what was replayed after it.
    mount.sh("sleep 1; pgfs savepoint")
    with ThreadPoolExecutor(1) as pool:
        slow = f"select pgfs.read('work', '/a', '{moment}' || left(s::text, 0)) from pg_sleep(3) s"
        asked = pool.submit(reader.psql, slow, status=1)
        wait_until(lambda: standby.sql("select true from pg_stat_activity where wait_event = 'PgSleep'"))
        standby.resume()
        assert "has not reached" in asked.result()
    assert (past / f".pgfs/at/{moment}/a").read_text() == "two\n"


def test_each_pause_in_the_stream_leaves_a_tree_that_the_primary_had(machines, site):
    primary, here = site.primary(), machines.scratch
    standby = site.standby(primary)
    mount, reader = machines(dsn=primary.dsn()).mount(), machines(dsn=standby.dsn())
    (here / "source").mkdir()
    mount.sh("pgfs savepoint empty")
    standby.catch_up(primary)
    script = f"""
        until test -e {here}/enough; do
            for n in $(seq 30); do head -c 200K /dev/urandom >{here}/source/$n; done
            pgfs import {here}/source d; pgfs rollback empty
        done
    """
    seen = {}
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(mount.sh, script)
        try:
            while (len(seen) < 12 or len(set(seen.values())) < 3) and not writing.done():
                standby.pause()
                (row,) = reader.sql("select pgfs.version('work', 'now')::text v, count(*) n from pgfs.tree('work')")
                assert row["n"] in (0, 31)
                seen["v" + row["v"]] = reader.run("-w", "work", "hash", "now").stdout
                standby.resume()
                time.sleep(0.05)
        finally:
            (here / "enough").touch()
        writing.result()
    assert len(set(seen.values())) > 2
    assert seen == {version: mount.run("hash", version).stdout for version in seen}


def test_a_past_mount_that_moves_to_a_replica_which_lacks_its_tree_fails_instead_of_showing_another(machines, site):
    primary = site.primary()
    ahead, behind = site.standby(primary, "ahead"), site.standby(primary, "behind")
    mount = machines(dsn=primary.dsn()).mount()
    save(mount, "first", "mkdir d e f; echo one | tee d/a e/a f/a")
    behind.catch_up(primary)
    behind.pause()
    save(mount, "second", "echo two | tee d/a e/a f/a")
    ahead.catch_up(primary)
    reader = machines(dsn=clusters.dsn(ahead.port, behind.port), PGFS_STALL_SECONDS="3")
    past = reader.mount("past", "-w", "work", "--at", "second")

    ahead.stop()
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        (past / "d/a").read_text()
    assert "has not reached" in behind.log()
    behind.resume()
    behind.catch_up(primary)
    assert (past / "d/a").read_text() == "two\n"


def test_a_promoted_standby_refuses_a_tree_that_it_never_received(machines, site):
    primary = site.primary()
    standby = site.standby(primary)
    mount = machines(dsn=primary.dsn()).mount()
    save(mount, "first", "mkdir d; echo one >d/a")
    standby.catch_up(primary)
    standby.stop()
    save(mount, "second", "echo two >d/a")
    mount.unmount()
    past = machines(dsn=clusters.dsn(primary.port, standby.port)).mount("past", "-w", "work", "--at", "second")

    primary.stop()
    standby.start()
    standby.sql("select pg_promote()")
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        (past / "d/a").read_text()
    assert "The database does not have v" in next(past.machine.home.glob("mounts/*/daemon.log")).read_text()
    assert past.machine.run("-w", "work", "cat", "first", "d/a").stdout == "one\n"


@pytest.mark.parametrize("ends_session", [False, True])
def test_a_query_that_conflicts_with_recovery_is_repeated(machines, site, ends_session):
    primary = site.primary()
    standby = site.standby(primary, max_standby_streaming_delay=0)
    mount, reader = machines(dsn=primary.dsn()).mount(), machines(dsn=standby.dsn())
    save(mount, "first", "echo one >a")
    standby.catch_up(primary)
    query = "select n from (select count(*) as n from pgfs.tree('work')) t, pg_sleep(n + 1)"
    if ends_session:  # as a conflict inside a subtransaction does
        sleeper = "begin perform pg_sleep(2); return 1; exception when division_by_zero then return 0; end"
        primary.sql(f"create function nap() returns integer language plpgsql as '{sleeper}'")
        standby.catch_up(primary)
        query = "select count(*) + nap() - 1 as n from pgfs.tree('work')"
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(reader.sql, query)
        wait_until(lambda: standby.sql("select true from pg_stat_activity where wait_event = 'PgSleep'"))
        primary.sql("vacuum full pgfs_data.branch")
        assert asked.result() == [{"n": 1}]
    assert f"{'terminating connection' if ends_session else 'canceling statement'} due to conflict" in standby.log()


@pytest.mark.parametrize("is_pooled", [False, True])
def test_a_read_only_mount_follows_a_branch_on_a_replica(machines, site, is_pooled):
    primary = site.primary()
    standby = site.standby(primary)
    mount, reader = machines(dsn=primary.dsn()).mount(), (site.pooler(standby) if is_pooled else standby).dsn()
    save(mount, "first", "mkdir d; echo one >d/a")
    standby.catch_up(primary)
    follower, first = machines(dsn=reader).mount("follower", "-w", "work", "--read-only"), contents(mount)
    assert errno_of((follower / "b").touch) == errno.EROFS

    standby.pause()
    save(mount, "second", "mv d e; echo two >e/a")
    assert contents(follower) == first
    standby.resume()
    wait_until(lambda: contents(follower) == {"e": None, "e/a": b"two\n"})
    mount.run("rollback", "first")
    wait_until(lambda: contents(follower) == first)
    assert follower.json("status")["problem"] is None
    follower.run("health")

    mount.unmount()
    standby.catch_up(primary)
    standby.sql("select pg_promote()")
    machines(dsn=standby.dsn()).mount("promoted", "-w", "work").sh("echo new >b; sync b")
    wait_until(lambda: contents(follower) == first | {"b": b"new\n"})
