"""The daemon's end of committer_process."""

import contextlib
import logging
import os
import select
from collections.abc import Callable

import msgspec
import trio

from pgfs.daemon import subprocesses
from pgfs.daemon.commit.committer_process import FINISH, SOON, CommitterSettings
from pgfs.daemon.server_access import Server
from pgfs.daemon.takeover.holder import HolderClient
from pgfs.daemon.takeover.recovery import SPOOL, MountFacts
from pgfs.model.progress import Progress
from pgfs.store.log.writers import Writer
from pgfs.store.private_server.server import PrivateServer
from pgfs.vfs.filesystem import Filesystem
from pgfs.vfs.spool_sync import SpoolSync

log = logging.getLogger(__name__)

_RESTART_SECONDS, _BRIEF_COMMIT_SECONDS = 0.5, 0.005
_LAST_ATTEMPTS = 2  # a shutdown's signal kills a committer that is still starting
_REPLY_BYTES = 1 << 16
_decode = msgspec.json.Decoder(Progress).decode


class Committer:
    """Sends the committer process the versions to commit, reads its progress, and restarts it whenever it dies."""

    def __init__(self, server: Server, writer: Writer, note: Callable[[Progress], None]) -> None:
        self._settings = CommitterSettings(server, os.fsencode(writer.spool), writer.label)
        self._lock = writer.lock
        self._requests: int | None = None
        self._replies: int | None = None
        self._partial = b""
        self._note = note
        self._wanted = self._sent = 0
        self._finishing = False

    def request(self, version: int) -> None:
        self._wanted = version
        if self._send(b"%d\n" % version):
            self._sent = version

    def promise(self, version: int) -> None:
        """Has the version committed soon even if no request follows, which would mean that the daemon is frozen."""
        self._send(b"%s%d\n" % (SOON, version))

    def finish(self) -> None:
        """Makes run() return, once the process has committed what it can."""
        self._finishing = True
        self._ask_to_finish()

    async def run(self) -> None:
        last_attempts = _LAST_ATTEMPTS
        while last_attempts:
            last_attempts -= self._finishing
            try:
                status = await self._run_once()
            except OSError as error:  # no descriptor, process or memory is left, or an upgrade is replacing Python
                problem = f"The committer cannot be started: {error.strerror}."
            else:
                if self._finishing and status == 0:
                    return
                problem = f"The committer ended with status {status}."
            log.error("%s", problem)
            self._note(Progress(0, problem, hint="it is tried again, and what is queued is safe in the spool"))
            await trio.sleep(_RESTART_SECONDS)

    async def _run_once(self) -> int:
        try:
            process = await self._start()
            if self._finishing:
                self._ask_to_finish()
            while self._receive():
                assert self._replies is not None
                await trio.lowlevel.wait_readable(self._replies)
        finally:
            self._hang_up()
            if self._replies is not None:
                os.close(self._replies)
            self._replies, self._partial = None, b""
        return await process.wait()

    def await_reply(self, seconds: float, unless_readable: int) -> None:
        """Waits for progress by blocking the whole daemon, which is quicker than trio's scheduler.

        The wait ends early when `unless_readable`, the kernel's connection, has a request.
        """
        if self._replies is not None:
            poll = select.poll()
            poll.register(self._replies, select.POLLIN)
            poll.register(unless_readable, select.POLLIN)
            poll.poll(seconds * 1000)
            self._receive()

    def _receive(self) -> bool:
        """Reads the progress that has been reported, without waiting. False if the process has ended."""
        try:
            received = b"" if self._replies is None else os.read(self._replies, _REPLY_BYTES)
        except BlockingIOError:
            return True
        *lines, self._partial = (self._partial + received).split(b"\n")
        for line in lines:
            self._note(_decode(line))
        if self._finishing:
            self._ask_to_finish()
        elif self._sent != self._wanted:
            self.request(self._wanted)
        return bool(received)

    async def _start(self) -> trio.Process:
        with contextlib.ExitStack() as its_ends:
            reading, self._requests = os.pipe()
            its_ends.callback(os.close, reading)
            self._replies, reporting = os.pipe()
            its_ends.callback(os.close, reporting)
            os.write(self._requests, msgspec.json.encode(self._settings) + b"\n")
            os.set_blocking(self._requests, False)
            os.set_blocking(self._replies, False)
            self._sent = -1
            self.request(self._wanted)
            return await trio.lowlevel.open_process(
                subprocesses.command("pgfs.daemon.commit.committer_process"),
                stdin=reading, stdout=reporting, pass_fds=(self._lock,),
                cwd="/", env=subprocesses.environment(), start_new_session=True,
            )  # fmt: skip

    def _ask_to_finish(self) -> None:
        if self._send(FINISH):
            self._hang_up()

    def _send(self, line: bytes) -> bool:
        """A full or broken pipe loses nothing: the latest request is repeated with the next progress."""
        try:
            return self._requests is not None and os.write(self._requests, line) > 0
        except (BlockingIOError, BrokenPipeError):
            return False

    def _hang_up(self) -> None:
        if self._requests is not None:
            os.close(self._requests)
            self._requests = None


class CommitPipeline:
    """Connects a mount's queue to its writer's spool and committer. After a rescue, the mount gets a new writer."""

    def __init__(
        self,
        server: Server,
        writer: Writer,
        filesystem: Filesystem,
        holder: HolderClient,
        facts: MountFacts,
        nursery: trio.Nursery,
        connection: Callable[[], int],
    ) -> None:
        self._server, self._state, self._holder, self._facts = server, filesystem.state, holder, facts
        self._nursery = nursery
        self._take_on(writer)
        self._state.queue.make_writable(writer.spool, self._request)
        filesystem.await_commit = lambda: self._committer.await_reply(_BRIEF_COMMIT_SECONDS, connection())
        if server.private and PrivateServer().shares_disk_with(writer.spool):
            state = filesystem.state
            filesystem.spool_sync = SpoolSync(state.queue, state.gate, lambda version: self._committer.promise(version))

    def start(self) -> None:
        async def commit(writer: Writer, committer: Committer, ended: trio.Event) -> None:
            await committer.run()
            self._holder.drop(f"{SPOOL}{writer.id}")
            writer.let_go()
            ended.set()

        self._holder.keep(f"{SPOOL}{self.writer.id}", self.writer.owner)
        self._facts.note(writer=self.writer.id, last_rescue=self._state.queue.last_rescue)
        self._nursery.start_soon(commit, self.writer, self._committer, self._ended)

    async def finish(self) -> None:
        """Commits what it can, and leaves the branch."""
        self._committer.finish()
        await self._ended.wait()

    def replace(self, writer: Writer) -> None:
        """Call when finish() has returned."""
        self._take_on(writer)
        self.start()

    def _take_on(self, writer: Writer) -> None:
        self.writer, self._ended = writer, trio.Event()
        self._committer = Committer(self._server, writer, self._state.note_progress)

    def _request(self, version: int) -> None:
        """A takeover may withdraw the operations of an unanswered request, so their commit waits for the answer."""
        recovery = self._state.recovery
        if recovery.is_in_doubt:
            recovery.postponed.append(lambda: self._committer.request(version))
            trio.lowlevel.current_trio_token().run_sync_soon(recovery.end)
        else:
            self._committer.request(version)
