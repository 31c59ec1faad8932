import click

from pgfs.cli import output
from pgfs.cli.confirmation import ask
from pgfs.cli.options import json_option, open_workspace, place_options, yes_option
from pgfs.cli.parsers import Group
from pgfs.model import sizes
from pgfs.model.objects import Objects


@click.group(cls=Group)
@place_options
def objects() -> None:
    """Keep the content of large files in S3-compatible storage.

    Names and history stay in PostgreSQL. Each machine needs pgfs[s3] and the usual AWS
    credentials, which pgfs never stores.

    Examples:
        pgfs objects set s3://bucket/prefix
    """


@objects.command()
@json_option
@place_options
def show(as_json: bool) -> None:
    """Show the setting, and how much is stored.

    Examples:
        pgfs objects show
    """
    from pgfs.api.admin import objects

    _print(objects.objects(open_workspace()), as_json)


@objects.command("set")
@click.argument("url", required=False, metavar="[s3://BUCKET/PREFIX]")
@click.option("--endpoint", metavar="URL", help="The server; by default that of the AWS configuration, or AWS.")
@click.option("--region", metavar="REGION", help="By default that of the AWS configuration.")
@click.option("--threshold", metavar="SIZE", help="The smallest file that goes there; by default 1M.")
@json_option
@place_options
def set_(url: str | None, endpoint: str | None, region: str | None, threshold: str | None, as_json: bool) -> None:
    """Try a bucket, and send new content there.

    What large files have in PostgreSQL follows with `pgfs objects move` or the next gc.
    SQL cannot read content that is in the bucket. What is not given stays as it is.

    Examples:
        pgfs objects set s3://bucket/prefix --threshold 4M
    """
    from pgfs.api.admin import objects

    found = objects.set_objects(open_workspace(), url, endpoint=endpoint, region=region, threshold=threshold)
    _print(
        found,
        as_json,
        "New content of large files goes to the bucket. Older content follows with pgfs objects move or gc.",
    )


@objects.command()
@json_option
@place_options
def move(as_json: bool) -> None:
    """Move older content of large files to the bucket.

    It also deletes unused objects, as gc does, but thins no history. It can be interrupted.

    Examples:
        pgfs objects move
    """
    from pgfs.api.admin import objects

    with output.progress() as progress:
        found = objects.move_objects(open_workspace(), progress=progress)
    _print(found, as_json, f"Moved {sizes.spell(found.moved)} to the bucket.")


@objects.command()
@click.option("--force", is_flag=True, help="Give up content whose objects are missing or damaged.")
@click.option("--dry-run", is_flag=True, help="Say how much would come back, and change nothing.")
@json_option
@place_options
def off(force: bool, dry_run: bool, as_json: bool) -> None:
    """Bring all content back, and delete the objects.

    Mounts go on meanwhile. If it is interrupted, run it again.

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
    """Let gc delete objects from before a failover.

    A database deletes only the objects that it wrote itself, since a copy of it names the same
    ones. Run this once no other database uses them: on a copy, it destroys the original's content.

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
