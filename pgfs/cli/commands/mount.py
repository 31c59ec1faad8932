import contextlib
from pathlib import Path

import click

from pgfs.cli import mount_output, output, values
from pgfs.cli.options import encrypt_option, json_option, key_file_option, place, place_options
from pgfs.cli.parsers import Command
from pgfs.model import paths
from pgfs.model.mounts import Mounting

_UNDERNEATH = 'Your shell is still in the directory underneath the mount. Enter the mount with: cd "$PWD"'


@click.command(cls=Command)
@click.argument("target", type=values.DIR, metavar="[DIR]", required=False)
@click.option(
    "--all",
    "everything",
    is_flag=True,
    help="Bring back all mounts, as they were before a reboot or pgfs unmount --all.",
)
@click.option(
    "--wait", type=values.Duration(0, 86400), help="With --all, keep retrying an unreachable server for this long."
)
@click.option("--at", type=values.REF, help="Mount the tree as it was at REF, read-only.")
@click.option(
    "--read-only", is_flag=True, help="Refuse writes in this mount. It still shows the changes that others make."
)
@click.option(
    "--foreground",
    is_flag=True,
    help="Stay in the foreground and log to stderr, until unmounted or stopped by a signal.",
)
@click.option("--allow-other", is_flag=True, help="Let other users in, as the files' modes permit.")
@click.option("--allow-suid", is_flag=True, help="Honour setuid and setgid bits (root only).")
@click.option("--allow-dev", is_flag=True, help="Let device nodes be opened (root only).")
@encrypt_option
@key_file_option
@json_option
@place_options
def mount(
    target: str | None, everything: bool, wait: float | None, at: str | None, read_only: bool, foreground: bool,
    allow_other: bool, allow_suid: bool, allow_dev: bool, encrypt: bool, key_file: str | None, as_json: bool,
) -> int:  # fmt: skip
    """Mount a workspace, or a read-only view of its past.

    pgfs remembers which workspace DIR belongs to. For a new DIR without -w, it creates a workspace named
    after the directory. It also creates DIR and the database if they are missing. For a directory that
    already holds files, use `pgfs init`.

    You can mount a branch in several places, and write in all of them. After a reboot, run `pgfs mount
    --all`.

    Examples:
        pgfs mount ~/work
        pgfs mount ~/past -w work --at "10m ago"
        pgfs mount --all
    """
    from pgfs.api import discovery
    from pgfs.api.mounts import early_start

    directory, workspace, dsn = place()
    options = tuple(name for name, on in (("allow_other", allow_other), ("suid", allow_suid), ("dev", allow_dev)) if on)
    if everything:
        if (
            (target, workspace, at, key_file) != (None, None, None, None)
            or foreground
            or options
            or encrypt
            or read_only
        ):
            raise click.UsageError("--all brings mounts back as they were, so it takes no DIR and no mount options.")
        from pgfs.api.mounts import all_mounts

        outcomes = all_mounts.mount_all(dsn=dsn, wait=wait or 0)
        status = mount_output.show(outcomes, as_json, "There is no mount to bring back.")
        with contextlib.suppress(FileNotFoundError):  # the current directory has been deleted
            if any(each.state == "mounted" and each.path == paths.from_disk(Path.cwd()) for each in outcomes):
                output.note(_UNDERNEATH)
        if status:
            output.note("To give up on a directory: pgfs unmount DIR")
        return status
    if target is None or wait is not None:
        raise click.UsageError("Give DIR, or --all." if target is None else "--wait goes with --all.")
    started_inside = discovery.absolute(".") == discovery.absolute(place().path(target, "DIR"))

    def report(done: Mounting) -> None:
        if as_json:
            output.json(done)
        else:
            new = f"the new {'encrypted ' * done.encrypted}workspace " * done.created
            output.say(f"Mounted {new}{mount_output.described(done)}.")
        for warning in done.warnings:
            output.note(f"warning: {warning}")
        if started_inside:
            output.note(_UNDERNEATH)
        output.flush()

    with early_start.daemon_for(None if foreground else place().path(target, "DIR")):
        from pgfs.api.mounts import mounting

        done = mounting.mount(
            target, workspace, at=at, dsn=dsn, options=options, foreground=report if foreground else None,
            start=directory, encrypt=encrypt, key_file=key_file, read_only=read_only,
        )  # fmt: skip
    if not foreground:
        report(done)
    return 0
