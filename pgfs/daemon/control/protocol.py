"""What commands ask a mount: one line of JSON each way, on its control socket. Notices may come before a reply."""

from typing import Annotated, Literal, TypeVar

import msgspec

from pgfs import errors
from pgfs.errors import PgfsError
from pgfs.model import paths
from pgfs.model.edits import Programs
from pgfs.model.mounts import Backlog
from pgfs.model.operations import Caller
from pgfs.model.programs import Holder
from pgfs.model.refs import Ref
from pgfs.model.sandboxes import Recipe
from pgfs.model.savepoints import Extras

VERSION = 2
"""Raise it when a request or its answer changes. A command has a daemon with a lower one make way for its own pgfs,
so Describe, Upgrade and Unmount keep their form."""
MAX_REQUEST_BYTES = 16 << 20
MAX_EVENT_BYTES = 64 << 20
AFTER_UPGRADE = "after an upgrade, run pgfs unmount --all and pgfs mount --all; that loses nothing"

T = TypeVar("T")

Seconds = Annotated[float, msgspec.Meta(ge=0)]
Pid = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Number = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Text = Annotated[str, msgspec.Meta(pattern=r"\A[^\0]*\Z")]
Label = Annotated[str, msgspec.Meta(pattern=r"\A(session|model|trace_id)\Z")]
Ending = Annotated[str, msgspec.Meta(pattern=r"\A(done|failed|interrupted|refused)\Z")]


class _Request(msgspec.Struct, tag=True):
    pass


class Repeatable(_Request):
    """If the daemon dies before it answers, the client asks the next one."""


class Describe(Repeatable):
    """Answered by a Description, without waiting for the database."""


class Upgrade(Repeatable):
    """Has the pgfs of this interpreter take the mount over, unless it runs already. That one answers."""

    python: bytes


class Measure(Repeatable):
    """Answered by Measurements, without waiting for the database."""


class Probe(Repeatable):
    """Answered within these seconds: by nothing if the database answers the mount, or else by the reason."""

    seconds: Seconds


class Drain(Repeatable):
    """Commits all that has been written so far."""

    write_back: bool = False
    """Also what programs have stored through shared mappings."""
    seconds: Seconds | None = None
    """After these it returns anyway."""


class CatchUp(Repeatable):
    """Makes the mount show all that others have committed. It gives up after a second."""


class ListOpenFiles(Repeatable):
    """Answered by an OpenFile for each, also in this machine's other mounts that write the branch."""

    only_here: bool = False


class ListUsers(Repeatable):
    """From another mount of the branch. Answered by each Program that uses one of the inodes, with that inode."""

    inodes: list[Number]
    with_writers: bool


class FindPrograms(Repeatable):
    """Answered by each Program that is in the way of a change, with what would become of it."""

    affected: list[Number]
    """The open inodes that it changes."""
    displaced: list[Number]
    """Those of them for which any writer counts, and not only a database or a lock."""
    caller: Caller
    programs: Programs
    rollback_to: tuple[Ref, Number] | None = None


class Borrow(_Request):
    """Asks for the lease, and is answered by a Loan. Writers then wait until the borrower stops sending.

    Each byte that it sends is a sign of life. After the last, the mount shows whatever was committed
    under the loan, and answers again, with a Returned.
    """

    purges: bool = False
    """Then the mount forgets all that it has cached, before writers go on."""
    clear: FindPrograms | None = None
    """It first stops the programs that this would. Services start again after the loan."""


class Forget(Repeatable):
    """Makes a mount of the past forget all that it has cached."""


class Save(_Request):
    name: str | None
    message: Text | None
    caller: Caller
    extras: Extras = Extras()
    with_processes: bool = False
    expect: str | None = None


class RollBack(_Request):
    ref: Ref | None
    caller: Caller
    expect: str | None = None
    programs: Programs = "refuse"


class Unmount(Repeatable):
    force: bool


class ListHoldings(Repeatable):
    """Answered by Holdings."""


class Hook(Repeatable):
    """Followed by the agent's event, and answered by the text to print. agents/hook.py spells this itself."""

    agent: Literal["claude", "codex", "gemini"]
    top: str
    """Where the hook sees the mount; like `root`, in hex."""
    root: str
    asked: str
    """The keys of the mounts that have had this event already."""
    size: Number
    is_before: bool = False
    """A tool call waits for the answer. That is known even of an event that cannot be read."""


class Identify(Repeatable):
    """Answered by the Caller that a write by the asking process would have."""

    thread: Pid


class ListStrangers(Repeatable):
    """Answered by the pids of the writers that are not the asker's own processes, since it first asked."""


class Begin(Repeatable):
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


class Adopt(Repeatable):
    step: Number
    pid: Pid
    caller: Caller


class End(Repeatable):
    step: Number
    actor: Text | None
    status: Ending
    exit_status: Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)] | None
    result: str | None
    has_run: bool
    ends_task: bool


class AddEffect(_Request):
    step: Number
    description: str
    inverse: Text | None
    directory: Text


class Reload(Repeatable):
    """The policy, the retention, the quota or the stored bytes have changed, or an actor is no longer paused."""


TO_GROUP = 128


class Launch(_Request):
    """Starts a command in the sandbox. Once told to, the client sends its three streams and any terminal's master.

    It is answered by a ticket. Then each byte from the client is a signal for the command, plus TO_GROUP if it is for
    its whole group, and the last answer is its return code. A service has only one answer, its Process.
    """

    recipe: Recipe


class Attend(_Request):
    """Goes on with a Launch whose daemon has died. The rest is as there, but the streams count for nothing."""

    ticket: Number


class ListProcesses(Repeatable):
    pass


class StopProcesses(_Request):
    """Answered by those that it stopped."""

    pids: list[int]
    services: list[int]
    everything: bool
    caller: Caller


class Resume(_Request):
    """Brings back a savepoint's processes in a new fork. Answered by an Aftermath."""

    savepoint: Text
    version: Number


class Relay(_Request):
    """From inside a sandbox: runs pgfs on its behalf. The streams follow as for Launch. Answered by its status."""

    arguments: list[bytes]
    directory: bytes
    zone: bytes | None


SandboxRequest = Launch | Attend | ListProcesses | StopProcesses | Resume
StepRequest = Hook | Identify | ListStrangers | Begin | Adopt | End | AddEffect | Reload
Request = (
    Describe | Drain | Borrow | Forget | Save | RollBack | Unmount | ListOpenFiles | ListUsers | FindPrograms
    | StepRequest | SandboxRequest | Relay | Measure | Probe | CatchUp | ListHoldings | Upgrade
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
    protocol: int = 1


class Returned(msgspec.Struct):
    """What followed from a loan."""

    holders: list[Holder] = []
    """Of changed files, for writing."""
    problems: list[str] = []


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
    kind = next(each for each in type(error).__mro__ if each.__module__ == errors.__name__)
    failure = Failure(kind.__name__, paths.storable(error.cause), paths.storable(error.hint))
    return msgspec.json.encode(Reply(failure=failure)) + b"\n"


def decode_reply(line: bytes, answer: type[T]) -> T:
    try:
        reply = msgspec.json.decode(line, type=Reply)
        if failure := reply.failure:
            raise getattr(errors, failure.kind, PgfsError)(failure.cause, failure.hint)
        return msgspec.json.decode(reply.result, type=answer)
    except msgspec.DecodeError as error:
        raise PgfsError(f"Cannot read the answer of the mount's daemon: {error}.", AFTER_UPGRADE) from None
