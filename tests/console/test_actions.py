"""Each action does what its preview showed, or nothing."""

import html
import os
import re
from urllib.parse import parse_qsl

from tests.support.fleets import contents


def way_back(answer, text="Undo"):
    route, _, query = html.unescape(re.search(rf'href="([^"]*)">{text}</a>', answer.body.decode())[1]).partition("?")
    return route, dict(parse_qsl(query.partition("#")[0]))


def test_every_action_refuses_a_stale_preview_and_can_be_undone(mount, work, console):
    (mount / "a").write_text("one\n")
    work.savepoint("start")
    work.fork("side", mount=(side := mount.machine.scratch / "side"))
    (side / "b").write_text("from the side\n")
    with work.step("edit", actor="agent"):
        (mount / "a").write_text("two\n")

    def state():
        return contents(mount), [saved.name for saved in work.savepoints()], [branch.name for branch in work.branches()]

    for route, parameters, shown, files in (
        ("/rollback", {"to": "start"}, "1two 1one", {"a": b"one\n"}),
        ("/restore", {"at": "start", "path": "/a"}, "1two 1one", {"a": b"one\n"}),
        ("/revert", {"step": 1}, "1two 1one", {"a": b"one\n"}),
        ("/revert", {"actor": "agent"}, "1two 1one", {"a": b"one\n"}),
        ("/merge", {"source": "side"}, "1from the side", {"a": b"two\n", "b": b"from the side\n"}),
        ("/savepoint", {"name": "mine"}, "1one 1two", {"a": b"two\n"}),
        ("/fork", {"name": "new"}, "copies nothing", {"a": b"two\n"}),
    ):
        before, preview = state(), console.get(route, **parameters)
        assert shown in preview.text
        reviewed = side / "b" if route == "/merge" else mount / "a"
        reviewed.write_text((text := reviewed.read_text()).upper())
        meddled = state()
        assert "out of date" in console.post(route, 409, expect=preview.expect, **parameters).text
        console.post(route, 400, **parameters)
        assert state() == meddled
        reviewed.write_text(text)
        preview = console.get(route, **parameters)
        mount.sh("echo 1 >passing; rm passing; touch a")
        done = console.post(route, expect=preview.expect, **parameters)
        assert (contents(mount), state() != before) == (files, True)
        route, parameters = way_back(done)
        console.confirm(route, **parameters)
        assert state() == before


def test_an_edit_can_be_confirmed_while_other_files_change(mount, work, console):
    mount.sh("seq 9 >a; mkdir d; echo 1 >d/1")
    with work.step("edit", actor="agent"):
        mount.sh("sed -i s/1/one/ a; mv d e; echo 1 >new")
    mount.sh("sed -i s/9/nine/ a")
    for meddling in ("echo 2 >new", "chmod +x a", "touch -r a ../t; echo 10 >>a; touch -r ../t a"):
        preview = console.get("/revert", step=1, prefer="theirs")
        mount.sh(meddling)
        assert "out of date" in console.post("/revert", 409, expect=preview.expect, step=1, prefer="theirs").text
    previews = console.get("/revert", step=1, prefer="theirs"), console.get("/savepoint")
    mount.sh("echo tick >server.log")
    stale = console.post("/savepoint", 409, expect=previews[1].expect)
    assert "Changed since: server.log." in stale.text
    done = console.post("/revert", expect=previews[0].expect, step=1, prefer="theirs")
    assert (sorted(os.listdir(mount)), "partly" in done.text) == (["a", "d", "server.log"], False)
    assert (mount / "a").read_text().split() == [*"12345678", "nine", "10"]


def test_a_burst_is_shown_and_reverted_without_the_steps_within_it(mount, work, console):
    (mount / "first").touch()
    for name in ("stepped", "reverted"):
        with work.step("edit"):
            (mount / name).touch()
    (mount / "second").touch()
    work.revert(2)
    row = re.search(r'id="burst-.*?</li>', console.get("/").body.decode(), re.DOTALL)[0]
    diff, revert = (
        dict(parse_qsl(html.unescape(re.search(rf'href="/{route}\?([^"]*)', row)[1]))) for route in ("diff", "revert")
    )
    assert "2 changes 2 added" in console.get("/diff", **diff).text
    console.confirm("/revert", **revert)
    assert os.listdir(mount) == ["stepped"]
    assert "reverted" not in console.get("/step", number=1).text
    console.confirm("/revert", step=1)
    assert os.listdir(mount) == []


def test_conflicts_inverses_undoing_and_redoing(mount, work, console):
    witness = mount.machine.scratch / "inverted"
    (mount / "a").write_text("one\n")
    work.savepoint("start")
    with work.step("edit", actor="agent") as step:
        (mount / "a").write_text("two\n")
        step.effect("sent", f"echo first >>{witness}")
    (mount / "a").write_text("three\n")
    conflict = console.get("/revert", step=1)
    assert "Keep what was there before puts back the earlier content" in conflict.text
    assert way_back(conflict, "Keep what was there before…")[1]["prefer"] == "theirs"
    assert b'name="expect"' not in conflict.body

    preview = console.get("/revert", step=1, prefer="theirs")
    assert "echo first" in preview.text
    work.add_effect("unseen", f"echo second >>{witness}", step=1)
    console.post("/revert", 409, expect=preview.expect, step=1, prefer="theirs")
    assert not witness.exists()
    console.confirm("/revert", step=1, prefer="theirs")
    assert (witness.read_text(), contents(mount)) == ("second\nfirst\n", {"a": b"one\n"})

    (mount / "b").touch()
    rolled_back = console.confirm("/rollback", to="start")
    route, parameters = way_back(rolled_back)
    route, parameters = way_back(console.confirm(route, **parameters), "Redo")
    assert "b" in contents(mount)
    console.confirm(route, **parameters)
    assert "b" not in contents(mount)
    assert "There is nothing to do" in console.get("/rollback", to="now").text


def test_an_undo_takes_back_the_change_that_it_names(mount, work, console):
    mount.sh("echo 1 >a; echo 1 >b")
    work.savepoint("start")
    mount.sh("echo 2 >a; echo 2 >b")
    first, _ = (console.confirm("/restore", at="start", path=path) for path in ("/a", "/b"))
    pinned = re.search(r'id="confirm".* action="/undo\?([^"]*)"', (preview := console.get("/undo")).body.decode())[1]
    with work.step("edit", actor="agent"):
        (mount / "c").write_text("1\n")

    asked = console.get("/undo")
    assert re.search("latest change is step 1 of agent .* Your own last action is the restore", asked.text)
    assert b'name="expect"' not in asked.body
    route, parameters = way_back(first)
    console.confirm(route, **parameters)
    assert contents(mount) == {"a": b"2\n", "b": b"1\n", "c": b"1\n"}
    console.post("/undo", expect=preview.expect, **dict(parse_qsl(html.unescape(pinned))))
    route, parameters = way_back(asked, "Undo step 1…")
    undone = console.confirm(route, **parameters)
    assert contents(mount) == {"a": b"2\n", "b": b"2\n"}
    route, parameters = way_back(undone, "Redo")
    shown = console.confirm(route, **parameters).text
    assert re.findall(r"(?:Un|Re)did (?:step 1|the restore)", shown.partition("Undo…")[2])[-4:] == [
        "Redid step 1", "Undid step 1", "Undid the restore", "Undid the restore"
    ]  # fmt: skip
    assert len(re.findall(r"Restored from \S+ undone", shown)) == 2


def test_previews_hold_on_a_branch_that_is_not_mounted(mount, work, console):
    (mount / "a").write_text("one\n")
    work.savepoint("start")
    (mount / "a").write_text("two\n")
    previews = {route: console.get(route).expect for route in ("/rollback", "/savepoint")}
    (mount / "b").touch()
    mount.unmount()
    for route, expect in previews.items():
        console.post(route, 409, expect=expect)
    console.confirm("/rollback")
    mount.mount()
    assert contents(mount) == {"a": b"one\n"}
