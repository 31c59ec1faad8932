import click

from pgfs.cli import output
from pgfs.cli.confirmation import ask
from pgfs.cli.options import json_option, open_workspace, place_options, yes_option
from pgfs.cli.parsers import Group
from pgfs.model.objects import Objects
from pgfs.util import sizes


@click.group(cls=Group)
@place_options
def objects() -> None:
    """Keep the content of large files in S3-compatible storage.

    Names and history stay in PostgreSQL. Each machine needs the extra pgfs[s3] and the usual AWS credentials,
    which pgfs never stores.

    Examples:
        pgfs objects set s3://bucket/prefix
    """


@objects.command()
@json_option
@place_options
def show(as_json: bool) -> None:
    """Show the workspace's bucket, and how much is stored there.

    Examples:
        pgfs objects show
    """
    from pgfs.api.admin import objects

    _print(objects.objects(open_workspace()), as_json)


@objects.command("set")
@click.argument("url", required=False, metavar="[s3://BUCKET/PREFIX]")
@click.option("--endpoint", metavar="URL", help="The S3 server. Default: the one in the AWS configuration, or AWS.")
@click.option("--region", metavar="REGION", help="The bucket's region. Default: the one in the AWS configuration.")
@click.option("--threshold", metavar="SIZE", help="Files of at least this size go to the bucket. Default: 1M.")
@json_option
@place_options
def set_(url: str | None, endpoint: str | None, region: str | None, threshold: str | None, as_json: bool) -> None:
    """Test a bucket, and store new content of large files there.

    Content that is already in PostgreSQL is moved by `pgfs objects move` or the next gc. SQL cannot read
    content that is in the bucket. Settings that you leave out keep their values.

    Examples:
        pgfs objects set s3://bucket/prefix --threshold 4M
    """
    from pgfs.api.admin import objects

    found = objects.set_objects(open_workspace(), url, endpoint=endpoint, region=region, threshold=threshold)
    _print(
        found,
        as_json,
        "New content of large files goes to the bucket. To move older content too, run pgfs objects move.",
    )


@objects.command()
@json_option
@place_options
def move(as_json: bool) -> None:
    """Move existing content of large files from PostgreSQL to the bucket.

    This also deletes unused objects, as gc does, but removes no history. It is safe to interrupt.

    Examples:
        pgfs objects move
    """
    from pgfs.api.admin import objects

    with output.progress() as progress:
        found = objects.move_objects(open_workspace(), progress=progress)
    _print(found, as_json, f"Moved {sizes.spell(found.moved)} to the bucket.")


@objects.command()
@click.option(
    "--force", is_flag=True, help="Finish even if some objects are missing or damaged. Their content is lost."
)
@click.option("--dry-run", is_flag=True, help="Say how much would come back, and change nothing.")
@json_option
@place_options
def off(force: bool, dry_run: bool, as_json: bool) -> None:
    """Move all content back into PostgreSQL, and delete the objects.

    Mounts keep working meanwhile. If the command is interrupted, run it again.

    Examples:
        pgfs objects off --dry-run
    """
    from pgfs.api.admin import objects

    with output.progress() as progress:
        found = objects.stop_objects(open_workspace(), force=force, dry_run=dry_run, progress=progress)
    _print(
        found, as_json, f"{'Would bring' if dry_run else 'Brought'} {sizes.spell(found.moved)} back into PostgreSQL."
    )


@objects.command()
@yes_option
@json_option
@place_options
def claim(yes: bool, as_json: bool) -> None:
    """Let gc delete objects that were written before a failover.

    A database normally deletes only the objects that it wrote itself, because a copy of the database refers
    to the same objects. Run this only when no other database uses them. If you run it on a copy, gc will
    destroy content that the original still needs.

    Examples:
        pgfs objects claim
    """
    from pgfs.api.admin import objects

    workspace = open_workspace()
    if not yes:
        question = "Any other database that uses these objects will lose content. Claim them?"
        ask("Claiming the objects", question, "Nothing was claimed.")
    _print(
        objects.claim_objects(workspace),
        as_json,
        "gc may now delete any of these objects that this database does not need.",
    )


def _print(found: Objects, as_json: bool, done: str | None = None) -> None:
    if as_json:
        output.json(found)
        return
    if done:
        output.say(done)
    if found.folder is None:
        output.say("The workspace has no object storage: all content is in PostgreSQL.")
    else:
        unused = f", of which {sizes.spell(found.unused)} is unused" * bool(found.unused)
        inherited = f"{output.count(found.inherited, 'object')}, which gc leaves; see pgfs objects claim --help"
        threshold = sizes.spell(found.threshold) if found.threshold else "none; pgfs objects off has not finished"
        lines = {
            "folder": found.folder,
            "endpoint": found.endpoint or "AWS",
            "region": found.region,
            "threshold": threshold,
            "stored": f"{output.count(found.objects, 'object')}, {sizes.spell(found.bytes)}{unused}",
            "inherited": inherited if found.inherited else None,
        }
        for label, text in lines.items():
            if text:
                output.say(f"{label:10} {text}")
    for note in found.notes:
        output.note(note)
