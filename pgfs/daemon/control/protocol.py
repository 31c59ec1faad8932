"""The requests of the control socket, and their answers.

Each is one line of JSON. Notices, which show that the daemon is still working, may come before an answer.
"""

from typing import Annotated, TypeVar

import msgspec

from pgfs import errors
from pgfs.errors import PgfsError
from pgfs.model import paths
from pgfs.model.edits import Programs
from pgfs.model.mounts import Backlog
from pgfs.model.operations import Caller
from pgfs.model.programs import Holder, Program
from pgfs.model.refs import Ref
from pgfs.model.sandboxes import CommandSpec
from pgfs.model.savepoints import SavepointExtras
from pgfs.model.services import ServiceSpec

VERSION = 2
"""Raise it when a request or its answer changes.

A command makes a daemon with a lower version hand over to the command's own pgfs. So every release must understand
Describe, Upgrade and Unmount, and their form never changes.
"""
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
    """A request that is safe to send twice. If the daemon dies before it answers, the client asks the next one."""


class Describe(Repeatable):
    """Answered by a Description, without waiting for the database."""


class Upgrade(Repeatable):
    """Has the pgfs of this interpreter take over the mount, unless it serves it already. The new daemon answers."""

    python: bytes


class Measure(Repeatable):
    """Answered by Measurements, without waiting for the database."""


class Probe(Repeatable):
    """Answered within these seconds: by null if the mount can reach its database, or else by the reason."""

    seconds: Seconds


class Drain(Repeatable):
    """Commits all that has been written so far."""

    write_back: bool = False
    """Also commit what programs have stored through shared mappings."""
    seconds: Seconds | None = None
    """After this time it answers, even if the commit is not finished."""


class CatchUp(Repeatable):
    """Makes the mount show all that others have committed. It gives up after a second."""


class ListOpenFiles(Repeatable):
    """Answered by the OpenFiles of this mount, and of this machine's other mounts that write the branch."""

    only_here: bool = False


class ListUsers(Repeatable):
    """Sent by another mount of the branch. Answered by each Program that uses one of the inodes, with that inode."""

    inodes: list[Number]
    with_writers: bool


class FindPrograms(Repeatable):
    """Answered by each Program that is in the way of a change, with what the change would do about it."""

    affected: list[Number]
    """The open inodes that the change touches."""
    displaced: list[Number]
    """Those of them for which every writer is in the way, and not only a database or a lock."""
    caller: Caller
    programs: Programs
    rollback_to: tuple[Ref, Number] | None = None


class FindServices(Repeatable):
    """Answered by a Program for each service and database server that a rollback between two versions would restart."""

    before: Number
    target: Number
    caller: Caller


class Borrow(_Request):
    """Asks for the mount's lease, and is answered by a Loan. Programs' writes wait until the borrower is done.

    Each byte that the borrower then sends is a keep-alive. When it stops, the mount shows whatever was committed under
    the loan, and answers again, with a Returned.
    """

    purges: bool = False
    """The loan is for a purge, so the mount drops all its caches before writes go on."""
    clear: FindPrograms | None = None
    """First stop the programs that this request finds. Services start again after the loan."""
    changed: list[bytes] = []
    """Directories that hold all that the edit changes. A service whose data is there is stopped first."""
    source: Number | None = None
    """Instead, the version whose tree the edit returns to."""


class Forget(Repeatable):
    """Makes a mount of the past drop all its caches, after a purge."""


class Save(_Request):
    """Takes a savepoint, and is answered by it."""

    name: str | None
    message: Text | None
    caller: Caller
    extras: SavepointExtras = SavepointExtras()
    with_processes: bool = False
    expect: str | None = None


class RollBack(_Request):
    ref: Ref | None
    caller: Caller
    expect: str | None = None
    programs: Programs = "refuse"


class Unmount(Repeatable):
    """Answered by the Backlog that could not be committed."""

    force: bool


class ListHoldings(Repeatable):
    """Answered by InUse: the versions and inodes that gc must keep for this mount."""


class Hook(Repeatable):
    """Followed by `size` bytes of an agent's event, and answered by the text for the hook to print.

    agents/hook.py writes this request's JSON by hand, so change both together.
    """

    agent: str
    """The agent that the hook was installed for."""
    top: str
    """The mount point as the hook sees it, in hex."""
    root: str
    """The directory of the tree that shows at `top`, in hex."""
    asked: str
    """The keys of the mounts that have had this event already."""
    size: Number
    is_before: bool = False
    """Whether a tool call waits for the answer. The hook knows that even if the event cannot be read."""


class Identify(Repeatable):
    """Answered by the Caller that a write by the asking process would have."""

    thread: Pid
    pid: Pid | None = None
    """The process that the asker stands in for, if any."""


class ListStrangers(Repeatable):
    """Answered by the pids that have written since the asker first asked, except those that the asker started."""


class Begin(Repeatable):
    """Begins a step. Answered by the step's number, once the step may run."""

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
    """The step covers the writes of the asking process, and of the processes that it starts meanwhile."""
    thread: Pid | None = None
    is_approved: bool = False
    namer: str | None = None
    """The agent that asks, if it has given the step an actor other than itself."""


class Adopt(Repeatable):
    """Attributes a process and its descendants to a running step."""

    step: Number
    pid: Pid
    caller: Caller


class End(Repeatable):
    """Ends a step."""

    step: Number
    actor: Text | None
    status: Ending
    exit_status: Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)] | None
    result: str | None
    has_run: bool
    ends_task: bool


class AddEffect(_Request):
    """Records something that a step did outside the workspace. Answered by the Effect."""

    step: Number
    description: str
    inverse: Text | None
    directory: Text


class Reload(Repeatable):
    """The policy, the retention, the quota or the stored bytes have changed, or an actor is no longer paused."""


TO_GROUP = 128


class Launch(_Request):
    """Starts a command in the sandbox.

    After the first notice, the client sends its three standard streams, and its terminal's master if it has one. The
    answer is a ticket. Then each byte from the client is a signal for the command, plus TO_GROUP if it is for its whole
    group, and the last answer is the return code.
    """

    recipe: CommandSpec


class LaunchService(_Request):
    """Starts a user's service, in the sandbox or outside it. Answered by its Process."""

    recipe: CommandSpec


class Attend(_Request):
    """Resumes a Launch after a takeover. It goes on as a Launch does, but the streams that it sends are ignored."""

    ticket: Number


class ListProcesses(Repeatable):
    """Answered by a Process for each process in the sandbox or in a service, and for each service that has ended."""


class StopProcesses(_Request):
    """Stops some of those processes. Answered by a Process for each."""

    pids: list[int]
    services: list[int]
    everything: bool
    caller: Caller


class Resume(_Request):
    """Restores a savepoint's processes in a new fork. Answered by an Aftermath."""

    savepoint: Text
    version: Number


class Relay(_Request):
    """Sent from inside a sandbox, to run a pgfs command outside. Answered by its exit status.

    The streams follow as for Launch.
    """

    arguments: list[bytes]
    directory: bytes
    zone: bytes | None


class OpenDatabases(Repeatable):
    """Makes the branch's development databases accept connections."""

    tcp: bool = False
    keeps_mount: bool = False
    """A private mount then outlasts its runs."""
    sandbox: bool = False
    """Also from inside the sandbox."""


class StartService(Repeatable):
    """Starts a database's server, unless it runs. Answered by the Birth of its supervisor."""

    spec: ServiceSpec


class ListServices(Repeatable):
    """Answered by the names of the services that run outside the sandbox."""


class AdoptBackend(Repeatable):
    """Attributes what a database's server process commits to that process's client."""

    backend: Pid
    client: Pid
    database: str


class Descends(Repeatable):
    """Answered by whether the mount's tree has any of that branch's history."""

    branch: Number


class OwnsProcess(Repeatable):
    """Answered by whether the process belongs to an open step or to a service of this mount."""

    pid: Number


class HasAttached(Repeatable):
    """Answered by whether the tree has an attached database."""


class TakeSnapshots(Repeatable):
    """Takes a snapshot of each attached database that has changed. Answered by the failures."""

    environment: dict[str, str]


DatabaseRequest = OpenDatabases | StartService | ListServices | AdoptBackend | Descends | OwnsProcess
SandboxRequest = Launch | LaunchService | FindServices | Attend | ListProcesses | StopProcesses | Resume
StepRequest = Hook | Identify | ListStrangers | Begin | Adopt | End | AddEffect | Reload | HasAttached | TakeSnapshots
Request = (
    Describe | Drain | Borrow | Forget | Save | RollBack | Unmount | ListOpenFiles | ListUsers | FindPrograms
    | DatabaseRequest | StepRequest | SandboxRequest | Relay | Measure | Probe | CatchUp | ListHoldings | Upgrade
)  # fmt: skip


class Description(msgspec.Struct):
    pid: int
    dsn: str | None
    """Includes the password, which is safe since only the mount's owner can connect. None for the private server."""
    backlog: Backlog
    tracks_steps: bool = False
    has_sandbox: bool = False
    """Whether processes are running in its sandbox, or its databases are in use, so that it must stay mounted."""
    member: str | None = None
    protocol: int = 1
    """The first release does not send this field."""


class Returned(msgspec.Struct):
    """The mount's answer at the end of a loan."""

    holders: list[Holder] = []
    """The programs that have changed files open for writing."""
    problems: list[str] = []
    services: list[Program] = []
    """Those that were stopped because their data changed."""


class Failure(msgspec.Struct):
    kind: str
    cause: str
    hint: str


class Reply(msgspec.Struct):
    result: msgspec.Raw = msgspec.Raw(b"null")
    failure: Failure | None = None


NOTICE = b'{"notice":'


def encode_notice(text: str, holds: bool) -> bytes:
    """`holds` tells a hook to deny the tool call if the daemon dies before it answers."""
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
