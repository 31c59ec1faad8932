"""Starts commands in a branch's sandbox, and lists and stops its processes."""

import contextlib
import os
import stat
import subprocess
import threading
from collections.abc import Sequence

from pgfs import config
from pgfs.agents import logins
from pgfs.api.handle import WorkspaceHandle, writing_daemon
from pgfs.api.mounts import private_mounts
from pgfs.api.steps.run_namespace import Stage, Stream
from pgfs.daemon.control import protocol
from pgfs.daemon.control.client import Conversation, DaemonEnded
from pgfs.errors import PgfsError, UsageError
from pgfs.model.branches import Branch
from pgfs.model.credentials import SSH_AGENT
from pgfs.model.operations import Caller
from pgfs.model.sandboxes import Aftermath, CommandSpec, Place, Process


class Sandboxed:
    """A command in a sandbox, with as much of Popen's interface as a run needs."""

    def __init__(self, stage: Stage, recipe: CommandSpec, streams: Sequence[Stream], master: int | None = None) -> None:
        assert stage.daemon
        self.returncode: int | None = None
        self._directory, self._masters = str(stage.daemon.record.directory), [] if master is None else [master]
        self._unsent: list[int] = []
        with contextlib.ExitStack() as held:
            given: list[int] = []
            for number, stream in enumerate(streams):
                given.append(given[1] if stream == subprocess.STDOUT else _descriptor(stream, number, held))
            given[0] = _as_input(given[0], held)
            self.conversation = Conversation(self._directory, protocol.Launch(recipe), given + self._masters)
        try:
            self.service = self.conversation.answer(Process) if recipe.is_service else None
            self._ticket = 0 if self.service else self.conversation.answer(int)
        except BaseException:
            self.conversation.connection.close()
            raise
        self.returncode = 0 if self.service else None

    def send_signal(self, number: int, to_group: bool = False) -> None:
        if not self.conversation.tell(byte := number + protocol.TO_GROUP * to_group):
            self._unsent.append(byte)

    def listen(self) -> None:
        """Waits until the daemon says more. After a takeover, it goes on with the next."""
        try:
            self.conversation.listen()
        except DaemonEnded:
            self.conversation.connection.close()
            self.returncode = -9  # unless the mount goes on
            self._attend_again()
            self.returncode = None

    def _attend_again(self) -> None:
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
            self.returncode = -9  # if that is an error
            self.returncode = self.conversation.answer(int)
        return self.returncode

    def kill(self) -> None:
        """Also lets go of the daemon."""
        if self.returncode is None:
            self.send_signal(9)
            with contextlib.suppress(PgfsError):
                self.wait()
        self.conversation.connection.close()


def recipe_for(stage: Stage, command: Sequence[str], caller: Caller) -> CommandSpec:
    assert stage.sandbox
    environment = stage.environment | logins.own_variables(command, stage.environment)
    allowed = {*stage.sandbox.credentials, *logins.needed_stores(environment)}
    return CommandSpec(
        [os.fsencode(word) for word in command],
        [os.fsencode(f"{name}={value}") for name, value in environment.items()],
        os.fsencode(stage.directory), config.umask(),
        [Place(os.fsencode(top), os.fsencode(part)) for top, part in stage.places.items()],
        caller, not stage.sandbox.network, stage.sandbox.is_service,
        tuple(sorted(allowed)), _ssh_agent(stage) if SSH_AGENT in allowed else None,
    )  # fmt: skip


def _ssh_agent(stage: Stage) -> bytes:
    if not (path := stage.directory / stage.environment.get("SSH_AUTH_SOCK", "")).is_socket():
        raise PgfsError("SSH_AUTH_SOCK names no running agent.", 'eval "$(ssh-agent)" && ssh-add')
    return os.fsencode(path)


def processes(workspace: WorkspaceHandle) -> list[Process]:
    """Those in this branch's sandbox, oldest first, and the services that have ended."""
    daemon = workspace.daemon()
    return daemon.ask(protocol.ListProcesses(), list[Process]) if daemon else []


def stop(
    workspace: WorkspaceHandle, *pids: int, services: Sequence[int] = (), everything: bool = False
) -> list[Process]:
    """Kills processes of the sandbox, with their descendants, and returns them. Their services do not start again."""
    if not (pids or services or everything):
        raise UsageError("There is nothing to stop.", "give a pid from pgfs ps, --service N or --all")
    if any(not 0 < number < 1 << 62 for number in (*pids, *services)):
        raise UsageError("That is no number of a process or a service.", "pgfs ps")
    if not (daemon := workspace.daemon()):
        if everything:
            return []
        raise PgfsError(f"{workspace.branch} has no sandbox running.", "pgfs ps")
    request = protocol.StopProcesses(list(pids), list(services), everything, workspace.caller())
    stopped = daemon.ask(request, list[Process])
    if daemon.record.private:
        private_mounts.remove_idle()
    return stopped


def resume(workspace: WorkspaceHandle, fork: Branch, savepoint: str, version: int) -> Aftermath:
    """A fork that is not mounted stays so in pgfs's home while its processes run."""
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
    """Through /dev/stdin the command could open the host's file again, for writing. So it gets a pipe."""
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
