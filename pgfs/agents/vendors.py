"""The table of supported agents: where each keeps its settings, which events it sends, and which answers it takes."""

import os
import re
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pgfs import config
from pgfs.errors import PgfsError, UsageError
from pgfs.model.policy import LONGEST_WAIT

Kind = Literal["session", "prompt", "before", "after", "batch", "stop", "end", "other"]

HOOK_NAME, LAUNCHER_NAME = "pgfs", "hook"
WORKTREE_EVENTS = {"WorktreeCreate": "worktree-create", "WorktreeRemove": "worktree-remove"}
_BEFORE_SECONDS, _OTHER_SECONDS, _WORKTREE_SECONDS = LONGEST_WAIT + 60, 30, 120
_OURS = re.compile(
    r"sh .*/hook'? [a-z]+ (before|other) 2>/dev/null \|\| true|.* -m pgfs hooks worktree-(create|remove)"
)

_CLAUDE_DENIAL = (
    '{"hookSpecificOutput": {"hookEventName": "PreToolUse", "permissionDecision": "deny", '
    '"permissionDecisionReason": $text}}'
)


@dataclass(frozen=True, kw_only=True, eq=False)
class Vendor:
    """One kind of agent. The defaults are what most agents have copied from Claude Code."""

    name: str
    title: str

    user_directory: str
    """Of its settings, below the home directory."""
    moved_by: tuple[str, str] | None = None
    """A variable that moves that directory, and the directory's path below the variable's value."""
    project_directory: str
    file_name: str
    skills_directory: str | None = None
    """If skills are not beside the settings: their directory, in the home or the project."""
    reads_repository: bool = False
    """It also reads the project settings above its current directory, as far as the root of the git repository."""

    layout: Literal["groups", "list", "plugin"] = "groups"
    """An event in the file has groups of hooks with a matcher, or a plain list. A plugin is JavaScript."""
    required: dict[str, object] = field(default_factory=dict)
    """Other keys that a file with hooks must have."""
    handler: dict[str, object] = field(default_factory=lambda: {"type": "command"})
    """The fields of a hook besides its command and its timeout."""
    command_key: str = "command"
    timeout_key: str = "timeout"
    ticks_per_second: int = 1
    longest_seconds: dict[str, int] = field(default_factory=dict)
    """For an event, the longest timeout that the agent accepts without a warning."""
    switches: dict[str, bool] = field(default_factory=dict)
    """The keys of each setting that can turn hooks off, and the value that does."""
    switches_file: str | None = None
    """If they are not in the file with the hooks."""
    rejects: tuple[Literal["comments", "bom", "other keys"], ...] = ("comments",)
    """What makes it ignore a settings file."""

    events: dict[str, Kind]
    """Its names for the events that pgfs hooks into."""
    recognised_by: str | None = None
    """For an agent that also runs Claude Code's hooks: a field that is in its events, and not in Claude Code's."""
    mcp_tools: str | None = None
    """If the names of MCP tools do not start with mcp_: a pattern for them, whose group is the part to keep."""
    denial: str = _CLAUDE_DENIAL
    note: str = '{"hookSpecificOutput": {"hookEventName": $event, "additionalContext": $text}}'
    """The answer that gives the model text to read. hook.py relies on the text's being last."""
    takes_notes_at: tuple[str, ...] = ("UserPromptSubmit", "PreToolUse")

    marker: str
    """A variable that it sets in the environment of its tools."""
    session_variables: tuple[str, ...] = ()
    """Those that hold the session's id there."""

    consent: str
    """What the user must do before the agent runs new hooks."""
    resuming: str | None = None
    """The command that reopens a conversation, when given its id."""
    rewinding: str = ""
    """How the user then goes back to before a prompt. No vendor documents an option for that."""

    def directory(self, root: Path | None) -> Path:
        """The settings directory of the project at `root`, or else of the user."""
        if root:
            return root / self.project_directory
        if self.moved_by and (chosen := os.environ.get(self.moved_by[0])):
            return Path(os.path.abspath(os.path.expanduser(chosen)), self.moved_by[1])
        return Path.home() / self.user_directory

    def projects(self, directory: Path) -> list[Path]:
        """The directories whose settings the agent reads when it starts in this one.

        A later one overrides an earlier one.
        """
        return repository_path(directory) if self.reads_repository else [directory]

    def file(self, root: Path | None) -> Path:
        return self.directory(root) / self.file_name

    def skill(self, root: Path | None) -> Path:
        directory = (root or Path.home()) / self.skills_directory if self.skills_directory else self.directory(root)
        return directory / "skills/pgfs/SKILL.md"

    def entries(self, worktrees: bool) -> dict[str, object]:
        """For each event, the entry to add."""
        entries: dict[str, object] = {}
        script = _for_shell(config.home() / LAUNCHER_NAME)
        for event, kind in self.events.items():
            phase, seconds = ("before", _BEFORE_SECONDS) if kind == "before" else ("other", _OTHER_SECONDS)
            command = f"sh {script} {self.name} {phase} 2>/dev/null || true"
            entries[event] = self._entry(command, self.longest_seconds.get(event, seconds), kind in ("before", "after"))
        if worktrees:
            pgfs = f"PGFS_HOME={_for_shell(config.home())} {_for_shell(Path(sys.executable))} -P -m pgfs"
            for event, command in WORKTREE_EVENTS.items():
                entries[event] = self._entry(f"{pgfs} hooks {command}", _WORKTREE_SECONDS, False)
        return entries

    def _entry(self, command: str, seconds: int, is_for_tools: bool) -> dict[str, object]:
        hook = self.handler | {self.command_key: command, self.timeout_key: seconds * self.ticks_per_second}
        if self.layout != "groups":
            return hook
        return {"matcher": "*", "hooks": [hook]} if is_for_tools else {"hooks": [hook]}


VENDORS = (
    Vendor(
        name="claude", title="Claude Code",
        user_directory=".claude", moved_by=("CLAUDE_CONFIG_DIR", ""), project_directory=".claude",
        file_name="settings.json", switches={"disableAllHooks": True},
        events={
            "PreToolUse": "before", "PostToolUse": "after", "PostToolUseFailure": "after", "SessionStart": "session",
            "UserPromptSubmit": "prompt", "PostToolBatch": "batch", "Stop": "stop", "StopFailure": "stop",
            "SessionEnd": "end",
        },
        marker="CLAUDECODE", session_variables=("CLAUDE_CODE_SESSION_ID",),
        consent="Restart Claude Code, and trust the folder if it asks. /hooks lists what it runs.",
        resuming="claude --resume", rewinding='type /rewind, pick that prompt, and choose "Restore conversation"',
    ),
    Vendor(
        name="codex", title="Codex",
        user_directory=".codex", moved_by=("CODEX_HOME", ""), project_directory=".codex",
        file_name="hooks.json", skills_directory=".agents", reads_repository=True,
        longest_seconds={"Interrupt": 3, "SessionEnd": 3},
        switches={"features.hooks": False, "features.codex_hooks": False}, switches_file="config.toml",
        rejects=("comments", "bom", "other keys"),
        events={
            "PreToolUse": "before", "PostToolUse": "after", "SessionStart": "session", "UserPromptSubmit": "prompt",
            "Stop": "stop", "Interrupt": "stop", "SessionEnd": "end",
        },
        marker="CODEX_THREAD_ID", session_variables=("CODEX_SESSION_ID", "CODEX_THREAD_ID"),
        consent="Codex skips hooks until you trust them: restart it, trust the project, and review them in /hooks.",
        resuming="codex resume", rewinding="press Esc until that prompt is selected, and then Enter",
    ),
    Vendor(
        name="gemini", title="Gemini CLI",
        user_directory=".gemini", moved_by=("GEMINI_CLI_HOME", ".gemini"), project_directory=".gemini",
        file_name="settings.json", handler={"name": HOOK_NAME, "type": "command"}, ticks_per_second=1000,
        switches={"hooksConfig.enabled": False}, rejects=("bom",),
        events={
            "BeforeTool": "before", "AfterTool": "after", "SessionStart": "session", "BeforeAgent": "prompt",
            "AfterAgent": "stop", "SessionEnd": "end",
        },
        denial='{"decision": "deny", "reason": $text}', takes_notes_at=("BeforeAgent", "AfterTool"),
        marker="GEMINI_CLI", session_variables=("GEMINI_SESSION_ID",),
        consent="Restart Gemini CLI, and trust the folder if it asks. /hooks panel lists what it runs.",
        resuming="gemini --resume", rewinding='type /rewind, pick that prompt, and choose "Rewind conversation"',
    ),
    Vendor(
        name="cursor", title="Cursor",
        user_directory=".cursor", project_directory=".cursor",
        file_name="hooks.json", layout="list", required={"version": 1}, handler={}, rejects=(),
        events={
            "preToolUse": "before", "postToolUse": "after", "postToolUseFailure": "after", "sessionStart": "session",
            "beforeSubmitPrompt": "prompt", "stop": "stop", "sessionEnd": "end",
        },
        recognised_by="conversation_id", mcp_tools="MCP:(.+)",
        denial='{"permission": "deny", "user_message": $text, "agent_message": $text}',
        note='{"additional_context": $text}', takes_notes_at=("postToolUse",),
        marker="CURSOR_AGENT",
        consent="Trust the workspace in Cursor if it asks. The Hooks tab of its settings lists what it runs.",
    ),
    Vendor(
        name="copilot", title="Copilot CLI",
        user_directory=".copilot", moved_by=("COPILOT_HOME", ""), project_directory=".github",
        file_name="hooks/pgfs.json", reads_repository=True,
        layout="list", required={"version": 1}, command_key="bash", timeout_key="timeoutSec",
        switches={"disableAllHooks": True}, switches_file="settings.json",
        # With these names it sends the same events as it does to Claude Code's hooks.
        events={
            "PreToolUse": "before", "PostToolUse": "after", "PostToolUseFailure": "after", "SessionStart": "session",
            "UserPromptSubmit": "prompt", "Stop": "stop", "SessionEnd": "end",
        },
        recognised_by="timestamp", mcp_tools="(.+-.+)",
        # Both forms, so that a denial would hold even if Claude Code were taken for Copilot.
        denial='{"permissionDecision": "deny", "permissionDecisionReason": $text, ' + _CLAUDE_DENIAL[1:],
        note='{"additionalContext": $text}',
        marker="COPILOT_CLI", session_variables=("COPILOT_AGENT_SESSION_ID",),
        consent="Restart Copilot CLI, and trust the folder if it asks.",
    ),
    Vendor(
        name="opencode", title="OpenCode",
        user_directory=".config/opencode", moved_by=("XDG_CONFIG_HOME", "opencode"), project_directory=".opencode",
        file_name="plugins/pgfs.js", reads_repository=True, layout="plugin", handler={}, rejects=(),
        events={
            "PreToolUse": "before", "PostToolUse": "after", "PostToolUseFailure": "after",
            "UserPromptSubmit": "prompt", "Stop": "stop",
        },
        mcp_tools="(?!apply_patch|plan_)(.+_.+)", takes_notes_at=("UserPromptSubmit", "PostToolUse"),
        marker="OPENCODE", session_variables=("OPENCODE_SESSION_ID",),
        consent="Restart OpenCode.",
    ),
)  # fmt: skip
BY_NAME = {vendor.name: vendor for vendor in VENDORS}


def named(name: str) -> Vendor:
    if vendor := BY_NAME.get(name.lower()):
        return vendor
    *others, last = BY_NAME
    raise UsageError(f'pgfs has no hooks for "{name}".', f"choose {', '.join(others)} or {last}")


def way_back(agent: str | None, session: str | None) -> tuple[str, str] | None:
    """The command that reopens a session, and what to do there. None if the session has no id that can be typed."""
    vendor = BY_NAME.get(agent or "")
    is_plain = session and session != "unnamed" and re.fullmatch(r"\w[\w.-]*", session, re.ASCII)
    if not (vendor and vendor.resuming and is_plain):
        return None
    return f"{vendor.resuming} {session}", vendor.rewinding


def repository_path(directory: Path) -> list[Path]:
    """Each directory from the root of the git repository down to this one. Only this one, if it is in no repository."""
    upwards = [directory, *directory.parents]
    depth = next((depth for depth, each in enumerate(upwards) if os.path.lexists(each / ".git")), 0)
    return upwards[depth::-1]


def is_ours(handler: object) -> bool:
    """Whether pgfs wrote this hook, with whichever PGFS_HOME or installation."""
    return isinstance(handler, dict) and any(_OURS.fullmatch(str(handler.get(each.command_key))) for each in VENDORS)


def _for_shell(path: Path) -> str:
    if not str(path).isprintable():
        raise PgfsError(f"{path} is not printable UTF-8, which a settings file needs.", "move it to a plainer path")
    for home in (Path.home(), Path.home().resolve()):
        if path.is_relative_to(home):
            return "~/" + _quoted(path.relative_to(home))
    return _quoted(path)


def _quoted(path: Path) -> str:
    """Gemini expands $NAME in its settings whatever the quotes, so empty quotes separate a $ from what follows."""
    return shlex.quote(str(path)).replace("$", "$''")
