"""Drills."""

import json

import pytest

import pgfs
from pgfs.transfer import mounted_tree
from tests.transfer.samples import awkward_tree


def test_a_drill_reads_the_savepoint_runs_the_command_and_leaves_only_its_record(pair, sql):
    awkward_tree(pair.ours / "awkward")
    pair.main.savepoint("good")
    (pair.ours / "later").touch()
    before = pair.main.version()

    done = json.loads(pair.ours.sh("pgfs drill --json -- sh -c 'test ! -e later && rm awkward/.env && echo noise'"))
    assert (done["passed"], done["ref"], done["exit_status"]) == (True, "good", 0)
    assert done["hash"] == pair.main.hash("good").hash
    assert done["bytes"] > 22 << 20
    assert pair.main.version() == before
    assert [branch.name for branch in pair.main.branches()] == ["main", "side"]
    assert sql("select passed, ref from pgfs.drills where workspace = $1", pair.main.name) == [(True, "good")]


def test_a_drill_of_backups_erases_its_workspace_and_reports_what_fails(pair, sql, tmp_path):
    (pair.ours / "f").write_text("backed up")
    full = pair.main.backup(tmp_path / "1")
    (pair.ours / "f").write_text("in the increment")
    increment = pair.main.backup(tmp_path / "2", since=full.path)
    (pair.ours / "f").write_text("live")

    arguments = "drill", "now", "--backup", full.path, increment.path, "--", "sh", "-c", "cat f; exit 7"
    said = pair.ours.run(*arguments, status=1).stderr
    assert said.startswith("in the incrementpgfs: Drill ")
    (tmp_path / "1").write_bytes((tmp_path / "1").read_bytes()[:-1])
    cut = pair.main.drill(backups=[full.path])
    failed, last = pair.main.drills(limit=2)
    assert (failed.passed, failed.exit_status, failed.backup) == (False, 7, increment.id)
    assert last == cut
    assert "cut short" in cut.problem
    left = "select from pgfs_data.workspace w join pgfs_data.branch b on b.workspace = w.id where w.name ^@ 'drill-'"
    assert sql(f"{left} and b.name = 'side'") == []


def test_a_damaged_chunk_fails_a_drill_and_a_backup(pair, sql, tmp_path):
    (pair.ours / "f").write_bytes(b"precious")
    pair.main.savepoint("cached")
    damage = "update pgfs_data.chunk set data = $2 where workspace = :ws and data = $1"
    sql(damage, b"precious", b"precioux")
    try:
        done = pair.main.drill()
        with pytest.raises(pgfs.DamageError, match="missing or damaged: /f"):
            pair.main.backup(tmp_path / "full")
    finally:
        sql(damage, b"precioux", b"precious")
    assert (done.passed, done.problem) == (False, "Cannot read /f through a mount: Input/output error.")
    assert "missing or damaged: /f" in pair.main.drill(backups=[tmp_path / "full"]).problem


def test_a_mount_that_gives_other_bytes_fails_a_drill(pair, monkeypatch):
    (pair.ours / "f").write_bytes(b"one")
    monkeypatch.setattr(mounted_tree, "_pieces", lambda *_: iter([(0, memoryview(b"two"))]))
    assert "but the stored one has" in pair.main.drill("now").problem


def test_an_absolute_path_in_a_drill_of_a_backup_leads_to_the_backup(pair, tmp_path):
    (pair.ours / "f").write_text("backed up")
    full = pair.main.backup(tmp_path / "full")
    (pair.ours / "f").write_text("live")
    script = f"cat {pair.ours / 'f'}; echo changed > {pair.ours / 'f'}"
    assert pair.ours.run("drill", "now", "--backup", full.path, "--", "sh", "-c", script).stderr.startswith("backed up")
    assert (pair.ours / "f").read_text() == "live"
