"""Parses the hook events of Claude Code, Codex and Gemini CLI into one form, and writes each agent's answers."""

import json
import re
import shlex
from typing import Any, Literal

import msgspec

from pgfs.errors import UsageError
from pgfs.model.steps import EDIT_TOOLS
from pgfs.util import loose_json

Kind = Literal["session", "prompt", "before", "after", "batch", "stop", "end", "other"]

_KINDS: dict[str, Kind] = {
    "SessionStart": "session",
    "UserPromptSubmit": "prompt", "BeforeAgent": "prompt",
    "PreToolUse": "before", "BeforeTool": "before",
    "PostToolUse": "after", "PostToolUseFailure": "after", "AfterTool": "after",
    "PostToolBatch": "batch",
    "Stop": "stop", "AfterAgent": "stop", "Interrupt": "stop",
    "SessionEnd": "end",
}  # fmt: skip
_SHELLS = {"Bash", "PowerShell", "Monitor", "shell", "local_shell", "exec_command", "run_shell_command"}
_EDITING = re.compile(r"^mcp_.*(write|edit|create|move|delete|replace)", re.IGNORECASE)
_PATH_KEYS = ("file_path", "notebook_path", "path", "source", "destination")
_PATCHED = re.compile(r"^\*\*\* (?:(?:Add|Update|Delete) File|Move to): (.*\S)", re.MULTILINE)
_EXIT = re.compile(r"\AExit code:? (\d{1,3})$|^Exit Code: (\d{1,3})\n(?:.+\n){0,3}Process Group PGID", re.MULTILINE)
_LONGEST_SESSION, _LONGEST_NAME = 256, 64
_NO_TOOL = "unknown"
_NOTIFICATION = "<task-notification>"


class HookEvent(msgspec.Struct):
    kind: Kind
    session: str
    directory: str | None = None
    model: str | None = None
    transcript: str | None = None
    prompt: str | None = None
    delegate: str | None = None
    """The subagent that the event comes from."""
    tool: str = ""
    call: str | None = None
    outer_call: str | None = None
    arguments: object = None
    command: str | None = None
    files: tuple[str, ...] = ()
    """The files that the tool says it will write."""
    status: str = "done"
    exit_status: int | None = None
    result: object = None
    delegated_to: str | None = None
    calls: tuple[str, ...] = ()
    """For a batch, the ids of all calls that are over, including those that were denied."""
    timestamp: str | None = None
    """Gemini gives its calls no id, so this tells two equal calls apart."""
    name: str | None = None


class UnreadableError(UsageError):
    def __init__(self, flaw: str, hint: str = "ask the user to check the agent's hooks: pgfs hooks status") -> None:
        super().__init__(f"pgfs cannot judge this call, since {flaw}.", hint)
        self.flaw = flaw


class OversizedError(UnreadableError):
    def __init__(self, excess: str) -> None:
        super().__init__(excess, "make it smaller, or split it into several")


def parse(raw: bytes, whole: bool = False) -> HookEvent:
    try:
        given = loose_json.parse(raw.decode("utf-8-sig", "replace"), whole)
    except loose_json.ExcessError as error:
        raise OversizedError(str(error)) from None
    except ValueError as error:
        raise UnreadableError(f"its event is not JSON: {error}") from None
    if not isinstance(given, dict):
        raise UnreadableError("its event is not a JSON object")
    session = _text(given, "session_id") or "unnamed"
    event = HookEvent(
        _KINDS.get(_text(given, "hook_event_name") or "", "other"), session[-_LONGEST_SESSION:],
        _text(given, "cwd"), _text(given, "model"), _text(given, "transcript_path"), _text(given, "prompt"),
        _text(given, "agent_id"), _text(given, "tool_name") or _NO_TOOL, _text(given, "tool_use_id"),
        _text(given, "parent_tool_use_id"), given.get("tool_input"),
        timestamp=_text(given, "timestamp"), name=_text(given, "hook_event_name"),
    )  # fmt: skip
    if event.kind == "prompt" and (event.prompt or "").startswith(_NOTIFICATION):
        event.kind = "other"  # it comes in the middle of a task
    elif event.kind == "batch" and isinstance(calls := given.get("tool_calls"), list):
        event.calls = tuple(filter(None, (_text(call, "tool_use_id") for call in calls)))
    _read_arguments(event)
    if event.kind == "after":
        _read_outcome(event, given)
    return event


def require_call(event: HookEvent) -> None:
    """Raises unless the event announces a tool call.

    Other agents run Claude Code's hooks too, with their own events.
    """
    if not event.name:
        raise UnreadableError("its event has no name")
    if event.kind != "before":
        raise UnreadableError(f"it does not know {json.dumps(event.name[:_LONGEST_NAME])} as the event before a tool")
    if event.tool == _NO_TOOL:
        raise UnreadableError("its event names no tool")
    if event.command is None and event.tool in _SHELLS - {"Monitor"}:  # which can also watch a socket
        raise UnreadableError(f"its event has no command for {event.tool}")


def subjects(event: HookEvent) -> list[str]:
    """The paths in a call's arguments, whatever the tool does with them."""
    return list(filter(None, (_text(event.arguments, key) for key in (*_PATH_KEYS, "absolute_path", "filePath"))))


def denial(agent: str, reason: str) -> str:
    if agent == "gemini":
        return json.dumps({"decision": "deny", "reason": reason})
    decision = {"hookEventName": "PreToolUse", "permissionDecision": "deny", "permissionDecisionReason": reason}
    return json.dumps({"hookSpecificOutput": decision})


def context(event: HookEvent, text: str) -> str:
    """The answer that adds text to what the model reads. hook.py relies on the text's being last."""
    return json.dumps({"hookSpecificOutput": {"hookEventName": event.name, "additionalContext": text}})


def _read_arguments(event: HookEvent) -> None:
    arguments = event.arguments
    script = arguments.get("command", arguments.get("cmd")) if isinstance(arguments, dict) else arguments
    if isinstance(script, list):
        script = shlex.join(map(str, script))
    if event.tool == "apply_patch":
        patch = _plain(script) if isinstance(script, str) else _text(arguments, "input")
        event.files = tuple(_PATCHED.findall(patch or ""))
    elif event.tool in EDIT_TOOLS or _EDITING.match(event.tool):
        event.files = tuple(filter(None, (_text(arguments, key) for key in _PATH_KEYS)))
    elif isinstance(script, str) and (event.tool in _SHELLS or event.tool.startswith("mcp_")):
        event.command = script


def _read_outcome(event: HookEvent, given: dict[str, Any]) -> None:
    response, error = given.get("tool_response"), given.get("error")
    fields = response if isinstance(response, dict) else {}
    event.result = error or fields.get("error") or fields.get("llmContent") or response
    if "stdout" in fields and not error:
        event.result = f"{fields['stdout']}{fields.get('stderr') or ''}"
    event.delegated_to = _text(fields, "agentId")
    stated = fields.get("exit_code", fields.get("exitCode"))
    if type(stated) is int and 0 <= stated < 256:
        event.exit_status = stated
    elif isinstance(event.result, str) and (error or "llmContent" in fields) and (match := _EXIT.search(event.result)):
        event.exit_status = int(match[1] or match[2])
    if given.get("is_interrupt") or fields.get("interrupted"):
        event.status = "interrupted"
    elif error or fields.get("error") or event.exit_status or given["hook_event_name"] == "PostToolUseFailure":
        event.status = "failed"


def _text(fields: object, key: str) -> str | None:
    value = fields.get(key) if isinstance(fields, dict) else None
    return _plain(value) if isinstance(value, str) and value else None


def _plain(text: str) -> str:
    return text.encode("utf-8", "replace").decode().replace("\0", "")
