"""What an agent is told after someone else has taken back its work."""

import pytest

from tests.support.agent import Agent


def told(agent):
    found, agent.told = agent.told, []
    return [(event, text.splitlines()[1:-1]) for event, text in found]


@pytest.mark.parametrize(
    ("name", "at_prompt", "at_call", "resume"),
    [
        ("claude", "UserPromptSubmit", "PreToolUse", "claude --resume"),
        ("codex", "UserPromptSubmit", "PreToolUse", "codex resume"),
        ("gemini", "BeforeAgent", "AfterTool", "gemini --resume"),
    ],
)
def test_it_is_told_once_at_its_next_prompt_or_call(mount, agents, public, name, at_prompt, at_call, resume):
    agent, other = agents(name), agents(name)
    for each, file in ((agent, "a"), (agent, "b"), (other, "c")):
        each.event("UserPromptSubmit", prompt=f"make {file}")
        each.write(file, "text\n")
    assert f"{resume} {agent.session}\n" in mount.run("revert", "--task", "1").stderr
    for each in (agent, other):
        each.event("UserPromptSubmit", prompt="go on")
        each.shell("true")
    assert told(agent) == [(at_prompt, ["Undone: step 1 (task 1).", "Files that changed: a (deleted)."])]
    assert told(other) == []

    public.undo()
    assert agent.shell("echo ran") == (0, "ran\n")
    assert told(agent) == [(at_call, ["Back in effect: step 1 (task 1).", "Files that changed: a (added)."])]
    assert public.steps()[-1].status == "done"


def test_a_rollback_and_a_restore_are_told_but_not_its_own_revert(mount, agents, public):
    agent = agents()
    (mount / ".gitignore").write_text("deps/\n")
    (mount / "kept").write_text("old\n")
    public.savepoint("start")
    agent.event("UserPromptSubmit", prompt="work")
    agent.write("kept", "new\n")
    agent.write("own", "text\n")
    assert agent.shell("pgfs revert --step 2")[0] == 0
    public.undo(public.revert(1).version)
    agent.shell("true")
    assert told(agent) == []

    public.restore("start", "kept")
    public.savepoint("middle")
    agent.shell("mkdir deps; touch deps/1 deps/2 'two\nlines'")
    ((_, lines),) = told(agent)
    assert lines == ["Overwritten by a restore: step 1 (task 1).", "Files that changed: kept (modified)."]

    public.rollback("middle")
    agent.event("PreToolUse", **agent.shell_call("true"), agent_id="helper")
    assert told(agent) == []
    agent.event("UserPromptSubmit", prompt="go on")
    ((_, lines),) = told(agent)
    assert lines == ["Undone: step 5 (task 1).", 'Files that changed: "two\\nlines" (deleted).', "deps/: 2 deleted"]


def test_a_resumed_session_is_told(mount, agents, public):
    first = agents()
    first.event("UserPromptSubmit", prompt="work")
    first.write("a", "text\n")
    first.event("SessionEnd")
    public.revert(task="last")
    resumed = Agent(mount, "claude")
    try:
        resumed.session = first.session
        resumed.event("UserPromptSubmit", prompt="go on")
    finally:
        resumed.close()
    assert told(resumed) == [("UserPromptSubmit", ["Undone: step 1 (task 1).", "Files that changed: a (deleted)."])]
