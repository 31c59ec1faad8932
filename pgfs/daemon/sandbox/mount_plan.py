"""Decides which of this machine's files a sandbox sees, and which are hidden from it."""

import contextlib
import os
import pwd
from pathlib import Path

from pgfs import config
from pgfs.agents import launcher
from pgfs.daemon import mount_table, registry
from pgfs.daemon.registry import Record
from pgfs.daemon.sandbox.credentials import HiddenPaths, find_hidden_paths
from pgfs.daemon.server_access import Server
from pgfs.model.credentials import AGENT_SOCKET
from pgfs.model.sandboxes import CommandSpec
from pgfs.store.content import keys

_KERNELS = tuple(map(Path, ("/proc", "/sys", "/dev")))
_IN_HOME = (".pgpass", ".pg_service.conf", ".postgresql")
_FILE_VARIABLES = ("PGPASSFILE", "PGSERVICEFILE", "PGSSLKEY", keys.KEY_FILE)
SECRET_VARIABLES = ("PGFS_DSN", "PGPASSWORD", "PGSSLPASSWORD", keys.KEY, *_FILE_VARIABLES)


def stage() -> Path:
    """The directory in which a keeper builds the root, in its own mount namespace."""
    return config.private_directory("sandbox")


def inside_directory(record: Record) -> Path:
    """The directory that a sandbox sees in place of PGFS_HOME."""
    return record.directory / "inside"


def socket_directory(record: Record, home: Path) -> Path:
    return home / "mounts" / record.key


def hidden_paths(recipe: CommandSpec) -> HiddenPaths:
    """Call in a thread."""
    environment = _variables(recipe)
    return find_hidden_paths(
        recipe.credentials, _homes(environment), [environment, os.environ], os.fsdecode(recipe.directory)
    )


def plan(record: Record, server: Server, recipe: CommandSpec, hidden: HiddenPaths) -> dict[str, object]:
    """What the keeper needs to build the sandbox. Call in a thread, since it looks at the host's mounts."""
    home = config.home()
    mounts = {each.path for each in mount_table.table() if each.kind == "fuse.pgfs"}
    own = _secrets(server, _variables(recipe))
    closed = tuple(f"{path}/" for path in (home, *mounts, *own))
    agent = recipe.ssh_agent and os.fsdecode(recipe.ssh_agent)
    return {
        "stage": str(stage()),
        "source": str(record.path),
        "home": str(home),
        "inside": str(inside_directory(record)),
        "is_flattened": _needs_flattening(),
        "emptied": [str(path) for path in mounts if not path.is_relative_to(home)],
        "secrets": sorted(own | {path for path in hidden.hidden if not f"{path}/".startswith(closed)}),
        "copies": {path: text for path, text in hidden.copies.items() if not f"{path}/".startswith(closed)},
        "sockets": {AGENT_SOCKET: agent} if agent and Path(agent).is_socket() else {},
    }


def prepare_inner_home(record: Record, fails_closed: bool) -> None:
    """Writes the files that an agent's hooks look for in PGFS_HOME."""
    inside = inside_directory(record)
    (directory := socket_directory(record, inside)).mkdir(parents=True, exist_ok=True)
    (inside / launcher.path().name).write_bytes(launcher.content())
    registry.note_failing_closed(record, fails_closed, directory)


def _variables(recipe: CommandSpec) -> dict[str, str]:
    return dict(os.fsdecode(each).partition("=")[::2] for each in recipe.environment)


def _homes(environment: dict[str, str]) -> set[str]:
    homes = {environment.get("HOME", ""), os.environ.get("HOME", "")}
    with contextlib.suppress(KeyError):
        homes.add(pwd.getpwuid(os.geteuid()).pw_dir)
    return set(filter(os.path.isabs, homes))


def _secrets(server: Server, environment: dict[str, str]) -> set[str]:
    named = [source.get(name) for source in (environment, os.environ) for name in _FILE_VARIABLES]
    named += [server.settings.get("passfile"), server.settings.get("sslkey")]
    named += [os.fsdecode(server.key.file)] if server.key and server.key.file else []
    remembered = (keys.remembered(record.branch.workspace_uuid) for record in registry.records())
    named += map(os.fsdecode, filter(None, remembered))
    named += [f"{home}/{name}" for home in _homes(environment) for name in _IN_HOME]
    named += [os.path.expanduser("~/.local/share/pgfs")] * (config.home() != Path.home() / ".local/share/pgfs")
    return {os.path.realpath(path) for path in filter(None, named) if os.path.isabs(path) and os.path.exists(path)}


def _needs_flattening() -> bool:
    """Whether the host must be shown as one FUSE filesystem.

    An overlay covers only one filesystem, and a plain user may not overlay one that has mounts on it.
    """
    return os.geteuid() != 0 or any(not _is_left_out(each) and _has_files(each) for each in mount_table.table())


def _is_left_out(mounted: mount_table.Mounted) -> bool:
    is_kernels = any(mounted.path.is_relative_to(top) for top in _KERNELS)
    return is_kernels or mounted.path == Path("/") or mounted.kind == "fuse.pgfs"


def _has_files(mounted: mount_table.Mounted) -> bool:
    """Only a tmpfs is checked, since listing any other filesystem might hang."""
    try:
        return mounted.kind != "tmpfs" or any(mounted.path.iterdir())
    except OSError:
        return True
