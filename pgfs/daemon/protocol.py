"""What commands ask a mount: one line of JSON each way, on its control socket."""

import msgspec

from pgfs.errors import PgfsError, UnavailableError, UsageError
from pgfs.model import paths
from pgfs.model.operations import Caller
from pgfs.model.refs import Ref
from pgfs.model.reports import Backlog

MAX_REQUEST_BYTES = 1 << 20


class Describe(msgspec.Struct, tag=True):
    """Answered by a Description, without waiting for the database."""


class Drain(msgspec.Struct, tag=True):
    """Commits all that has been written so far."""

    write_back: bool = False
    """Also what programs have stored through shared mappings."""


class Borrow(msgspec.Struct, tag=True):
    """Asks for the lease, and is answered by a Loan. Writers then wait until the borrower stops sending.

    Each byte that it sends is a sign of life. After the last, the mount shows whatever was committed
    under the loan, and answers again, with the processes that hold a changed file open for writing.
    """


class Save(msgspec.Struct, tag=True):
    name: str | None
    message: str | None
    caller: Caller


class RollBack(msgspec.Struct, tag=True):
    ref: Ref | None
    caller: Caller


class Unmount(msgspec.Struct, tag=True):
    force: bool


Request = Describe | Drain | Borrow | Save | RollBack | Unmount


class Description(msgspec.Struct):
    pid: int
    dsn: str | None
    """With its password: only the mount's owner can ask."""
    backlog: Backlog


class Failure(msgspec.Struct):
    kind: str
    cause: str
    hint: str


class Reply(msgspec.Struct):
    result: msgspec.Raw = msgspec.Raw(b"null")
    failure: Failure | None = None


def encode_result(result: object) -> bytes:
    return msgspec.json.encode({"result": result}) + b"\n"


def encode_failure(error: PgfsError) -> bytes:
    failure = Failure(type(error).__name__, paths.storable(error.cause), paths.storable(error.hint))
    return msgspec.json.encode(Reply(failure=failure)) + b"\n"


def decode_reply(line: bytes) -> msgspec.Raw:
    reply = msgspec.json.decode(line, type=Reply)
    if failure := reply.failure:
        kind = {"UsageError": UsageError, "UnavailableError": UnavailableError}.get(failure.kind, PgfsError)
        raise kind(failure.cause, failure.hint)
    return reply.result
