"""The policy's brake on bulk deletions, for a program's edits. A mount has its own, in vfs/guard.py."""

from pgfs.history import savepoints
from pgfs.history.edits.draft import Draft
from pgfs.history.journal import decisions
from pgfs.history.journal.decisions import Question
from pgfs.model import paths
from pgfs.model.policy import BRAKE_GRACE_SECONDS, Policy

# $1 workspace, $2 branch, $3 actor, $4 the window, $5 the grace, $6 the branch's view.
_RECENT = """
    select o.version, o.path from pgfs_data.log_since($1, now() - make_interval(secs => $4)) o
    where o.kind = 'unlink' and o.actor is not distinct from $3 and o.process is distinct from 'pgfs'
      and o.version <@ $6::int8multirange and o.version >= pgfs_data.first_version($2)
    union all
    select null, null from pgfs_data.decision
    where workspace = $1 and branch = $2 and kind = 'brake' and actor is not distinct from $3
      and (verdict = 'allowed' and at > now() - make_interval(secs => $4)
           or verdict = 'approved' and decided_at > now() - make_interval(secs => $5))
"""


async def apply(draft: Draft, policy: Policy) -> int | None:
    """If the draft completes a bulk deletion, takes a savepoint of the tree before it and logs the decision.

    Returns the decision's number if the actor is paused by it.
    """
    from pgfs.policy.globs import Globs

    brake, database, branch, caller = policy.brake, draft.database, draft.branch, draft.caller
    own = [paths.as_text(op.path) for op in draft.operations if op.kind == "unlink"]
    if not (brake.deletions and own):
        return None
    recent = await database.fetch(
        _RECENT, branch.workspace_id, branch.id, caller.actor, brake.window, BRAKE_GRACE_SECONDS, draft.view
    )
    if any(version is None for version, _ in recent):  # the brake has acted on this deletion, or it was approved
        return None
    ignored = Globs(brake.ignore)
    earlier = [version for version, path in recent if not ignored.matches(path)]
    if len(earlier) + sum(not ignored.matches(path) for path in own) < brake.deletions:
        return None
    before = draft.view
    if earlier:
        start = await database.value(
            "select version from pgfs_data.edit_around($1, $2)", branch.workspace_id, min(earlier)
        )
        before = await draft.trees.view((start or min(earlier)) - 1)
    reason = savepoints.AutomaticReason(f"before {caller.actor} deleted in bulk", "high", caller.actor)
    saved = await savepoints.ensure(database, branch, before, reason)
    pauses = brake.pause and policy.binds(caller)
    question = Question("brake", brake.action(), f"savepoint {saved} has them")
    number = await decisions.log(database, branch, caller, question, "waiting" if pauses else "allowed")
    return number if pauses else None
