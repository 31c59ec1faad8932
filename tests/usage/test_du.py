"""pgfs du, against chunks whose sizes are known: random bytes cannot be compressed."""

import os
import uuid

import pytest

import pgfs
from tests.conftest import _machines

K = 100_000


@pytest.fixture(scope="module")
def scene(request, server):
    for make in _machines(request):
        machine = make(*server)
        mount = machine.mount("work", "-w", f"test-{uuid.uuid4().hex[:12]}")
        with pytest.MonkeyPatch.context() as patch:
            for name in ("PGFS_HOME", "PGFS_DSN"):
                patch.setenv(name, machine.environment.get(name, ""))
            with pgfs.open(mount) as workspace:
                build(mount, workspace, machine.scratch)
                yield mount, workspace


def build(mount, workspace, scratch):
    common, odd = os.urandom(2 * K), os.fsdecode(b"it's \xff")
    for directory in ("a/deep", "ab"):
        (mount / directory).mkdir(parents=True)
    with workspace.step("first", actor="ann"):
        (mount / "a/deep/own").write_bytes(os.urandom(K))
        (mount / "a/common").write_bytes(common)
        (mount / "linked").write_bytes(os.urandom(K))
    with workspace.step("second", actor="bob"):
        (mount / "ab/common").write_bytes(common)
        (mount / "ab/gone").write_bytes(os.urandom(3 * K))
        (mount / "ab/gone").unlink()
        (mount / "ab/patched").write_bytes(os.urandom(K))
    with (mount / "ab/patched").open("r+b") as file:
        file.write(os.urandom(K))
    os.link(mount / "linked", mount / "a/link")
    (mount / odd).write_bytes(b"the same line, which lz4 shrinks\n" * 30_000)
    workspace.savepoint("carrying", attachments={"transcript": os.urandom(5 * K)})
    for name, size in (("merged", 6 * K), ("apart", 7 * K)):
        workspace.fork(name)
        (source := scratch / name).mkdir()
        (source / name).write_bytes(os.urandom(size))
        with pgfs.open(name=f"{workspace.name}/{name}") as fork:
            fork.import_(source)
    workspace.merge("merged")
    (mount / "late").write_bytes(os.urandom(8 * K))


def table(workspace, *arguments, fields=("frees", "shared"), **options):
    """In units of K, once the totals have been found to add up."""
    report = workspace.du(*arguments, **options)
    parts = (report.omitted, report.shared, report.elsewhere, report.unused, report.records)
    assert sum(row.frees for row in report.rows) + sum(parts) == report.stored == workspace.quota().stored
    for row in report.rows if report.by == "path" else ():
        assert row.live + row.history + row.metadata == row.frees + row.shared
    return {row.name or row.kind: tuple(round(getattr(row, field) / K) for field in fields) for row in report.rows}


def test_paths_tell_shared_from_own_and_live_from_history(scene):
    _, workspace = scene
    assert table(workspace, fields=("frees", "shared", "live", "history")) == {
        "/": (0, 0, 0, 0),
        "/a": (1, 3, 4, 0),
        "/ab": (5, 2, 3, 4),
        "/linked": (0, 1, 1, 0),
        "/it's \\xff": (0, 0, 0, 0),
        "/merged": (6, 0, 6, 0),
        "/apart": (7, 0, 0, 7),
        "/late": (8, 0, 8, 0),
        "attachments": (5, 0, 0, 5),
    }
    assert round(workspace.du().shared / K) == 3
    assert table(workspace, depth=0) == {"/": (30, 0), "attachments": (5, 0)}


def test_a_path_narrows_the_rows_but_not_what_they_share_with(scene):
    _, workspace = scene
    assert table(workspace, "a") == {"/a": (0, 0), "/a/deep": (1, 0), "/a/common": (0, 2), "/a/link": (0, 1)}
    assert table(workspace, "a", depth=2)["/a/deep/own"] == (1, 0)
    assert table(workspace, "ab/gone") == {"/ab/gone": (3, 0)}
    assert table(workspace, "ab", by="actor")["bob"] == (4, 2)
    assert table(workspace, "apart", by="branch") == {"apart": (7, 0)}
    assert table(workspace, limit=1) == {"/late": (8, 0)}
    assert workspace.du(limit=1).omitted_rows == 8


def test_a_path_has_the_figures_that_the_whole_tree_gives_it(mount, workspace):
    text = os.urandom(6000)
    mount.sh("mkdir -p a/inner a/leaving b c")
    for path, ending in (("a/base", b""), ("b/patch", b"1"), ("c/patch", b"2"), ("c/removed", b"3")):
        (mount / path).write_bytes(text[:3000] + ending + text[3000:])
        workspace.savepoint()
    mount.sh("""
        seq 900 > a/leaving/file; seq 800 > c/arriving; seq 700 > a/linked; ln a/linked b/link; ln a/linked a/inner/link
        mv a/leaving b/left; rm -r b/left c/removed; mv c/arriving a/arrived; mkdir a/brief; rmdir a/brief
        mv a away; chmod 600 away/base; mv away a
    """)
    whole = workspace.du(depth=9, limit=None)
    assert {row.name for row in whole.rows if row.shared > 6000} == {"/a/base", "/b/patch", "/c/patch", "/c/removed"}
    for top in ("a", "b", "c", "a/inner", "b/left", "b/patch"):
        part = workspace.du(top, depth=9, limit=None)
        assert part.rows == [row for row in whole.rows if f"{row.name}/".startswith(f"/{top}/")]
        assert (part.stored, part.unused) == (whole.stored, whole.unused)
        alone = workspace.du(top, depth=9, limit=None, totals=False)
        assert (alone.rows, alone.stored) == (part.rows, sum(row.frees for row in part.rows) + part.shared)
        for by in ("actor", "step", "branch"):
            assert workspace.du(top, by=by, totals=False).stored == alone.stored


def test_a_branch_frees_only_what_no_fork_or_merge_needs(scene):
    _, workspace = scene
    assert table(workspace, by="branch") == {"main": (8, 20), "merged": (0, 20), "apart": (7, 14)}
    stored = workspace.quota().stored
    assert pgfs.UsageRow("workspace", workspace.name, stored, 0) in workspace.du(by="workspace", limit=None).rows


def test_the_command_prints_a_table_and_refuses_nonsense(scene):
    mount, workspace = scene
    lines = [line.split() for line in mount.machine.run("-C", mount / "ab", "du", ".").stdout.splitlines()]
    assert lines[0] == ["FREES", "SHARED", "LIVE", "HISTORY", "METADATA", "PATH"]
    assert [line[-1] for line in (*lines[1:2], *lines[-1:])] == ["/ab/gone", "/ab)"]
    with_totals = mount.machine.run("-C", mount / "ab", "du", ".", "--totals").stdout
    assert "(outside /ab)" in with_totals
    assert with_totals.endswith("(total)\n")
    assert (
        mount.json("du", "ab")["stored"] == workspace.quota().stored > mount.json("du", "ab", "--no-totals")["stored"]
    )
    for options in ({"by": "size"}, {"depth": -1}, {"by": "step", "depth": 1}, {"limit": 0}):
        with pytest.raises(pgfs.UsageError):
            workspace.du(**options)
    with pytest.raises(pgfs.PgfsError, match="Nothing is stored for /never"):
        workspace.du("never")


def test_authors_outlast_their_writes_and_a_lost_slice_names_no_chunk(scene):
    """Last, since it takes rows away as gc does."""
    mount, workspace = scene
    own = f"workspace = (select id from pgfs_data.workspace where name = '{workspace.name}')"
    steps = table(workspace, by="step")
    assert steps == {"1": (2, 2), "2": (4, 2), "no-step": (22, 0), "attachments": (5, 0)}
    mount.machine.psql(f"delete from pgfs_data.operation where {own} and kind = 'write'")
    mount.machine.psql(f"update pgfs_data.operation set earlier = null where {own}")
    actors = table(workspace, by="actor")
    assert (actors["ann"], actors["bob"]) == (steps["1"], steps["2"])
    mount.machine.psql(
        rf"""
        update pgfs_data.block_version set slices = substring(slices for 16) || decode(repeat('ff', 32), 'hex')
        where {own} and inode in (select inode from pgfs_data.operation where {own} and path = '/late');
        delete from pgfs_data.operation where {own} and path = '/ab/gone'
        """
    )
    assert table(workspace, by="actor")["unknown"] == table(workspace)["unknown"] == (3, 0)
    assert round(workspace.du().unused / K) == round(workspace.du("a").unused / K) == 8
