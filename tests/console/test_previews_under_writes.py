"""While a program appends to a log, a preview goes out of date only if what it showed has changed."""

import html
import re
from contextlib import nullcontext

import pytest

from tests.console.test_actions import way_back
from tests.support.apps import STORES, running
from tests.support.consoles import appending, await_growth
from tests.support.harness import wait_until

WRITERS = {
    "open": ("dev.log", 1, False),
    "reopening": ("dev.log", 1, True),
    "fast": ("output.txt", 0.001, False),
    "fast-reopening": ("dev.log", 0.002, True),
}


@pytest.fixture(params=WRITERS)
def log(request, mount):
    name, pause, reopens = WRITERS[request.param]
    with appending(mount / name, pause, reopens):
        yield mount / name


def confirm_later(console, log, route, **parameters):
    preview = console.get(route, **parameters)
    await_growth(log)
    assert console.get("/current", action=route, expect=preview.expect, **parameters).body == b"true"
    return console.post(route, expect=preview.expect, **parameters)


def test_every_action_is_done_and_undone_though_the_log_has_grown_since_its_preview(mount, work, console, log):
    (mount / "a").write_text("one\n")
    work.savepoint("start")
    work.fork("side")
    mount.run("run", "--branch", "side", "--", "touch", "b")
    mount.run("run", "--actor", "agent", "--", "sh", "-c", "echo two >a")

    def state():
        return (mount / "a").read_text(), (mount / "b").exists(), len(work.branches()), len(work.savepoints())

    before = state()
    for route, parameters, after in (
        ("/savepoint", {"name": "mine"}, ("two\n", False, 2, before[3] + 1)),
        ("/fork", {"name": "new"}, ("two\n", False, 3, before[3])),
        ("/revert", {"step": 2}, ("one\n", False, *before[2:])),
        ("/merge", {"source": "side"}, ("two\n", True, *before[2:])),
        ("/rollback", {"to": "start"}, ("one\n", False, *before[2:])),
        ("/restore", {"at": "start", "path": "/"}, ("one\n", False, *before[2:])),
    ):
        done = confirm_later(console, log, route, **parameters)
        assert state() == after, route
        route, parameters = way_back(done)
        confirm_later(console, log, route, **parameters)
        assert state() == before, route


@pytest.mark.parametrize("redirection", [">>dev.log; done", "; done >>dev.log", "; done >dev.log"])
def test_a_step_that_started_the_writer_is_reverted(mount, work, console, redirection):
    (mount / "a").write_text("one\n")
    stop = mount.machine.scratch / "stop"
    loop = f"for _ in $(seq 999); do sleep 0.1; test -e {stop} && break; date {redirection}"
    loop += f"; rm {stop}"
    script = f"echo two >a; ({loop}) </dev/null >/dev/null 2>&1 & until test -s dev.log; do sleep 0.1; done"
    mount.run("run", "--actor", "agent", "--", "sh", "-c", script)
    try:
        await_growth(mount / "dev.log")
        confirm_later(console, mount / "dev.log", "/revert", step=1)
        assert (mount / "a").read_text() == "one\n"
        await_growth(mount / "dev.log")
    finally:
        stop.touch()
    wait_until(lambda: not stop.exists())


def test_nothing_but_the_growth_of_a_log_is_taken_back_unseen(mount, work, console):
    mount.sh("echo 1 >notes; echo old >quiet.log")
    work.savepoint("start")
    with appending(mount / "dev.log", 0.01), (mount / "orders.journal").open("ab", buffering=0) as journal:
        for path, meddle in (
            ("notes", lambda: mount.sh("echo 2 >>notes")),
            ("new", lambda: mount.sh("touch new")),
            ("new.log", lambda: mount.sh("echo 1 >new.log")),
            ("orders.journal", lambda: journal.write(b"an order")),
            ("quiet.log", lambda: mount.sh("echo a longer line than before >quiet.log")),
            ("quiet.log", lambda: mount.sh("echo over the start and past the end 1<>quiet.log")),
            ("quiet.log", lambda: mount.sh("printf X 1<>quiet.log; echo more >>quiet.log")),
            ("quiet.log", lambda: mount.sh("chmod +x quiet.log")),
            ("quiet.log", lambda: mount.sh("rm quiet.log")),
        ):
            mount.sh("echo 1 >>notes; echo line >>quiet.log")
            journal.write(b"\0a page")
            asked = [("/rollback", {"to": "start"}), ("/restore", {"at": "start", "path": "/"})]
            previews = [console.get(route, **parameters) for route, parameters in asked]
            assert "A program is appending to dev.log, " in previews[0].text
            meddle()
            for (route, parameters), preview in zip(asked, previews, strict=True):
                stale = console.post(route, 409, expect=preview.expect, **parameters)
                assert f"Changed since: {path}." in stale.text, route
    assert (mount / "new").exists()


def test_a_file_that_keeps_changing_can_be_allowed_to_and_no_other_with_it(mount, work, console):
    mount.sh("echo node_modules >.gitignore")
    work.savepoint("start")
    mount.sh("echo 0 >'a, b&c'; mkdir -p node_modules/.vite tmp")
    preview = console.get("/rollback")
    mount.sh("echo 1 >'a, b&c'; touch node_modules/.vite/1 tmp/{1..20}")
    stale = console.post("/rollback", 409, expect=preview.expect)
    route, parameters = way_back(stale, "Allow further writes…")
    preview = console.get(route, **parameters)
    assert "whatever is written to a, b&c, node_modules, tmp until you confirm" in preview.text
    mount.sh("echo 2 >'a, b&c'; touch a")
    assert "Changed since: a." in console.post(route, 409, expect=preview.expect, **parameters).text
    preview = console.get(route, **parameters)
    mount.sh("echo 3 >'a, b&c'; touch node_modules/.vite/2")
    console.post(route, expect=preview.expect, **parameters)
    assert [each.name for each in mount.path.iterdir()] == [".gitignore"]


def test_a_fork_with_a_busy_log_is_reviewed_and_merged_as_it_passed(mount, work, console, busy):
    work.set_policy('[review]\nrequired = true\nchecks = { has = "test -e a" }')
    work.fork("side", mount=(side := mount.machine.scratch / "side"))
    (side / "a").write_text("one\n")
    with appending(side / "side.log", 0.01):
        console.post("/review", source="side")
        wait_until(lambda: "It has passed a review" in console.get("/review", source="side").text)
        preview = console.get("/merge", source="side")
        (side / "a").write_text("two\n")
        assert "has not passed" in (text := console.get("/review", source="side").text)
        assert "These results are from before a changed" in text
        console.post("/merge", 409, expect=preview.expect, source="side")
        (side / "a").write_text("one\n")
        confirm_later(console, side / "side.log", "/merge", source="side")
    assert (mount / "a").read_text() == "one\n"


@pytest.mark.parametrize("reopens", [False, True])
def test_work_by_hand_is_named_however_much_was_logged_since(mount, work, console, reopens):
    mount.sh("echo 1 >app.py; mkdir -p docs/deep; touch docs/{1..14} docs/deep/15 dev.log")
    work.savepoint()

    def log(lines):
        with (mount / "dev.log").open("ab", buffering=0) as held:
            for _ in range(lines):
                with (mount / "dev.log").open("ab", buffering=0) if reopens else nullcontext(held) as file:
                    file.write(b"a line\n")

    def named():
        row = re.search(r'id="burst-.*?<p class="touched">(.*?)</p>', console.get("/").body.decode(), re.DOTALL)[1]
        return " ".join(html.unescape(re.sub("<[^>]*>", "", row)).split())

    log(150)
    mount.sh("echo 2 >app.py")
    log(150)
    mount.sh("rm -r docs")
    log(150)
    assert named() == "M app.py D docs/ M dev.log 15 deletions"
    log(3000)
    assert re.fullmatch(r"app.py D docs/ dev.log [\d,]+ changes to files in all 15 deletions", named())


def test_going_ahead_leaves_the_program_running_and_takes_back_no_unseen_order(mount, work, console, busy):
    (mount / "data").mkdir()
    work.savepoint("start")
    with running(STORES["sqlite-wal"], mount.path) as app:
        route, parameters = way_back(console.get("/rollback"), "Go ahead regardless…")
        preview = console.get(route, **parameters)
        assert app.add()
        assert "data/store-wal" in console.post(route, 409, expect=preview.expect, **parameters).text
        assert "Restart it." in confirm_later(console, busy, route, **parameters).text
        assert (app.ask("1 + 1"), list((mount / "data").iterdir())) == ("2", [])


def test_a_log_that_the_preview_left_stays_though_its_writer_has_ended(mount, work, console):
    work.savepoint("start")
    (mount / "a").touch()
    with appending(mount / "dev.log"):
        preview = console.get("/restore", at="start", path="/")
    assert "is left as it is: dev.log" in preview.text
    console.post("/restore", expect=preview.expect, at="start", path="/")
    assert [each.name for each in mount.path.iterdir()] == ["dev.log"]


@pytest.mark.parametrize(("route", "parameters"), [("/rollback", {}), ("/restore", {"at": "start", "path": "/"})])
def test_what_is_written_while_a_program_is_stopped_is_not_taken_back_unseen(mount, work, console, route, parameters):
    (mount / "data").mkdir()
    work.savepoint("start")
    farewell = "import os, signal; signal.signal(15, lambda *_: (open('late', 'w').close(), db.close(), os._exit(0)))"
    with running(STORES["sqlite-wal"] + farewell, mount.path):
        preview = console.get(route, programs="stop", **parameters)
        stale = console.post(route, 409, expect=preview.expect, programs="stop", **parameters)
    assert re.search(r"Changed since: .*late\.", stale.text)
    assert (mount / "late").exists()


@pytest.mark.parametrize("reopens", [False, True])
def test_a_log_that_both_branches_add_to_holds_up_neither_checks_nor_merge(mount, work, console, reopens):
    work.set_policy('[review]\nchecks = { tests = "grep side dev.log; false" }')
    with appending(log := mount / "dev.log", 0.2, reopens):
        work.fork("side")
        mount.run("run", "--branch", "side", "--", "sh", "-c", "touch a; echo from the side >>dev.log")
        await_growth(log)
        console.post("/review", source="side")
        wait_until(lambda: "under way" not in console.get("/review", source="side").text)
        assert "false from the side" in console.get("/review", source="side").text
        if not reopens:
            assert [check.output for check in work.review("side").checks] == ["from the side\n"]
        confirm_later(console, log, "/merge", source="side")
        await_growth(log)
    lines = log.read_text().splitlines()
    lines.remove("from the side")
    assert lines == [f"request {number}" for number in range(len(lines))]
