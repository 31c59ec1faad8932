"""Tasks: how steps are grouped, and reading and reverting one task alone."""

import re
import sys

import pytest

import pgfs


def grouped(public):
    return [(task.task, task.prompt or task.command, task.steps) for task in public.tasks()]


def patch(public, task):
    lines = b"".join(line for each in public.patches(task=task) for line in each.lines(False)).decode().splitlines()
    return [line for line in lines if line[0] in "+-" and line[:3] not in ("+++", "---")]


def test_each_prompt_and_each_run_is_a_task(mount, agents, public):
    one, two = agents(), agents("gemini")
    one.event("UserPromptSubmit", prompt="go on")
    two.event("UserPromptSubmit", prompt="go on")
    for agent, name in ((one, "a"), (two, "b"), (one, "c")):
        agent.write(name, "text\n")
    public.run(["touch", "d"])
    one.event("UserPromptSubmit", prompt="go on")
    one.shell("rm a")
    one.event("Stop")
    one.write("e", "a stop hook sent it back to work\n")

    assert grouped(public) == [(1, "go on", [1, 3]), (2, "go on", [2]), (3, "touch d", [4]), (4, "go on", [5, 6])]
    assert [[(c.change, c.path) for c in task.changes] for task in public.tasks(1, "last")] == [
        [("added", "/a"), ("added", "/c")],
        [("deleted", "/a"), ("added", "/e")],
    ]
    assert [step.task for step in public.steps()] == [1, 2, 1, 3, 4, 4]
    assert [task.task for task in public.tasks(actor=one.actor, limit=1)] == [4]
    assert [entry.path for entry in public.ls("task:2")] == ["/a", "/b"]
    assert public.version("task:1^") == public.version("step:1^")
    assert public.version("task:last") == public.version("step:6")


def test_sessions_of_one_process_and_subagents_keep_their_own_tasks(mount, agents, public):
    agent = agents(PGFS_ACTOR="bot")

    def call(session, **more):
        made = agent.shell_call("true") | {"session_id": session} | more
        agent.event("PreToolUse", **made)
        agent.finish(made)

    for session in "xy":
        agent.event("UserPromptSubmit", prompt="the same", session_id=session)
    call("x"), call("y"), call("x", agent_id="helper"), call("y")
    agent.event("UserPromptSubmit", prompt="next", session_id="x")
    call("x"), call("x", agent_id="helper"), call("x")
    assert grouped(public) == [(1, "the same", [1, 3, 6]), (2, "the same", [2, 4]), (3, "next", [5, 7])]


def test_a_task_is_shown_and_reverted_without_what_others_wrote_meanwhile(mount, agents, public):
    one, two = agents(), agents("codex")
    (mount / "shared").write_text("".join(f"{n}\n" for n in range(1, 21)))
    one.event("UserPromptSubmit", prompt="spell two numbers")
    two.event("UserPromptSubmit", prompt="something else")
    one.shell("sed -i s/^2$/two/ shared && echo made > made")
    (mount / "shared").write_text((mount / "shared").read_text().replace("\n10\n", "\nten\n"))
    (mount / "mine").write_text("mine\n")
    two.shell("sed -i s/^15$/fifteen/ shared && echo theirs > theirs")
    one.shell("sed -i s/^19$/nineteen/ shared")

    assert patch(public, 1) == ["+made", "-2", "+two", "-19", "+nineteen"]
    assert patch(public, 2) == ["-15", "+fifteen", "+theirs"]
    assert [each.path for each in public.diff(paths="shared", task=1)] == ["/shared"]
    assert public.revert(task=1).steps == [1, 3]
    assert [word for word in (mount / "shared").read_text().split() if word.isalpha()] == ["ten", "fifteen"]
    assert [path.name for path in sorted(mount.path.glob("[!.]*"))] == ["mine", "shared", "theirs"]
    assert [task.fate for task in public.tasks()] == ["reverted", "standing"]
    public.undo()
    assert [task.fate for task in public.tasks()] == ["standing", "standing"]


def test_a_change_that_someone_overwrote_or_moved_meanwhile_is_still_the_tasks(mount, agents, public):
    agent = agents()
    for name in "abc":
        (mount / name).write_text(f"{name}\n")
    agent.event("UserPromptSubmit", prompt="append")
    agent.shell("echo 1 >> a; echo 2 >> b; echo 3 >> c; echo 4 > d")
    (mount / "a").write_text("a\n")
    (mount / "b").rename(mount / "moved")
    (mount / "c").unlink()
    (mount / "d").write_text("4\nmine\n")
    agent.shell("echo 5 > e")
    assert [(c.change[0], c.path) for c in public.diff(task=1)] == [
        ("m", "/a"), ("m", "/b"), ("m", "/c"), ("a", "/d"), ("a", "/e"),
    ]  # fmt: skip
    assert patch(public, 1) == ["+1", "+2", "+3", "+4", "+5"]


@pytest.mark.parametrize("task", [7, 0, "first", "1; drop", 10**30, "last"])
def test_an_unknown_task_is_an_error(public, task):
    for call in (lambda: public.tasks(task), lambda: public.diff(task=task), lambda: public.revert(task=task)):
        with pytest.raises(pgfs.PgfsError, match="task"):
            call()
    with pytest.raises(pgfs.PgfsError, match="task"):
        public.version(f"task:{task}")


def test_the_commands_show_tasks_with_their_sources_first(mount, agents):
    agent = agents()
    (mount / ".gitignore").write_text("deps/\n")
    agent.event("UserPromptSubmit", prompt="add\nthe \x1b[31mdependency")
    agent.shell("mkdir deps && touch deps/1 deps/2")
    agent.write("use.js", "used\n")
    mount.run("run", "--", "sh", "-c", "echo more >> use.js")

    _, first, second = mount.run("tasks").stdout.splitlines()
    assert re.fullmatch(rf"1 .* {agent.actor} +2 +add the .+dependency +A use.js, 2 generated", first)
    assert second.endswith("M use.js")
    assert "\x1b" not in first + (described := mount.run("tasks", 1).stdout)
    assert "A\tuse.js\ndeps/: 2 added\n" in described
    assert [line[:11] for line in mount.run("steps").stdout.splitlines()[1:]] == [
        "task 1: add", "1     1    ", "2     1    ", "3     2    ",
    ]  # fmt: skip
    assert re.findall(r"step \d, task \d", mount.run("blame", "use.js").stdout) == ["step 2, task 1", "step 3, task 2"]
    assert mount.run("diff", "--task", "last", "--name-status").stdout == "M\tuse.js\n"
    assert "either refs or --task" in mount.refused("diff", "--task", 1, "now", status=2)
    rows = mount.sql(
        f"select task, steps, command from pgfs.tasks where workspace = '{mount.json('status')['workspace']}'"
    )
    assert sorted((row["task"], row["steps"], bool(row["command"])) for row in rows) == [
        (1, [1, 2], False), (2, [3], True),
    ]  # fmt: skip
    assert "--resume" not in mount.run("revert", "--task", "last").stderr
    assert "(reverted) M use.js" in mount.run("tasks").stdout


def test_a_fork_has_the_tasks_that_made_its_tree(mount, public):
    for name in "ab":
        public.run(["touch", name])
    public.fork("side", at="task:1")
    with pgfs.open(name=f"{public.name}/side") as side:
        assert [(task.task, task.fate) for task in side.tasks()] == [(1, "standing")]
        side.revert(task="last")
        assert side.tasks()[0].fate == "reverted"
    public.rollback("task:2^")
    assert [(task.fate, task.summary) for task in public.tasks()] == [("standing", "A a"), ("rolled back", "A b")]


def test_steps_that_were_stored_without_tasks_are_grouped(mount, agents, public):
    one, two = agents(), agents()
    for agent, prompt, name in ((one, "again", "a"), (two, "again", "b"), (one, None, "c"), (one, "again", "d")):
        if prompt:
            agent.event("UserPromptSubmit", prompt=prompt)
        agent.write(name, "text\n")
    public.run(["pgfs", "run", "--", "touch", "e"])
    expected = [[1, 3], [2], [4], [5, 6]]
    assert [task.steps for task in public.tasks()] == expected
    number = mount.machine.psql(f"select id from pgfs_data.workspace where name = '{public.name}'")
    mount.machine.psql(
        f"update pgfs_data.step set task = null, turn = null where workspace = {number};"
        f"update pgfs_data.workspace set next_task = 1 where id = {number}; select pgfs_data.number_tasks({number})"
    )
    assert [(task.task, task.steps) for task in public.tasks()] == list(enumerate(expected, 1))


def test_a_conflict_says_what_each_side_keeps(mount, public):
    for name in ("changed", "deleted"):
        (mount / name).write_text("before\n")
    public.run(["sh", "-c", "for name in changed deleted made; do echo task > $name; done"])
    mount.sh("echo later > changed; echo later > made; rm deleted")
    refused = mount.run("revert", "--task", 1, status=3)
    assert re.findall(r"--ours (.*); --theirs (.*)", refused.stdout) == [
        ("keeps the conflicting content as it is now", "puts back the earlier content there"),
        ("leaves it deleted", "brings it back as it was before"),
        ("keeps it as it is now", "deletes it, with the later change"),
    ]
    assert "--ours to keep what is there now" in refused.stderr
    theirs = public.revert(task=1, prefer="theirs")
    assert mount.sh("cat changed deleted; test ! -e made").split() == ["before", "before"]

    mount.sh("echo edited > deleted")
    with pytest.raises(pgfs.EditConflictError) as raised:
        public.undo(theirs.version)
    ((reason, ours, theirs),) = [(each.reason, each.ours, each.theirs) for each in raised.value.edit.conflicts]
    assert reason == "the undo deleted it, and later work changed it"
    assert (ours, theirs) == ("keeps it as it is now", "deletes it, with the later change")


def test_a_migration_is_outside_the_tree_only_if_its_database_is(mount, public):
    (mount / "alembic").write_text(
        f"#!{sys.executable}\nimport sqlite3, sys\nsqlite3.connect(sys.argv[2]).execute('create table t(a)')\n"
    )
    (mount / "alembic").chmod(0o755)
    public.savepoint("start")
    for database in ("app.data", mount.machine.scratch / f"{public.name}.data"):
        public.run(["./alembic", "upgrade", str(database)])
    assert [effect.step for effect in public.effects()] == [1, 2]
    assert [effect.step for effect in public.revert(1, 2, dry_run=True).effects] == [2]
    assert [effect.step for effect in public.revert(1, exclude=["app.data"], dry_run=True).effects] == [1]
    assert [effect.step for effect in public.rollback("start").effects] == [2]


def test_a_review_without_checks_does_not_say_passed(mount, public):
    public.fork("side")
    said = mount.run("review", "side").stdout
    assert "no check ran" in said
    assert "passed" not in said
    assert mount.json("review", "side")["passed"] is True
