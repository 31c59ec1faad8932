import click

from pgfs.cli import output
from pgfs.cli.options import json_option
from pgfs.cli.parsers import Group
from pgfs.model.mounts import Service


@click.group(cls=Group)
def service() -> None:
    """Bring mounts back after a reboot, through systemd.

    A user unit runs `pgfs mount --all` when it starts, and commits and unmounts everything when it stops.

    Examples:
        pgfs service install
    """


@service.command()
@json_option
def install(as_json: bool) -> None:
    """Write the unit, enable it and start it.

    Examples:
        pgfs service install
    """
    from pgfs import systemd

    _show(systemd.install(), as_json)


@service.command()
@json_option
def uninstall(as_json: bool) -> None:
    """Remove the unit. What is mounted stays mounted.

    Examples:
        pgfs service uninstall
    """
    from pgfs import systemd

    _show(systemd.uninstall(), as_json)


@service.command()
@json_option
def status(as_json: bool) -> None:
    """Say whether it is installed, and what it brings back.

    Examples:
        pgfs service status
    """
    from pgfs import systemd

    _show(systemd.status(), as_json)


def _show(state: Service, as_json: bool) -> None:
    if as_json:
        output.json(state)
    elif not state.installed:
        output.say(f"{state.name} is not installed. After a reboot, run pgfs mount --all.")
    else:
        words = ["enabled" if state.enabled else "disabled", *filter(None, [state.state])]
        output.say(f"{state.name} is {' and '.join(words)}, in {state.file}.")
        output.say(f"It brings back {output.count(len(state.mounts), 'mount')}{':' if state.mounts else '.'}")
        for path in state.mounts:
            output.say(f"  {path}")
    if state.installed:
        _advise(state)


def _advise(state: Service) -> None:
    if not state.current:
        output.note("It starts another installation of pgfs. To start this one: pgfs service install")
    if state.state is None:
        output.note("No systemd answers for this user. Without one, run pgfs mount --all after a reboot.")
    if not state.lingering:
        output.note("It mounts at your first login, and unmounts at your last logout.")
        output.note("To keep the mounts from boot to shutdown: loginctl enable-linger")
    for server in state.other_servers:
        output.note(f"The unit holds no password. If {server} needs one, put it in ~/.pgpass.")
