"""Tokens. Tables, views and functions come from the catalog, so a new one is tried too."""

import contextlib
import itertools
import json
import os
import re
from urllib.parse import urlsplit

import asyncpg
import pytest

import pgfs
from pgfs.model.dsn import Dsn
from tests.conftest import _machines
from tests.support.tenants import COMMON, SECRET, Landlord

RUN_AS_OWNER = {
    "granted", "commit_batch_checked", "open_segment_checked", "checkpoint_checked", "create_token", "revoke_token",
    "dismiss_role", "origin", "open_segment_without", "note_misdated", "repair_chunks", "add_reads",
}  # fmt: skip
NOBODY = 987654
TRACE = re.compile(f"{SECRET}|{SECRET.encode().hex()}")


@pytest.fixture(scope="module")
def house(request):
    for make in _machines(request):
        machine = make()
        with pytest.MonkeyPatch.context() as patch, contextlib.closing(Landlord(machine)) as landlord:
            patch.setenv("PGFS_HOME", str(machine.home))
            landlord.furnish()
            yield landlord


def outcome(session, query):
    try:
        return sorted(map(str, session.rows(query)))
    except asyncpg.PostgresError as error:
        return f"{error.sqlstate} {error}"


def plan(session, query):
    """Its nodes."""
    nodes = [json.loads(session.value(f"explain (analyze, format json) {query}"))[0]["Plan"]]
    for node in nodes:
        nodes += node.get("Plans", [])
    return nodes


def test_nothing_in_the_catalog_is_left_open(house):
    unprotected = house.sql.column(
        "select relname from pg_class c where oid = any($1::text[]::regclass[])"
        " and not (relrowsecurity and exists (select from pg_policy where polrelid = c.oid))",
        house.relations("rpmf"),
    )
    assert unprotected == [], "call pgfs_data.protect for it in its migration"
    for view in house.relations("v"):
        assert "security_invoker=true" in house.sql.value(
            f"select reloptions from pg_class where oid='{view}'::regclass"
        )
    as_owner = house.sql.rows(
        "select proname, proconfig from pg_proc where prosecdef and pronamespace::regnamespace::text ^@ 'pgfs'"
    )
    assert dict(as_owner) == {name: ["search_path=pg_catalog, pg_temp"] for name in RUN_AS_OWNER}
    assert [table for table, rows in house.contents(house.theirs).items() if not rows] == [], "add a row to SEEDS"


@pytest.mark.parametrize("access", ["read", "write", "admin"])
def test_a_second_tenant_gets_nothing_from_any_table_or_view(house, access):
    tenant, before = house.session(house.dsns[access]), house.contents(house.theirs)
    for relation in house.relations("rpv"):
        seen = " ".join(tenant.column(f"select t::text from {relation} t"))
        assert not TRACE.search(seen), relation
    for table, key in house.tables().items():
        assert tenant.column(f"select distinct {key} from {table}") == [house.ours], table
        row = house.sql.value(f"select to_jsonb(t) from {table} t where {key} = {house.theirs} limit 1")
        copy = (
            f"select * from jsonb_populate_record(null::{table}, $row${row}$row$::jsonb || '{{{{\"{key}\": {{}}}}}}')"
        )
        copy = copy.replace(row, row.replace("{", "{{").replace("}", "}}"))
        for statement in (
            f"insert into {table} {copy}",
            f"insert into {table} {copy} on conflict do nothing",
            f"update {table} set {key} = {{}}",
        ):
            refusal = tenant.refusal(statement.format(house.theirs))
            assert refusal == tenant.refusal(statement.format(NOBODY)), statement
            assert refusal or statement.startswith("update pgfs_data.pin"), statement  # it has none to move
        for statement in (f"delete from {table}", f"update {table} set {key} = {house.ours}"):
            result = outcome(tenant, f"{statement} where {key} = {house.theirs} returning 1")
            assert result == [] or result.startswith("42"), statement
        assert "permission denied" in tenant.refusal(f"truncate {table} cascade")
    assert house.contents(house.theirs) == before


def test_no_function_tells_another_tenants_workspace_from_none(house):
    tenant, before = house.session(house.dsns["admin"]), house.contents(house.theirs)
    calls = list(zip(house.calls(house.theirs, SECRET), house.calls(NOBODY, "nobody"), strict=True))
    for aimed, astray in calls:
        answers = (str(outcome(tenant, call)) for call in (aimed, astray))
        first, second = (
            re.sub(rf'{SECRET}(?=\\?"| is in|\.)|nobody|\d\d:\d\d:[\d.]+', "", answer) for answer in answers
        )
        assert first == second, aimed
    assert house.contents(house.theirs) == before
    # The same calls do tell the owner.
    read = next(aimed for aimed, _ in calls if "pgfs.read(" in aimed)
    assert COMMON[1:2].encode().hex() in house.sql.value(read)


def test_plans_and_statistics_count_no_other_tenants_paths_or_content(house):
    house.sql.execute("; ".join(f"analyze {table}" for table in house.tables()))
    tenant = house.session(house.dsns["admin"])
    assert tenant.rows("select from pg_stats where schemaname = 'pgfs_data'") == []
    sampled = " ".join(house.sql.column("select s::text from pg_stats s where schemaname = 'pgfs_data'"))
    assert "entry_version" in sampled
    assert not TRACE.search(sampled)
    assert SECRET not in str(tenant.rows("select * from pg_stat_activity") + tenant.rows("select * from pg_roles"))
    probes = (
        "operation where path = '/{}'",
        "operation where path ^@ '/{}'",
        "operation where path = any (array['/{}'])",
        "chunk where data = '{}'",
        "step where command = '{}'",
        "token where name = '{}'",
        "operation where path || '' = '/{}'",
        "operation where path || '' ^@ '/{}'",
        f"entry_version where workspace = {house.theirs} and directory = 1 and name = '{{}}'",
        f"chunk where workspace = {house.theirs} and hash = sha256('{{}}')",
        f"branch where workspace = {house.theirs} and name = '{{}}'",
    )
    for scans, verb, probe in itertools.product(("seqscan", "indexscan"), ("select", "delete"), probes):
        if verb == "delete" and probe.startswith("token"):
            continue
        tenant.execute(f"reset all; set enable_{scans} = off")
        right, wrong = (
            [
                {key: value for key, value in node.items() if "Rows" in key or "Loops" in key}
                for node in plan(tenant, f"{verb} from pgfs_data.{probe.format(guess)}")
            ]
            for guess in (SECRET, "hush-husk")
        )
        assert right == wrong, (scans, verb, probe)


def test_a_writer_changes_and_deletes_nothing_through_any_table_or_function(house):
    writer, before = house.session(house.dsns["write"]), house.contents(house.ours)
    others = {"N": "coalesce({0}, 0) - 1", "S": "coalesce({0}, '') || 'x'", "B": "not {0}", "D": "'2001-01-01'"}
    others |= {"bytea": "'x'", "uuid": "gen_random_uuid()", "json": "'[1]'", "jsonb": "'[1]'", "A": "'{{x}}'"}
    others |= {"_int8": "'{{7}}'", "_uuid": "array[gen_random_uuid()]", "E": "'admin'"}
    for table in house.tables().keys() - {"pgfs_data.supervisor", "pgfs_data.member"}:
        statements = [f"delete from {table}", f"insert into {table} select * from {table}"]
        for column, type_, category in house.sql.rows(
            "select quote_ident(attname), typname, typcategory::text"
            " from pg_attribute join pg_type t on t.oid = atttypid"
            f" where attrelid = '{table}'::regclass and attnum > 0 and attname !~ '^lease_'"
        ):
            statements.append(f"update {table} set {column} = {(others.get(type_) or others[category]).format(column)}")
        for statement in statements:
            result = outcome(writer, f"{statement} returning 1")
            assert result[:5] in ("PF003", "42501", "428C9", "23505") or (table, result) == ("pgfs_data.pin", []), (
                statement
            )
    for call in house.calls(house.ours, "ours"):
        if "next_entry" not in call:
            outcome(writer, call)
    assert house.contents(house.ours) == before


def test_a_reader_writes_nothing_but_its_own_rows(house):
    reader = house.session(house.dsns["read"])
    for table, key in house.tables().items():
        column = "name" if key == "id" else key
        has_own_rows = table in ("pgfs_data.pin", "pgfs_data.member")
        for statement in (
            f"delete from {table}",
            f"update {table} set {column} = {column}",
            f"insert into {table} select * from {table}",
            f"select from {table} for update",
        ):
            result = outcome(reader, statement)
            assert result[:5] in ("PF003", "42501", "428C9") or (has_own_rows and result == []), statement
    pins = house.contents(house.ours)["pgfs_data.pin"]
    pin = f"insert into pgfs_data.pin values ({house.ours}, gen_random_uuid(), {{}}, now())"
    assert reader.refusal(pin.format("null"))
    reader.execute(pin.format("pgfs_data.first_version(1)"))
    assert reader.execute("update pgfs_data.pin set expires_at = now()") == "UPDATE 1"
    assert reader.execute("delete from pgfs_data.pin") == "DELETE 1"
    assert house.contents(house.ours)["pgfs_data.pin"] == pins


def test_a_reader_can_follow_a_branch_and_cannot_get_in_the_way_of_its_writers(house):
    reader, writer = (house.session(house.dsns[access]) for access in ("read", "write"))
    join = (
        f"insert into pgfs_data.member values ({house.ours}, gen_random_uuid(), 1, 'here', null, {{}}, now(), null, 0)"
    )
    writer.execute(join.format("true"))
    assert reader.refusal(join.format("true"))
    reader.execute(join.format("false"))
    assert reader.refusal("update pgfs_data.member set writes = true")
    assert reader.refusal("update pgfs_data.branch set lease_holder = gen_random_uuid()")
    joined = "where place = 'here'"  # whether the seeded member is still there depends on the tests before
    assert reader.execute(f"update pgfs_data.member set seen_at = '2001-01-01' {joined}") == "UPDATE 1"
    assert reader.execute(f"delete from pgfs_data.member {joined}") == "DELETE 1"
    assert writer.execute(f"delete from pgfs_data.member {joined}") == "DELETE 1"


def test_a_writer_cannot_forge_the_past(house):
    writer, ws = house.session(house.dsns["write"]), house.ours
    head, number = writer.rows("select head, next_segment from pgfs_data.branch b, pgfs_data.workspace where b.id = 1")[
        0
    ]
    holder = "'00000000-0000-0000-0000-000000000001'"

    def rows(table, **changes):
        given = json.dumps({"version": head + 1} | changes)
        return f"array[jsonb_populate_record((select t from pgfs_data.{table} t limit 1), '{given}')]"

    def operation(**changes):
        lone = dict.fromkeys(("earlier", "span", "source", "detail"))
        return rows("operation", **lone | {"at": writer.value("select now()").isoformat()} | changes)

    def commit(at=head, operations=None, inodes="'{}'", entries="'{}'", blocks="'{}'", chunks="'{}'"):
        return (
            f"update pgfs_data.branch set lease_holder = {holder};"
            f"select 1 / pgfs_data.commit_batch({ws}, 1, {at}, {holder}, 1, sha256(''), {operations or operation()},"
            f" {inodes}, {entries}, {blocks}, {chunks})::integer"
        )

    def start(segment, name="null", inodes="'{}'"):
        return (
            f"update pgfs_data.branch set lease_holder = {holder};"
            "update pgfs_data.workspace set next_segment = next_segment + 1;"
            f"select pgfs_data.open_segment(({ws}, {segment}), {name}, {holder}, 1, sha256(''),"
            f" {operation(version=number << 36)}, {inodes})"
        )

    def decision(kind, verdict, number=f"pgfs_data.next_entry({ws})"):
        return (
            "insert into pgfs_data.decision (workspace, id, branch, at, kind, action, verdict)"
            f" values ({ws}, {number}, 1, now(), '{kind}', 'x', '{verdict}');"
        )

    for honest in (
        commit(inodes=rows("inode_version", last_version=head + 1), entries=rows("entry_version")),
        commit(
            blocks=rows("block_version"),
            chunks=f"array[({ws}, sha256('a'), 'a', null, null, null, null, null, null)::pgfs_data.chunk]",
        ),
        commit(operations=operation(version=head + 3, earlier=[7, 1])),
        start(f"{number}, 1, {head - 1}, {head}"),
        start(f"{number}, {number}, {head}, null", "'bisect-0123abcd'")
        + f"; update pgfs_data.branch set name = name || '@deleted-' || id, deleted_at = now() where id = {number}",
        decision("approval", "waiting") + "update pgfs_data.decision set verdict = 'abandoned' where kind = 'approval'",
    ):
        assert writer.refusal(honest) is None
    assert "division by zero" in writer.refusal(commit(at=head - 1, operations=operation(version=head)))
    for forgery in (
        commit(operations=operation(version=head + 2)),
        commit(operations=operation(version=(2 << 36) + 1)),
        commit(operations=operation(workspace=house.theirs)),
        commit(operations=operation(at="2001-01-01")),
        commit(operations=operation(at="infinity")),
        commit(operations=operation(earlier=[7])),
        commit(operations=operation(version=head + 3, earlier=[7 | 1 << 16, 1])),
        commit(operations="'{}'"),
        commit(inodes=rows("inode_version", version=head, last_version=head + 1)),
        commit(inodes=rows("inode_version", last_version=head + 2)),
        commit(entries=rows("entry_version", version=head)),
        commit(entries=rows("entry_version", version=2 << 36)),
        commit(entries=rows("entry_version", workspace=house.theirs)),
        commit(blocks=rows("block_version", version=head)),
        commit(chunks=f"array[({ws}, sha256('a'), 'b', null, null, null, null, null, null)::pgfs_data.chunk]"),
        commit(
            chunks=f"array[({house.theirs}, sha256('a'), 'a', null, null, null, null, null, null)::pgfs_data.chunk]"
        ),
        f"insert into pgfs_data.chunk values ({ws}, sha256('a'), 'b')",
        f"insert into pgfs_data.chunk values ({ws}, sha256('a'), null, gen_random_uuid(), 0, 1, 1)",
        f"insert into pgfs_data.pack values ({ws}, 1, gen_random_uuid(), pgfs_data.origin(), 'stored')",
        f"insert into pgfs_data.pack values ({ws}, 1, gen_random_uuid(), gen_random_uuid())",
        "update pgfs_data.pack set state = 'stored'",
        "update pgfs_data.bucket set purges = 0",
        start(f"{number}, 1, {head - 1}, {head - 1}"),
        start(f"{number}, 1, {head - 1}, null"),
        start(f"{number}, {number}, {head + 1}, null", "'fork'"),
        start(f"{number + 1}, {number + 1}, {head}, null", "'fork'"),
        start(f"{number}, {number}, {head}, null", "'fork'", rows("inode_version", version=head, last_version=head)),
        f"select pgfs_data.checkpoint_if_wasteful({ws}, 1, {head + 1})",
        f"insert into pgfs_data.checkpoint values ({ws}, 1, {head}, '{{}}', '{{}}')",
        f"insert into pgfs_data.thinned values ({ws}, false, {head}, {head})",
        f"insert into pgfs_data.seal values ({ws}, 2, now(), 'purge', null, '', '')",
        f"insert into pgfs_data.policy values ({ws}, pgfs_data.next_entry({ws}), '', now())",
        f"insert into pgfs_data.savepoint values ({ws}, 1, 'later', {head + 1}, now())",
        "update pgfs_data.workspace set next_segment = next_segment + 1000",
        "update pgfs_data.branch set name = name || '@deleted-' || id, deleted_at = now() where id = 2",
        "update pgfs_data.step set status = 'running', ended_at = null",
        decision("step", "allowed", number=0),
        decision("approval", "approved"),
        decision("approval", "waiting") + "update pgfs_data.decision set verdict = 'approved' where kind = 'approval'",
        decision("brake", "waiting") + "update pgfs_data.decision set verdict = 'abandoned' where kind = 'brake'",
    ):
        assert str(writer.refusal(forgery)).startswith("PF003"), forgery


def test_what_runs_as_the_owner_ignores_a_tenants_search_path(house):
    writer = house.session(house.dsns["write"])
    writer.execute(
        "create domain pg_temp.bytea as pg_catalog.bytea check (current_user = session_user);"
        "create domain pg_temp.int8multirange as pg_catalog.int8multirange check (current_user = session_user)"
    )
    assert (
        writer.refusal(f"select pgfs_data.checkpoint_if_wasteful({house.ours}, 1, pgfs_data.first_version(1))") is None
    )


def test_a_tenants_listings_go_by_index(house):
    reader = house.session(house.dsns["read"])
    reader.execute("set enable_seqscan = off")
    view = "'{[1,99999999999]}'"
    conditions = {
        (node.get("Index Name"), column)
        for query in (f"entries_at({house.ours}, 1, {view})", f"stamped_inodes({house.ours}, {view})")
        for node in plan(reader, f"select * from pgfs_data.{query}")
        for column in re.findall(r"\w+", node.get("Index Cond", ""))
    }
    assert {("entry_version_by_version", column) for column in ("workspace", "directory", "version")} <= conditions


def test_each_token_works_at_its_level_and_no_further(house):
    house.workspace("lived-in", "plain")
    machine = house.machine
    with house.open(house.dsn, "lived-in") as owner:
        dsns = {access: owner.create_token(access).dsn for access in ("read", "write", "admin")}
    work = machine.mount("work", "-w", "lived-in", env={"PGFS_DSN": dsns["write"]})
    with pgfs.open(work) as writer:
        (work / "big").write_bytes(big := os.urandom(2 << 20))
        for _ in range(300):
            (work / "passing").touch()
            (work / "passing").unlink()
        writer.savepoint("big", attachments={"note": b"hello"})
        writer.fork("try")
        with writer.step("edit") as step:
            (work / "common").write_text("changed\n")
        assert writer.run(["sh", "-c", "echo ran > ran"], inverse="true").exit_status == 0
        assert [read.path for read in writer.reads(writer.run(["cmp", "plain", "plain"]).step)] == ["/plain"]
        writer.revert(step.number)
        assert ((work / "common").read_text(), (work / "ran").read_text()) == (COMMON, "ran\n")
        with house.open(dsns["write"], "lived-in/try") as fork:
            assert [change.path for change in fork.merge("main").changes] == ["/ran"]
        writer.rollback("start")
        assert sorted(os.listdir(work)) == ["common", "plain"]
        for erasing in (
            lambda: writer.delete_savepoint("big"),
            lambda: writer.delete_branch("try"),
            lambda: writer.set_policy(""),
            lambda: writer.create_token("read"),
            lambda: writer.revoke_token("read-1"),
            writer.delete,
        ):
            with pytest.raises(pgfs.RefusedError, match="takes an admin"):
                erasing()
        assert [token.name for token in writer.tokens()] == ["write-1"]

    with house.open(dsns["read"], "lived-in") as reader, pgfs.open(work, dsn=dsns["read"]) as inside:
        assert next(reader.log("common")).kind == "rollback"
        assert [change.path for change in reader.diff("start", "big")] == ["/big"]
        assert {match.path for match in reader.grep("changed", ["common"])} == {"/common"}
        assert reader.check().problems == []
        reader.export("big", machine.scratch / "exported")
        assert (machine.scratch / "exported/big").read_bytes() == big
        for writing in (
            reader.savepoint,
            inside.savepoint,
            lambda: reader.rollback("big"),
            lambda: reader.fork("mine"),
            lambda: reader.merge("try"),
            lambda: reader.run(["true"]),
            lambda: reader.import_(machine.scratch / "exported"),
            lambda: pgfs.mount(machine.scratch / "refused", "lived-in/try", dsn=dsns["read"]),
        ):
            with pytest.raises(pgfs.RefusedError, match="may only read"):
                writing()
        for name in (SECRET, "free"):
            with pytest.raises(pgfs.RefusedError, match="cannot create one"):
                pgfs.mount(machine.scratch / "refused", name, dsn=dsns["write"])
    past = machine.mount("past", "-w", "lived-in", "--at", "big", env={"PGFS_DSN": dsns["read"]})
    assert (past / "big").read_bytes() == big
    for mount in (past, work):
        pgfs.unmount(mount)

    with house.open(dsns["admin"], "lived-in") as admin:
        admin.set_policy("# stricter\n")
        admin.delete_savepoint("big")
        admin.delete_branch("try")
        roles = [token.role for token in admin.tokens() if token.access != "admin"]
        assert admin.gc(keep=0).chunks
        assert admin.check().ok
        admin.delete()
        with pytest.raises(pgfs.RefusedError, match="deleted"):
            house.open(dsns["write"], "lived-in")
        pgfs.undelete_workspace("lived-in", dsn=dsns["admin"])
        with house.open(dsns["write"], "lived-in") as writer, pytest.raises(pgfs.RefusedError, match="admin"):
            writer.gc(keep=0)
        admin.delete(now=True)
    assert house.sql.rows("select from pg_roles where rolname = any($1)", roles) == []
    assert sorted(summary.name for summary in pgfs.workspaces(dsn=house.dsn)) == [SECRET, "ours"]


def test_revoking_ends_a_tokens_sessions_and_its_role(house):
    with house.open(house.dsns["admin"]) as admin:
        token = admin.create_token("read", "it's; brief")
        session = house.session(token.dsn)
        assert urlsplit(token.dsn).password not in f"{token} {admin.tokens()} {house.contents(house.ours)}"
        with pytest.raises(pgfs.PgfsError, match="already"):
            admin.create_token("read", token.name)
        with pytest.raises(pgfs.PgfsError, match="no token named"):
            admin.revoke_token(SECRET)
        assert admin.revoke_token(token.name, dry_run=True).dry_run
        assert session.column("select distinct workspace from pgfs.workspaces") == ["ours"]
        assert admin.revoke_token(token.name).sessions_left == 0
    with pytest.raises((asyncpg.InterfaceError, asyncpg.PostgresError, OSError)):
        session.rows("select")
    with pytest.raises(pgfs.UnavailableError, match="authentication failed"):
        house.open(token.dsn)
    assert house.sql.rows("select from pg_roles where rolname = $1", token.role) == []


def test_an_expired_token_gets_errors_and_no_successor_outlasts_it(house):
    with house.open(house.dsn) as owner:
        token = owner.create_token("admin", "brief", expires="1h")
        session = house.session(token.dsn)
        with house.open(token.dsn) as admin:
            assert admin.create_token("admin", "heir").expires_at == token.expires_at
        assert house.sql.value("select rolvaliduntil from pg_roles where rolname = $1", token.role) == token.expires_at
        house.sql.execute("update pgfs_data.token set expires_at = now() where name = 'brief'")
        assert "expired" in session.refusal(f"select from pgfs_data.entries_at({house.ours}, 1, '{{[1,9]}}')")
        assert [each.name for each in owner.tokens() if each.expired] == ["brief"]
        with pytest.raises(pgfs.UsageError, match="expired already"):
            owner.create_token("read", expires="2001-01-01")


def test_a_token_made_through_a_service_stands_alone(house, tmp_path, monkeypatch):
    own = Dsn.parse(house.dsn).settings | {"sslmode": "disable"}
    (services := tmp_path / "services").write_text("[house]\n" + "".join(f"{k}={v}\n" for k, v in own.items()))
    with monkeypatch.context() as patch:
        patch.setenv("PGSERVICEFILE", str(services))
        patch.setenv("PGSSLMODE", "require")
        with house.open("service=house") as owner:
            dsn = owner.create_token("read", "travelling").dsn
    services.unlink()
    assert "sslmode=disable" in dsn
    with house.open(dsn) as reader:
        assert reader.read("now", "/common") == COMMON.encode()


def test_an_existing_role_gets_a_token_and_outlives_it(house):
    guest = house.server.uri("guest", database="house")
    with pytest.raises(pgfs.RefusedError, match="no token"):
        house.open(guest)
    with house.open(house.dsns["admin"]) as admin, pytest.raises(pgfs.RefusedError, match="Only the owner"):
        admin.create_token("read", role="guest")
    with house.open(house.dsn) as owner:
        for role, cause in (("pgfs", "get round"), ("landlord", "get round"), ('no"body', "no role")):
            with pytest.raises(pgfs.PgfsError, match=cause):
                owner.create_token("read", role=role)
        assert urlsplit(owner.create_token("read", "guest", role="guest").dsn).password is None
        session = house.session(guest)
        assert session.value("select pgfs.read('ours', '/common')") == COMMON.encode()
        assert owner.revoke_token("guest").sessions_left == 1
    assert "permission denied" in session.refusal("select pgfs.read('ours', '/common')")


def test_the_commands_on_the_private_server(mount, api):
    made = mount.run("token", "create", "--read", "--expires", "7d")
    (dsn,) = made.stdout.splitlines()
    assert "accidents" in made.stderr or mount.machine.dsn
    assert "may only read" in mount.refused("--dsn", dsn, "savepoint", status=3)
    assert "may not create a token" in mount.refused("token", "create", "--admin", status=3, env={"PGFS_ACTOR": "bot"})
    assert "exactly one" in mount.refused("token", "create", "--read", "--write", status=2)
    assert mount.run("token", "list").stdout.splitlines()[1].split()[:2] == ["read-1", "read"]
    assert not mount.json("token", "revoke", "read-1")["dry_run"]
