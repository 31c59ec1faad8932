"""Tasks: how steps are grouped, and reading and reverting one task alone."""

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
