"""Reading and taking back work by task, finding files, and settling conflicts, all while a log grows."""

import html
import re

from tests.console.test_actions import way_back
from tests.console.test_previews_under_writes import confirm_later
from tests.support.git import commit
from tests.support.harness import wait_until
from tests.support.pairs import files


def follow(console, answer, text):
    route, parameters = way_back(answer, text)
    return console.get(route, **parameters), route, parameters


def confirm(console, log, answer, text):
    route, parameters = way_back(answer, text)
    return confirm_later(console, log, route, **parameters)


def without_log(root):
    return {path: text for path, text in files(root).items() if path != "dev.log"}


def test_two_agents_steps_stand_under_their_own_tasks_and_one_is_taken_back(mount, work, console, busy):
    mount.sh("seq 9 >shared")
    for number, name in enumerate(("ann", "bob") * 2):
        with work.step("Bash", command=f"edit-{number}", actor=name, prompt=f"Asked of {name}."):
            mount.sh(f"sed -i s/^{2 * number + 1}/{name}/ shared; echo 1 >{name}-{number}")
    timeline = console.get("/")
    assert re.findall(r"Asked of \w+|edit-\d", timeline.text.partition("Task ")[2]) == [
        "Asked of bob", "edit-3", "edit-1", "Asked of ann", "edit-2", "edit-0"
    ]  # fmt: skip
    task = console.get("/task", number=1).text
    assert ("3 changes" in task, "ann-2" in task, "bob" in task) == (True, True, False)
    assert re.search(r"bob task 2 · step 2 \S+ Bash edit-1 3bob", console.get("/blame", path="/shared").text)
    assert "in step 3 edit-2" in console.get("/versions", path="/shared").text

    done = confirm(console, busy, timeline, "Take back this task…")
    assert without_log(mount) == {"shared": "ann 2 3 4 ann 6 7 8 9", "ann-0": "1", "ann-2": "1"}
    assert "Reverted 2 steps of task 2 Asked of bob." in done.text
    assert done.text.count("Take back this task") == 1
    assert "Undid the revert of 2 steps of task 2 Asked of bob." in confirm(console, busy, done, "Undo").text


def test_a_task_shows_sources_then_env_then_git_in_its_words_and_the_rest_folded(mount, work, console):
    mount.sh(f"git init -qb main; printf 'node_modules\\n.env\\n*.o\\n' >.gitignore; echo 1 >.env; {commit('a')}")
    with work.step("Bash", command="build", prompt="Build it."):
        mount.sh(f"mkdir node_modules; touch node_modules/{{1..70}}.js x.o; rm .env; {commit('z')}")
    text = console.get("/task", number=1).text
    assert re.search(
        r"A z .* D \.env .* \.git/ git main .* x\.o generated 1 added node_modules/ generated 70 added", text
    )
    assert "objects" not in text
    assert "A x.o" in console.get("/task", number=1, only="/").text
    assert ".git/ git main " in console.get("/revert", task=1).text


def test_a_deleted_file_stays_in_view_and_any_file_can_be_found(mount, work, console, busy):
    mount.sh("""
        echo node_modules >.gitignore; mkdir -p d src node_modules/{1..30}; touch node_modules/{1..30}/{1..80}.js
        echo 1 >d/a; echo 2 >d/b; echo 3 >Thesis.tex; echo 4 >src/thesis.bib; echo 5 >notes
        rm d/*; rm -r d; rm Thesis.tex; rm node_modules/1/1.js; touch node_modules/1/new; rm -r node_modules
        for n in {1..30}; do touch .notes.swp 4913; rm 4913; mv notes notes~; echo $n >notes; rm notes~ .notes.swp; done
    """)
    page = console.get("/deleted")
    listed = re.findall(r"<td><a data-item [^>]*>([^<]*)</a>", page.body.decode())
    assert listed == ["node_modules/", "Thesis.tex", "d/"]
    assert all(part in page.text for part in ("with 2,430 in it", "generated 1 deletion", "files 90 deletions"))
    assert console.get("/deleted", temporary=1).text.count("Restore…") == 93

    found = console.get("/search", q="THESIS").text
    assert re.search(r"In the tree .*src/thesis.bib .* Deleted .* Thesis.tex", found)
    assert "node_modules/ generated 30 deletions" in console.get("/search", q="80.js").text
    assert "node_modules/7/80.js" in console.get("/deleted", q="80.js", path="/node_modules").text
    confirm(console, busy, console.get("/deleted", q="d/b"), "Restore…")
    assert files(mount / "d") == {"b": "2"}
    ref = re.findall(r"at=(v\d+)&amp;path=/d&amp;key", page.body.decode())[-1]
    console.confirm("/restore", at=ref, path="/d")
    assert files(mount / "d") == {"a": "1", "b": "2"}


def test_undo_after_edits_by_hand_says_what_it_covers(mount, work, console, busy):
    (source := mount.machine.scratch / "project").mkdir()
    (source / "a").write_text("imported\n")
    mount.run("import", source)
    (mount / "a").write_text("by hand\n")
    asked = console.get("/undo")
    assert re.search(r"outside any step \(a\b.*\)\. Your own last action is the import", asked.text)
    assert b'name="expect"' not in asked.body
    confirm(console, busy, asked, "Revert those writes…")
    assert without_log(mount) == {"a": "imported"}


def test_conflicts_are_settled_file_by_file_and_then_reviewed(mount, work, console, busy):
    work.set_policy('[review]\nrequired = true\nchecks = { both = "grep main a && grep try b" }')
    mount.sh("echo 0 | tee a >b")
    work.fork("try")
    mount.run("run", "--branch", "try", "--", "sh", "-c", "echo try | tee a b >added")
    mount.sh("echo main | tee a >b")
    review = console.get("/review", source="try").body.decode()
    versions = html.unescape(re.search(r'href="(/versions[^"]*path=/added[^"]*)"', review)[1])
    assert "created in step 1" in console.request(f"{versions}&token={console.token}").text
    assert re.search(r"pgfs -w \S+/try merge main --ours", mount.run("review", "try", status=3).stderr)

    refused = console.get("/merge", source="try")
    assert ("must merge without conflicts" in refused.text, b'name="expect"' in refused.body) == (True, False)
    page, route, parameters = follow(console, refused, "Settle the conflicts on try…")
    for path, label in (("a", "Keep main&#39;s"), ("b", "Keep try&#39;s")):
        assert b'name="expect"' not in page.body
        row = re.search(rf'id="contested-/{path}".*?</tr>', page.body.decode(), re.DOTALL)[0]
        page, route, parameters = follow(console, page._replace(body=row.encode()), label)
    _, route, parameters = follow(console, confirm_later(console, busy, route, **parameters), "Review try for main")
    console.post(route, **parameters)
    wait_until(lambda: "It has passed a review" in console.get(route, **parameters).text)
    confirm_later(console, busy, "/merge", source="try")
    assert without_log(mount) == {"a": "main", "b": "try", "added": "try"}
