"""Parses WORKSPACE[@REF]/PATH."""

import os
from typing import NamedTuple

from pgfs.api import discovery
from pgfs.model import names, paths


class Address(NamedTuple):
    workspace: str
    ref: str
    path: bytes
    """From the tree's root, whose own path is empty."""

    @classmethod
    def parse(cls, text: str) -> "Address":
        """No name or ref has a slash, and no workspace's name has an @. So nothing needs to be escaped."""
        tree, _, path = text.partition("/")
        workspace, at, ref = tree.partition("@")
        names.validate(workspace, "workspace")
        return cls(workspace, ref if at else "now", paths.in_tree(discovery.tree_path(path)))

    @property
    def os_path(self) -> str:
        return os.fsdecode(self.path or b"/")

    @property
    def branch(self) -> str:
        """The branch that the ref names, if it names one."""
        return names.MAIN if self.ref == "now" else self.ref.removesuffix("@now")
