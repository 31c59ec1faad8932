"""What the pages say."""

import html
import os
import re

import pytest

from pgfs.console.app import ROUTES
from tests.support.consoles import Console
from tests.support.harness import wait_until
from tests.support.proxy import Proxy
from tests.support.story import Story


def test_a_diff_shows_one_steps_work_and_folds_what_is_generated(mount, work, console):
    mount.sh("echo node_modules >.gitignore")
    mount.sh("seq 2000 >long; printf 'a\\r\\nb' >ends; echo x >mode; echo moved >old; head -c 9 /dev/zero >zeros")
    with work.step("build", actor="agent"):
        mount.sh("""
            sed -i 's/$/!/' long; printf 'a\\nb\\n' >ends; chmod +x mode; mv old new; echo 1 >uv.lock
            mkdir -p web/node_modules/lib; touch web/node_modules/lib/{1..60}.js
        """)
        mount.run("run", "--actor", "other", "--", "touch", "nested")
        mount.sh("echo >>zeros")
    text = console.get("/step", number=1).text
    for part in ("web/node_modules/ generated 60 added", "old → new", "-rw-r--r-- became -rwxr-xr-x", "9 B → 10 B",
                 "1a\\r 2b⊘ 1a 2b", "long +2,000 \N{MINUS SIGN}2,000", "Others changed 1 more path"):  # fmt: skip
        assert part in text
    assert ("1.js" in text or "nested" in text, "2000!" in text, text.count("Show all of this file's changes")) == (
        False,
        False,
        2,
    )
    assert "2000!" in console.get("/step", number=1, only="/long").text
    assert console.get("/step", number=1, only="/web/node_modules", page=2).text.count("An empty file") == 10
    own = console.get("/diff", from_="step:1^", actor="other").text
    assert ("1 change 1 added" in own, "Others changed 66 more paths" in own) == (True, True)

    mount.sh("rm -r web; rm zeros")
    assert re.search(r"zeros .* web/ with 62 in it [^/]*$", console.get("/deleted").text.partition("Path")[2])
    console.confirm("/restore", **_restoring(console, "/web"))
    assert len(os.listdir(mount / "web/node_modules/lib")) == 60
    mount.sh("rm web/node_modules/lib/{1..5}.js")
    assert "web/node_modules/ generated 5 deletions in it" in console.get("/deleted").text


def test_a_step_covers_those_within_it_and_what_it_left_running(mount, work, console):
    go = mount.machine.scratch / "go"
    late = f"(until test -e {go}; do sleep 0.02; done; echo 1 >late; touch {go}ne) >/dev/null 2>&1 &"
    mount.run("run", "--", "sh", "-c", f"{late} pgfs run --inverse true -- touch inner")
    assert "with 1 step within it" in console.get("/").text
    go.touch()
    wait_until(go.with_name("gone").exists)
    assert "wrote after its end" in console.get("/").text
    page = console.get("/step", number=1).text
    assert all(part in page for part in ("2 changes 2 added", "After its end", "Outside the tree"))
    assert "Revert step 1 and the 1 step within it" in console.get("/revert", step=1).text

    mount.sh("mv late later")
    versions = console.get("/versions", path="/later").body.decode()
    link = html.unescape(re.search(r'href="([^"]*)">Diff</a>', versions.partition("<table")[2])[1])
    assert "late → later" in console.request(f"{link}&token={console.token}").text


def _restoring(console, path):
    return {
        "path": path,
        "at": re.search(rf"at=(v\d+)&amp;path={path}&amp;key", console.get("/deleted").body.decode())[1],
    }


@pytest.mark.timeout(900)
def test_every_link_leads_somewhere_also_after_gc(mount, work, console):
    Story(mount.path).tell(work, mount.machine.scratch / "docs")
    for allowed in ({200}, {200, 400, 410}):
        waiting, kinds = ["/?branch=main"], {}
        for target in waiting:
            answer = console.request(f"{target}&token={console.token}")
            is_refusal = answer.status == 404 and target.startswith(("/undo", "/redo"))
            assert answer.status in allowed or is_refusal, (target, answer.text)
            for link in re.findall(r'(?:href|src)="(/[a-z]*\?[^"]*)"', answer.body.decode(errors="replace")):
                link = html.unescape(link)
                alike = kinds.setdefault(re.sub(r"=[^&]*", "", link), set())
                if link not in alike and len(alike) < 8:
                    alike.add(link)
                    waiting.append(link)
        reached = {target.partition("?")[0] for target in waiting}
        assert set(ROUTES) - reached <= {
            "/redo",
            "/delete-savepoint",
            "/delete-branch",
            "/pulse",
            "/current",
            "/search",
        }
        work.gc(keep="0s")


def test_an_empty_workspace_has_every_view(mount, console):
    for route in ("/", "/files", "/deleted", "/diff", "/branches", "/review", "/approvals"):
        console.get(route)
    for by in ("path", "actor", "branch", "step"):
        assert "All branches store" in console.get("/storage", by=by).text


@pytest.mark.timeout(900)
def test_wrong_parameters_get_a_cause_and_a_hint(mount, work, console):
    (mount / "a").write_text("one\n")
    names = "branch at from to path only page number step actor since until source name target before by prefer"
    names += " waive expect task q ours"
    plausible = {"at": "now", "from": "now", "to": "now", "path": "/a", "number": 1, "source": "main", "name": "x"}
    plausible["q"] = "a"
    for route in ROUTES:
        for name in names.split():
            for value in ("\0", "9" * 18, "-1", "../\\xff\n"):
                answer = console.request(console._target(route, plausible | {name: value}))
                assert answer.status == 200 or (answer.status < 500 and "Hint: " in answer.text), (route, name, value)


def test_a_diff_highlights_each_side_down_to_its_last_line(mount, console):
    lines = [f"name_{number} = {number}\n" for number in range(40)]
    (mount / "code.py").write_text("".join([*lines, "def removed(): pass\n"]))
    mount.run("savepoint", "before")
    (mount / "code.py").write_text("".join(["class Added: pass\n", *lines]))
    page = console.get("/diff", from_="before").body.decode()
    assert '<span class="f">removed</span>' in page
    assert '<span class="f">Added</span>' in page
    assert '<span class="n">39</span>' in page


def test_text_that_stalls_a_lexer_is_shown_plain(mount, console):
    (mount / "slow.java").write_text("a " * 100_000)
    (mount / "quick.py").write_text("import os\n")
    assert "… 198,000 characters …" in console.get("/files", path="/slow.java").text
    assert b'<span class="k">import</span>' in console.get("/files", path="/quick.py").body


def test_it_outlasts_an_outage(machines, own_machine):
    own_machine.mount().sh("echo one >a; sync .pgfs")
    with Proxy(own_machine.home) as network, Console(machines(dsn=network.dsn), "-w", "work") as console:
        network.refusing = True
        network.cut()
        assert "The database is unreachable" in console.get("/", 503).text
        network.heal()
        assert "one" in console.get("/files", path="/a").text
