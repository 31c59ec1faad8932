"""The timeline accounts for every operation once, however it is paged and whatever is tallied."""

import getpass
import os
import random
from collections import Counter

import pgfs
from pgfs.api.reading import timeline


def pages(workspace, size, actor=None):
    events, before = [], None
    while True:
        page = timeline.timeline(workspace.history(), before, actor, size)
        events += page.events
        if not (before := page.older):
            return events


def append(path, count):
    with path.open("ab", buffering=0) as file:
        for _ in range(count):
            file.write(b"x")


def test_pages_of_any_size_count_each_operation_once_with_or_without_tallies(mount, workspace):
    choose = random.Random(int(os.environ.get("PGFS_TEST_SEED", 1)))
    (source := mount.machine.scratch / "source").mkdir()
    for number in range(300):
        (source / str(number)).touch()
    with pgfs.open(mount) as work:
        work.savepoint()
        for number, kind in enumerate(choose.sample(["burst", "step", "quiet", "save", "import", "back"] * 4, 24)):
            append(mount / "log", choose.choice([1, 40, 700]))
            if kind in ("step", "quiet"):
                with work.step("edit", actor=f"agent-{number % 2}"):
                    if kind == "step":
                        append(mount / f"file-{number}", choose.choice([3, 1100]))
            elif kind == "save":
                work.savepoint()
            elif kind == "import":
                work.import_(source, f"copy-{number}")
            elif kind == "back":
                work.rollback(f"v{int(work.version()) - 1}")
        mount.sh("mkdir d; touch d/{1..9}; rm -r d")
    rows = mount.sql(
        "select actor, step, in_effect, count(*) as n from pgfs.operations where workspace = :ws and via is null"
        " and kind not in ('init', 'rollback', 'import') group by 1, 2, 3"
    )
    stored, standing = Counter(), sum(row["n"] for row in rows if row["in_effect"] and not row["step"])
    for row in rows:
        stored[row["actor"], row["step"]] += row["n"]

    own = f"workspace = {workspace.branch.workspace_id}"
    assert int(mount.machine.psql(f"select sum(operations) from pgfs_data.tally where {own}")) > stored.total() / 2
    whole = pages(workspace, 1000)
    for size in (1000, 7, 1):
        events, counted = pages(workspace, size), Counter()
        for event in events:
            if event.kind in ("step", "burst"):
                counted[event.actor, event.step and event.step.step] += event.work.operations
        assert +counted == stored
        assert sum(e.work.operations for e in events if e.kind == "burst" and e.fate == "standing") == standing
        assert [e for e in events if e.kind != "burst"] == [e for e in whole if e.kind != "burst"]
    assert [event.work.changes for event in whole if event.kind == "import"] == [300] * 4
    assert (whole[0].work.deletions, whole[0].kind) == (9, "burst")
    assert {e.actor for e in pages(workspace, 2, "agent-1") if e.kind in ("step", "burst", "import")} == {"agent-1"}
    mount.machine.psql(f"delete from pgfs_data.tally where {own}")
    assert pages(workspace, 1000) == whole


def test_what_became_of_each_step(mount, workspace):
    with pgfs.open(mount) as work:
        for name in "abcd":
            with work.step("edit", actor=f"agent-{name}"):
                mount.sh(f"echo 1 >{name}.tmp; mv {name}.tmp {name}; touch passing; rm passing; echo 2 >{name}2")
        work.rollback("step:4^")
        work.revert(1)
        work.revert(actor="agent-b", exclude=["b2"])
        work.revert(3)
        (mount / "later").touch()
        work.undo()
    events = pages(workspace, 50)
    steps = [event for event in reversed(events) if event.step]
    assert [step.fate for step in steps] == ["reverted", "partly reverted", "standing", "rolled back"]
    assert steps[0].work.paths == {"/a": "added", "/a2": "added"}
    assert [event.fate for event in events if event.kind == "revert"] == ["undone", "standing", "standing"]


def test_a_page_names_the_earlier_steps_that_wrote_during_it(mount, workspace):
    with pgfs.open(mount) as work, work.step("serve", actor="server"):
        for number in range(4):
            (mount / "log").write_text(str(number))
            work.savepoint()
        first = timeline.timeline(workspace.history(), size=2)
        with work.step("look"):
            mount.sh("touch lock; rm lock")
    assert [event.is_quiet for event in pages(workspace, 50) if event.step] == [True, False]
    assert [event.kind for event in first.events] == ["savepoint"] * 2
    assert [(event.actor, event.work.changes) for event in first.earlier] == [("server", 4)]
    assert timeline.timeline(workspace.history()).earlier == []


def test_a_fate_covers_all_the_work_of_an_event_and_no_other(mount, workspace):
    def fates(kind):
        return [event.fate for event in reversed(pages(workspace, 50)) if event.kind == kind]

    with pgfs.open(mount) as work:
        with work.step("long", actor="agent"):
            mount.sh("echo 1 >kept")
            middle = work.version()
            mount.sh("echo 1 >lost")
            mount.run("rollback", f"v{middle}", env={"PGFS_ACTOR": "agent"})
            mount.sh("echo 1 >last")
        assert fates("step") == ["partly rolled back"]

        mount.sh("echo 1 >early")
        middle = work.version()
        mount.sh("echo 1 >late")
        work.revert(actor=getpass.getuser(), since=f"v{middle}")
        assert fates("burst") == ["partly reverted"]

        work.undo()
        mount.sh("echo 1 >meanwhile")
        work.redo()
        assert (fates("burst")[0], fates("revert"), (mount / "late").exists()) == (
            "partly reverted", ["brought back"], False
        )  # fmt: skip

        with work.step("edit", actor="other"):
            mount.sh("echo 1 >back")
        work.rollback("step:2^")
        mount.sh("echo 2 >meanwhile")
        work.undo()
        assert (fates("step")[1], (mount / "back").exists()) == ("brought back", True)
        work.redo()
        assert (fates("step")[1], (mount / "back").exists()) == ("rolled back", False)

        work.fork("side")
        mount.run("run", "--branch", "side", "--actor", "forker", "--", "touch", "merged")
        work.merge("side")
        work.revert(actor="forker")
        assert (fates("merge"), (mount / "merged").exists()) == (["reverted"], False)


def test_a_purge_and_gc_leave_no_tally_behind_and_a_restore_makes_them(mount, workspace):
    def tallied(name):
        where = f"workspace = (select id from pgfs_data.workspace where name = '{name}')"
        return mount.machine.psql(f"select string_agg(distinct actor, ' ') from pgfs_data.tally where {where}")

    with pgfs.open(mount) as work:
        for actor in ("hunter2hunter2", "plain"):
            with work.step("edit", actor=actor):
                append(mount / "log", 1100)
        work.backup(backup := mount.machine.scratch / "backup")
        pgfs.restore_backup(backup, name=f"{mount.workspace}-copy")
        assert tallied(mount.workspace) == tallied(f"{mount.workspace}-copy") == "hunter2hunter2 plain"
        mount.run("purge", "--matching", "-", "--yes", input="hunter2hunter2")
        assert tallied(mount.workspace) == "plain"
        work.gc(keep="0s")
    assert tallied(mount.workspace) == ""
    assert [event.is_thinned for event in pages(workspace, 50) if event.step] == [True, True]
