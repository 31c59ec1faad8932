"""Installs the systemd user unit that runs `pgfs mount --all`."""

import os
import subprocess
import sys
from pathlib import Path

from pgfs import chdir, config
from pgfs.api.mounts import all_mounts
from pgfs.daemon import mount_table, registry, subprocesses
from pgfs.errors import PgfsError
from pgfs.model import paths
from pgfs.model.mounts import Service
from pgfs.store import local_files

_SYSTEMCTL_SECONDS = 30
_LINGERERS = Path("/var/lib/systemd/linger")
# The variables that locate programs and servers. None of them can hold a password.
_CARRIED_OVER = (
    "PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "PGFS_PG_BIN", "PGHOST", "PGPORT", "PGUSER", "PGDATABASE",
    "PGPASSFILE", "PGSERVICEFILE", "PGSSLMODE", "PGSSLROOTCERT", "PGSSLCERT", "PGSSLKEY",
)  # fmt: skip
_UNIT = """\
# Written by `pgfs service install`. To change it, use `systemctl --user edit {name}`.
[Unit]
Description=pgfs mounts

[Service]
Type=oneshot
RemainAfterExit=yes
{environment}
# With the -, one mount that fails does not make systemd end the others.
ExecStart=-{pgfs} mount --all --wait 120
ExecStop=-{pgfs} unmount --all --force
ExecStop=-{pgfs} server stop --force
TimeoutStopSec=120

[Install]
WantedBy=default.target
"""


def install() -> Service:
    """Writes and enables the unit, and starts it if systemd is running. It can be repeated."""
    file, text = _file(), _unit()
    _link().parent.mkdir(parents=True, exist_ok=True)
    local_files.replace(file, text.encode())
    file.chmod(0o644)  # systemd warns of a unit that only its owner can read
    # `systemctl enable` makes the same link, but needs a running systemd.
    _link().unlink(missing_ok=True)
    _link().symlink_to(file)
    if _systemctl("daemon-reload") is not None and _systemctl("start", "--no-block", file.name) is None:
        raise PgfsError(
            f"{file} is installed, but systemd refused to start it.", f"systemctl --user status {file.name}"
        )
    return status()


def uninstall() -> Service:
    """Removes the unit without stopping it, so the mounts stay."""
    if _file().exists() or _link().is_symlink():
        _link().unlink(missing_ok=True)
        _file().unlink(missing_ok=True)
        _systemctl("daemon-reload")
    return status()


def status() -> Service:
    """The state of the unit for this PGFS_HOME. Each PGFS_HOME has its own unit."""
    file, wanted = _file(), all_mounts.wanted()
    text = file.read_text("utf-8", "replace") if file.exists() else ""
    return Service(
        name=file.name,
        file=paths.storable(str(file)),
        installed=file.exists(),
        enabled=_link().exists(),
        current=f"\nExecStart=-{_program()} " in text,
        state=_systemctl("show", "--property=ActiveState", "--value", file.name),
        lingering=os.path.exists(_LINGERERS / config.user_name(os.geteuid())),
        mounts=[record.spelled_path for record in wanted],
        other_servers=sorted({record.server for record in wanted if record.server}),
    )


def _unit() -> str:
    for needed in (Path(sys.prefix), Path(__file__)):
        if around := mount_table.containing(needed.resolve()):
            cause = f"pgfs is installed in the mount at {around.path}, which is not there after a reboot."
            raise PgfsError(cause, "install pgfs outside it")
    if not sys.executable.isprintable() or set(sys.executable) & set("\"'\\"):
        raise PgfsError(f"systemd cannot start a program at {sys.executable}.", "install pgfs at a plainer path")
    variables = {"PGFS_HOME": str(config.home())}
    present = chdir.absolute_paths(dict(os.environ))
    variables |= {name: present[name] for name in _CARRIED_OVER if present.get(name)}
    for name, value in variables.items():
        if not value.isprintable():
            raise PgfsError(f"{name} is not printable UTF-8, which systemd requires.", f"change {name}")
    environment = "\n".join(f"Environment={_quoted(f'{name}={value}')}" for name, value in variables.items())
    return _UNIT.format(name=_file().name, environment=environment, pgfs=_program())


def _program() -> str:
    """The colon keeps systemd from expanding a $ in the path."""
    python, *arguments = subprocesses.command("pgfs")
    return " ".join([":" + _quoted(python), *arguments])


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def _file() -> Path:
    is_usual = config.home() == (Path.home() / ".local/share/pgfs").resolve()
    name = "pgfs.service" if is_usual else f"pgfs-{registry.key_of(config.home())[:8]}.service"
    chosen = Path(os.environ.get("XDG_CONFIG_HOME", ""))
    return (chosen if chosen.is_absolute() else Path.home() / ".config") / "systemd/user" / name


def _link() -> Path:
    return _file().parent / "default.target.wants" / _file().name


def _systemctl(*arguments: str) -> str | None:
    """The command's output, or None if it fails, as it does where systemd is not running."""
    try:
        done = subprocess.run(
            ["systemctl", "--user", *arguments],
            stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=_SYSTEMCTL_SECONDS,
        )  # fmt: skip
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if done.returncode else done.stdout.strip()
