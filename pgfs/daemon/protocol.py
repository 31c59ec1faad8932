"""What commands ask a mount: one line of JSON each way, on its control socket. Notices may come before a reply."""

from typing import Annotated, Literal

import msgspec

from pgfs import errors
from pgfs.errors import PgfsError
from pgfs.model import paths
from pgfs.model.operations import Caller
from pgfs.model.refs import Ref
from pgfs.model.reports import Backlog, Extras
from pgfs.model.sandboxes import Recipe

MAX_REQUEST_BYTES = 16 << 20
MAX_EVENT_BYTES = 64 << 20

Seconds = Annotated[float, msgspec.Meta(ge=0)]
Pid = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Number = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Text = Annotated[str, msgspec.Meta(pattern=r"\A[^\0]*\Z")]
Label = Annotated[str, msgspec.Meta(pattern=r"\A(session|model|trace_id)\Z")]
Ending = Annotated[str, msgspec.Meta(pattern=r"\A(done|failed|interrupted|refused)\Z")]


class Describe(msgspec.Struct, tag=True):
    """Answered by a Description, without waiting for the database."""


class Measure(msgspec.Struct, tag=True):
    """Answered by Measurements, without waiting for the database."""


class Probe(msgspec.Struct, tag=True):
    """Answered within these seconds: by nothing if the database answers the mount, or else by the reason."""

    seconds: Seconds


class Drain(msgspec.Struct, tag=True):
    """Commits all that has been written so far."""

    write_back: bool = False
    """Also what programs have stored through shared mappings."""
    seconds: Seconds | None = None
    """After these it returns anyway."""


class CatchUp(msgspec.Struct, tag=True):
    """Makes the mount show all that others have committed. It gives up after a second."""


class Borrow(msgspec.Struct, tag=True):
    """Asks for the lease, and is answered by a Loan. Writers then wait until the borrower stops sending.

    Each byte that it sends is a sign of life. After the last, the mount shows whatever was committed
    under the loan, and answers again, with the processes that hold a changed file open for writing.
    """

    purges: bool = False
    """Then the mount forgets all that it has cached, before writers go on."""


class Forget(msgspec.Struct, tag=True):
    """Makes a mount of the past forget all that it has cached."""


class Save(msgspec.Struct, tag=True):
    name: str | None
    message: Text | None
    caller: Caller
    extras: Extras = Extras()
    with_processes: bool = False
    expect: str | None = None


class RollBack(msgspec.Struct, tag=True):
    ref: Ref | None
    caller: Caller
    expect: str | None = None


class Unmount(msgspec.Struct, tag=True):
    force: bool


class ListWriters(msgspec.Struct, tag=True):
    """Answered by each inode that is open for writing, with its opener."""


class ListHoldings(msgspec.Struct, tag=True):
    """Answered by Holdings."""


class Hook(msgspec.Struct, tag=True):
    """Followed by the agent's event, and answered by the text to print. agents/hook.py spells this itself."""

    agent: Literal["claude", "codex", "gemini"]
    top: str
    """Where the hook sees the mount; like `root`, in hex."""
    root: str
    asked: str
    """The keys of the mounts that have had this event already."""
    size: Number


class Identify(msgspec.Struct, tag=True):
    """Answered by the Caller that a write by the asking process would have."""

    thread: Pid


class Begin(msgspec.Struct, tag=True):
    """Answered by the step's number, once it may run."""

    caller: Caller
    tool: str
    command: str | None
    arguments: str
    """As JSON."""
    directory: Text
    environment: dict[str, str]
    labels: dict[Label, str | None] = {}
    prompt: str | None = None
    in_process: bool = False
    """It is the work of the asking process, and of those that it starts meanwhile."""
    thread: Pid | None = None
    is_approved: bool = False
    namer: str | None = None
    """The agent that gave the step another actor than itself."""


class Adopt(msgspec.Struct, tag=True):
    step: Number
    pid: Pid
    caller: Caller


class End(msgspec.Struct, tag=True):
    step: Number
    actor: Text | None
    status: Ending
    exit_status: Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)] | None
    result: str | None
    has_run: bool
    ends_task: bool


class AddEffect(msgspec.Struct, tag=True):
    step: Number
    description: str
    inverse: Text | None
    directory: Text


class Reload(msgspec.Struct, tag=True):
    """The policy, the retention, the quota or the stored bytes have changed, or an actor is no longer paused."""


TO_GROUP = 128


class Launch(msgspec.Struct, tag=True):
    """Starts a command in the sandbox. Once told to, the client sends its three streams and any terminal's master.

    It is answered by the command's Process. Then each byte from the client is a signal for the command, plus TO_GROUP
    if it is for its whole group, and the last answer is its return code. A service has only the first answer.
    """

    recipe: Recipe


class ListProcesses(msgspec.Struct, tag=True):
    pass


class StopProcesses(msgspec.Struct, tag=True):
    """Answered by those that it stopped."""

    pids: list[int]
    services: list[int]
    everything: bool
    caller: Caller


class Resume(msgspec.Struct, tag=True):
    """Brings back a savepoint's processes in a new fork. Answered by an Aftermath."""

    savepoint: Text
    version: Number


class Relay(msgspec.Struct, tag=True):
    """From inside a sandbox: runs pgfs on its behalf. The streams follow as for Launch. Answered by its status."""

    arguments: list[bytes]
    directory: bytes
    zone: bytes | None


SandboxRequest = Launch | ListProcesses | StopProcesses | Resume
StepRequest = Hook | Identify | Begin | Adopt | End | AddEffect | Reload
Request = (
    Describe | Drain | Borrow | Forget | Save | RollBack | Unmount | ListWriters | ListHoldings
    | StepRequest | SandboxRequest | Relay | Measure | Probe | CatchUp
)  # fmt: skip


class Description(msgspec.Struct):
    pid: int
    dsn: str | None
    """With its password: only the mount's owner can ask."""
    backlog: Backlog
    tracks_steps: bool = False
    has_sandbox: bool = False
    """Processes are running in it."""
    member: str | None = None


class Failure(msgspec.Struct):
    kind: str
    cause: str
    hint: str


class Reply(msgspec.Struct):
    result: msgspec.Raw = msgspec.Raw(b"null")
    failure: Failure | None = None


NOTICE = b'{"notice":'


def encode_notice(text: str, holds: bool) -> bytes:
    """`holds` says that the step may not run without a reply."""
    return msgspec.json.encode({"notice": paths.storable(text), "holds": holds}) + b"\n"


def encode_result(result: object) -> bytes:
    return msgspec.json.encode({"result": result}) + b"\n"


def encode_failure(error: PgfsError) -> bytes:
    failure = Failure(type(error).__name__, paths.storable(error.cause), paths.storable(error.hint))
    return msgspec.json.encode(Reply(failure=failure)) + b"\n"


def decode_reply(line: bytes) -> msgspec.Raw:
    reply = msgspec.json.decode(line, type=Reply)
    if failure := reply.failure:
        raise getattr(errors, failure.kind, PgfsError)(failure.cause, failure.hint)
    return reply.result
