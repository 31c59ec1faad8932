from functools import partial
from shlex import quote

import click

from pgfs.cli import output, transfers, values
from pgfs.cli.options import encrypt_option, json_option, key_file_option, place, place_options
from pgfs.cli.parsers import Command
from pgfs.model.objects import USUAL_THRESHOLD, Bucket
from pgfs.model.transfers import amount


@click.command(cls=Command)
@click.argument("target", type=values.DIR, metavar="[DIR]", default=".")
@click.option(
    "--force",
    is_flag=True,
    help="Go ahead even if programs are writing in DIR, or DIR was the mount point of another workspace.",
)
@click.option(
    "--no-mount", is_flag=True, help="Only copy DIR into a new workspace, and leave DIR as it is. This needs no FUSE."
)
@click.option("--allow-other", is_flag=True, help="Let other users into the mount, as the files' modes permit.")
@click.option("--dry-run", is_flag=True, help="Check that DIR can be imported, and change nothing.")
@encrypt_option
@key_file_option
@click.option("--objects", metavar="s3://BUCKET/PREFIX", help="Keep the content of large files in that bucket.")
@click.option(
    "--endpoint", metavar="URL", help="The S3 server, for --objects. Default: the one in the AWS configuration, or AWS."
)
@click.option(
    "--region", metavar="REGION", help="The bucket's region, for --objects. Default: the one in the AWS configuration."
)
@click.option(
    "--threshold", metavar="SIZE", help="With --objects, files of at least this size go to the bucket. Default: 1M."
)
@json_option
@place_options
def init(
    target: str,
    force: bool,
    no_mount: bool,
    allow_other: bool,
    dry_run: bool,
    encrypt: bool,
    key_file: str | None,
    objects: str | None,
    endpoint: str | None,
    region: str | None,
    threshold: str | None,
    as_json: bool,
) -> None:
    """Put an existing directory on pgfs, at the same path.

    pgfs imports all of DIR, by default the current directory, into a new workspace and verifies the copy. It
    then renames the original directory, which you can delete later, and mounts the workspace in its place. If
    the command is interrupted, run it again.

    Examples:
        pgfs init ~/project
        pgfs init --dry-run
        pgfs init --no-mount -w shop ~/project
    """
    from pgfs.api.transfer import adoption, creation

    if objects is None and (endpoint, region, threshold) != (None, None, None):
        raise click.UsageError("--endpoint, --region and --threshold need --objects.")
    if no_mount and (allow_other or dry_run or force):
        raise click.UsageError("--no-mount cannot be combined with --allow-other, --dry-run or --force.")
    bucket = (
        None
        if objects is None
        else Bucket(objects, endpoint, region, USUAL_THRESHOLD if threshold is None else threshold)
    )
    path, (_, workspace, dsn) = place().path(target, "DIR"), place()
    key_file = None if key_file is None else place().path(key_file, "--key-file")
    with transfers.bulk_work() as show:
        start = partial(adoption.init, allow_other=allow_other, force=force, dry_run=dry_run)
        done = (creation.init_unmounted if no_mount else start)(
            path, workspace, dsn=dsn, progress=show, encrypt=encrypt, key_file=key_file, objects=bucket
        )
    if as_json:
        output.json(done)
        return
    size = amount(done.entries, done.bytes)
    if done.already_done:
        output.say(f"{done.path} is {done.workspace}/{done.branch} already.")
        if bucket:
            output.note("Its object storage was left as it is. To change that: pgfs objects set")
    elif no_mount:
        output.say(f"Copied {done.path} into workspace {done.workspace}: {size}, as savepoint {done.savepoint}.")
        output.say(f"The directory is not versioned. To use the workspace: pgfs -w {quote(done.workspace)} ...")
    elif dry_run:
        output.say(f"Would adopt {done.path} as workspace {done.workspace}: {size}.")
        output.say(f"The original would be kept at {done.original}.")
    else:
        output.say(
            f"Adopted {done.path} as workspace {done.workspace}: {size}, verified, as savepoint {done.savepoint}."
        )
        output.say(
            f"The original is at {done.original}{', not encrypted' * encrypt}. Delete it when you no longer want it."
        )
    transfers.note_omissions(done.omissions)
    places = "the original or those files" if done.warnings else "the original"
    transfers.note_left_behind(done, f"{places}, where nothing is logged")
