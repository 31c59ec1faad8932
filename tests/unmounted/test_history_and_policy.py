"""A program's writes are logged, taken back and held to the policy like a mount's."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import pgfs
from pgfs.store.log.rows import Batch
from tests.support.consoles import Console
from tests.support.harness import wait_until


@pytest.fixture
def policy(pair):
    yield pair.main.set_policy
    pair.main.set_policy("")


def names(workspace):
    return [entry.name for entry in workspace.ls("now")]


def test_writes_are_logged_with_actor_and_step(branch, pair):
    branch.write("notes", "one\ntwo\nthree\nfour\n")
    start, actor = branch.version(), f"agent-{branch.branch}"
    with branch.step("plan", {"n": 1}, actor=actor, prompt="tidy up") as first:
        branch.write("notes", "ONE\ntwo\nthree\nfour\n")
        branch.write("dir/new", "new\n")
        first.result = "planned"
        branch.read("now", "dir/new")
    with branch.step("fix", actor=actor, prompt="tidy up") as second, branch.edit() as tree:
        tree.write("notes", tree.read("notes").replace(b"four", b"FOUR"))
        tree.rename("dir/new", "moved")

    log = [(e.kind, e.path, e.change, e.actor, e.step) for e in branch.log(since=start) if e.change]
    assert log == [
        ("rename", "/moved", "moved", actor, second.number),
        ("write", "/notes", "modified", actor, second.number),
        ("create", "/dir/new", "created", actor, first.number),
        ("write", "/notes", "modified", actor, first.number),
    ]
    assert "edit" not in {entry.kind for entry in branch.log()}
    steps = branch.steps(first.number, second.number)
    assert [(s.status, s.files, s.result) for s in steps] == [("done", 2, "planned"), ("done", 2, None)]
    assert [(each.step, each.path) for each in branch.reads(first.number, second.number)] == [
        (first.number, "/dir/new"),
        (second.number, "/notes"),
    ]
    (task,) = branch.tasks(actor=actor)
    assert {change.path for change in branch.diff(task=task.task)} >= {"/notes", "/moved"}
    assert [line.step for line in branch.blame("notes")] == [first.number, None, None, second.number]
    rows = pair.ours.sql(
        f"select step, text from pgfs.file_history where workspace = :ws and branch = '{branch.branch}'"
        f" and path = '/notes' and actor = '{actor}' order by version"
    )
    assert [(row["step"], row["text"].split()[::3]) for row in rows] == [
        (first.number, ["ONE", "four"]),
        (second.number, ["ONE", "FOUR"]),
    ]

    branch.revert(second.number)
    assert (branch.read("now", "notes").split()[::3], names(branch)) == ([b"ONE", b"four"], ["dir", "notes"])
    branch.undo()
    branch.revert(actor=actor)
    assert branch.diff(start) == []


def test_undo_takes_back_a_whole_step(branch):
    with branch.step("two writes"):
        branch.write("a", "")
        branch.write("b", "")
    branch.write("c", "")
    branch.undo()
    assert names(branch) == ["a", "b"]
    branch.undo()
    assert names(branch) == []
    with pytest.raises(KeyError), branch.atomic():  # noqa: PT012
        branch.write("d", "")
        raise KeyError
    assert names(branch) == []


def test_a_merge_and_a_rollback_see_an_overwrite(pair, bare):
    pair.ours.sh("seq 5 > f")
    bare.rollback("main")
    before = bare.version()
    bare.write("f", "one\n2\n3\n4\n5\n")
    pair.main.write("f", "1\n2\n3\n4\nfive\n")
    pair.main.merge(bare.branch)
    assert (pair.ours / "f").read_text() == "one\n2\n3\n4\nfive\n"
    bare.rollback(before)
    bare.write("f", "x")
    assert (bare.read("now", "f"), bare.read(before, "f")) == (b"x", b"1\n2\n3\n4\n5\n")


def test_protected_paths_and_scopes(branch, policy):
    branch.write("ci/config", "old")
    policy('protected = ["/ci"]\n[[scope]]\nactor = ["docs-*"]\npaths = ["/docs"]\n')
    before = branch.version()
    with branch.step("try", actor="agent"):
        for call, arguments in [("write", ("ci/config", "")), ("mkdir", ("ci/d",)), ("rename", ("ci", "other"))]:
            with pytest.raises(pgfs.RefusedError, match="protected"):
                getattr(branch, call)(*arguments)
        with pytest.raises(pgfs.RefusedError), branch.edit() as tree:  # noqa: PT012
            tree.write("allowed", "")
            tree.remove("ci", recursive=True)
    with branch.step("try", actor="docs-1"):
        with pytest.raises(pgfs.RefusedError, match="scope"):
            branch.write("src/x", "")
        assert branch.version() == before
        branch.write("docs/x", "")
    assert [each.verdict for each in branch.decisions(actor="docs-1")][-1] == "refused"
    branch.write("ci/config", "a person may")


def test_the_brake_pauses_an_agent_that_deletes_in_bulk(branch, policy):
    with branch.edit() as tree:
        for name in "abcdef":
            tree.write(f"d/{name}", name)
    before, actor = branch.version(), f"eraser-{branch.branch}"
    policy("[brake]\ndeletions = 3\nwindow = 3600\npause = true\n")
    with branch.step("clean", actor=actor):
        branch.remove("d/a")
        branch.remove("d/b")
        for call, arguments in [("remove", ("d/c",)), ("write", ("x", ""))]:
            with pytest.raises(pgfs.RefusedError, match="paused"):
                getattr(branch, call)(*arguments)
    assert [each.version for each in branch.savepoints() if actor in (each.message or "")] == [before]
    (waiting,) = branch.approvals()
    branch.approve(waiting.id)
    with branch.step("clean", actor=actor):
        branch.remove("d", recursive=True)
    assert names(branch) == []


def test_a_quota_stops_writes_and_not_removals(pair, bare):
    bare.write("kept", "x")
    pair.main.set_quota(pair.main.quota().stored + (1 << 20))
    try:
        with pytest.raises(pgfs.QuotaError):
            bare.write("large", (os.urandom(1 << 20) for _ in range(40)))
        with pytest.raises(pgfs.QuotaError):
            bare.write("small", "x")
        bare.remove("kept")
        assert names(bare) == []
    finally:
        pair.main.set_quota(None)


def test_a_step_without_a_mount_is_judged(bare, policy):
    policy('[[rule]]\nname = "mail"\ntool = ["mail"]\nrisk = "low"\nrefuse = true\n')
    with pytest.raises(pgfs.RefusedError, match="mail"), bare.step("mail"):
        pytest.fail("it ran")
    with bare.supervise(lambda step: "no" if step.tool == "vetoed" else None):
        with pytest.raises(pgfs.RefusedError, match="vetoed"), bare.step("vetoed"):
            pytest.fail("it ran")
        with pytest.raises(KeyError), bare.step("shell", command="rm -rf src") as risky:  # noqa: PT012
            risky.effect("sent a message", "true")
            raise KeyError("lost")
    assert [each.status for each in bare.steps()][-3:] == ["refused", "refused", "failed"]
    assert bare.steps(risky.number)[0].savepoint
    assert [each.description for each in bare.effects()][-1] == "sent a message"

    def push():
        with bare.step("shell", command="git push --force origin main", actor="pusher"):
            bare.write("pushed", "")

    with ThreadPoolExecutor(1) as thread:
        pushing = thread.submit(push)
        wait_until(bare.approvals)
        assert names(bare) == []
        bare.approve(bare.approvals()[0].id)
        pushing.result()
    assert names(bare) == ["pushed"]


def test_a_killed_programs_step_ends_as_interrupted(pair, bare):
    program = "import os, sys, pgfs\nwith (w := pgfs.open(name=sys.argv[1])).step('a'): w.write('f', ''); os._exit(0)"
    subprocess.run([sys.executable, "-c", program, f"{bare.name}/{bare.branch}"], check=True, timeout=60)
    with bare.step("alive") as alive:
        with bare.step("another"):
            assert [each.status for each in bare.steps(limit=3)] == ["running"] * 3
        pair.ours.machine.psql(
            "update pgfs_data.member m set seen_at = now() - interval '2 minutes' from pgfs_data.step s"
            " join pgfs_data.workspace w on w.id = s.workspace"
            f" where w.name = '{bare.name}' and s.id = {alive.number - 1} and m.mount = s.mount"
        )
        with bare.step("later"):
            assert [each.status for each in bare.steps(limit=4)] == ["interrupted", "running", "done", "running"]


def test_a_block_is_applied_to_a_newer_tree_unless_it_has_read_what_changed(branch):
    branch.write("counter", "0")
    with pgfs.open(name=f"{branch.name}/{branch.branch}") as other:
        with branch.edit() as tree:
            tree.write("d/mine", tree.read("counter"))
            other.write("d/theirs", "")
        assert [entry.name for entry in branch.ls("now", "d")] == ["mine", "theirs"]
        for look, path in (("read", "counter"), ("exists", "lock")):
            with pytest.raises(pgfs.ConflictError), branch.edit() as tree:  # noqa: PT012
                getattr(tree, look)(path)
                tree.write("counter", "lost")
                other.write(path, "1")
            assert branch.read("now", "counter") == b"1"


def test_threads_lose_no_update(bare):
    bare.write("counter", "0")
    together = threading.Barrier(3)

    def count(_):
        together.wait()
        done = 0
        while done < 8:
            try:
                with bare.edit() as tree:
                    tree.write("counter", str(int(tree.read("counter")) + 1))
                done += 1
            except pgfs.ConflictError:
                pass

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(count, range(3)))
    assert bare.read("now", "counter") == b"24"


def test_overwrites_survive_encryption_backup_gc_and_purge(pair, tmp_path):
    name, key = f"{pair.main.name}-kept", pgfs.create_key(tmp_path / "key")
    first = os.urandom(3 << 19)
    with pgfs.create(name, encrypt=True, key_file=key) as main:
        main.write("f", first)
        main.savepoint("first")
        for content in (os.urandom(2 << 20), b"", b"short"):
            main.write("f", content)
        main.write("token", "a secret")
        main.write("other", "stays")
        assert main.check().ok
        main.backup(tmp_path / "backup")
        main.gc(keep="0s")
        main.purge("token")
        main.write("other", "after the purge")
        assert [main.read(ref, "f") for ref in ("first", "now")] == [first, b"short"]
        assert (names(main), main.check().ok) == (["f", "other"], True)
    pgfs.restore_backup(tmp_path / "backup", name=f"{name}-restored")
    with pgfs.open(name=f"{name}-restored", key_file=key) as restored:
        assert [restored.read(ref, "f") for ref in ("first", "now")] == [first, b"short"]


def test_a_write_token_may_write_and_a_read_token_may_not(pair, bare):
    name = f"{bare.name}/{bare.branch}"
    with pgfs.open(name=name, dsn=pair.main.create_token("write").dsn) as writer, writer.step("write", actor="guest"):
        writer.write("f", "first")
        writer.write("f", "second")
        writer.write("large", os.urandom(1 << 20))
        writer.remove("large")
    with pgfs.open(name=name, dsn=pair.main.create_token("read").dsn) as reader:
        assert reader.read("now", "f") == b"second"
        with pytest.raises(pgfs.RefusedError):
            reader.write("f", "third")


def test_the_console_shows_a_step_once_and_other_writes_as_edits(pair, bare):
    with bare.step("the-tool"):
        bare.write("inside", "x")
    bare.write("outside", "x")
    with Console(pair.ours.machine, "-w", f"{bare.name}/{bare.branch}") as console:
        page = console.get("/").text
    assert page.count("root Changed files") == 1
    assert "Changed files A outside" in page
    assert "the-tool A inside" in page


def test_a_write_whose_reply_is_lost_is_made_once(bare, monkeypatch):
    original, start = Batch.commit_if_free, bare.version()

    async def unanswered(*arguments):
        monkeypatch.undo()
        assert await original(*arguments)
        raise pgfs.UnavailableError("The connection was lost.", "")

    monkeypatch.setattr(Batch, "commit_if_free", unanswered)
    assert bare.write("f", "x").version == bare.version()
    assert Batch.commit_if_free is original
    assert [entry.kind for entry in bare.log(since=start)] == ["create"]
