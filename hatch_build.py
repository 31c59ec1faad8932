"""Gives the package its dependencies. With PGFS_NO_FUSE=1, it leaves out those that only a mount needs."""

import os

from hatchling.metadata.plugin.interface import MetadataHookInterface


class Dependencies(MetadataHookInterface):
    def update(self, metadata: dict[str, object]) -> None:
        mounting = [] if os.environ.get("PGFS_NO_FUSE") == "1" else self.config["mounting"]
        metadata["dependencies"] = [*self.config["always"], *mounting]
