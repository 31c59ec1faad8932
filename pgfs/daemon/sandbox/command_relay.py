"""Runs a pgfs command outside the sandbox, for a process inside it. cli/sandbox_relay.py limits what it may do."""

import os

import msgspec
import trio

from pgfs.agents import sessions
from pgfs.daemon import subprocesses
from pgfs.daemon.control import protocol
from pgfs.daemon.control.server import Client
from pgfs.errors import UsageError
from pgfs.model.sandboxes import CONFINED, INSIDE, Confinement

_AT_ONCE = trio.CapacityLimiter(64)


async def relay(request: protocol.Relay, client: Client, confinement: Confinement) -> int:
    """Returns the exit status."""
    if any(b"\0" in text for text in (*request.arguments, request.zone or b"")):
        raise UsageError("An argument holds a zero byte.", "leave it out")
    environment = {
        k: v for k, v in subprocesses.environment().items() if k not in (sessions.ACTOR, sessions.STEP, INSIDE)
    }
    environment[CONFINED] = msgspec.json.encode(confinement).decode()
    if request.zone and not (request.zone.lstrip(b":").startswith(b"/") or b".." in request.zone):
        environment["TZ"] = os.fsdecode(request.zone)
    async with _AT_ONCE:
        streams = await client.descriptors()
        try:
            process = await trio.lowlevel.open_process(
                subprocesses.command("pgfs", *map(os.fsdecode, request.arguments)),
                stdin=streams[0], stdout=streams[1], stderr=streams[2], cwd="/", env=environment,
            )  # fmt: skip
        finally:
            for descriptor in streams:
                os.close(descriptor)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_end_with, client, process)
                status = await process.wait()
                nursery.cancel_scope.cancel()
        finally:
            process.kill()
    return status if status >= 0 else 128 - status


async def _end_with(client: Client, process: trio.Process) -> None:
    await client.more()
    process.terminate()
