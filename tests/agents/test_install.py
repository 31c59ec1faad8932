"""The user's own settings, which need no mount."""

import json
import os
import stat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pgfs.agents import installation, launcher, settings_file, vendors
from pgfs.api.agents import hooks
from pgfs.errors import PgfsError, UsageError
from pgfs.model.policy import LONGEST_WAIT
from tests.support.harness import AGENT_HOMES

MINE = '{"matcher": "Bash", "hooks": [{"type": "command", "command": "lint // }"}]}'


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    (script := tmp_path / "hook.py").touch()
    monkeypatch.setattr(launcher, "SCRIPT", script)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PGFS_HOME", str(tmp_path / "pgfs"))
    for name in AGENT_HOMES:
        monkeypatch.delenv(name, raising=False)
    return home


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def report(agent):
    (only,) = hooks.status(agent, user=True)
    return only


@pytest.mark.parametrize(
    ("agent", "file", "skills", "unit", "events"),
    [
        ("Claude", ".claude/settings.json", ".claude", 1,
         "PreToolUse PostToolUse PostToolUseFailure SessionStart UserPromptSubmit PostToolBatch Stop StopFailure "
         "SessionEnd"),
        ("CODEX", ".codex/hooks.json", ".agents", 1,
         "PreToolUse PostToolUse SessionStart UserPromptSubmit Stop Interrupt SessionEnd"),
        ("gemini", ".gemini/settings.json", ".gemini", 1000,
         "BeforeTool AfterTool SessionStart BeforeAgent AfterAgent SessionEnd"),
    ],
)  # fmt: skip
def test_install_writes_each_event_and_uninstall_leaves_nothing(home, agent, file, skills, unit, events):
    planned = hooks.install(agent, user=True, dry_run=True).changes
    assert (os.listdir(home), launcher.path().parent.exists()) == ([], False)
    assert hooks.install(agent).changes == planned
    written = json.loads((home / file).read_text())["hooks"]
    assert list(written) == events.split()
    for number, (event, [group]) in enumerate(written.items()):
        phase, seconds = ("other", 30) if number else ("before", LONGEST_WAIT + 60)
        seconds = 3 if agent == "CODEX" and event in ("Interrupt", "SessionEnd") else seconds
        [handler] = group["hooks"]
        assert handler["command"] == f"sh {launcher.path()} {agent.lower()} {phase} 2>/dev/null || true"
        is_of_one_call = "Tool" in event and "Batch" not in event
        assert (handler["timeout"], group.get("matcher")) == (seconds * unit, "*" if is_of_one_call else None)
    assert (home / skills / "skills/pgfs/SKILL.md").read_bytes() == installation.SKILL.read_bytes()
    assert hooks.install(agent, user=True).changes == []
    planned = hooks.uninstall(agent, user=True, dry_run=True).changes
    assert report(agent).state == "installed"
    assert hooks.uninstall(agent, user=True).changes == planned
    assert (os.listdir(home), report(agent).state) == ([], "absent")


@pytest.mark.parametrize(
    ("agent", "file", "event", "hook"),
    [
        ("cursor", ".cursor/hooks.json", "preToolUse", ("command", "timeout")),
        ("copilot", ".copilot/hooks/pgfs.json", "PreToolUse", ("bash", "timeoutSec")),
    ],
)
def test_a_plain_list_of_hooks_gets_a_version_and_keeps_the_users_own(home, agent, file, event, hook):
    hooks.install(agent)
    written = json.loads((home / file).read_text())
    [entry] = written["hooks"][event]
    assert (written["version"], entry[hook[1]], report(agent).state) == (1, LONGEST_WAIT + 60, "installed")
    assert entry[hook[0]] == f"sh {launcher.path()} {agent} before 2>/dev/null || true"
    assert hooks.install(agent).changes == []
    hooks.uninstall(agent)
    assert (os.listdir(home), report(agent).state) == ([], "absent")

    hooks.install(agent)
    written["hooks"][event].append(own := {hook[0]: "lint"})
    (home / file).write_text(json.dumps(written))
    hooks.uninstall(agent)
    assert json.loads(original := (home / file).read_text()) == {"version": 1, "hooks": {event: [own]}}
    hooks.install(agent)
    assert json.loads((home / file).read_text())["hooks"][event] == [own, entry]
    hooks.uninstall(agent)
    assert (home / file).read_text() == original


def test_opencodes_plugin_is_kept_current_and_never_replaces_the_users(home, monkeypatch):
    hooks.install("opencode")
    text = (plugin := home / ".config/opencode/plugins/pgfs.js").read_text()
    assert (report("opencode").state, hooks.install("opencode").changes) == ("installed", [])
    for changed in (text + "// mine\n", text.replace("opencode before", "opencode other")):
        plugin.write_text(changed)
        assert report("opencode").state == "stale"
        hooks.install("opencode")
        assert plugin.read_text() == text
    hooks.uninstall("opencode")
    assert (os.listdir(home), report("opencode").state) == ([], "absent")

    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "settings"))
    plugin = save(home / "settings/opencode/plugins/pgfs.js", "export const Mine = async () => ({});")
    with pytest.raises(PgfsError, match="not what pgfs wrote"):
        hooks.install("opencode")
    assert (hooks.uninstall("opencode").changes, "Mine" in plugin.read_text()) == ([], True)


@pytest.mark.parametrize(
    "original",
    [
        "", "\ufeff", "// nothing yet", "{}", "{ }\n", "{\n}\n", '{"hooks":{}}', '{"hooks":{"Stop":[ ]},"a":1.50}',
        '\ufeff{\r\n\t"model": "é" // why \r\n}\r\n',
        f'{{\n    "hooks": {{\n        "PreToolUse": [{MINE}] /* mine */\n    }},\n    "z": 1\n}}',
    ],
)  # fmt: skip
def test_uninstall_gives_back_the_bytes_and_the_mode_through_a_symlink(home, original):
    target = save(home / "dotfiles/claude.json", original)
    target.chmod(0o640)
    (home / ".claude").mkdir()
    (link := home / ".claude/settings.json").symlink_to("../dotfiles/claude.json")
    hooks.install("claude", user=True)
    text = target.read_bytes().decode()
    assert len(settings_file.ours(text)) == 9
    assert "\r" not in original or text.count("\n") == text.count("\r\n")
    hooks.uninstall("claude", user=True)
    assert (target.read_bytes().decode(), stat.S_IMODE(target.stat().st_mode)) == (original, 0o640)
    assert (link.is_symlink(), os.listdir(link.parent)) == (True, [link.name])


@st.composite
def layouts(draw):
    def gap():
        return "".join(draw(st.lists(st.sampled_from([" ", "\t", "\n", "\r\n", "// c,]\n", "/* } */"]), max_size=3)))

    def spell(value):
        if isinstance(value, dict):
            kept = [f'{gap()}"{key}"{gap()}:{spell(item)}' for key, item in value.items() if draw(st.booleans())]
            return f"{gap()}{{{','.join(kept) or gap()}}}{gap()}"
        if isinstance(value, list):
            return f"{gap()}[{','.join(spell(item) for item in value if draw(st.booleans())) or gap()}]{gap()}"
        return gap() + json.dumps(value) + gap()

    return spell({"a": 1, "hooks": {"Stop": [json.loads(MINE)], "PreToolUse": [], "Other": []}, "z": "//"})


@settings(max_examples=100, deadline=None)
@given(layouts(), st.sampled_from(["codex", "cursor"]).map(vendors.named))
def test_any_layout_comes_back(original, vendor):
    entries, traces = vendor.entries(False), settings_file.OriginalLayout()
    text = settings_file.with_hooks(original, entries, traces, vendor.required)
    assert settings_file.ours(text) == {event: [group] for event, group in entries.items()}
    assert settings_file.without_hooks(text, traces) == original


def test_older_entries_are_replaced_and_later_edits_stay(home, monkeypatch, tmp_path):
    hooks.install("claude", user=True)
    file, own = home / ".claude/settings.json", {"type": "command", "command": "say done"}
    edited = json.loads(file.read_text()) | {"model": "opus"}
    edited["hooks"]["Stop"][0]["hooks"].append(own)
    edited["hooks"]["SessionEnd"] *= 2
    file.write_text(json.dumps(edited, indent=4))
    monkeypatch.setenv("PGFS_HOME", str(home / "my data"))
    assert report("claude").state == "stale"
    hooks.install("claude", user=True)
    assert file.read_text().count("sh ~/'my data/hook' claude") == file.read_text().count("|| true") == 9
    hooks.uninstall("claude", user=True)
    assert file.read_text() == json.dumps({"hooks": {"Stop": [{"hooks": [own]}]}, "model": "opus"}, indent=4)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ('{\n"a": 1\n"b": 2}', "line 3: found '\"' where a comma or }"),
        ('{\r\n"a": 1,\r\n}', "line 2: JSON allows no comma"),
        ('{\n"a": "C:\\dir"}', "line 2: a string holds a tab or a stray backslash"),
        ('{\n"a": [', "line 2: the file ends"),
        ("{} /* open", "line 1: a comment is not closed"),
        ("[]", "line 1: the settings must be an object"),
        ('{\n"hooks": []}', 'line 2: "hooks" must be an object'),
        ('{"hooks": {\n"Stop": {}}}', 'line 2: "Stop" must be a list'),
        ('{"hooks": {},\n"hooks": {}}', 'line 2: the key "hooks" appears twice'),
        ('{\n"Hooks": {}}', 'line 2: the agent ignores "Hooks"'),
        ('{"hooks": {\n"pretooluse": []}}', 'line 2: .* must be spelled "PreToolUse"'),
        ("{}".encode("utf-16"), "line 1: the text is not saved as UTF-8"),
        pytest.param("[" * 5000, "nested", id="deep"),
    ],
)
def test_a_file_that_cannot_be_understood_is_refused_untouched(home, content, complaint):
    file = save(home / ".claude/settings.json", content)
    before = file.read_bytes()
    with pytest.raises(PgfsError, match=complaint):
        hooks.install("claude", user=True)
    assert (file.read_bytes(), os.listdir(file.parent)) == (before, [file.name])


def test_a_fifo_does_not_hang(home):
    (home / ".codex").mkdir()
    os.mkfifo(home / ".codex/hooks.json")
    assert "Not a regular file" in report("codex").cause


@pytest.mark.parametrize(
    ("agent", "variable", "file"),
    [
        ("claude", "CLAUDE_CONFIG_DIR", "settings.json"),
        ("codex", "CODEX_HOME", "hooks.json"),
        ("gemini", "GEMINI_CLI_HOME", ".gemini/settings.json"),
        ("copilot", "COPILOT_HOME", "hooks/pgfs.json"),
    ],
)
def test_the_agents_variables_move_the_settings(tmp_path, monkeypatch, agent, variable, file):
    monkeypatch.setenv(variable, str(tmp_path / "elsewhere"))
    hooks.install(agent, user=True)
    assert "hooks" in json.loads((tmp_path / "elsewhere" / file).read_text())


def test_an_older_skill_is_replaced_but_never_the_users(home, tmp_path, monkeypatch):
    skill = home / ".claude/skills/pgfs/SKILL.md"
    hooks.install("claude", user=True)
    monkeypatch.setattr(installation, "SKILL", save(tmp_path / "SKILL.md", "newer"))
    hooks.install("claude", user=True)
    assert skill.read_text() == "newer"
    skill.write_text("mine")
    assert "so it stays" in hooks.install("claude", user=True).notes[0]
    hooks.uninstall("claude", user=True)
    assert skill.read_text() == "mine"


@pytest.mark.parametrize(
    ("agent", "file", "content", "cause"),
    [
        ("claude", ".claude/settings.json", '{"disableAllHooks": true}', "turned off"),
        ("claude", ".claude/settings.json", '{"a": "//"\n// b\n}', "line 2: Claude Code rejects a file with comments"),
        ("codex", ".codex/config.toml", "[features]\nhooks = false", "turned off"),
        ("codex", ".codex/hooks.json", '{"$schema": ""}', 'the key "$schema"'),
        ("gemini", ".gemini/settings.json", '{"hooksConfig": {"enabled": false}}', "turned off"),
        ("gemini", ".gemini/settings.json", '{"hooksConfig": {"disabled": ["pgfs"]}}', "turned off"),
        ("gemini", ".gemini/settings.json", "\ufeff{}", "byte order mark"),
        ("copilot", ".copilot/settings.json", '{"disableAllHooks": true}', "turned off"),
    ],
)
def test_install_and_status_say_why_the_agent_would_not_run_them(home, agent, file, content, cause):
    save(home / file, content)
    assert cause in hooks.install(agent, user=True).notes[-1]
    assert (report(agent).state, cause in report(agent).cause) == ("stale", True)


def test_a_launcher_that_leads_nowhere_is_stale_until_the_next_install(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sys.executable", "/nowhere/python")
        hooks.install("codex", user=True)
    assert "/nowhere/python, which is gone" in report("codex").cause
    launcher.path().unlink()
    assert (report("codex").state, report("codex").hint) == ("stale", "pgfs hooks install codex")
    hooks.install("codex", user=True)
    assert report("codex").state == "installed"


def test_wrong_usage(home):
    for agent, options, cause in [
        ("eliza", {"user": True}, "no hooks for"),
        ("claude", {"project": True}, "not in a pgfs mount"),
        ("claude", {"worktrees": True}, "not in a pgfs mount"),
        ("claude", {"user": True, "project": True}, "exclude each other"),
        ("claude", {"user": True, "worktrees": True}, "outside pgfs"),
        ("codex", {"worktrees": True}, "no hooks for worktrees"),
    ]:
        with pytest.raises(UsageError, match=cause):
            hooks.install(agent, home, **options)
    assert os.listdir(home) == []
