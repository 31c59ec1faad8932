"""What the hooks do under the real agents."""

import json
import re
import signal
import subprocess

import pytest

import pgfs
from tests.real_agents.drivers import DRIVERS, patch
from tests.real_agents.model import API_ERROR, Model
from tests.support.harness import wait_until

each_agent = pytest.mark.parametrize("name", DRIVERS)
REFUSING = '[[rule]]\nname = "no launch"\ncommand = "touch launched"\nrisk = "low"\nrefuse = true'
NOTE = "your earlier work in this project has changed"


@pytest.fixture
def public(mount, api):
    with pgfs.open(mount) as workspace:
        workspace.set_policy(REFUSING)
        yield workspace


@pytest.fixture
def driver(mount, public):
    mount.sh("git init -q; mkdir -p packages/api vendored; git init -q vendored")
    with Model() as model:

        def make(name, *installs):
            made = DRIVERS[name](mount, model)
            for install in installs:
                made.pgfs("hooks", "install", *install.split())
            return made

        yield make
        model.shutdown()


def outcomes(public):
    return [(step.status, step.exit_status or 0, step.files) for step in public.steps()]


def after_task(public):
    return [savepoint.message for savepoint in public.savepoints() if savepoint.message.startswith("after a task")]


@pytest.mark.parametrize(
    ("name", "installs"),
    [
        *((name, [name]) for name in DRIVERS),
        *((name, [name, f"{name} --project"]) for name in DRIVERS),
        ("copilot", ["claude --project"]),
        ("copilot", ["copilot", "claude --project"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value).replace(" --", "-"),
)
def test_a_task_is_recorded_judged_and_taken_back(mount, public, driver, name, installs):
    agent = driver(name, *installs)
    calls = agent.write("a.txt", "one\n"), *map(agent.shell, ("echo two > b.txt; exit 3", "touch launched", "touch c"))
    assert "no launch" in agent.ask("Do the work", *calls)
    assert outcomes(public) == [("done", 0, 1), ("failed", 3, 1), ("refused", 0, 0), ("done", 0, 1)]
    ((sender, session, actor, prompt),) = {(s.agent, s.session, s.actor, s.prompt) for s in public.steps()}
    assert (sender, actor.partition("-")[0], prompt) == (name, name, "Do the work")
    assert public.steps()[0].subject == str(mount / "a.txt")
    assert after_task(public) == ["after a task: Do the work"]
    assert not (mount / "launched").exists()

    mount.run("revert", "--actor", actor)
    assert [(mount / file).exists() for file in ("a.txt", "b.txt", "c")] == [False] * 3
    agent.ask("Go on", agent.shell("true"), session=session)
    assert [request.count(NOTE) for request in agent.model.requests] == [1, 1]


@each_agent
def test_it_is_told_of_a_revert_in_the_middle_of_a_task(mount, driver, name):
    agent = driver(name, name)

    def revert(_request):
        mount.run("revert", "--step", "1")
        return agent.shell("true")

    assert agent.ask("Do the work", agent.shell("touch a"), revert, agent.shell("true")).count(NOTE) == 1


@each_agent
@pytest.mark.parametrize("directory", ["packages/api", "vendored"])
def test_status_knows_where_the_projects_hooks_are_missed_and_the_users_are_not(public, driver, name, directory):
    agent = driver(name, f"{name} --project")
    (report,) = json.loads(agent.pgfs("-C", directory, "hooks", "status", name, "--project", "--json"))
    agent.ask("Do the work", agent.shell("touch a"), directory=directory)
    assert len(public.steps()) == {"installed": 1, "stale": 0}[report["state"]]
    agent.pgfs("hooks", "install", name)
    assert "no launch" in agent.ask("Launch", agent.shell("touch launched"), directory=directory)


@each_agent
def test_a_task_that_ends_in_an_api_error_gets_its_savepoint(public, driver, name):
    agent = driver(name, name)
    agent.ask("Do the work", agent.shell("touch a"), API_ERROR, fails=True)
    assert (outcomes(public), after_task(public)) == ([("done", 0, 1)], ["after a task: Do the work"])


def test_claude_code_reports_an_api_error_while_its_session_goes_on(public, driver):
    agent = driver("claude", "claude")
    options = ["--input-format", "stream-json", "--output-format", "stream-json", "--verbose"]
    with agent.start("", agent.shell("touch a"), API_ERROR, options=options, stdin=subprocess.PIPE) as process:
        prompt = {"type": "user", "message": {"role": "user", "content": "Do the work"}}
        print(json.dumps(prompt), file=process.stdin, flush=True)
        assert wait_until(lambda: after_task(public), 60) == ["after a task: Do the work"]
        assert process.poll() is None
        process.communicate(timeout=60)


@each_agent
def test_a_call_waits_for_approval_longer_than_the_agents_usual_timeout(mount, public, driver, name):
    agent = driver(name, name)
    public.set_policy('approval_timeout = "65s"\n[[rule]]\ncommand = "touch launched"\nrisk = "critical"')
    assert "nobody approved it" in agent.ask("Launch", agent.shell("touch launched"))
    assert not (mount / "launched").exists()


@each_agent
def test_fail_closed_denies_a_call_without_pgfs(mount, public, driver, name):
    agent = driver(name, name)
    public.set_policy("fail_closed = true")
    agent.ask("Do the work", agent.shell("touch a"))
    launcher = mount.machine.home / "hook"
    (broken := mount.machine.scratch / "hook").write_text(re.sub("python=.*", "python=/gone", launcher.read_text()))
    for file in agent.home.rglob("*.js*"):
        if file.is_file() and str(launcher) in (text := file.read_text(errors="replace")):
            file.write_text(text.replace(str(launcher), str(broken)))
    assert "fails closed" in agent.ask("Go on", agent.shell("touch b"))
    assert ((mount / "a").exists(), (mount / "b").exists()) == (True, False)


def test_what_codex_types_into_a_shell_can_be_rolled_back(mount, public, driver):
    agent = driver("codex", "codex")
    mount.sh("mkdir data; echo precious > data/orders")

    def type_into_it(request):
        shell = int(re.findall(r"session ID (\d+)", request)[-1])
        return "write_stdin", {"session_id": shell, "chars": "rm -r data; exit\n", "yield_time_ms": 30000}

    agent.ask("Tidy up", ("exec_command", {"cmd": "bash", "tty": True, "yield_time_ms": 250}), type_into_it)
    (step,) = public.steps()
    assert (step.rule, step.files, (mount / "data").exists()) == ("open an interactive session", 1, False)
    mount.run("rollback", step.savepoint)
    assert (mount / "data/orders").read_text() == "precious\n"


def test_an_interrupt_ends_codexs_task(mount, public, driver):
    agent = driver("codex", "codex")
    settings = json.loads((file := agent.home / ".codex/hooks.json").read_text())
    del settings["hooks"]["SessionEnd"]  # which a session that stays open would not send
    file.write_text(json.dumps(settings))
    call = "exec_command", {"cmd": "touch begun; sleep 60", "yield_time_ms": 30000}
    with agent.start("Do the work", call) as process:
        wait_until((mount / "begun").exists, 60)
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=60)
    assert (outcomes(public), after_task(public)) == ([("interrupted", 0, 1)], ["after a task: Do the work"])


@pytest.mark.parametrize(("name", "option"), [("claude", "--bare"), ("opencode", "--pure")])
def test_an_agent_that_runs_no_hooks_is_one_step_under_pgfs_run(public, driver, name, option):
    agent = driver(name, name)
    wrapper = ["pgfs", "run", "--actor", "bare", "--"]
    agent.ask("Do the work", agent.shell("touch a"), agent.shell("touch b"), options=[option], wrapper=wrapper)
    (step,) = public.steps()
    assert step.actor == "bare"
    assert {"a", "b"} <= set(agent.pgfs("diff", "step:1^", "step:1", "--name-status").split())


@pytest.mark.parametrize("name", ["copilot", "opencode"])
def test_a_patch_names_its_files(mount, public, driver, name):
    agent = driver(name, name)
    public.set_policy('[[rule]]\nname = "no launch"\npath = "launched"\nrisk = "low"\nrefuse = true')
    patches = [patch(path, "one\n") for path in ("a.txt", "launched")]
    if name == "copilot":
        agent.environment |= {
            "COPILOT_PROVIDER_TYPE": "openai", "COPILOT_PROVIDER_WIRE_API": "responses", "COPILOT_MODEL": "gpt-5.4",
        }  # fmt: skip
        request = agent.ask("Do the work", *(("apply_patch", each) for each in patches))
    else:
        calls = (("apply_patch", {"patchText": each}) for each in patches)
        request = agent.ask("Do the work", *calls, options=["--model", "anthropic/gpt-5"])
    assert "no launch" in request
    assert [(s.subject, s.status, s.files) for s in public.steps()] == [
        ("a.txt", "done", 1),
        ("launched", "refused", 0),
    ]


@pytest.mark.parametrize("name", ["copilot", "opencode"])
def test_a_failed_edit_and_a_subagent_belong_to_the_task(mount, public, driver, name):
    agent, missing = driver(name, name), str(mount / "missing")
    if name == "copilot":
        edit, kind = {"path": missing, "old_str": "a", "new_str": "b"}, {"agent_type": "general-purpose", "name": "n"}
    else:
        edit, kind = {"filePath": missing, "oldString": "a", "newString": "b"}, {"subagent_type": "general"}
    delegation = "task", {"description": "Help", "prompt": "Help me"} | kind
    agent.ask("Do the work", ("edit", edit), delegation, agent.shell("touch a"), None, agent.write("b", "one\n"))
    assert [step.status for step in public.steps()] == ["failed", "done", "done", "done"]
    assert len({(step.actor, step.task) for step in public.steps()}) == 1
    assert after_task(public) == ["after a task: Do the work"]


@pytest.mark.parametrize("name", ["copilot", "opencode"])
def test_a_call_of_pgfss_mcp_server_is_a_step(mount, public, driver, name):
    agent, options = driver(name, name), []
    if name == "copilot":
        own = {key: value for key, value in agent.environment.items() if key.startswith("PGFS_")}
        server = {"type": "local", "command": "pgfs", "args": ["mcp"], "env": own, "tools": ["*"]}
        tool, options = "pgfs-revert", ["--additional-mcp-config", json.dumps({"mcpServers": {"pgfs": server}})]
    else:
        settings = {"mcp": {"pgfs": {"type": "local", "command": ["pgfs", "mcp"]}}}
        (agent.home / ".config/opencode/opencode.json").write_text(json.dumps(settings))
        tool = "pgfs_revert"
    agent.ask("Do the work", agent.shell("touch a"), (tool, {"steps": [1]}), options=options)
    assert [(step.tool, step.status) for step in public.steps()][1:] == [(f"mcp_{tool}", "done")]
    assert not (mount / "a").exists()
