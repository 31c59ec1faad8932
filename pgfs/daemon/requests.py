"""Reads a request. What the database would refuse later, with writes queued behind it, is refused here."""

import re

import msgspec

from pgfs.agents.sessions import LONGEST_ACTOR
from pgfs.daemon import protocol
from pgfs.errors import UsageError
from pgfs.history.attachments import Stored
from pgfs.model import loose_json
from pgfs.model.decoding import UNREADABLE
from pgfs.model.operations import Caller

_LONGEST_NAME = LONGEST_ACTOR * len(r"\xff")
_KEYS = re.compile(r"[0-9a-f ]{0,4096}")
_decode = msgspec.json.Decoder(protocol.Request).decode


def decode(line: bytes | bytearray) -> protocol.Request:
    if len(line) > protocol.MAX_REQUEST_BYTES:
        raise UsageError(f"A request to a mount may have at most {protocol.MAX_REQUEST_BYTES >> 20} MiB.", "send less")
    try:
        request: protocol.Request = _decode(line)
        _check(request)
    except (*UNREADABLE, ValueError) as error:
        raise UsageError(f"The mount cannot read the request: {error}.", protocol.AFTER_UPGRADE) from None
    return request


def _check(request: protocol.Request) -> None:
    caller = request.recipe.caller if isinstance(request, protocol.Launch) else getattr(request, "caller", None)
    if caller and not _is_storable(caller):
        raise ValueError("its caller has an impossible name, pid or step")
    if isinstance(request, protocol.Begin):
        loose_json.parse(request.arguments)
    elif isinstance(request, protocol.Hook):
        if 0 in bytes.fromhex(request.top) + bytes.fromhex(request.root) or not _KEYS.fullmatch(request.asked):
            raise ValueError("it names an impossible mount")
    elif isinstance(request, protocol.Save):
        msgspec.json.decode(request.extras.metadata, type=dict)
        for attachment in msgspec.json.decode(request.extras.attachments, type=list[Stored]):
            bytes.fromhex("".join(attachment.chunks))


def _is_storable(caller: Caller) -> bool:
    names = (caller.actor or "", caller.process or "")
    return (
        all(len(name.encode()) <= _LONGEST_NAME and "\0" not in name for name in names)
        and 0 <= (caller.pid or 0) < 2**31
        and 0 <= (caller.step or 0) < 2**63
    )
