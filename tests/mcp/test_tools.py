import asyncio
import json
import os
import re
import signal

import pytest

from tests.support import apps
from tests.support.databases import sql
from tests.support.pairs import files


def step(pair, script, actor="robot", **options):
    run = pair.main.run(["sh", "-c", script], actor=actor, **options)
    assert run.exit_status == 0
    return run.step


def test_the_tools_and_their_hints(agent):
    tools = agent.portal.call(agent.client.list_tools).tools
    kinds = {tool.name: (tool.annotations.read_only_hint, tool.annotations.destructive_hint) for tool in tools}
    assert kinds == {
        **dict.fromkeys(["savepoints", "tasks", "steps", "log", "diff", "read", "ls", "branches"], (True, False)),
        **dict.fromkeys(["db_query", "db_diff"], (True, False)),
        **dict.fromkeys(["savepoint", "fork"], (False, False)),
        **dict.fromkeys(["restore", "revert", "undo", "merge"], (False, True)),
    }
    for tool in tools:
        assert tool.description
        assert all(isinstance(field["type"], str) for field in tool.input_schema["properties"].values())


def test_a_result_gives_the_call_that_takes_it_back(agent, pair):
    def take_back(result):
        return agent("undo", **json.loads(re.search(r"call undo with (.*)", result)[1]))

    reverted = agent("revert", steps=[step(pair, "echo 1 > a")])
    step(pair, "echo 2 > b")
    undone = take_back(reverted)
    assert files(pair.ours) == {"a": "1", "b": "2"}
    take_back(undone)
    assert files(pair.ours) == {"b": "2"}


def test_a_program_in_the_way_is_named_and_left_running(agent, pair):
    pair.ours.sh("mkdir data")
    with apps.running(apps.STORES["sqlite-wal"], pair.ours.path) as app:
        number = step(pair, sql("insert into orders values (1)", path="data/store"))
        assert "In the way" in agent("revert", steps=[number], dry_run=True)
        said = agent.refused("revert", steps=[number])
        assert f"(pid {app.pid}) has the database data/store open" in said
        assert "ask the user to stop it" in said
        assert app.count() == 1


def test_looking_back_and_restoring(agent, pair):
    step(pair, "mkdir src; echo one > src/a; echo kept > b; ln -s b link")
    assert "Saved start at v" in agent("savepoint", name="start", message="why", metadata={"task": 7})
    assert re.match(r'start .* robot  why  \{"task": 7\}', agent("savepoints"))
    number = step(pair, "echo two >> src/a; rm b")

    assert agent("diff", names_only=True) == "deleted b\nmodified src/a"
    assert agent("diff", old="start", paths=["src"]).endswith("+++ b/src/a\n@@ -1 +1,2 @@\n one\n+two")
    assert agent("diff", old="now") == "No differences."
    assert agent("ls", ref="start") == "b  5 bytes\nlink  -> b\nsrc/"
    assert agent("read", ref=f"step:{number}^", path=str(pair.ours / "src/a")).endswith(" 0 to 4 of 4.\none\n")
    assert agent("read", ref="now", path="link").endswith("is a symlink to b")
    assert f"robot  step {number}  write  src/a" in agent("log", path="src/a", since="start")
    assert agent("log", actor="nobody") == "No entries."

    ref = agent("log", deleted=True, since="start").split()[0]
    assert agent("restore", ref=ref, paths=["b"], dry_run=True).endswith("Nothing was changed.\nadded b")
    assert not (pair.ours / "b").exists()
    assert agent("restore", ref=ref, paths=["b"]).endswith("\nadded b")
    assert files(pair.ours) == {"b": "kept", "link": "-> b", "src/a": "one two"}
    assert next(pair.main.log()).actor == "robot"


def test_an_agent_takes_back_only_its_own_work(agent, pair):
    step(pair, "seq 9 > a", actor="other")
    start = pair.main.version()
    own = step(pair, "sed -i s/1/one/ a; echo x > x; echo y > y.log")
    others = step(pair, "sed -i s/9/nine/ a", actor="other")
    heading, latest = agent("steps", actor="robot", limit=1).splitlines()[:2]
    assert heading.startswith("You are robot")
    assert re.match(rf"step {own} .* robot  done .*s/1/one/", latest)

    before = files(pair.ours)
    assert "robot may not take back step" in agent.refused("revert", steps=[others])
    assert "robot may not take back the work of other" in agent.refused("revert", actor="other")
    assert "take back what other did" in agent.refused("restore", ref=start, paths=["a"])
    assert "would change 3 paths" in agent("revert", steps=[own], dry_run=True)
    assert files(pair.ours) == before

    agent("revert", steps=[own], exclude=["*.log"])
    assert files(pair.ours) == {"a": "1 2 3 4 5 6 7 8 nine", "y.log": "y"}


def test_listing_showing_and_reverting_a_task(agent, pair):
    step(pair, "echo kept > a")
    step(pair, "echo dropped > b")
    latest = agent("tasks", limit=1).splitlines()[1]
    task = int(re.fullmatch(r"task (\d+) .* robot  1 step .*echo dropped.* changes: A b", latest)[1])
    assert agent("tasks", limit=1, offset=1).splitlines()[1].endswith("A a")
    assert "+dropped" in agent("diff", task=task)
    assert "either refs or" in agent.refused("diff", task=task, old="now")
    agent("revert", task=task)
    assert files(pair.ours) == {"a": "kept"}
    assert "(reverted)" in agent("tasks", limit=1)


def test_reverting_an_actor_between_two_refs(agent, pair):
    first, second, _ = (step(pair, f"echo > {name}") for name in "abc")
    agent("revert", actor="robot", since=f"step:{first}", until=f"step:{second}")
    assert sorted(files(pair.ours)) == ["a", "c"]


def test_a_revert_lists_its_conflicts(agent, pair):
    step(pair, "echo 1 > a")
    own = step(pair, "echo 2 > a")
    step(pair, "echo 3 > a", actor="other")
    assert "\na  content: " in agent.refused("revert", steps=[own])
    assert files(pair.ours) == {"a": "3"}


def test_a_revert_never_runs_an_inverse(agent, pair, tmp_path):
    number = step(pair, "echo > migration", inverse=f"touch {tmp_path}/ran")
    assert f"`pgfs revert --step {number}` in the shell" in agent.refused("revert", steps=[number])
    assert "in the shell" in agent.refused("revert", actor="robot", since=f"step:{number}^")
    assert "inverse: touch" in agent("revert", steps=[number], dry_run=True)
    assert list(files(pair.ours)) == ["migration"]

    assert "not undone" in agent("revert", steps=[number], skip_inverses=True)
    assert files(pair.ours) == {}
    assert not (tmp_path / "ran").exists()


def test_forking_and_merging(agent, pair):
    pair.diverge("echo base > a", "echo ours > a", "echo theirs > a; echo b > b; echo c > c")
    assert "pgfs run --branch idea" in agent("fork", name="idea", at="side")
    assert [line.split()[0] for line in agent("branches").splitlines()] == ["idea", "side", "main"]

    conflict = agent.refused("merge", branch="idea")
    assert "\na  content: " in conflict
    assert "prefer" in conflict
    assert "would change 3 paths" in agent("merge", branch="idea", prefer="theirs", dry_run=True)
    agent("merge", branch="idea", paths=["b"])
    assert files(pair.ours) == {"a": "ours", "b": "b"}
    agent("merge", branch="idea", prefer="theirs")
    assert files(pair.ours) == {"a": "theirs", "b": "b", "c": "c"}


@pytest.mark.parametrize(
    ("tool", "arguments", "expected"),
    [
        ("rollback", {}, "no tool named"),
        ("read", {"ref": "now"}, "missing required field `path`"),
        ("read", {"ref": "now", "path": "."}, "is a directory"),
        ("read", {"ref": "now", "path": "missing"}, "nothing at /missing"),
        ("read", {"ref": "now", "path": "/elsewhere"}, "outside the workspace"),
        ("read", {"ref": "now", "path": "a\0"}, "zero byte"),
        ("ls", {"ref": "never"}, "never"),
        ("ls", {"ref": "é" * 100_000}, "at most 500 characters"),
        ("ls", {"ref": "now", "path": "é" * 100_000}, "left out"),
        ("log", {"limit": "all"}, "`limit`"),
        ("log", {"offset": -1}, "`offset`"),
        ("steps", {"offset": 1 << 63}, "too large"),
        ("diff", {"ref": "now"}, "diff takes old, new"),
        ("savepoint", {"name": "empty"}, "already"),
        ("restore", {"ref": "now", "paths": []}, "`paths`"),
        ("revert", {"actor": None}, "either steps, a task or an actor"),
        ("revert", {"steps": [1 << 70]}, "not the number of a step"),
        ("revert", {"steps": [1], "inverses": "run"}, "unknown field"),
        ("merge", {"branch": "side", "prefer": "mine"}, "`prefer`"),
    ],
)
def test_bad_arguments(agent, tool, arguments, expected):
    assert expected in agent.refused(tool, **arguments)


def test_reading_in_pages_loses_no_byte(agent, pair):
    text = "short\r\n" * 4000 + "€" * 15_000
    (pair.ours / "text").write_bytes(text.encode())
    pages = agent.pages("read", ref="now", path="text")
    first = next(pages)
    (pair.ours / "text").write_text("changed meanwhile")
    assert "".join(page.partition("\n")[2] for page in (first, *pages)) == text

    (pair.ours / "text").write_text("€€€")
    assert agent("read", ref="now", path="text", offset=1, limit=7).endswith("\n€")
    assert "only 9 bytes" in agent.refused("read", ref="now", path="text", offset=10)


def test_huge_and_binary_files(agent, pair):
    start = pair.main.version()
    (pair.ours / "latin").write_bytes(b"caf\xe9\n")
    (pair.ours / "image").write_bytes(b"PNG\0")
    with open(pair.ours / "huge", "wb") as file:
        file.seek((1 << 30) - 4)
        file.write(b"the end\n")
    for name in ("latin", "image", "huge"):
        assert "is binary, or not UTF-8" in agent("read", ref="now", path=name)
    assert agent("read", ref="now", path="huge", offset=(1 << 30) - 4).endswith("\nthe end\n")
    patch = agent("diff", old=start)
    assert "# added huge: 0 -> 1,073,741,828 bytes, too large" in patch
    assert "Binary files /dev/null and b/image differ" in patch


def test_a_long_patch_comes_in_pages(agent, pair):
    start = pair.main.version()
    pair.ours.sh("seq 6000 > a; seq 6001 9000 > b; printf %050000d 0 > c")
    added = [line[1:] for line in agent.lines("diff", old=start) if re.match(r"\+\d", line)]
    assert added[:-1] == [str(number) for number in range(1, 9001)]
    assert added[-1].endswith("bytes left out]")


def test_many_long_paths_come_in_pages(agent, pair):
    start, names = pair.main.version(), [f"{number:0250}" for number in range(150)]
    for name in names:
        (pair.theirs / name).touch()
    assert re.search(r"\[Left out: \d+ of 150\. For all, call diff", agent("merge", branch="side"))
    assert agent.lines("diff", old=start, names_only=True) == [f"added {name}" for name in names]
    assert [line.split()[0] for line in agent.lines("ls", ref="now")] == names

    start = pair.main.version()
    for name in names:
        (pair.ours / name).unlink()
    assert [line.split()[-1] for line in agent.lines("log", since=start, limit=1000)] == names[::-1]


def test_a_name_that_is_not_utf8_can_be_given_back(agent, pair):
    (pair.ours / os.fsdecode(b"caf\xe9")).write_text("found")
    assert agent("read", ref="now", path=agent("ls", ref="now").split()[0]).endswith("\nfound")


def test_a_call_that_waits_holds_up_no_other(agent, pair):
    async def race():
        waiting = asyncio.create_task(agent.client.call_tool("branches", {}))
        await asyncio.sleep(0.1)
        refusal = await agent.client.call_tool("ls", {})
        return waiting, waiting.done(), refusal

    async def outcome(task):
        return await task

    os.kill(pair.ours.pid, signal.SIGSTOP)
    try:
        waiting, was_done, refusal = agent.portal.call(race)
    finally:
        os.kill(pair.ours.pid, signal.SIGCONT)
    assert refusal.is_error
    assert not was_done
    assert not agent.portal.call(outcome, waiting).is_error


def test_diff_and_log_give_the_sources_first_and_fold_the_rest(pair, agent):
    pair.ours.sh("echo dist/ > .gitignore")
    before = pair.main.savepoint().name
    step(pair, "mkdir dist; seq 20000 > dist/bundle.js; echo 1 > dist/other.js; echo source > main.js")
    fold = '# dist/: 2 added; "expand": true shows them'
    assert agent("diff", old=before).splitlines()[-2:] == ["+source", fold]
    assert agent.lines("diff", old=before, names_only=True) == ["added main.js", fold]
    assert agent.lines("diff", old=before, names_only=True, no_ignored=True) == ["added main.js"]
    opened = agent.lines("diff", old=before, names_only=True, expand=True, exclude=["other.js"])
    assert opened == ["added main.js", "added dist/bundle.js"]
    assert re.search(r"dist/: \d+ operations on 3 paths", agent("log", since=before))
    assert "dist/other.js" in agent("log", since=before, expand=True)
    assert "1 file  (+2 generated)" in agent("steps", limit=1)
    assert "Nothing has ever been at /mian.js" in agent.refused("diff", old=before, paths=["mian.js"])
