"""Stands in for a coding agent: one process that runs the installed hooks and its tools, as the real ones were seen to.

As a script it takes orders on stdin, each in a thread of its own.
"""

import itertools
import json
import os
import shlex
import subprocess
import sys
import threading
import uuid
from concurrent.futures import Future
from datetime import UTC, datetime
from pathlib import Path

SETTINGS = {"claude": ".claude/settings.json", "codex": ".codex/hooks.json", "gemini": ".gemini/settings.json"}
USER_SETTINGS = {
    "claude": ("CLAUDE_CONFIG_DIR", "settings.json"), "codex": ("CODEX_HOME", "hooks.json"),
    "gemini": ("GEMINI_CLI_HOME", ".gemini/settings.json"),
}  # fmt: skip
GEMINI_EVENTS = {
    "PreToolUse": "BeforeTool", "PostToolUse": "AfterTool", "UserPromptSubmit": "BeforeAgent", "Stop": "AfterAgent",
}  # fmt: skip


def installed_hooks(name, directory, environment):
    """For each event, the groups in the user's settings and in those of the directory, but of none above it."""
    variable, file = USER_SETTINGS[name]
    own = Path(environment[variable], file) if variable in environment else Path(environment["HOME"], SETTINGS[name])
    found = {}
    for path in filter(Path.exists, (own, directory / SETTINGS[name])):
        for event, groups in json.loads(path.read_text()).get("hooks", {}).items():
            found.setdefault(event, []).extend(groups)
    return found


class Agent:
    def __init__(self, mount, name, directory=None, **environment):
        self.name, self.root, self.session = name, directory or mount.path, str(uuid.uuid4())
        self.actor = environment.get("PGFS_ACTOR", f"{name}-{self.session[-8:]}")
        self.transcript = mount.machine.scratch / f"{self.session}.jsonl"
        self.transcript.touch()
        self.told = []
        """The name of each event whose hook gave the model something to read, and that text."""
        self.hooks = installed_hooks(name, self.root, mount.machine.environment)
        self._numbers, self._waiting = itertools.count(1), {}
        self.process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd="/",
            env=mount.machine.environment | environment, bufsize=1,
        )  # fmt: skip
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def close(self):
        self.process.kill()
        self._reader.join()
        self.process.communicate()

    def fire(self, event, **fields):
        """The future gives the hook's status, stdout and stderr."""
        (order,) = self.orders(event, **fields)
        return self.order(**order)

    def orders(self, event, **fields):
        """One for each hook that is installed."""
        event = GEMINI_EVENTS.get(event, event) if self.name == "gemini" else event
        common = {"session_id": self.session, "transcript_path": str(self.transcript), "cwd": str(self.root)}
        own = {"timestamp": datetime.now(UTC).isoformat()} if self.name == "gemini" else {"model": "m-1"}
        text = json.dumps(common | {"hook_event_name": event} | own | fields)
        variables = {} if self.name == "codex" else {f"{self.name.upper()}_PROJECT_DIR": str(self.root)}
        commands = [hook["command"] for group in self.hooks[event] for hook in group["hooks"]]
        return [
            {"run": ["sh", "-c", each], "input": text, "env": variables, "cwd": str(self.root)} for each in commands
        ]

    def event(self, event, **fields):
        """Runs its hooks together. Returns the reason of a denial, if it is one."""
        (reason,) = set(map(self.reason, [self.order(**order) for order in self.orders(event, **fields)]))
        return reason

    def reason(self, fired):
        status, printed, errors = fired.result(60)
        assert (status, errors) == (0, "")
        if printed == ("" if self.name == "claude" else "{}") or printed == "{}\n":
            return None
        answer = json.loads(printed)
        if text := answer.get("hookSpecificOutput", {}).pop("additionalContext", None):
            self.told.append((answer["hookSpecificOutput"].pop("hookEventName"), text))
            assert answer == {"hookSpecificOutput": {}}
            return None
        if self.name == "gemini":
            assert answer["decision"] == "deny"
            return answer["reason"]
        assert answer["hookSpecificOutput"]["permissionDecision"] == "deny"
        return answer["hookSpecificOutput"]["permissionDecisionReason"]

    def shell_call(self, command):
        return self._call("run_shell_command" if self.name == "gemini" else "Bash", {"command": command})

    def read_call(self, path):
        return self._call("Read", {"file_path": str(self.root / path)})

    def write_call(self, path, text):
        if self.name == "codex":
            return self._call(
                "apply_patch", {"command": f"*** Begin Patch\n*** Add File: {path}\n+{text}*** End Patch"}
            )
        tool = "write_file" if self.name == "gemini" else "Write"
        return self._call(tool, {"file_path": str(self.root / path), "content": text})

    def start(self, call):
        command = call["tool_input"]["command"]
        if self.name == "claude":
            script = f"eval {shlex.quote(command)} < /dev/null && pwd -P >| /dev/null"
            variables = {"CLAUDECODE": "1", "CLAUDE_CODE_SESSION_ID": self.session}
        elif self.name == "codex":
            script, variables = command, {"CODEX_THREAD_ID": self.session, "CODEX_TOOL_CALL_ID": call["tool_use_id"]}
        else:
            script, variables = f"(\n{command}\n)\n__code=$?\nexit $__code", {"GEMINI_CLI": "1"}
        return self.order(run=["bash", "-c", script], input="", env=variables, cwd=str(self.root))

    def finish(self, call, status=0, output=""):
        if self.name == "claude" and status:
            return self.event("PostToolUseFailure", **call, error=f"Exit code {status}\n{output}", is_interrupt=False)
        if self.name == "claude":
            response = {"stdout": output, "stderr": "", "interrupted": False}
        elif self.name == "codex":
            response, item = output, {"type": "CommandExecution", "id": call["tool_use_id"], "exit_code": status}
            with self.transcript.open("a") as file:
                print(json.dumps({"payload": {"item": item}}, separators=(",", ":")), file=file)
        else:
            response = {
                "llmContent": f"Output: {output}\n" + f"Exit Code: {status}\n" * bool(status) + "Process Group PGID: 1"
            }
        return self.event("PostToolUse", **call, tool_response=response)

    def shell(self, command):
        """Returns the status and the output, or the reason of a denial."""
        if reason := self.event("PreToolUse", **(call := self.shell_call(command))):
            return reason
        status, printed, errors = self.start(call).result(60)
        self.finish(call, status, printed + errors)
        return status, printed + errors

    def save(self, path, text):
        suffix = {"claude": f".tmp.{self.process.pid}.0a1b", "codex": "", "gemini": f".{uuid.uuid4()}.tmp"}[self.name]
        return self.order(save=str(self.root / path), suffix=suffix, text=text)

    def write(self, path, text):
        if reason := self.event("PreToolUse", **(call := self.write_call(path, text))):
            return reason
        self.save(path, text).result(60)
        return self.finish(call)

    def _call(self, tool, arguments):
        identified = {} if self.name == "gemini" else {"tool_use_id": f"call-{next(self._numbers)}"}
        return {"tool_name": tool, "tool_input": arguments} | identified

    def order(self, **order):
        number = next(self._numbers)
        self._waiting[number] = Future()
        print(json.dumps([number, order]), file=self.process.stdin)
        return self._waiting[number]

    def _read(self):
        for number, answer in map(json.loads, self.process.stdout):
            self._waiting[number].set_result(answer)


def _obey(number, order):
    if "run" in order:
        done = subprocess.run(
            order["run"], input=order["input"], env=os.environ | order["env"], cwd=order["cwd"], capture_output=True,
            text=True, start_new_session=True,
        )  # fmt: skip
        answer = [done.returncode, done.stdout, done.stderr]
    elif "read" in order:
        answer = Path(order["read"]).read_text()
    else:
        path, answer = Path(order["save"]), None
        path.parent.mkdir(parents=True, exist_ok=True)
        Path(f"{path}{order['suffix']}").write_text(order["text"])
        if order["suffix"]:
            os.rename(f"{path}{order['suffix']}", path)
    os.write(1, json.dumps([number, answer]).encode() + b"\n")


if __name__ == "__main__":
    for line in sys.stdin:
        threading.Thread(target=_obey, args=json.loads(line), daemon=True).start()
