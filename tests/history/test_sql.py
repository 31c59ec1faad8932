"""The views and functions of schema pgfs."""

import hashlib
import itertools
import json
import os
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from pgfs.model import paths
from tests.support.handles import Workspace
from tests.support.harness import wait_until
from tests.support.random_operations import EXCHANGE, Generator, renameat2
from tests.support.trees import snapshot


def rows(mount, query):
    return [tuple(row.values()) for row in mount.sql(query)]


def history(mount, path):
    return rows(mount, f"select change, path, old_path, text from pgfs.history(:ws, '{path}')")


def test_file_history_has_a_row_for_each_version_that_a_person_would_see(mount):
    mount.sh("""
        { printf o; printf ne; } > a
        printf two > a
        printf three > a.tmp && mv a.tmp a
        pgfs savepoint
        mkdir d && mv a d/b && chmod 600 d/b && cat d/b
        rm d/b
        printf '\\0\\377' > binary
        echo 'agents.people = "reviewer"' | pgfs policy set -
        PGFS_ACTOR=reviewer pgfs rollback
    """)
    columns = "change, path, old_path, text, size, in_effect"
    assert rows(mount, f"select {columns} from pgfs.file_history where workspace = :ws order by version, path") == [
        ("created", "/a", None, "one", 3, True),
        ("modified", "/a", None, "two", 3, True),
        ("created", "/a.tmp", None, "three", 5, True),
        ("modified", "/a", "/a.tmp", "three", 5, True),
        ("moved", "/d/b", "/a", "three", 5, False),
        ("deleted", "/d/b", None, None, None, False),
        ("created", "/binary", None, None, 2, False),
        ("rolled back", "/a", None, "three", 5, True),
        ("rolled back", "/binary", None, None, None, True),
    ]
    where = f"where workspace = '{mount.workspace}' and path = '/binary' order by version"
    printed = mount.machine.psql(f"select branch, content, actor = 'reviewer', step from pgfs.file_history {where}")
    assert printed.splitlines() == ["main|\\x00ff|f|", "main||t|"]


def test_a_file_that_is_still_open_has_a_version_at_a_savepoint(mount):
    with open(mount / "log", "w") as log:
        log.write("first")
        log.flush()
        mount.run("savepoint")
        log.write(" second")
    assert history(mount, "log") == [("created", "/log", None, "first"), ("modified", "/log", None, "first second")]


def test_a_file_that_loses_its_name_while_open_keeps_its_last_version(mount):
    mount.sh("exec 3>a 4>b; printf first >&3; printf second >&4; rm a; touch c; mv c b")
    assert [text for _, _, _, text in history(mount, "a") + history(mount, "b")] == ["first", None, "second", ""]


def test_history_follows_renames_of_the_file_and_of_its_directories(mount):
    mount.sh("""
        mkdir -p old/sub && printf stranger > old/sub/a && mv old/sub/a elsewhere
        printf one > old/sub/a && printf other > old/other
        mv old/sub/a old/sub/b && printf stranger > old/sub/a
        printf two > old/tmp && mv old/tmp old/sub/b
        mv old new
        printf three > new/sub/b
    """)
    assert history(mount, "/new/sub/b") == [
        ("created", "/old/sub/a", None, "one"),
        ("moved", "/old/sub/b", "/old/sub/a", "one"),
        ("modified", "/old/sub/b", "/old/tmp", "two"),
        ("moved", "/new/sub/b", "/old/sub/b", "two"),
        ("modified", "/new/sub/b", None, "three"),
    ]
    assert history(mount, "absent") == []


def test_history_goes_on_through_backups_deletions_links_and_rollbacks(mount):
    mount.sh("""
        printf one > a
        mv a a~ && printf two > a && rm a~
        pgfs savepoint
        mv a b && printf three > b
        pgfs rollback
        ln a link && cat link
    """)
    mount.remount()
    mount.sh("printf four > link && rm a")
    assert history(mount, "a") == [
        ("created", "/a", None, "one"),
        ("moved", "/a~", "/a", "one"),
        ("created", "/a", None, "two"),
        ("moved", "/b", "/a", "two"),
        ("modified", "/b", None, "three"),
        ("rolled back", "/a", None, "two"),
        ("modified", "/a", None, "four"),
        ("deleted", "/a", None, None),
    ]


def test_history_follows_a_former_name_through_its_saves(mount):
    mount.sh("printf one > f && mv f f~ && printf two > f && rm f~ && mv f g")
    mount.sh("printf other > h && mv g h")
    versions = [(path, text) for _, path, _, text in history(mount, "h")]
    assert versions == [("/f", "one"), ("/f~", "one"), ("/f", "two"), ("/g", "two"), ("/h", "other"), ("/h", "two")]


def test_one_rollback_may_be_in_a_history_under_two_names(mount):
    mount.sh("printf G > g; printf F > f; pgfs savepoint; printf x > g; printf x > f; pgfs rollback; rm f; mv g f")
    restored = [(path, text) for change, path, _, text in history(mount, "f") if change == "rolled back"]
    assert restored == [("/f", "F"), ("/g", "G")]


def test_a_rollback_across_the_move_of_a_directory_restores_a_file_under_its_old_name(mount):
    mount.sh("mkdir d; printf good > d/f; touch d/same; pgfs savepoint; mv d e; printf bad > e/f; pgfs rollback")
    query = "select path, text from pgfs.file_history where workspace = :ws and change = 'rolled back' order by 1"
    assert rows(mount, query) == [("/d", None), ("/d/f", "good"), ("/e", None), ("/e/f", None)]
    assert history(mount, "d/f")[-1] == ("rolled back", "/d/f", None, "good")


def test_an_exchange_is_a_move_of_both_files(mount):
    mount.sh("printf first > a && printf second > b")
    renameat2(mount / "a", mount / "b", EXCHANGE)
    moves = "select path, old_path, text from pgfs.file_history where workspace = :ws and change = 'moved' order by 1"
    assert rows(mount, moves) == [("/a", "/b", "second"), ("/b", "/a", "first")]
    assert history(mount, "a")[-1] == ("moved", "/a", "/b", "second")


def test_operations_and_savepoints(mount):
    mount.sh("mkdir d && pgfs savepoint named -m why", env={"PGFS_ACTOR": "agent"})
    operations = "select branch, kind, path, actor, step, process from pgfs.operations"
    assert rows(mount, f"{operations} where workspace = :ws and kind <> 'init'") == [
        ("main", "mkdir", "/d", "agent", None, "mkdir")
    ]
    savepoints = "select branch, name, message, actor, created_at <= now() from pgfs.savepoints where workspace = :ws"
    assert rows(mount, savepoints) == [("main", "named", "why", "agent", True)]


def ask(workspace, query):
    connection, query = workspace.history().connection, query.replace(":ws", f"'{workspace.branch.workspace}'")
    return [tuple(row) for row in connection.call(connection.database.fetch(query))]


@pytest.mark.usefixtures("api")
def test_edits_and_their_undoing_are_versions_of_files(mount):
    mount.sh("printf P > p; printf Q > q; printf old > a")
    with Workspace.open(mount.path) as work:
        work.savepoint("start")
        work.fork("try", mount=mount.machine.scratch / "try")
        mount.sh("cd ../try; mv p t; mv q p; mv t q; printf new > a")
        work.merge("try")
        work.undo()
        work.redo()
        work.restore("start", "a")

        def versions(source, condition):
            columns = "via, change, old_path, path, text, in_effect"
            return ask(work, f"select {columns} from {source} where workspace = :ws and {condition} order by version")

        assert sorted(versions("pgfs.file_history", "via = 'merge' and path <> '/a'")) == [
            ("merge", "moved", "/p", "/q", "P", True),
            ("merge", "moved", "/q", "/p", "Q", True),
        ]
        of_a = [
            (None, "created", None, "/a", "old", True),
            ("merge", "modified", None, "/a", "new", True),
            ("undo", "rolled back", None, "/a", "old", False),
            ("redo", "rolled back", None, "/a", "new", True),
            ("restore", "modified", None, "/a", "old", True),
        ]
        assert versions("pgfs.file_history", "branch = 'main' and path = '/a'") == of_a
        assert versions("pgfs.history(:ws, '/a')", "true") == of_a
        for name in "pq":
            moves = versions(f"pgfs.history(:ws, '/{name}')", "via = 'merge'")
            assert {move[2:4] for move in moves} <= {("/p", "/q"), ("/q", "/p")}
            assert f"/{name}" in [move[3] for move in moves]
        operations = "select branch, kind, source_branch from pgfs.operations where workspace = :ws and source > 0"
        assert ask(work, f"{operations} order by at") == [
            ("try", "fork", "main"),
            ("main", "merge", "try"),
            ("main", "undo", "main"),
            ("main", "redo", "main"),
            ("main", "restore", "main"),
        ]


@pytest.mark.usefixtures("api")
def test_a_deleted_branch_is_shown_only_as_far_as_a_living_one_descends_from_it(mount):
    mount.sh("printf main > a")
    with Workspace.open(mount.path) as work:
        work.fork("child", mount=mount.machine.scratch / "child")
        with Workspace.open(mount.machine.scratch / "child") as child:
            mount.sh("printf inherited > ../child/a")
            child.savepoint("inherited")
            made = child.fork("grandchild")
            mount.sh("printf later > ../child/a")
            child.savepoint("later")
        mount.sh("pgfs unmount ../child")

        def shown():
            return [
                ask(work, f"select {columns} from pgfs.{view} where workspace = :ws order by {order}")
                for view, columns, order in (
                    ("branches", "branch, parent", "created_at"),
                    ("file_history", "branch, text, in_effect", "changed_at"),
                    ("savepoints", "name", "created_at"),
                )
            ]

        assert shown() == [
            [("main", None), ("child", "main"), ("grandchild", "child")],
            [("main", "main", True), ("child", "inherited", True), ("child", "later", True)],
            [("inherited",), ("later",)],
        ]
        base = "select base from pgfs.branches where workspace = :ws and branch = 'grandchild'"
        assert ask(work, base) == [(int(made.base),)]
        work.delete_branch("child")
        assert shown() == [
            [("main", None), ("grandchild", "child@deleted-2")],
            [("main", "main", True), ("child@deleted-2", "inherited", True)],
            [("inherited",)],
        ]
        assert ask(work, "select text from pgfs.history(:ws || '/grandchild', '/a')") == [("main",), ("inherited",)]
        work.delete_branch("grandchild")
        assert shown() == [[("main", None)], [("main", "main", True)], []]
        assert ask(work, "select distinct branch from pgfs.operations where workspace = :ws") == [("main",)]


def test_a_ref_may_be_a_timestamptz(mount):
    mount.sh("printf one > a")
    os.utime(mount / "a", ns=(0, 1_700_000_000_123_456_789))
    then = f"'{datetime.now(UTC).isoformat()}'::timestamptz"
    mount.sh("printf second > a && pgfs savepoint later")
    workspace, psql = f"'{mount.workspace}'", mount.machine.psql
    listed = psql(f"select path, kind, mode, size, extract(epoch from mtime) from pgfs.tree({workspace}, {then})")
    assert listed == f"/a|file|{stat.S_IMODE((mount / 'a').stat().st_mode)}|3|1700000000.123456"
    assert psql(f"select convert_from(pgfs.read({workspace}, '/a', {then}), 'UTF8')") == "one"
    assert psql(f"select convert_from(pgfs.read({workspace}, 'a', 'later', 1, 3), 'UTF8')") == "eco"
    assert psql(f"select pgfs.read({workspace}, '/absent', now()) is null") == "t"
    for refs in (f"{then}, now()", f"{then}, 'later'", f"'later', {then}"):
        assert psql(f"select path, change from pgfs.diff({workspace}, {refs})") == "/a|modified"


def test_the_tree_at_a_path_is_that_part_of_the_whole_tree(mount):
    mount.sh(r"mkdir -p a/b ab $'\xff'; touch a/b/c a/d ab/e $'\xff/f'")
    whole = mount.sql("select * from pgfs.tree(:ws)")
    for given, top in (("a", "/a"), ("/a/b/", "/a/b"), ("a/d", "/a/d"), (r"\xff", r"/\xff"), ("/", "")):
        below = [row for row in whole if f"{row['path']}/".startswith(f"{top}/")]
        assert mount.sql(f"select * from pgfs.tree(:ws, 'now', '{given}')") == below != []
    assert mount.sql("select * from pgfs.tree(:ws, now(), 'absent')") == []


def as_sql_sees(tree):
    """path -> (mode, a digest of the content or target)."""
    return {
        paths.as_text(os.fsencode(path)): (
            int(entry["mode"], 8),
            hashlib.sha256(entry["target"].encode()).hexdigest() if "target" in entry else entry.get("content"),
        )
        for path, entry in tree.items()
    }


def expected_diff(old, new):
    def keys(tree):
        return {(path, stat.S_ISDIR(mode)) for path, (mode, _) in tree.items()}

    def only_in(tree, other):
        return [path for path, _ in keys(tree) - keys(other) if not any(p.startswith(path + "/") for p in tree)]

    changes = [(path, "modified") for path, _ in keys(old) & keys(new) if old[path] != new[path]]
    changes += [(path, "deleted") for path in only_in(old, new)] + [(path, "added") for path in only_in(new, old)]
    return sorted(changes)


@pytest.mark.parametrize("seed", [1, 2])
def test_tree_read_and_diff_agree_with_the_mount_on_random_histories(mount, seed):
    generator, states = Generator(seed), []
    for round_number in range(12):
        for _ in range(25):
            generator.next(mount.path)(mount)
        states.append((f"@{time.time():.6f}", as_sql_sees(snapshot(mount))))
        if round_number % 4 == 3:
            mount.run("rollback", generator.random.choice(states)[0])
    mount.run("status")
    pairs = [generator.random.sample(states, 2) for _ in range(15)]
    workspace, kinds = (
        f"'{mount.workspace}'",
        {"file": stat.S_IFREG, "directory": stat.S_IFDIR, "symlink": stat.S_IFLNK},
    )

    def ask(query):
        return json.loads(mount.machine.psql(f"select coalesce(json_agg(r), '[]') from ({query}) r"))

    refs = ", ".join(f"'{ref}'" for ref, _ in states)
    listed = ask(
        f"select ref, t.*, encode(sha256(pgfs.read({workspace}, path, ref)), 'hex') as digest"
        f" from unnest(array[{refs}]) ref, pgfs.tree({workspace}, ref) t"
    )
    for ref, tree in states:
        found = {r["path"]: (kinds[r["kind"]] | r["mode"], r["digest"]) for r in listed if r["ref"] == ref}
        assert found | {"/": tree["/"]} == tree
    values = ", ".join(f"({n}, '{old[0]}', '{new[0]}')" for n, (old, new) in enumerate(pairs))
    differences = ask(f"select n, d.* from (values {values}) v(n, a, b), pgfs.diff({workspace}, a, b) d")
    for n, (old, new) in enumerate(pairs):
        assert sorted((r["path"], r["change"]) for r in differences if r["n"] == n) == expected_diff(old[1], new[1])


def test_sql_spells_paths_as_python_does(machine):
    pieces = [
        b"a",
        b"\\",
        b"x",
        b"5c",
        b"e9",
        b"41",
        b"\xe9",
        "é€😀".encode(),
        b"\xed\xa0\x80",
        b"\xf4\x90",
        b"\xc0\xaf",
        b"\n",
    ]
    choose = Generator(0).random.choices
    names = [b"".join(choose(pieces, k=6)) for _ in range(1000)]
    listed = ", ".join(f"'\\x{name.hex()}'" for name in names)
    found = machine.sql(
        f"select t, (pgfs_data.path_names(t))[1] as back from unnest(array[{listed}]::bytea[]) with ordinality u(n, i),"
        " pgfs_data.path_text(n) t order by i"
    )
    assert [row["t"] for row in found] == [paths.as_text(name) for name in names]
    assert [row["back"] for row in found] == ["\\x" + name.hex() for name in names]


def rows_read(plan):
    own = (plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)) * plan["Actual Loops"]
    return own * (plan.get("Relation Name") == "operation") + sum(map(rows_read, plan.get("Plans", ())))


def test_a_view_does_not_read_the_log_again_for_each_rollback(own_machine):
    mount = own_machine.mount()
    mount.sh("for n in $(seq 20); do touch $n-{1..30}; pgfs savepoint; touch gone; pgfs rollback; done")
    stored = int(own_machine.psql("select count(*) from pgfs_data.operation"))
    for statistics in ("select", "analyze"):
        own_machine.psql(statistics)
        for view, branch in itertools.product(("operations", "file_history"), ("", "and branch = 'main'")):
            query = f"explain (analyze, format json) select * from pgfs.{view} where workspace = '{mount.workspace}'"
            assert stored <= rows_read(json.loads(own_machine.psql(f"{query} {branch}"))[0]["Plan"]) < 8 * stored


def test_filters_on_path_and_time_use_an_index(own_machine):
    mount = own_machine.mount()
    mount.sh("pgfs savepoint")
    for number in range(3000):
        (mount / str(number)).write_text("x")
    mount.sh("mv 1 moved && pgfs savepoint full && pgfs rollback save-1 && pgfs rollback full")
    mount.sh("pgfs run -- touch in-a-step")
    own_machine.psql("analyze")
    at, version = mount.sql("select at, version from pgfs.operations order by version offset 500 limit 1")[0].values()

    conditions = ("path = '/77'", "path ^@ '/277'", "path like '/277%'")
    for source in (
        *(f"{view} where {condition}" for view in ("file_history", "operations") for condition in conditions),
        f"file_history where changed_at = '{at}'",
        "operations join (values ('/77'), ('/78')) wanted(path) using (path)",
        "steps join pgfs.operations using (workspace, step)",
        f"operations_between('{mount.workspace}', '{at}', 'v{int(version) + 5}')",
    ):
        query = f"explain (analyze, format json) select * from pgfs.{source}"
        assert 0 < rows_read(json.loads(own_machine.psql(query))[0]["Plan"]) < 300, query


def test_refs_in_a_filter_are_not_resolved_for_each_row(mount):
    mount.sh("pgfs savepoint one; for n in $(seq 1000); do echo $n; done >f; pgfs savepoint two")
    one, two = (f"pgfs.version('{mount.workspace}', '{name}')" for name in ("one", "two"))
    found, calls = mount.machine.psql(
        "set local track_functions = pl; select count(*) from pgfs.operations"
        f" where workspace = '{mount.workspace}' and kind = 'write' and version > {one} and version <= {two};"
        " select pg_stat_get_xact_function_calls('pgfs_data.resolve'::regproc)"
    ).split()
    assert int(found) == 1000
    assert 2 <= int(calls) < 10


def test_a_statement_that_polls_a_ref_sees_it_move(mount):
    now = f"pgfs.version('{mount.workspace}', 'now')"
    polling = f"""
        do $$ declare first bigint := {now}; begin
            perform pg_advisory_xact_lock(20, 20);
            while {now} = first loop perform pg_sleep(0.02); end loop;
        end $$"""
    has_begun = "select count(*) from pg_locks where locktype = 'advisory' and (classid, objid) = (20, 20)"
    with ThreadPoolExecutor() as pool:
        ended = pool.submit(mount.machine.psql, polling)
        wait_until(lambda: mount.machine.psql(has_begun) == "1")
        mount.sh("touch f; sync .pgfs")
        assert ended.result() == ""


def test_operations_between_two_refs_are_those_of_the_view(mount):
    mount.sh("seq 3 | while read n; do echo $n; done >f; pgfs savepoint one; rm f; pgfs rollback one; pgfs fork side")
    mount.sh("pgfs run --branch side -- touch elsewhere; chmod 600 f; pgfs savepoint two")
    everything = mount.sql("select * from pgfs.operations where workspace = :ws and branch = 'main' order by version")
    for first, last in ((0, len(everything) - 1), (1, 3), (2, 2), (3, 1), (2, len(everything) - 2)):
        old, new = everything[first], everything[last]
        for refs in (f"'v{old['version']}', 'v{new['version']}'", f"timestamptz '{old['at']}', '{new['at']}'"):
            found = mount.sql(f"select * from pgfs.operations_between(:ws, {refs}) order by version")
            assert found == everything[first + 1 : last + 1], refs
