"""Where each agent keeps its settings and skills, and which hooks pgfs wants there."""

import os
import re
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

from pgfs import config
from pgfs.agents import launcher
from pgfs.errors import PgfsError, UsageError
from pgfs.model.policy import LONGEST_WAIT

HOOK_NAME = "pgfs"
WORKTREE_EVENTS = {"WorktreeCreate": "worktree-create", "WorktreeRemove": "worktree-remove"}
_BEFORE_SECONDS, _OTHER_SECONDS, _WORKTREE_SECONDS = LONGEST_WAIT + 60, 30, 120
_OURS = re.compile(
    r"sh .*/hook'? (claude|codex|gemini) (before|other) 2>/dev/null \|\| true|.* -m pgfs hooks worktree-(create|remove)"
)


class Vendor(NamedTuple):
    """One kind of agent. `before`, `after` and `others` are its names for the events that pgfs hooks into."""

    name: str
    title: str
    file_name: str
    before: str
    after: tuple[str, ...]
    others: tuple[str, ...]
    ticks_per_second: int
    consent: str
    """What the user must do before the agent runs new hooks."""
    resuming: str
    """The command that reopens a conversation, when given its id."""
    rewinding: str
    """How the user then goes back to before a prompt. No vendor documents an option for that."""

    def directory(self, root: Path | None) -> Path:
        """The settings directory of the project at `root`, or else of the user."""
        if root:
            return root / f".{self.name}"
        variable = {"claude": "CLAUDE_CONFIG_DIR", "codex": "CODEX_HOME", "gemini": "GEMINI_CLI_HOME"}[self.name]
        if not (chosen := os.environ.get(variable)):
            return Path.home() / f".{self.name}"
        path = Path(os.path.abspath(os.path.expanduser(chosen)))
        return path / ".gemini" if self.name == "gemini" else path  # Gemini's variable stands in for the home

    def projects(self, directory: Path) -> list[Path]:
        """The directories whose settings the agent reads when it starts in this one.

        A later one overrides an earlier one.
        """
        return repository_path(directory) if self.name == "codex" else [directory]

    def file(self, root: Path | None) -> Path:
        return self.directory(root) / self.file_name

    def skill(self, root: Path | None) -> Path:
        directory = (root or Path.home()) / ".agents" if self.name == "codex" else self.directory(root)
        return directory / "skills/pgfs/SKILL.md"

    def entries(self, worktrees: bool) -> dict[str, object]:
        """For each event, the matcher group to add."""
        entries: dict[str, object] = {}
        script = _for_shell(launcher.path())
        for event in (self.before, *self.after, *self.others):
            phase, seconds = ("before", _BEFORE_SECONDS) if event == self.before else ("other", _OTHER_SECONDS)
            group = self._group(f"sh {script} {self.name} {phase} 2>/dev/null || true", seconds)
            entries[event] = group if event in self.others else {"matcher": "*"} | group
        if worktrees:
            pgfs = f"PGFS_HOME={_for_shell(config.home())} {_for_shell(Path(sys.executable))} -P -m pgfs"
            for event, command in WORKTREE_EVENTS.items():
                entries[event] = self._group(f"{pgfs} hooks {command}", _WORKTREE_SECONDS)
        return entries

    def _group(self, command: str, seconds: int) -> dict[str, object]:
        named = {"name": HOOK_NAME} if self.name == "gemini" else {}
        return {"hooks": [{**named, "type": "command", "command": command, "timeout": seconds * self.ticks_per_second}]}


VENDORS = (
    Vendor(
        "claude", "Claude Code", "settings.json",
        "PreToolUse", ("PostToolUse", "PostToolUseFailure"),
        ("SessionStart", "UserPromptSubmit", "PostToolBatch", "Stop", "SessionEnd"),
        1, "Restart Claude Code, and trust the folder if it asks. /hooks lists what it runs.",
        "claude --resume", 'type /rewind, pick that prompt, and choose "Restore conversation"',
    ),
    Vendor(
        "codex", "Codex", "hooks.json",
        "PreToolUse", ("PostToolUse",), ("SessionStart", "UserPromptSubmit", "Stop"),
        1, "Codex skips hooks until you trust them: restart it, trust the project, and review them in /hooks.",
        "codex resume", "press Esc until that prompt is selected, and then Enter",
    ),
    Vendor(
        "gemini", "Gemini CLI", "settings.json",
        "BeforeTool", ("AfterTool",), ("SessionStart", "BeforeAgent", "AfterAgent", "SessionEnd"),
        1000, "Restart Gemini CLI, and trust the folder if it asks. /hooks panel lists what it runs.",
        "gemini --resume", 'type /rewind, pick that prompt, and choose "Rewind conversation"',
    ),
)  # fmt: skip


def named(name: str) -> Vendor:
    for vendor in VENDORS:
        if vendor.name == name.lower():
            return vendor
    raise UsageError(f'pgfs has no hooks for "{name}".', "choose claude, codex or gemini")


def way_back(agent: str | None, session: str | None) -> tuple[str, str] | None:
    """The command that reopens a session, and what to do there. None if the session has no id that can be typed."""
    vendor = next((vendor for vendor in VENDORS if vendor.name == agent), None)
    if not (vendor and session and session != "unnamed" and re.fullmatch(r"\w[\w.-]*", session, re.ASCII)):
        return None
    return f"{vendor.resuming} {session}", vendor.rewinding


def repository_path(directory: Path) -> list[Path]:
    """Each directory from the root of the git repository down to this one. Only this one, if it is in no repository."""
    upwards = [directory, *directory.parents]
    depth = next((depth for depth, each in enumerate(upwards) if os.path.lexists(each / ".git")), 0)
    return upwards[depth::-1]


def is_ours(handler: object) -> bool:
    """Whether pgfs wrote this hook, with whichever PGFS_HOME or installation."""
    return isinstance(handler, dict) and bool(_OURS.fullmatch(str(handler.get("command"))))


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
