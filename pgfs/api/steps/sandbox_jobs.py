"""Starts commands in a branch's sandbox, and lists and stops its processes."""

import contextlib
import os
import stat
import subprocess
import threading
from collections.abc import Sequence

from pgfs.agents import logins
from pgfs.api.handle import WorkspaceHandle, writing_daemon
from pgfs.api.mounts import idle_mounts, private_mounts
from pgfs.api.steps.run_namespace import RunContext, Stream
from pgfs.daemon.control import protocol
from pgfs.daemon.control.client import Conversation, DaemonEnded
from pgfs.errors import PgfsError, UsageError
from pgfs.model.branches import Branch
from pgfs.model.credentials import SSH_AGENT
from pgfs.model.operations import Caller
from pgfs.model.sandboxes import Aftermath, CommandSpec, Place, Process
from pgfs.processes import umask


class SandboxedCommand:
    """A command in a sandbox. It has the part of subprocess.Popen's interface that a run needs."""

    def __init__(
        self, context: RunContext, spec: CommandSpec, streams: Sequence[Stream], master: int | None = None
    ) -> None:
        assert context.daemon
        self.returncode: int | None = None
        self._directory, self._masters = str(context.daemon.record.directory), [] if master is None else [master]
        self._unsent: list[int] = []
        with contextlib.ExitStack() as held:
            given: list[int] = []
            for number, stream in enumerate(streams):
                given.append(given[1] if stream == subprocess.STDOUT else _descriptor(stream, number, held))
            given[0] = _as_input(given[0], held)
            self.conversation = Conversation(self._directory, protocol.Launch(spec), given + self._masters)
        try:
            self._ticket = self.conversation.answer(int)
        except BaseException:
            self.conversation.connection.close()
            raise

    def send_signal(self, number: int, to_group: bool = False) -> None:
        if not self.conversation.tell(byte := number + protocol.TO_GROUP * to_group):
            self._unsent.append(byte)

    def listen(self) -> None:
        """Waits for the daemon's next message. If the daemon has ended, connects to the daemon that takes over."""
        try:
            self.conversation.listen()
        except DaemonEnded:
            self.conversation.connection.close()
            self.returncode = -9  # stays if no daemon takes over
            self._reconnect()
            self.returncode = None

    def _reconnect(self) -> None:
        with open(os.devnull, "rb") as null:
            while True:
                with contextlib.suppress(DaemonEnded):
                    given = [null.fileno()] * 3 + self._masters
                    conversation = Conversation(self._directory, protocol.Attend(self._ticket), given)
                    conversation.answer(int)
                    break
        self.conversation = conversation
        while self._unsent:
            conversation.tell(self._unsent.pop(0))

    def wait(self) -> int:
        if self.returncode is None:
            while not self.conversation.has_answer:
                self.listen()
            self.returncode = -9  # stays if the answer is an error
            self.returncode = self.conversation.answer(int)
        return self.returncode

    def kill(self) -> None:
        """Kills the command if it still runs, and closes the connection to the daemon."""
        if self.returncode is None:
            self.send_signal(9)
            with contextlib.suppress(PgfsError):
                self.wait()
        self.conversation.connection.close()


def command_spec(context: RunContext, command: Sequence[str], caller: Caller) -> CommandSpec:
    environment, allowed = context.environment, set[str]()
    if sandbox := context.sandbox:
        environment = environment | logins.own_variables(command, environment)
        allowed = {*sandbox.credentials, *logins.needed_stores(environment)}
    return CommandSpec(
        [os.fsencode(word) for word in command],
        [os.fsencode(f"{name}={value}") for name, value in environment.items()],
        os.fsencode(context.directory), umask(),
        [Place(os.fsencode(top), os.fsencode(part)) for top, part in context.places.items()],
        caller, bool(sandbox and not sandbox.network), False,
        tuple(sorted(allowed)), _ssh_agent(context) if SSH_AGENT in allowed else None,
        is_sandboxed=bool(sandbox), ports=dict(context.ports),
    )  # fmt: skip


def _ssh_agent(context: RunContext) -> bytes:
    if not (path := context.directory / context.environment.get("SSH_AUTH_SOCK", "")).is_socket():
        raise PgfsError("SSH_AUTH_SOCK names no running agent.", 'eval "$(ssh-agent)" && ssh-add')
    return os.fsencode(path)


def processes(workspace: WorkspaceHandle) -> list[Process]:
    """The processes of this branch's sandbox, services and database servers, and the services that have ended."""
    return workspace.ask(protocol.ListProcesses(), list[Process]) or []


def stop(
    workspace: WorkspaceHandle, *pids: int, services: Sequence[int] = (), everything: bool = False
) -> list[Process]:
    """Ends some of processes() with their descendants, and returns them. Their services do not start again."""
    if not (pids or services or everything):
        raise UsageError("There is nothing to stop.", "give a pid from pgfs ps, --service N or --all")
    if any(not 0 < number < 1 << 62 for number in (*pids, *services)):
        raise UsageError("A pid or a service's number is out of range.", "pgfs ps")
    if not (daemon := workspace.daemon()):
        if everything:
            return []
        raise PgfsError(f"{workspace.branch} has nothing running.", "pgfs ps")
    request = protocol.StopProcesses(list(pids), list(services), everything, workspace.caller())
    stopped = daemon.ask(request, list[Process])
    if daemon.record.private:
        idle_mounts.remove()
    return stopped


def resume(workspace: WorkspaceHandle, fork: Branch, savepoint: str, version: int) -> Aftermath:
    """Resumes a savepoint's processes in a new fork. An unmounted fork gets a private mount while they run."""
    try:
        with private_mounts.borrowed(workspace.connection, fork, ()):
            daemon = writing_daemon(fork)
            assert daemon
            return daemon.ask(protocol.Resume(savepoint, version), Aftermath)
    except PgfsError as error:
        return Aftermath(problems=[f"The saved processes did not come back. {error.cause}"])


def _descriptor(stream: Stream, number: int, held: contextlib.ExitStack) -> int:
    if stream is None and not os.path.exists(f"/proc/self/fd/{number}"):
        stream = subprocess.DEVNULL
    if stream == subprocess.DEVNULL:
        held.callback(os.close, null := os.open(os.devnull, os.O_RDWR))
        return null
    return number if stream is None else stream if isinstance(stream, int) else stream.fileno()


def _as_input(descriptor: int, held: contextlib.ExitStack) -> int:
    """Replaces a file by a pipe, since the command could reopen the host's file for writing through /dev/stdin."""
    if stat.S_IFMT(os.fstat(descriptor).st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFBLK):
        return descriptor
    (reading, writing), source = os.pipe(), os.dup(descriptor)
    held.callback(os.close, reading)

    def copy() -> None:
        with contextlib.suppress(OSError), open(writing, "wb") as pipe:
            position = os.lseek(source, 0, os.SEEK_CUR)
            while data := os.pread(source, 1 << 16, position):
                position += pipe.write(data)
        os.close(source)

    threading.Thread(target=copy, daemon=True).start()
    return reading
