"""Starts a mount's daemon while the command that mounts is still importing pgfs. Keep this module light."""

from contextlib import AbstractContextManager, nullcontext

from pgfs.api import discovery
from pgfs.daemon import early_daemon
from pgfs.model.paths import PathLike


def daemon_for(directory: PathLike | None) -> AbstractContextManager[None]:
    """Use it around the code that mounts the directory. Without a directory, it does nothing."""
    return nullcontext() if directory is None else early_daemon.started(discovery.absolute(directory))
