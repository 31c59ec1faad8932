"""A settings file in which hooks can be installed, and the receipt of an installation there."""

import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec

from pgfs.agents import plugin_file, settings_file, user_files
from pgfs.agents.settings_file import OriginalLayout
from pgfs.agents.vendors import Vendor
from pgfs.errors import PgfsError
from pgfs.util.decoding import UNREADABLE


class Receipt(msgspec.Struct):
    """What pgfs needs to uninstall cleanly. It is kept in PGFS_HOME, where a rollback cannot change it."""

    worktrees: bool = False
    traces: OriginalLayout = msgspec.field(default_factory=OriginalLayout)
    made: list[bytes] = []
    """The files and directories that the installation created."""
    skill: str | None = None
    """The hash of the skill as it was written."""


class FileFormat(Protocol):
    """A module that keeps hooks in one kind of file."""

    def load(self, path: Path, events: Iterable[str] | None = None) -> str | None: ...

    def ours(self, text: str | None) -> dict[str, list[object]]: ...

    def with_hooks(
        self, text: str, entries: dict[str, object], traces: OriginalLayout, required: dict[str, object] | None = None
    ) -> str: ...

    def without_hooks(self, text: str, traces: OriginalLayout, kept: dict[str, object] | None = None) -> str: ...


class HookSite(NamedTuple):
    vendor: Vendor
    root: Path | None
    """The project; None for the user's own settings."""
    receipt_file: Path

    @property
    def file(self) -> Path:
        return self.vendor.file(self.root)

    @property
    def format(self) -> FileFormat:
        return plugin_file if self.vendor.layout == "plugin" else settings_file

    @property
    def skill(self) -> Path:
        return self.vendor.skill(self.root)

    def command(self, action: str) -> str:
        """The `pgfs hooks` command that does this action for this site."""
        where, scope = (
            (["-C", str(self.root)], ["--project"]) if self.root else ([], ["--user"] * (action != "install"))
        )
        return shlex.join(["pgfs", *where, "hooks", action, self.vendor.name, *scope])

    def entries(self) -> dict[str, list[object]]:
        """pgfs's hooks in the file, or none if the file cannot be read."""
        try:
            return self.format.ours(self.format.load(self.file))
        except PgfsError:
            return {}

    def receipt(self) -> Receipt | None:
        try:
            return msgspec.json.decode(self.receipt_file.read_bytes(), type=Receipt)
        except (OSError, *UNREADABLE):
            return None

    def remember(self, receipt: Receipt) -> None:
        user_files.replace(self.receipt_file, msgspec.json.encode(receipt))
