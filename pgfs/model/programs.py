"""Running programs that have files open, and what a rollback or an edit does about them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import msgspec

from pgfs.errors import ConflictError, PgfsError
from pgfs.model import database_files, paths
from pgfs.model.operations import Caller

Reason = Literal["database", "lock", "writing", "mount", "service", "server"]
Outcome = Literal["blocks", "stopped", "restarted", "forced"]

_NAMED, _COMMAND_CHARACTERS = 3, 80
_HAS = {"database": "has the database {} open", "lock": "holds a lock on {}", "writing": "has {} open for writing"}


class OpenFile(msgspec.Struct, frozen=True):
    """One opening of a file."""

    inode: int
    path: bytes
    """A deleted file keeps its last."""
    caller: Caller
    """Known only if the file is open for writing."""
    writes: bool
    is_log: bool
    """The file is open only for appending."""
    is_here: bool = True
    """False if it is open in another mount of the branch."""


class Program(msgspec.Struct, frozen=True):
    """A running program that is in the way of a rollback or an edit, or a filesystem that is mounted in the tree."""

    pid: int | None
    process: str | None
    command: str
    path: str
    reason: Reason
    outcome: Outcome = "blocks"
    """What happened to it, or would in a dry run. Only a service is restarted. `forced` means that it keeps running."""

    def name(self) -> str:
        return named(self.pid, self.process, self.command)

    def objection(self) -> str:
        if self.reason == "mount":
            return f"a filesystem is mounted at {self.path.lstrip('/')}"
        return f"{self.name()} {_HAS[self.reason].format(self.path.lstrip('/'))}"

    def account(self, dry_run: bool = False) -> str:
        """A sentence on its outcome."""
        if self.reason == "server":
            stopped = f"{'Would stop' if dry_run else 'Stopped'} the server of database {self.path.rpartition('/')[2]}"
            return f"{stopped}, which starts again with the next connection."
        if self.reason == "service":
            name = self.name() if self.pid and dry_run else self.command  # a restart gives it another pid
            return f"{'Would restart' if dry_run else 'Restarted'} the service {name}."
        if self.outcome == "blocks":
            return f"In the way: {self.objection()}."
        if self.reason == "mount":
            return f"The filesystem at {self.path.lstrip('/')} {'would be' if dry_run else 'was'} detached."
        if self.outcome == "forced":
            cut_off = ", and can no longer write to it" if self.reason == "database" and not dry_run else ""
            return f"{self.objection()}{cut_off}. Restart it{' afterwards' * dry_run}."
        if dry_run:
            return f"{self.objection()}, and would be {self.outcome}."
        if self.outcome == "restarted":
            return f"Restarted the service {self.name()}."
        return f"Stopped {self.name()}. Start it again when you need it."


def written_on_exit(programs: Sequence[Program], files: Sequence[OpenFile]) -> tuple[str, ...]:
    """The paths that these programs may write as they stop: their databases, and other files that they have open.

    For a service it is the whole tree. A service is restarted, so a refusal because of its writes would recur on every
    try.
    """
    if any(program.outcome == "restarted" and program.reason != "server" for program in programs):
        return ("/",)
    servers = [program.path for program in programs if program.reason == "server"]
    ending = [program for program in programs if program.outcome == "stopped"]
    held = {file.path for file in files if file.writes and file.caller.pid in {each.pid for each in ending}}
    databases = {database_files.main_of(raw := paths.in_tree(program.path)) or raw for program in ending}
    return (*servers, *map(paths.spelled, held.union(*map(database_files.files_of, databases))))


def of_mount_points(places: Iterable[bytes], is_forced: bool) -> list[Program]:
    """The kernel detaches what is mounted at a name that changes, and a tmpfs then loses its files."""
    outcome: Outcome = "forced" if is_forced else "blocks"
    return [Program(None, None, "", paths.spelled(place), "mount", outcome) for place in places]


def named(pid: int | None, process: str | None, command: str) -> str:
    short = command[:_COMMAND_CHARACTERS] + "…" * (len(command) > _COMMAND_CHARACTERS)
    return f"{short or process or 'a program'} (pid {pid or 'unknown'})"


@contextmanager
def mentioning(programs: Sequence[Program]) -> Iterator[None]:
    """Adds the programs that were already stopped to any error, which would otherwise say that nothing changed."""
    try:
        yield
    except PgfsError as error:
        if stopped := [program.name() for program in programs if program.outcome == "stopped"]:
            error.cause += f" It had already stopped {', '.join(stopped)}."
            error.args = (error.cause,)
        raise


def refusal(noun: str, programs: Sequence[Program], was_overruled: bool = False) -> ConflictError | None:
    """The error for a change that some of these programs block."""
    if not (blocking := [program for program in programs if program.outcome == "blocks"]):
        return None
    first = "; ".join(program.objection() for program in blocking[:_NAMED])
    more = f"; and {len(blocking) - _NAMED} more" if len(blocking) > _NAMED else ""
    it = "it" if len(blocking) == 1 else "them"
    if all(program.reason == "mount" for program in blocking):
        return ConflictError(
            f"The {noun} would remove or move a mount point, so nothing was changed: {first}{more}.",
            f"unmount {it} and try again; --force detaches {it}",
        )
    return ConflictError(
        f"The {noun} would change what a running program uses, so nothing was changed: {first}{more}.",
        f"this caller may not stop or overrule {it}, or something has started {it} again; stop {it} yourself"
        if was_overruled
        else f"stop {it} and try again, or add --stop-programs; --force goes ahead regardless",
    )


HolderOutcome = Literal["overwrites", "appends", "deleted"]


class Holder(msgspec.Struct, frozen=True):
    """A process that has a file open."""

    pid: int | None
    process: str | None
    path: str
    command: str = ""
    outcome: HolderOutcome = "overwrites"
    """What its writes do after the change: overwrite the new content, append to it, or go to a deleted file."""

    def warning(self) -> str | None:
        who, path = named(self.pid, self.process, self.command), self.path.lstrip("/")
        if self.outcome == "deleted":
            return f"{who} still writes to {path}, which is now deleted. Restart it, or what it writes is lost."
        return None if self.outcome == "appends" else f"{who} has {path} open, and may write over it. Restart it."
