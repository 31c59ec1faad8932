"""Shows and sets a workspace's object storage, and moves content to the bucket and back."""

from msgspec.structs import replace

from pgfs.api import policy_checks
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.history import catch_up
from pgfs.errors import UsageError
from pgfs.model.objects import USUAL_THRESHOLD, Bucket, Objects
from pgfs.model.policy import Right
from pgfs.model.progress import Show, unseen
from pgfs.store.objects import buckets
from pgfs.upkeep.objects import configuration
from pgfs.upkeep.objects.inventory import as_text
from pgfs.upkeep.objects.object_gc import ObjectCollector
from pgfs.util.text import hinted


def objects(workspace: WorkspaceHandle) -> Objects:
    """Where the content of large files goes, and how much is there. It does not contact the bucket."""
    connection, number = workspace.connection, workspace.branch.workspace_id
    catch_up(connection, number)
    return connection.call(configuration.describe(connection.database, number))


def set_objects(
    workspace: WorkspaceHandle,
    url: str | None = None,
    *,
    endpoint: str | None = None,
    region: str | None = None,
    threshold: int | str | None = None,
) -> Objects:
    """Tests a bucket, then sends the new content of large files there. Settings that are not given stay as they are."""
    call, database, number = workspace.connection.call, workspace.connection.database, workspace.branch.workspace_id
    _require(workspace, "set-policy", "change the object storage")
    old = call(buckets.load(database, number))
    if old:
        bucket = Bucket(old.url, old.endpoint, old.region, old.threshold or USUAL_THRESHOLD)
    elif url is None:
        raise UsageError("The workspace has no bucket yet.", "pgfs objects set s3://BUCKET/PREFIX")
    else:
        bucket = Bucket(url)
    given = {"url": url, "endpoint": endpoint, "region": region, "threshold": threshold}
    bucket = replace(bucket, **{name: value for name, value in given.items() if value is not None})
    call(configuration.save(database, number, call(configuration.tried(bucket, old.folder if old else None)), old))
    found = call(configuration.describe(database, number))
    if old and old.url != found.url and found.objects:
        found.notes.append(hinted(f"pgfs no longer reads or purges {old.url_of(old.prefix)}.", "delete that folder"))
    return found


def move_objects(workspace: WorkspaceHandle, *, progress: Show = unseen) -> Objects:
    """Moves large files' content from PostgreSQL to the bucket, and deletes unused objects. It thins no history."""
    call, database, number = workspace.connection.call, workspace.connection.database, workspace.branch.workspace_id
    policy_checks.require(workspace, "erase", "move content to object storage")
    call(configuration.required(database, number))
    catch_up(workspace.connection, number)
    collector = ObjectCollector(database, number, progress)
    call(collector.run())
    return replace(
        call(configuration.describe(database, number)), moved=collector.moved, notes=as_text(collector.notes)
    )


def stop_objects(
    workspace: WorkspaceHandle, *, force: bool = False, dry_run: bool = False, progress: Show = unseen
) -> Objects:
    """Brings all content back into PostgreSQL, deletes its objects, and forgets the bucket. It can be repeated.

    `force` gives up the chunks whose objects are missing or damaged.
    """
    call, database, number = workspace.connection.call, workspace.connection.database, workspace.branch.workspace_id
    _require(workspace, "erase" if force else "set-policy", "turn the object storage off")
    if dry_run:
        call(configuration.required(database, number))
        found = objects(workspace)
        return replace(found, moved=found.bytes - found.unused, dry_run=True)
    moved, notes = call(configuration.turn_off(database, number, force, progress))
    return replace(call(configuration.describe(database, number)), moved=moved, notes=as_text(notes))


def claim_objects(workspace: WorkspaceHandle) -> Objects:
    """Declares that no other database uses the workspace's objects, as after a failover. gc may then delete them."""
    call, database, number = workspace.connection.call, workspace.connection.database, workspace.branch.workspace_id
    _require(workspace, "erase", "claim the objects")
    call(configuration.claim(database, number))
    return call(configuration.describe(database, number))


def _require(workspace: WorkspaceHandle, right: Right, action: str) -> None:
    workspace.connection.call(configuration.require_owner(workspace.connection.database))
    policy_checks.require(workspace, right, action)
