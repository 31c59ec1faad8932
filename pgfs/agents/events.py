"""Parses the hook events of all agents into one form, and writes each agent's answers."""

import contextlib
import json
import re
import shlex
from string import Template
from typing import Any

import msgspec

from pgfs.agents.vendors import BY_NAME, VENDORS, Kind, Vendor
from pgfs.errors import UsageError
from pgfs.model.steps import EDIT_TOOLS
from pgfs.util import loose_json

_KINDS = {name: kind for vendor in VENDORS for name, kind in vendor.events.items()}
_SHELLS = {
    "Bash", "bash", "Shell", "PowerShell", "Monitor", "shell", "local_shell", "exec_command", "run_shell_command",
}  # fmt: skip
_EDITING = re.compile(r"^mcp_.*(write|edit|create|move|delete|replace)", re.IGNORECASE)
_PATH_KEYS = ("file_path", "filePath", "notebook_path", "path", "source", "destination")
_PATCHED = re.compile(r"^\*\*\* (?:(?:Add|Update|Delete) File|Move to): (.*\S)", re.MULTILINE)
_EXIT = re.compile(r"\AExit code:? (\d{1,3})$|^Exit Code: (\d{1,3})\n(?:.+\n){0,3}Process Group PGID", re.MULTILINE)
_COPILOT_EXIT = re.compile(r"with exit code (\d{1,3})>\Z")
_LONGEST_SESSION, _LONGEST_TOOL, _LONGEST_NAME = 256, 256, 64
_NO_TOOL = "unknown"
_NOTIFICATION = "<task-notification>"


class HookEvent(msgspec.Struct):
    agent: str
    """Who sent it, which may not be the agent whose settings hold the hook."""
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
    """Gemini and Copilot give their calls no id, so this tells two equal calls apart."""
    name: str | None = None


class UnreadableError(UsageError):
    def __init__(self, flaw: str, hint: str = "ask the user to check the agent's hooks: pgfs hooks status") -> None:
        super().__init__(f"pgfs cannot judge this call, since {flaw}.", hint)
        self.flaw = flaw


class OversizedError(UnreadableError):
    def __init__(self, excess: str) -> None:
        super().__init__(excess, "make it smaller, or split it into several")


def parse(raw: bytes, agent: str = "claude", whole: bool = False) -> HookEvent:
    """`agent` is the one that the hook was installed for."""
    try:
        given = loose_json.parse(raw.decode("utf-8-sig", "replace"), whole)
    except loose_json.ExcessError as error:
        raise OversizedError(str(error)) from None
    except ValueError as error:
        raise UnreadableError(f"its event is not JSON: {error}") from None
    if not isinstance(given, dict):
        raise UnreadableError("its event is not a JSON object")
    vendor = _sender(given, agent)
    session = _text(given, "session_id") or _text(given, "conversation_id") or "unnamed"
    event = HookEvent(
        vendor.name, _KINDS.get(_text(given, "hook_event_name") or "", "other"), session[-_LONGEST_SESSION:],
        _directory(given), _text(given, "model"), _text(given, "transcript_path"), _text(given, "prompt"),
        _text(given, "agent_id"), _text(given, "tool_name") or _NO_TOOL, _text(given, "tool_use_id"),
        _text(given, "parent_tool_use_id"), given.get("tool_input"),
        timestamp=_text(given, "timestamp"), name=_text(given, "hook_event_name"),
    )  # fmt: skip
    if event.delegate == session and (parent := _text(given, "parent_agent_id")):  # Copilot's subagents have sessions
        event.session = parent[-_LONGEST_SESSION:]
        event.kind = event.kind if event.kind in ("before", "after") else "other"
    if event.kind == "prompt" and (event.prompt or "").startswith(_NOTIFICATION):
        event.kind = "other"  # it comes in the middle of a task
    elif event.kind == "batch" and isinstance(calls := given.get("tool_calls"), list):
        event.calls = tuple(filter(None, (_text(call, "tool_use_id") for call in calls)))
    if vendor.mcp_tools and (match := re.fullmatch(vendor.mcp_tools, event.tool[:_LONGEST_TOOL])):
        event.tool = f"mcp_{match[1]}"  # which is how rules know such a tool
    _read_arguments(event)
    if event.kind == "after":
        _read_outcome(event, given)
    return event


def require_call(event: HookEvent) -> None:
    """Raises unless the event announces a tool call."""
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
    return Template(BY_NAME[agent].denial).substitute(text=json.dumps(reason))


def context(event: HookEvent, text: str) -> str:
    """The answer that adds text to what the model reads."""
    return Template(BY_NAME[event.agent].note).substitute(event=json.dumps(event.name), text=json.dumps(text))


def _sender(given: dict[str, Any], agent: str) -> Vendor:
    """Cursor and Copilot also run the hooks in Claude Code's settings."""
    host, name = BY_NAME[agent], _text(given, "hook_event_name")
    for guest in (vendor for vendor in VENDORS if agent == "claude" and vendor.recognised_by):
        if guest.recognised_by in given or (name in guest.events and name not in host.events):
            return guest
    return host


def _directory(given: dict[str, Any]) -> str | None:
    roots = given.get("workspace_roots")  # most of Cursor's events have only these
    return _text(given, "cwd") or (_text({"root": roots[0]}, "root") if roots and isinstance(roots, list) else None)


def _read_arguments(event: HookEvent) -> None:
    arguments = event.arguments
    script = arguments.get("command", arguments.get("cmd")) if isinstance(arguments, dict) else arguments
    if isinstance(script, list):
        script = shlex.join(map(str, script))
    if event.tool == "Edit" and isinstance(arguments, str):  # Copilot's name for it
        event.tool = "apply_patch"
    if event.tool == "apply_patch":
        patch = (
            _plain(script) if isinstance(script, str) else _text(arguments, "input") or _text(arguments, "patchText")
        )
        event.files = tuple(_PATCHED.findall(patch or ""))
        if patch and not _text(arguments, "command"):
            event.arguments = {"command": patch}
    elif event.tool in EDIT_TOOLS or _EDITING.match(event.tool):
        event.files = tuple(filter(None, (_text(arguments, key) for key in _PATH_KEYS)))
    elif isinstance(script, str) and (event.tool in _SHELLS or event.tool.startswith("mcp_")):
        event.command = script


def _read_outcome(event: HookEvent, given: dict[str, Any]) -> None:
    response, error = _response(given), given.get("error") or given.get("error_message")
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
    elif given.get("failure_type") == "permission_denied":
        event.status = "refused"
    elif error or fields.get("error") or event.exit_status or str(event.name).endswith("Failure"):
        event.status = "failed"


def _response(given: dict[str, Any]) -> object:
    if isinstance(result := given.get("tool_result"), dict):  # Copilot calls any command that has run a success
        text = _text(result, "text_result_for_llm") or ""
        match = _COPILOT_EXIT.search(text.rstrip()[-100:]) if _text(given, "tool_name") in _SHELLS else None
        failure = result.get("result_type", "success") != "success" and (text or result["result_type"])
        return {"stdout": text, "exit_code": match and int(match[1]), "error": failure}
    if isinstance(output := given.get("tool_output"), str):  # Cursor puts JSON into a string
        with contextlib.suppress(ValueError):
            return loose_json.parse(output)
    return given.get("tool_response", output)


def _text(fields: object, key: str) -> str | None:
    value = fields.get(key) if isinstance(fields, dict) else None
    return _plain(value) if isinstance(value, str) and value else None


def _plain(text: str) -> str:
    return text.encode("utf-8", "replace").decode().replace("\0", "")
