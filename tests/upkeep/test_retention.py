"""The default windows, over a history that is written with the clock set back."""

import io
import tarfile
import uuid
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

import pgfs
from pgfs.api.connection import ServerConnection, chosen_dsn
from pgfs.model import clock
from pgfs.model.operations import Caller
from pgfs.store import workspaces

NOON = datetime.now(UTC).replace(hour=12, minute=0, second=0, microsecond=0)


class Past:
    def __init__(self, machine, monkeypatch):
        self.machine, self.name = machine, f"past-{uuid.uuid4().hex[:8]}"
        self.go_to(400)
        monkeypatch.setattr(clock, "time", SimpleNamespace(time_ns=lambda: int(self.now.timestamp() * 1e9)))
        with ServerConnection(chosen_dsn(None)) as connection:
            self.id = connection.call(workspaces.create(connection.database, self.name, Caller("ann"))).workspace_id
        self.ws = pgfs.open(name=self.name)

    def go_to(self, days_ago, minutes=0):
        self.now = NOON - timedelta(days=days_ago, minutes=-minutes)

    def write(self, days_ago, minutes=0, name="f"):
        """Returns a time just after it. The file holds that too."""
        self.go_to(days_ago, minutes)
        ref, stream = (self.now + timedelta(seconds=1)).isoformat(), io.BytesIO()
        with tarfile.open(fileobj=stream, mode="w") as archive:
            member = tarfile.TarInfo(name)
            member.size = len(ref)
            archive.addfile(member, io.BytesIO(ref.encode()))
        self.ws.import_(io.BytesIO(stream.getvalue()))
        return ref

    def is_kept(self, ref, name="/f"):
        try:
            assert self.ws.read(ref, name).decode() == ref
        except pgfs.ThinnedError:
            return False
        return True

    def set(self, table, columns, condition="true"):
        key = "id" if table == "workspace" else "workspace"
        self.machine.psql(f"update pgfs_data.{table} set {columns} where {key} = {self.id} and {condition}")


@pytest.fixture
def past(machine, api, monkeypatch):
    made = Past(machine, monkeypatch)
    yield made
    made.ws.close()


def test_every_moment_then_hours_then_days_are_kept(past):
    expected = {
        (300, 0): False, (200, 0): True,
        (100, 0): False, (100, 200): True,
        (40, 0): False, (40, 70): True,
        (20, 0): False, (20, 30): True, (20, 70): False, (20, 80): True,
        (9, 0): False, (9, 1): True,
        (5, 0): True, (5, 1): True, (1, 0): True,
    }  # fmt: skip
    refs = {moment: past.write(*moment) for moment in expected}
    for _ in range(2):
        past.ws.gc()
        assert {moment: past.is_kept(ref) for moment, ref in refs.items()} == expected
    assert past.ws.check().ok
    past.ws.gc(keep="3d")
    assert [moment for moment, ref in refs.items() if past.is_kept(ref)] == [(5, 1), (1, 0)]


def test_savepoints_last_by_their_risk_and_named_ones_until_deleted(past):
    lives = {"low": 14, "medium": 30, "high": 90}
    for minute, (risk, days) in enumerate((risk, lives[risk] + off) for risk in lives for off in (-1, 1)):
        past.write(300, minute)
        past.ws.savepoint(f"{risk}-{days}")
        columns = f"automatic = true, risk = '{risk}', created_at = now() - interval '{days} days'"
        past.set("savepoint", columns, f"name = '{risk}-{days}'")
    named = past.write(300, 30)
    past.ws.savepoint("named")
    past.set("savepoint", "created_at = now() - interval '300 days'", "name = 'named'")
    past.write(299)
    past.write(298)
    assert sorted(past.ws.gc().savepoints) == ["high-91", "low-15", "medium-31"]
    assert sorted(past.ws.gc(keep=0).savepoints) == ["high-89", "low-13", "medium-29"]
    assert past.ws.read("named", "/f").decode() == named


def test_a_risky_step_raises_the_savepoint_that_it_reuses(mount, api):
    with pgfs.open(mount) as ws:
        ws.run(["sh", "-c", "mkdir d; echo 1 > d/f"])
        query = (
            "select risk from pgfs_data.savepoint s join pgfs_data.workspace w on w.id = s.workspace where w.name = :ws"
        )
        assert mount.sql(query + " order by version") == [{"risk": "medium"}]
        ws.run(["rm", "-rf", "d"])
        assert mount.sql(query + " order by version") == [{"risk": "high"}, {"risk": "medium"}]


def test_a_deleted_file_is_recoverable_for_its_window(past):
    past.ws.set_retention(hourly=0, daily=0)
    refs = {}
    for days in (20, 10):
        empty = past.ws.version("now")
        refs[days] = past.write(days, name=f"gone-{days}")
        past.go_to(days, 1)
        past.ws.restore(empty, f"/gone-{days}")
        past.write(days, 2)
    past.write(1)
    past.ws.gc()
    (removal,) = past.ws.deleted()
    assert (removal.path, past.ws.read(removal.ref, removal.path).decode()) == ("/gone-10", refs[10])


def test_caches_have_shorter_rules_and_a_users_files_do_not(past):
    past.ws.set_retention(paths={"dist/": "1d", ".next/": None})
    names = ("__pycache__/a.pyc", "dist/app.js", ".next/page.js", "experiment.log", ".cache/results", "vendor.o")
    refs = {(name, days): past.write(days, n, name) for days in (6, 5, 2) for n, name in enumerate(names)}
    past.ws.gc()
    lost = [key for key, ref in refs.items() if not past.is_kept(ref, "/" + key[0])]
    assert lost == [("__pycache__/a.pyc", 6), ("dist/app.js", 6), ("dist/app.js", 5)]


def test_a_deleted_branch_comes_back_until_its_window_has_passed(past):
    past.write(300)
    for name, days in (("recent", 13), ("old", 15)):
        past.ws.fork(name)
        with pgfs.open(name=f"{past.name}/{name}") as past.ws:
            ref = past.write(200 + days)
            past.ws.savepoint("own")
        past.ws = pgfs.open(name=past.name)
        assert past.ws.delete_branch(name).expires_at > datetime.now(UTC) + timedelta(days=13)
        past.set("branch", f"deleted_at = now() - interval '{days} days'", f"name ^@ '{name}@'")
    assert past.ws.gc().branches == ["old"]
    assert [each.name for each in past.ws.deleted_branches()] == ["recent"]
    assert "can be brought back" in past.machine.refused("-w", past.name, "undelete", "branch", "old")
    past.ws.fork("recent")
    assert "--as" in past.machine.refused("-w", past.name, "undelete", "branch", "recent")
    past.machine.run("-w", past.name, "undelete", "branch", "recent", "--as", "again")
    assert past.ws.read("again@own", "/f") == past.ws.read("again", "/f") != ref.encode()
    assert past.ws.check().ok


def test_a_deleted_workspace_comes_back_until_its_window_has_passed(past, mount):
    machine = past.machine
    past.write(1)
    rows = f"select count(*) from pgfs_data.operation where workspace = {past.id}"
    past.write(0)
    past.ws.gc(keep=0)
    assert machine.sql(f"select * from pgfs.seals where workspace = '{past.name}'")
    ref = past.write(0)
    assert f"pgfs undelete workspace {past.name}" in machine.run("delete", "workspace", past.name, "--yes").stdout
    assert "undelete" in machine.refused("-w", past.name, "log")
    assert past.name not in [each.name for each in pgfs.workspaces()]
    for view in ("operations", "seals"):
        assert machine.sql(f"select * from pgfs.{view} where workspace ^@ '{past.name}'") == []
    assert mount.json("gc", "--keep", "0s")["workspaces"] == []
    assert past.name in [each.name for each in pgfs.deleted_workspaces()]
    machine.run("undelete", "workspace", past.name)
    assert machine.run("-w", past.name, "cat", "now", "/f").stdout == ref
    past.ws.delete()
    assert machine.json("-w", past.name, "gc")["workspaces"] == []
    assert machine.json("-w", past.name, "gc", "--keep", "0s", "--dry-run")["workspaces"] == [past.name]
    assert machine.psql(rows) != "0"
    past.set("workspace", "deleted_at = now() - interval '15 days'")
    assert mount.json("gc")["workspaces"] == [past.name]
    assert machine.psql(rows) == "0"


def test_old_steps_leave_the_journal_unless_their_inverse_may_be_wanted(mount, api):
    with pgfs.open(mount) as ws:
        ws.run(["touch", "a"])
        standing = ws.run(["touch", "b"], inverse="true").step
        ws.run(["touch", "c"])
        ws.set_retention(journal=0)
        assert ws.gc().steps == 0
        mount.sh("touch d")
        assert ws.gc(keep=0).steps == 2
        assert [step.step for step in ws.steps()] == [standing]


def test_retention_is_stored_and_bad_input_changes_nothing(mount):
    mount.run("retention", "moments=36h", "deleted=90d", "--path", "a=b/=2h", "--no-path", "*.o")
    stored = mount.json("retention")
    assert (stored["moments"], stored["paths"]["a=b/"], "*.o" in stored["paths"]) == (129600, 7200, False)
    for bad in (["deleted=6d"], ["deleted=91d"], ["moments"], ["moments=soon"], ["moments=off"], ["paths=1d"],
                ["--no-path", "other"], ["--path", "!x=1d"], ["hourly=1d", "every=1ms"]):  # fmt: skip
        mount.refused("retention", *bad, status=2)
    for bad in (["--keep", "-1d"], ["--keep", "off"], ["--path", "x"], ["--keep", "0s", "--path", ""]):
        mount.refused("gc", *bad, status=2)
    assert mount.json("retention") == stored
    assert "moments    36h" in mount.run("retention").stdout
    assert mount.json("retention", "--reset")["moments"] == 7 * 86400


def test_a_tree_lasts_from_when_it_stopped_being_the_present(past):
    past.write(300)
    dormant = past.write(200)
    past.write(8)
    past.ws.gc()
    assert past.ws.read("9d ago", "/f").decode() == dormant


def test_a_branch_that_is_brought_back_has_its_older_trees(past):
    past.ws.fork("b")
    main, past.ws = past.ws, pgfs.open(name=f"{past.name}/b")
    refs = [past.write(days) for days in (40, 20, 10, 1)]
    main.delete_branch("b")
    main.gc()
    main.undelete_branch("b")
    assert all(map(past.is_kept, refs))
    main.close()


def test_what_was_replaced_or_rolled_back_or_has_a_long_rule_is_recoverable(mount, api):
    with pgfs.open(mount) as ws:
        ws.set_retention(moments=0, hourly=0, daily=0, paths={"*.log": 0, "audit.log": "365d"})
        mount.sh("pgfs savepoint s; echo 1 > undone; pgfs rollback s; pgfs delete savepoint s --yes")
        mount.sh(
            "echo 2 > thesis; echo other > a; mv a thesis; echo 3 > audit.log; echo 4 > app.log; rm *.log; touch z"
        )
        ws.gc()
        found = {each.path: ws.read(each.ref, each.path[1:]) for each in ws.deleted() if each.path != "/app.log"}
        assert found == {"/undone": b"1\n", "/thesis": b"2\n", "/audit.log": b"3\n"}


@pytest.mark.parametrize(
    "setup",
    [
        "git init -q",
        "git init -q --object-format=sha256; git config index.version 4",
        "git init -q; git config core.splitIndex true",
    ],
)
def test_no_rule_applies_to_what_git_tracks(past, tmp_path, setup):
    names = ["__pycache__/tracked.pyc", "node_modules/.cache/tracked", "dist/tracked.js", "dist/built.js"]
    past.machine.execute(
        [
            "sh",
            "-ec",
            f"{setup}; mkdir -p __pycache__ node_modules/.cache dist; touch {' '.join(names[:3])}; git add .",
        ],
        cwd=tmp_path,
    )
    past.ws.set_retention(paths={"dist/": "1d"}, hourly=0, daily=0)
    empty = past.ws.version("now")
    past.ws.import_(tmp_path, "project")
    refs = {name: past.write(10, minute, f"project/{name}") for minute, name in enumerate(names)}
    for minute, name in enumerate([*names, ""]):
        past.go_to(9, minute)
        past.ws.restore(empty, f"/project/{name}")
    past.write(1)
    assert past.ws.gc().notes == []
    found = {each.path: each.ref for each in past.ws.deleted() if "/.git/" not in each.path}
    assert {path: past.ws.read(ref, path).decode() for path, ref in found.items() if "tracked" in path} == {
        f"/project/{name}": refs[name] for name in names[:3]
    }
    assert not past.is_kept(refs["dist/built.js"], "/project/dist/built.js")


def test_by_default_a_moment_with_thinned_bytecode_can_be_forked_and_rolled_back_to(past):
    past.write(5, name="__pycache__/app.pyc")
    moment = past.write(4, name="app.py")
    past.write(4, 1, name="__pycache__/app.pyc")
    past.write(1, name="app.py")
    assert past.ws.gc().files == 1
    assert past.ws.fork("then", at=moment).left_out == past.ws.rollback(moment).left_out == ["/__pycache__/app.pyc"]
    for ref in ("now", "then"):
        assert (past.ws.read(ref, "/app.py").decode(), past.ws.ls(ref, "/__pycache__")) == (moment, [])
    assert past.ws.check().ok


def test_the_former_default_for_logs_is_dropped_from_stored_rules(past):
    stored = '{"paths": [["*.log", 259200], [".cache/", 259200], [".next/", 259200], ["dist/", 86400]]}'
    past.set("workspace", f"retention = '{stored}'")
    assert list(past.ws.retention().paths) == [".next/", "dist/"]
    past.ws.set_retention(paths={"*.log": "3d"})
    assert list(past.ws.retention().paths) == [".next/", "dist/", "*.log"]


def test_rules_spare_copied_object_files_moved_directories_and_an_enclosing_repositorys_files(machine, api):
    outer = machine.scratch / "outer"
    script = "git init -q; mkdir -p work/dist; touch work/dist/tracked; git add .; rm -r work/dist"
    outer.mkdir()
    machine.execute(["sh", "-ec", script], cwd=outer)
    mount = machine.mount("outer/work", "-w", f"inner-{uuid.uuid4().hex[:8]}")
    with pgfs.open(mount) as ws:
        ws.set_retention(paths={"*.o": 0, "dist/": 0})
        mount.sh("echo 'int x;' > a.c; cc -c a.c; cp a.o blob.o; mkdir -p dist old/dist")
        mount.sh("echo 1 > dist/tracked; echo 2 > dist/built; echo 3 > old/dist/app; mv old/dist release; touch z")
        version = ws.version("now")
        mount.sh("rm -r a.o blob.o dist release")
        assert ws.gc().files == 2
        assert [ws.read(version, name) for name in ("dist/tracked", "release/app")] == [b"1\n", b"3\n"]
        assert ws.read(version, "blob.o").startswith(b"\x7fELF")


def test_a_rule_spares_what_a_file_held_under_another_name(mount, api):
    with pgfs.open(mount) as ws:
        mount.sh("echo 1 > notes.txt; touch z")
        version = ws.version("now")
        mount.sh("mv notes.txt old.log; rm old.log")
        ws.gc(keep=0, paths=["*.log"])
        assert ws.read(version, "notes.txt") == b"1\n"


def test_a_deleted_workspace_is_erased_by_its_full_name_when_the_name_is_in_use_again(past):
    past.ws.delete()
    again = past.machine.mount("again", "-w", past.name)
    again.sh("echo 1 > f; echo 2 > f")
    (gone,) = (each for each in pgfs.deleted_workspaces() if each.name == past.name)
    report = past.machine.json("-w", gone.full_name, "gc", "--keep", "0s")
    assert (report["workspaces"], len(again.sql("select 1 from pgfs.history(:ws, '/f')"))) == ([past.name], 2)
