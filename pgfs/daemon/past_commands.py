"""Runs the pgfs commands behind the files of .pgfs, each in a process of its own and under its caller's name.

They are the ordinary commands, with the limits of one that a sandbox has asked for. A command that changes something
outlives the daemon. The holder keeps its output, so that the next daemon can answer the write that is still waiting.
"""

import contextlib
import logging
import os
import signal
import subprocess
from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec
import trio

from pgfs import processes
from pgfs.agents import sessions
from pgfs.daemon import subprocesses
from pgfs.daemon.registry import Record
from pgfs.daemon.takeover.holder import HolderClient
from pgfs.model.operations import Caller
from pgfs.model.sandboxes import CONFINED, INSIDE, Confinement, Place
from pgfs.processes import Birth
from pgfs.store.content import keys
from pgfs.util import memory_files
from pgfs.vfs.past.commands import Outcome
from pgfs.vfs.recovery_log import RecoveryLog, RecoveryTable

log = logging.getLogger(__name__)

_AT_ONCE = 4
_POLL_SECONDS = 0.02
_HEAD_BYTES, _TAIL_BYTES = 6000, 2000
_SCRIPT = r'read -r _ && { "$@" </dev/null 2>&1; printf "\0%s" $?; }'
"""Waits until the run is in the recovery log. It leaves the exit status where a later daemon can find it."""
_LAST_STATUS = 3
_CUT_OFF = b"pgfs: The command was cut off, and may have been done.\nhint: look at the files before you ask again\n"
_IN_DOUBT = (b"ended before it answered", b"ran the command was killed", b"stopped answering while it was committing")
"""From the errors of a command that does not know whether it was done."""


class _Run(msgspec.Struct, array_like=True):
    """A row of the recovery log."""

    arguments: list[bytes]
    birth: Birth
    outcome: Outcome | None = None


class PastCommands:
    def __init__(self, record: Record, holder: HolderClient, recovery: RecoveryLog, key: keys.Key | None) -> None:
        self._key_variables = keys.as_environment(key) if key else {}
        self._record, self._holder, self._recovery = record, holder, recovery
        self._runs: RecoveryTable[_Run] = recovery.table("control commands", _Run)
        self._readers, self._changers = trio.Semaphore(_AT_ONCE), trio.Semaphore(_AT_ONCE)
        self._running: set[Birth] = set()
        self._has_ended = False
        self.waiting = Counter[int]()
        """The pids of the programs that wait in the kernel for a command."""

    async def read(self, caller: Caller, arguments: Sequence[str], most_bytes: int) -> Outcome:
        with self._waited_for(caller), open(memory_files.create(b"complaints"), "rb") as complaints:
            async with self._readers:
                process = await self._start(caller, _pgfs(arguments), subprocess.PIPE, complaints.fileno())
                assert process.stdin
                assert process.stdout
                output = bytearray()
                with self._tracking(processes.birth_of(process.pid) or (0, process.pid)):
                    async with process.stdin, process.stdout:
                        while len(output) <= most_bytes and (more := await process.stdout.receive_some()):
                            output += more
                    status = await process.wait()
            if len(output) > most_bytes:
                return Outcome(None, bytes(output))
            if status:
                complaint = os.pread(complaints.fileno(), _TAIL_BYTES, 0).partition(b"\n")[0].decode(errors="replace")
                log.warning("%s failed: %s", " ".join(arguments), complaint)
            return Outcome(status, b"" if status else bytes(output))

    async def change(self, key: int, caller: Caller, arguments: Sequence[str]) -> Outcome:
        name, run = _output_name(key), self._runs.get(key)
        with self._waited_for(caller):
            if not run or run.arguments != list(map(os.fsencode, arguments)):
                async with self._changers:
                    return await self._run(key, caller, arguments)
            if run.outcome:
                return run.outcome
            with self._tracking(run.birth):
                while processes.is_alive(run.birth):  # the last daemon's child
                    await trio.sleep(_POLL_SECONDS)
            return self._conclude(key, run, self._holder.inherited[name])

    def finish(self, key: int) -> None:
        if (run := self._runs.remove(key)) and not run.outcome:
            self._holder.drop(_output_name(key))

    def end(self) -> None:
        """Kills the commands. The mount cannot end while a request waits for one."""
        self._has_ended = True
        for birth in self._running:
            _kill(birth)

    async def _run(self, key: int, caller: Caller, arguments: Sequence[str]) -> Outcome:
        with open(memory_files.create(b"result"), "rb") as file:
            output = file.fileno()
            process = await self._start(caller, ["/bin/sh", "-c", _SCRIPT, "sh", *_pgfs(arguments)], output, output)
            assert process.stdin
            run = _Run(list(map(os.fsencode, arguments)), processes.birth_of(process.pid) or (0, process.pid))
            self._holder.keep(_output_name(key), output)
            self._runs.put(key, run)
            self._recovery.save()
            with self._tracking(run.birth):
                with contextlib.suppress(trio.BrokenResourceError):
                    async with process.stdin:
                        await process.stdin.send_all(b"\n")
                await process.wait()
            return self._conclude(key, run, output)

    def _conclude(self, key: int, run: _Run, output: int) -> Outcome:
        run.outcome = _outcome_in(output)
        self._runs.touch(key)
        self._recovery.save()
        self._holder.drop(_output_name(key))
        return run.outcome

    async def _start(self, caller: Caller, command: list[str], stdout: int, stderr: int) -> trio.Process:
        top, inherited = os.fsencode(self._record.path), subprocesses.environment() | self._key_variables
        environment = {k: v for k, v in inherited.items() if k not in (sessions.ACTOR, sessions.STEP, INSIDE)}
        environment[CONFINED] = msgspec.json.encode(Confinement(self._record.key, [Place(top)], top, caller)).decode()
        return await trio.lowlevel.open_process(
            command, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr, cwd="/", env=environment,
            start_new_session=True,
        )  # fmt: skip

    @contextlib.contextmanager
    def _tracking(self, birth: Birth) -> Iterator[None]:
        self._running.add(birth)
        if self._has_ended:
            _kill(birth)
        try:
            yield
        finally:
            self._running.discard(birth)

    @contextlib.contextmanager
    def _waited_for(self, caller: Caller) -> Iterator[None]:
        self.waiting += Counter([caller.pid or 0])
        try:
            yield
        finally:
            self.waiting -= Counter([caller.pid or 0])


def _pgfs(arguments: Sequence[str]) -> list[str]:
    """The entry point that uses the command server."""
    return subprocesses.command("pgfs.cli.main", *arguments)


def _output_name(key: int) -> str:
    return f"command {key}"


def _kill(birth: Birth) -> None:
    if processes.is_alive(birth):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(birth[1], signal.SIGKILL)


def _outcome_in(output: int) -> Outcome:
    """Of a long output, the start and the end are kept."""
    size = os.fstat(output).st_size
    if size <= _HEAD_BYTES + _TAIL_BYTES:
        written = os.pread(output, size, 0)
    else:
        head, tail = os.pread(output, _HEAD_BYTES, 0), os.pread(output, _TAIL_BYTES, size - _TAIL_BYTES)
        written = head.rpartition(b"\n")[0] + b"\n...\n" + tail.split(b"\n", 1)[-1]
    text, has_ended, status = written.rpartition(b"\0")
    if not (has_ended and status.isdigit() and int(status) <= _LAST_STATUS):
        return Outcome(None, _CUT_OFF)
    is_in_doubt = int(status) == 1 and any(words in text for words in _IN_DOUBT)
    return Outcome(None, _CUT_OFF) if is_in_doubt else Outcome(int(status), text)
