"""Where a command acts (-C, -w and --dsn), and the notes that it prints after changing the tree there."""

import os
from typing import NamedTuple

from pgfs.cli import output
from pgfs.errors import UsageError
from pgfs.model.dsn import Dsn
from pgfs.model.programs import Holder, Program


class CommandContext(NamedTuple):
    directory: str = "."
    workspace: str | None = None
    dsn: str | None = None

    def checked(self) -> "CommandContext":
        if self.directory != ".":
            from pgfs.api import discovery
            from pgfs.daemon import mount_table

            # A dead mount cannot be looked at, and a deleted directory in a live one is still a place in its tree.
            path = discovery.absolute(self.directory)
            if not mount_table.containing(path) and not os.path.isdir(path):
                raise UsageError(f"{self.directory} is not a directory.", "give -C a directory in a mount")
        return self

    def path(self, given: str, what: str) -> str:
        """Resolves a local path against -C. An empty path, as from an unset variable, is refused."""
        if not given:
            raise UsageError(f"{what} is empty.", "give a path; the current directory is .")
        return os.path.join(self.directory, given)

    def command(self, *words: object) -> str:
        """A pgfs command line to suggest to the user, with the same -C, -w and --dsn as this one."""
        where = ("-w", self.workspace) if self.workspace else ("-C", self.directory) if self.directory != "." else ()
        return output.command(*(("--dsn", str(Dsn.parse(self.dsn))) if self.dsn else ()), *where, *words)


def note_programs(programs: list[Program], dry_run: bool) -> None:
    for program in programs:
        output.note(program.account(dry_run))


def note_aftermath(holders: list[Holder]) -> None:
    for warning in filter(None, map(Holder.warning, holders)):
        output.note(warning)
    try:
        os.getcwd()
    except OSError:
        output.note('The directory that you are in was deleted. If it is back, enter it with: cd "$PWD"')
