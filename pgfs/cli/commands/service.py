import click

from pgfs.cli import output
from pgfs.cli.options import json_option
from pgfs.cli.parsers import Group
from pgfs.model.mounts import Service


@click.group(cls=Group)
def service() -> None:
    """Bring mounts back after a reboot, through systemd.

    The service is a systemd user unit. When it starts, it runs `pgfs mount --all`. When it stops, it commits
    all queued writes and unmounts everything.

    Examples:
        pgfs service install
    """


@service.command()
@json_option
def install(as_json: bool) -> None:
    """Write the systemd unit, enable it and start it.

    Examples:
        pgfs service install
    """
    from pgfs import systemd

    _show(systemd.install(), as_json)


@service.command()
@json_option
def uninstall(as_json: bool) -> None:
    """Remove the systemd unit, and leave current mounts as they are.

    Examples:
        pgfs service uninstall
    """
    from pgfs import systemd

    _show(systemd.uninstall(), as_json)


@service.command()
@json_option
def status(as_json: bool) -> None:
    """Show whether the service is installed, and which mounts it brings back.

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
        output.note("The service runs another installation of pgfs. To use this one: pgfs service install")
    if state.state is None:
        output.note("systemd is not running for this user. Without it, run pgfs mount --all after a reboot.")
    if not state.lingering:
        output.note("The service mounts at your first login, and unmounts at your last logout.")
        output.note("To keep the mounts from boot to shutdown: loginctl enable-linger")
    for server in state.other_servers:
        output.note(f"The unit holds no password. If {server} needs one, put it in ~/.pgpass.")
