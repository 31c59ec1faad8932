"""Whatever arrives on a mount's control socket gets a clear answer, and the mount goes on serving and committing."""

import contextlib
import json
import os
import resource
import socket
import subprocess
import sys
import uuid
from datetime import UTC, datetime

import msgspec
import pytest
from hypothesis import assume
from hypothesis import strategies as st

from pgfs.agents import events as parser
from pgfs.agents import hook
from pgfs.daemon import registry
from pgfs.daemon.control import protocol
from pgfs.daemon.control.client import socket_path
from pgfs.errors import PgfsError, UsageError
from pgfs.model.operations import Caller
from pgfs.model.refs import Ref
from pgfs.model.savepoints import SavepointExtras
from tests.support.effort import LONG
from tests.support.fuzzing import MUCH, SURROGATES, altered, data_bytes, fuzz, mutated, outcome, require_clear, values
from tests.support.harness import Machine, wait_until

POLICY = """
approval_timeout = "10ms"
[[rule]]
name = "forbidden"
risk = "high"
command = "forbidden"
refuse = true
"""
CALLER = Caller("someone", "python", 1234, None, False)
BEGIN = protocol.Begin(CALLER, "tool", "ls", '{"a": [1]}', "/", {"A": "b"}, {"session": "s"}, "do it", True, 1)
# Not those that would end the mount, or start and stop processes.
REQUESTS = [
    protocol.Describe(), protocol.Measure(), protocol.Probe(1), protocol.Drain(True, 1), protocol.CatchUp(),
    protocol.Borrow(), protocol.Forget(), protocol.ListHoldings(), protocol.ListProcesses(),
    protocol.ListOpenFiles(), protocol.ListUsers([2], True), protocol.FindPrograms([2], [2], CALLER, "refuse"),
    protocol.Reload(), protocol.Identify(1), protocol.Resume("saved", 1), protocol.Relay([b"log"], b"/", None),
    protocol.Hook("claude", "2f", "2f", "", 0), protocol.AddEffect(1, "sent", "true", "/"),
    *[BEGIN, protocol.Adopt(1, os.getpid(), CALLER), protocol.End(1, "someone", "done", 0, "fine", True, True)] * 3,
    *[protocol.Save(None, "why", CALLER, SavepointExtras('{"k": 1}', datetime(2999, 1, 1, tzinfo=UTC)))] * 3,
    *[protocol.RollBack(Ref("saved", datetime(2026, 1, 1, tzinfo=UTC), "UTC", 0), CALLER)] * 2,
]  # fmt: skip
CALL = {"tool_name": "Bash", "tool_input": {"command": "echo hi | cat"}, "tool_use_id": "c1", "agent_id": "a"}
PATCH = "*** Begin Patch\n*** Update File: a/b\n*** Move to: c\n*** End Patch"
EVENTS = [
    {"hook_event_name": name, "session_id": "s", "model": "m"} | fields
    for name, fields in [
        ("SessionStart", {}), ("UserPromptSubmit", {"prompt": "go"}), ("Stop", {}), ("SessionEnd", {}),
        ("PreToolUse", CALL), ("BeforeTool", {"tool_name": "shell", "tool_input": {"cmd": ["ls", "-l"]}}),
        ("PreToolUse", {"tool_name": "Write", "tool_input": {"file_path": "a/b", "content": "x"}, "cwd": "."}),
        ("PreToolUse", {"tool_name": "apply_patch", "tool_input": {"command": PATCH}}),
        ("PostToolUse", CALL | {"tool_response": {"stdout": "hi", "stderr": "", "exit_code": 0, "agentId": "a"}}),
        ("AfterTool", CALL | {"tool_response": {"llmContent": "Exit Code: 1\nProcess Group PGID: 1"}}),
        ("PostToolUseFailure", CALL | {"error": "Exit code 2\nno", "is_interrupt": False}),
        ("postToolUse", CALL | {"conversation_id": "s", "workspace_roots": ["."], "tool_output": '{"exitCode": 1}'}),
        ("PostToolUse", CALL | {"timestamp": "t", "tool_result": {"result_type": "failure", "text_result_for_llm": 1}}),
        ("PostToolBatch", {"tool_calls": [{"tool_use_id": "c1"}]}),
    ]
]  # fmt: skip


def as_json(value):
    return json.dumps(value).encode()


class Target:
    def __init__(self, mount):
        self.mount, self.directory = mount, mount.machine.home / "mounts" / registry.key_of(mount.path)
        self._log = (self.directory / "daemon.log").open()

    def connect(self):
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(60)
        with socket_path(self.directory) as path:
            connection.connect(path)
        return connection

    def send(self, raw):
        """The result, or the error."""
        with self.connect() as connection, connection.makefile("rb") as replies:
            with contextlib.suppress(ConnectionError):  # it answers without reading all that is too long
                connection.sendall(raw)
                connection.shutdown(socket.SHUT_WR)
            line = next(line for line in replies if not line.startswith(protocol.NOTICE))
        try:
            return protocol.decode_reply(line, object)
        except PgfsError as error:
            return error

    def ask(self, request):
        return self.send(msgspec.json.encode(request) + b"\n")

    def hear(self, event, agent="claude", is_before=False):
        raw = event if isinstance(event, bytes) else as_json(event)
        request = protocol.Hook(agent, bytes(self.mount.path).hex(), "2f", "", len(raw), is_before)
        return self.send(msgspec.json.encode(request) + b"\n" + raw)

    def require_well(self):
        (self.mount / "file").write_text(text := uuid.uuid4().hex)
        self.ask(protocol.Drain(seconds=20))
        backlog = self.ask(protocol.Describe())["backlog"]
        assert (backlog["operations"], backlog["problem"]) == (0, None)
        assert (self.mount / "file").read_text() == text
        assert "Traceback" not in (logged := self._log.read()), logged[-3000:]


@pytest.fixture(scope="module")
def target(server, tmp_path_factory):
    """With a home of its own, since hooks make it take this process's parent for an agent."""
    scratch, (home, dsn) = tmp_path_factory.mktemp("daemon"), server
    machine = Machine(scratch / "home", scratch, dsn or Machine(home, scratch).run("server", "dsn").stdout.strip())
    try:
        mount = machine.mount("work", "-w", f"test-{uuid.uuid4().hex[:12]}")
        (scratch / "policy.toml").write_text(POLICY)
        mount.run("policy", "set", scratch / "policy.toml")
        mount.run("savepoint", "saved")
        for kind, limit in (
            (resource.RLIMIT_DATA, data_bytes(mount.pid) + (600 << 20)),
            (resource.RLIMIT_CPU, 30 + 2 * LONG),
        ):
            resource.prlimit(mount.pid, kind, (limit, limit))
        yield Target(mount)
        mount.check()
        for command in ("savepoints", "steps", "effects", "decisions", "log"):
            mount.run(command)
    finally:
        machine.unmount_all()
        machine.abort()


requests = st.sampled_from([json.loads(msgspec.json.encode(request)) for request in REQUESTS])
changed_requests = altered(requests, values(*SURROGATES), surrogates=True).map(as_json)


@fuzz(15, st.one_of(*[changed_requests] * 2, mutated(requests.map(as_json))), st.booleans())
def test_any_request(target, line, is_in_step):
    assume(not any(word in line for word in (b"Unmount", b"Launch", b"StopProcesses")))
    if is_in_step and b'"step": 1' in line:
        step = target.ask(BEGIN)
        line = line.replace(b'"step": 1,', b'"step": %d,' % step)
    if isinstance(answer := target.send(line + b"\n"), PgfsError):
        assert answer.cause
        assert answer.hint
        assert not answer.cause.startswith(("The daemon failed", "The database")), answer.cause
    target.require_well()
    if b"Begin" in line and isinstance(answer, int):
        target.ask(protocol.End(answer, None, "done", 0, None, True, False))


@pytest.mark.parametrize(
    "wrong",
    [
        protocol.Probe(-1), protocol.Drain(seconds=-1), protocol.Hook("claude", "zz", "2f", "", 0),
        protocol.Hook("claude", "2f", "2f", "a\0", 0), protocol.Identify(2**40), protocol.Adopt(2**70, 1, CALLER),
        *(msgspec.structs.replace(BEGIN, arguments=text) for text in ("{", "[" * MUCH, "9" * 5000)),
        *(msgspec.structs.replace(BEGIN, caller=c) for c in (Caller("a\0"), Caller(pid=2**31), Caller(step=2**63))),
        msgspec.structs.replace(BEGIN, labels={"ended_at": "2020-01-01"}),
        protocol.Save(None, None, CALLER, SavepointExtras("[]")),
        protocol.Save(None, None, CALLER, SavepointExtras(attachments="[1]")),
        protocol.Save("a/b", None, CALLER), protocol.End(1, None, "running", None, None, True, False),
    ],
)  # fmt: skip
def test_a_request_that_would_do_harm_later_is_refused_at_once(target, wrong):
    assert isinstance(target.ask(wrong), UsageError)
    target.require_well()


def test_a_request_without_an_end(target):
    assert "at most 16 MiB" in target.send(b" " * (protocol.MAX_REQUEST_BYTES * 2)).cause
    assert isinstance(target.ask(protocol.Hook("claude", "2f", "2f", "", 2**62)), UsageError)


def test_more_clients_than_descriptors(target):
    pid = target.mount.pid
    limits, most = resource.prlimit(pid, resource.RLIMIT_NOFILE), max(map(int, os.listdir(f"/proc/{pid}/fd"))) + 5
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (most, limits[1]))
    with contextlib.ExitStack() as clients:
        for _ in range(most):
            clients.enter_context(target.connect())
        wait_until(lambda: len(os.listdir(f"/proc/{pid}/fd")) >= most)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    target.require_well()


events = st.sampled_from(EVENTS)
raw_events = altered(events, values(*SURROGATES, float("nan"), 10**400), surrogates=True).map(as_json)


@fuzz(
    8,
    st.lists(st.one_of(raw_events, events.map(as_json), mutated(events.map(as_json))), max_size=3),
    st.sampled_from(["claude", "codex", "gemini"]),
)
def test_any_events(target, some, agent):
    for raw in [as_json(EVENTS[4]), *some, as_json(EVENTS[3])]:
        if isinstance(answer := target.hear(raw, agent), PgfsError):
            require_clear(answer)
            with pytest.raises((ValueError, RecursionError, AttributeError)):  # only what is no object is refused
                json.loads(raw.decode("utf-8-sig", "replace")).keys()
        else:
            assert answer == "" or "deny" in json.dumps(json.loads(answer))
    target.require_well()


@fuzz(25, raw_events | mutated(events.map(as_json), [b"\\n", b"\\u0000", b"\\ud800"]))
def test_an_event_holds_only_what_can_be_stored(raw):
    if not isinstance(event := outcome(parser.parse, raw), PgfsError):
        assert b"\0" not in "".join([event.session, event.tool, event.directory or "", *event.files]).encode()
        assert event.exit_status is None or type(event.exit_status) is int


@fuzz(3, raw_events | mutated(events.map(as_json)))
def test_the_hook_passes_any_event_on(target, raw):
    command = [sys.executable, "-I", "-S", hook.__file__, "codex", "after", target.mount.machine.home]
    done = subprocess.run(command, input=raw, capture_output=True, cwd=target.mount, timeout=60)
    assert (done.returncode, bool(done.stdout), done.stderr) in [(0, True, b""), (1, False, b"")]


@pytest.mark.parametrize("depth", [90, 200, *range(975, 1000, 4), 100_000])
def test_a_deep_call_is_judged_or_else_refused(target, depth):
    event = EVENTS[4] | {"tool_use_id": f"deep-{depth}", "tool_input": {"command": "forbidden", "more": "HERE"}}
    raw = as_json(event).replace(b'"HERE"', b"[" * depth + b"]" * depth)
    assert ("forbids it" if depth < 100 else "more than 100 deep") in target.hear(raw, is_before=True)
    late = target.hear(raw.replace(b"PreToolUse", b"PostToolUse"))
    assert depth > 900 if isinstance(late, UsageError) else late == ""


@pytest.mark.parametrize("name", ["a\0b", "\ud800", "a" + " " * MUCH + "b", "/" + "a/" * MUCH, "a/" * MUCH], ids=len)
def test_no_name_in_a_patch_holds_the_mount_up(target, name):
    event = EVENTS[7] | {"cwd": str(target.mount.path), "tool_input": {"command": f"*** Add File: {name}\n"}}
    assert target.hear(event, "codex") == ""
    target.require_well()
