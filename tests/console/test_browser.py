"""As a reviewer uses it, in Chromium, while a program appends to a log in the tree."""

import os
import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.support.apps import STORES, running
from tests.support.consoles import await_growth, visit
from tests.support.git import commit
from tests.support.harness import PGFS, wait_until
from tests.support.story import PRICES, Story, png

expect.set_options(timeout=20_000)

ATTACK = """"'><img src=x onerror=alert(1)><script>alert(1)<script>{{7*7}}"""


def press(page, name):
    """After reading for as long as it takes the log to grow."""
    page.wait_for_load_state()
    await_growth(page.busy_log)
    page.locator("main").get_by_role("button", name=name, exact=True).click()


def key(page, name):
    page.wait_for_load_state()
    page.keyboard.press(name)


def follow(within, name):
    within.get_by_role("link", name=name).first.click()


def test_a_bad_step_is_found_read_and_reverted_and_that_is_undone(mount, work, page):
    expect(page.locator(".event.burst")).to_contain_text("dev.log")
    assert "token" not in page.url
    bad = Story(mount.path).tell(work, mount.machine.scratch / "docs")
    expect(page.locator(".event", has_text="Merged docs")).to_be_visible()  # with no reload
    assert {"claude", "codex"} < set(page.locator(".lanes .actor").all_inner_texts())
    expect(page.locator(".event.gone", has_text="s/round(/int(/")).to_contain_text("rolled back")
    expect(page.locator(".event", has_text="npm install")).to_contain_text("61 changes to files")
    expect(page.get_by_text("3 steps that changed no file: Read")).to_be_visible()
    expect(page.locator(".graph .join")).to_have_count(1)

    row = page.locator(".event", has_text="6 deletions")
    expect(row).to_contain_text("high risk")
    follow(row, "rm -rf data")
    prices = page.locator(".file", has_text="shop/prices.py")
    expect(prices.locator("tr.minus .line")).to_have_text('TAX = Decimal("0.19")')
    expect(prices.locator("tr.plus .s").first).to_be_visible()
    expect(prices.locator("tr.minus mark")).to_have_text(".19")
    key(page, "v")
    changed = prices.locator("tr", has=page.locator("td.plus"))
    expect(changed.locator(".line")).to_have_text(['TAX = Decimal("0.19")', 'TAX = Decimal("0")'])

    key(page, "r")
    expect(page.get_by_role("heading", name=f"Revert step {bad}")).to_be_visible()
    expect(prices.locator("tr.plus .line")).to_have_text('TAX = Decimal("0.19")')
    with (mount / "shop/prices.py").open("a") as file:
        file.write("# A person's line.\n")
    expect(page.locator("#moved")).to_be_visible()
    press(page, "Revert")
    expect(page.get_by_role("alert")).to_contain_text("Nothing was changed")
    assert not (mount / "data").exists()

    press(page, "Revert")
    expect(page.locator(f"#step-{bad}")).to_contain_text("reverted")
    mended = (mount / "shop/prices.py").read_text()
    assert all(part in mended for part in ('"0.19"', "discount=0", "A person's line"))
    assert len(os.listdir(mount / "data")) == 6

    follow(page.locator(".notice.good"), "Undo")
    page.wait_for_url("**/undo?*")
    await_growth(page.busy_log)
    key(page, "Control+Enter")
    expect(page.locator(".event.revert")).to_contain_text(re.compile("undone|rolled back"))
    expect(page.locator(f"#step-{bad}")).not_to_contain_text("reverted")
    assert (mount / "shop/prices.py").read_text() == mended.replace('"0.19"', '"0"')
    assert not (mount / "data").exists()


def test_hostile_names_contents_and_commands_stay_text(mount, work, console, page):
    ran = []
    page.context.on("dialog", lambda dialog: (ran.append(dialog.message), dialog.dismiss()))
    name, odd = f"{ATTACK}.html", os.fsdecode(b"a\n\x1b[2J\xe2\x80\xaegpj.\xff&path=#?%41")
    script = "<script>alert(2)</script>"
    picture = f'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9" onload="alert(3)">{script}</svg>'
    work.savepoint("start", ATTACK)
    with work.step(ATTACK, {ATTACK: ATTACK}, command=f"echo {ATTACK}", actor=ATTACK, prompt=ATTACK) as step:
        step.result = step.effect(ATTACK, ATTACK).description
        (mount / name).write_text(f"</td></table>{script}\n\x1b\u202e{ATTACK}\n")
        (mount / odd).write_bytes(b"odd \xff\n")
        (mount / "picture.svg").write_text(picture)
        (mount / "fake.png").write_text(script)
        (mount / "link").symlink_to(f"javascript:alert(4)//{ATTACK}")
        (mount / ATTACK).mkdir()
        (mount / ATTACK / "gone").touch()
        (mount / ATTACK / "gone").unlink()

    def is_inert():
        assert page.locator("main script, main img[onerror], [href^='javascript:']").count() == 0
        return page.locator("main").inner_text()

    for target in (
        "/", "/step?number=1", "/diff", "/diff?layout=split", "/deleted", "/storage", "/storage?by=actor",
        "/task?number=1", "/search?q=img", "/storage?by=step", "/revert?task=1",
        "/revert?step=1", "/rollback", "/savepoint", "/files?path=/link", f"/files?at={ATTACK}",
    ):  # fmt: skip
        visit(page, console, target)
        assert ATTACK in is_inert(), target
    for shown, content in (
        (name, rf"{re.escape(script)}\n.*\\x1b\\u202e"),
        (r"a\n\x1b[2J\u202egpj.\xff&path=#?%41", r"odd \\xff"),
    ):
        visit(page, console, "/files")
        page.locator(".list").get_by_role("link", name=shown, exact=True).click()
        page.wait_for_selector(".code")
        assert re.search(content, is_inert())
        for tab in ("Versions", "Blame"):
            follow(page.locator(".tabs"), tab)
            page.wait_for_url(re.compile(f"/{tab.lower()}"))
            assert ATTACK in is_inert()

    visit(page, console, "/files?path=/picture.svg")
    assert page.locator(".images img").evaluate("image => image.naturalWidth") == 9
    for path in ("picture.svg", "fake.png", name):
        with page.expect_download() as download:
            page.evaluate(
                "path => location.assign(`/raw?path=${encodeURIComponent(path)}&key=${localStorage.getItem('key')}`)",
                path,
            )
        assert download.value.path().read_bytes() == (mount / path).read_bytes()
    assert ran == []


def test_the_slider_the_keys_and_the_theme(mount, work, console, page):
    for number, text in enumerate(("one", "two", "three")):
        (mount / "note.txt").write_text(text)
        (mount / "logo.png").write_bytes(png(80 * number, 0, 0, side=10 + number))
        work.savepoint(f"at-{text}")
    (mount / "note.txt").unlink()

    await_growth(page.busy_log)
    visit(page, console, "/files?path=/note.txt")
    expect(page.get_by_text("Nothing is at this path")).to_be_visible()
    key(page, "[")
    expect(page.locator(".slider output")).to_contain_text("deleted by")
    key(page, "[")
    expect(page.locator(".code .line")).to_have_text("three")
    page.locator("#slider").fill("1")
    expect(page.locator(".code .line")).to_have_text("one")
    page.reload()
    expect(page.locator(".code .line")).to_have_text("one")
    follow(page, "Restore this")
    press(page, "Restore")
    expect(page.locator(".notice.good")).to_contain_text("1 path changed")
    assert (mount / "note.txt").read_text() == "one"

    key(page, "j")
    expect(page.locator("[data-item]:focus")).to_be_visible()
    page.locator("[data-item]", has_text="Restored from").focus()  # the log's next line may stand above it
    for name in "jk":
        key(page, name)
    expect(page.locator(":focus")).to_contain_text("Restored from")
    page.keyboard.type("gd")
    page.get_by_label("From").fill("at-one")
    key(page, "Enter")
    expect(page.locator(".images img")).to_have_count(2)
    page.wait_for_load_state()
    assert page.locator(".images img").evaluate_all("images => images.map(each => each.naturalWidth)") == [10, 12]

    def brightness():
        return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    assert brightness() > 200
    page.emulate_media(color_scheme="dark")
    assert brightness() < 50
    key(page, "t")
    page.reload()
    assert brightness() > 200


def test_a_fork_is_made_reviewed_and_merged_and_a_step_is_approved(mount, work, console, page):
    work.set_policy(
        '[review]\nrequired = true\nchecks = { taxed = "grep 0.19 prices.py" }\n'
        '[[rule]]\nrisk = "critical"\ncommand = "touch"'
    )
    (mount / "prices.py").write_text(PRICES)
    follow(page, "Fork…")
    page.get_by_label("Name").fill("try")
    press(page, "Fork")
    expect(page.locator(".notice.good")).to_contain_text("Forked try")
    mount.run("run", "--branch", "try", "--", "sh", "-c", "echo '# More.' >>prices.py")

    visit(page, console, "/merge?source=try")
    expect(page.locator(".preview")).to_contain_text("requires a review")
    follow(page, "Review try…")
    expect(page.locator("tr.plus .line")).to_have_text("# More.")
    press(page, "Run the checks")
    expect(page.get_by_text("It has passed a review")).to_be_visible()
    expect(page.locator("#check-1")).to_contain_text("passed")
    follow(page, "Merge…")
    press(page, "Merge")
    expect(page.locator(".event.merge")).to_be_visible()
    assert (mount / "prices.py").read_text() == PRICES + "# More.\n"

    visit(page, console, "/approvals")
    for answer, status in (("Deny", 125), ("Approve", 0)):
        asking = [*PGFS, "run", "--actor", "agent", "--", "touch", answer]
        with subprocess.Popen(asking, cwd=mount.path, env=mount.machine.environment) as run:
            expect(page.locator(".approval")).to_contain_text(f"touch {answer}")
            expect(page.locator("#waiting")).to_have_text("1")
            press(page, answer)
            assert run.wait(60) == status
        assert (mount / answer).exists() == (status == 0)


def await_updates(page, count=2):
    for _ in range(count):
        expect(page.locator("main")).not_to_have_attribute("data-stamp", page.get_attribute("main", "data-stamp"))


def click_unchecked(page, button):
    """As a hand does: Playwright's own click would wait until the button is ready, and try again."""
    box = button.evaluate("button => button.getBoundingClientRect().toJSON()")
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, delay=100)


def ask(mount, name):
    asking = [*PGFS, "run", "--actor", name, "--", "touch", name]
    return subprocess.Popen(asking, cwd=mount.path, env=mount.machine.environment)


def test_each_click_on_an_approval_counts_but_never_for_another(mount, work, console, page):
    work.set_policy('[[rule]]\nrisk = "critical"\ncommand = "touch"')
    visit(page, console, "/approvals")
    for number, answer in enumerate(("Approve", "Deny") * 2):
        with ask(mount, f"file-{number}") as run:
            button = page.locator(".approval", has_text=f"file-{number}").get_by_role("button", name=answer)
            button.wait_for()
            await_updates(page, number // 2)
            click_unchecked(page, button)
            assert run.wait(60) == (0 if answer == "Approve" else 125)
        expect(page.locator(".notice.good")).to_contain_text(f"file-{number}")

    with ask(mount, "first"):
        expect(page.locator(".approval")).to_have_count(1)
        with ask(mount, "second"):
            expect(page.locator(".approval")).to_have_count(2)
            page.evaluate("""new MutationObserver(() => {
                const cards = document.querySelectorAll(".approval");
                if (cards.length === 1) cards[0].querySelector("button").click();
                }).observe(document.querySelector("main"), {childList: true})""")
            first, second = work.approvals()
            work.approve(first.id, deny=True)
            expect(page.locator(".approval")).to_have_count(1)
            await_updates(page)
            assert work.approvals() == [second]
            press(page, "Deny")
    assert sorted(os.listdir(mount)) == ["dev.log", "file-0", "file-2"]


def test_a_failed_check_is_shown_with_its_output(mount, work, console, page):
    work.set_policy('[review]\nchecks = { tests = "sleep 1; echo 3 of 7 $(cat word); false" }')
    work.fork("try")
    mount.run("run", "--branch", "try", "--", "sh", "-c", "echo broke >word")
    visit(page, console, "/review?source=try")
    press(page, "Run the checks")
    expect(page.locator("#check-1")).to_contain_text("3 of 7 broke")
    await_updates(page)
    expect(page.locator("#check-1 pre")).to_be_visible()
    expect(page.get_by_text("It does not pass: check tests failed.")).to_be_visible()
    (mount / "other").touch()
    expect(page.get_by_text("These results are from before other changed.")).to_be_visible()
    expect(page.locator("#check-1")).to_contain_text("3 of 7 broke")
    expect(page.get_by_text("The last one here failed: check tests failed.")).to_be_visible()


def test_updates_go_on_and_keep_what_the_reader_is_doing(mount, work, console, page):
    with work.step("edit", command="echo first", actor="agent"):
        (mount / "b.txt").write_text("line\n")
    page.locator("#step-1 .headline").focus()
    page.locator("#step-1 .headline code").select_text()
    with work.step("edit", command="echo second", actor="agent"):
        (mount / "c.txt").touch()
    expect(page.locator("#step-2")).to_be_visible()
    await_updates(page)
    assert page.evaluate("getSelection().toString()") == "echo first"
    expect(page.locator("#step-1 .headline")).to_be_focused()

    visit(page, console, "/files")
    page.locator(".tree").get_by_role("link", name="b.txt").select_text()
    (mount / "a.txt").touch()
    expect(page.locator(".tree")).to_contain_text("a.txt")
    assert page.evaluate("getSelection().toString()") == "b.txt"
    (moment := page.locator("#moment input")).fill("10m ag")
    await_updates(page)
    page.keyboard.type("o")
    moment.blur()
    await_updates(page)
    expect(moment).to_have_value("10m ago")
    fresh = page.evaluate("""async () => {
        const { load, swap } = await import("/assets/swap.js");
        const main = document.querySelector("main");
        const fresh = (await load(`/${location.search}`)).querySelector("main");
        const wanted = fresh.cloneNode(true);
        swap(main, fresh);
        return main.isEqualNode(wanted);
    }""")
    assert fresh


def test_a_preview_says_that_it_is_old_only_when_it_is(mount, work, console, page):
    key(page, "s")
    page.get_by_label("Name").fill("mine")
    place = (button := page.locator("#confirm button")).bounding_box()
    await_updates(page)
    expect(page.locator("#moved")).to_be_hidden()
    (mount / "a").touch()
    expect(page.locator("#moved")).to_be_visible()
    assert button.bounding_box() == place
    follow(page, "Look again")
    expect(page.locator("#moved")).to_be_hidden()
    press(page, "Save")
    expect(page.locator(".notice.good")).to_contain_text("Saved mine.")

    (mount / "a").unlink()
    page.locator(".event.savepoint").hover()
    follow(page.locator(".event.savepoint"), "Roll back to here")
    expect(page.get_by_text("A program is appending to dev.log.")).to_be_visible()
    press(page, "Roll back")
    expect(page.locator(".notice.good")).to_contain_text("Rolled back to mine.")
    assert (mount / "a").exists()

    visit(page, console, "/restore?at=mine&path=/a")
    expect(page.get_by_text("There is nothing to do.")).to_be_visible()
    (mount / "a").unlink()
    follow(page, "Look again")
    press(page, "Restore")
    expect(page.locator(".notice.good")).to_contain_text("1 path changed")


@pytest.mark.parametrize("action", ["/rollback?to=start", "/restore?at=start&path=/data", "/revert?step=1"])
def test_a_program_in_the_way_is_named_and_stopped_only_if_asked(mount, work, console, page, action):
    (mount / "data").mkdir()
    with running(STORES["sqlite-wal"], mount.path) as app:
        assert app.add()
    work.savepoint("start")
    mount.run("run", "--", sys.executable, "-c", STORES["sqlite-wal"] + "add(); db.close()")
    closing = STORES["sqlite-wal"] + "import os, signal; signal.signal(15, lambda *_: (db.close(), os._exit(0)))"
    with running(closing, mount.path) as app:
        assert app.count() == 2
        visit(page, console, action)
        expect(page.locator(".preview")).to_contain_text(f"(pid {app.pid}) has the database data/store open")
        expect(page.locator("#confirm button")).to_have_count(0)
        follow(page, "Stop it first…")
        expect(page.get_by_text("and would be stopped")).to_be_visible()
        with running(STORES["sqlite-wal"], mount.path) as unnamed:
            press(page, page.inner_text("#confirm button"))
            expect(page.get_by_role("alert")).to_contain_text("Nothing was changed")
            assert (app.count(), unnamed.count()) == (2, 2)
        press(page, page.inner_text("#confirm button"))
        expect(page.locator(".notice.good")).to_contain_text(re.compile(rf"Stopped .*\(pid {app.pid}\)", re.DOTALL))
        assert app.process.wait(10) == 0
    with running(STORES["sqlite-wal"], mount.path) as app:
        assert app.count() == 1


def test_what_a_server_wrote_after_its_step_is_reverted_only_if_asked(mount, work, console, page):
    os.mkfifo(request := mount.machine.scratch / "request")
    server = f"touch server.py; (cat {request} >{request}.body; cp {request}.body orders) </dev/null >/dev/null 2>&1 &"
    mount.run("run", "--actor", "agent", "--", "sh", "-c", server)
    request.write_text("a person's order\n")
    wait_until(lambda: (mount / "orders").exists() and (mount / "orders").read_text())
    visit(page, console, "/revert?step=1")
    expect(page.locator(".preview")).to_contain_text("so it stays: orders.")
    press(page, "Revert")
    expect(page.locator("#step-1")).to_contain_text("partly reverted")
    assert sorted(os.listdir(mount)) == ["dev.log", "orders"]

    page.locator("#step-1").hover()
    follow(page.locator("#step-1"), "Revert")
    follow(page, "Take the later writes too…")
    expect(page.locator("tr.minus .line")).to_have_text("a person's order")
    press(page, "Revert")
    expect(page.locator("#step-1.gone")).to_be_visible()
    assert os.listdir(mount) == ["dev.log"]


def test_an_error_keeps_the_page_and_a_command_can_be_copied(mount, work, console, page):
    mount.sh(f"git init -qb main; {commit('a')}")
    work.fork("try")
    mount.run("run", "--branch", "try", "--", "sh", "-c", commit("b"))
    mount.sh(commit("c"))
    visit(page, console, "/files?branch=try&path=/b")
    page.locator("#moment input").fill("no such moment")
    key(page, "Enter")
    expect(page.locator("#failure")).to_contain_text("no such moment")
    expect(page.locator(".crumbs")).to_contain_text("/ b")
    expect(page.locator(".where b")).to_have_text("try")

    visit(page, console, "/merge?source=try")
    press(page, "Merge")
    page.wait_for_url(re.compile("done="))
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_role("button", name="Copy").click()
    wait_until(lambda: page.evaluate("navigator.clipboard.readText()").startswith("git "))
    mount.sh(page.evaluate("navigator.clipboard.readText()"))
    mount.sh("git rev-parse HEAD^2")
