"""Reviews a branch before it is merged."""

import os
import tempfile
import time
from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from pgfs import config
from pgfs.api import policy_checks
from pgfs.api.databases import summaries
from pgfs.api.edits import merge_restore_undo
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.reading import comparison
from pgfs.api.runs.scratch import ScratchBranch, scratch_branch
from pgfs.api.steps import command_step
from pgfs.history.git import events
from pgfs.history.journal import decisions, effects, policies, reads, reviews, steps
from pgfs.history.journal.decisions import Question
from pgfs.model import paths
from pgfs.model.changes import Difference
from pgfs.model.edits import EditConflictError
from pgfs.model.operations import Caller
from pgfs.model.policy import RISKS, Policy
from pgfs.model.progress import Show, unseen
from pgfs.model.steps import CheckResult, Review, Trespass
from pgfs.model.versions import View, last_shared, missing_from, spell, tip_of
from pgfs.policy.bounds import Bounds
from pgfs.policy.redaction import redact
from pgfs.util.text import count

_OUTPUT_BYTES = 4096


class ReviewBasis(NamedTuple):
    """A review without its checks, and the trees and the policy that it is based on."""

    review: Review
    ours: View
    theirs: View
    rules: policies.InForce


def review(
    workspace: WorkspaceHandle,
    ref: str,
    *,
    include_ignored: bool = False,
    progress: Show = unseen,
) -> Review:
    """Reports what a merge of the ref would change, who made those changes, and how risky their steps were.

    It also runs the policy's checks on the merged tree, in a scratch branch.
    """
    found, ours, theirs, (revision, policy) = assess(workspace, ref, include_ignored)
    database, call, target = workspace.connection.database, workspace.connection.call, workspace.branch
    checks = []
    if policy.review.checks and not found.conflicts:
        with scratch_branch(workspace, "review", tip_of(ours)) as scratch:
            scratch.workspace.known_logs = workspace.known_logs.union(comparison.open_logs(workspace, tip_of(ours)))
            scratch.merge(tip_of(theirs), include_ignored)
            merged = scratch.workspace.history().version("now")
            for name, command in policy.review.checks.items():
                progress(f"running {name}")
                scratch.show(merged)
                checks.append(_check(scratch, name, command, policy.review.timeout))
    reasons = found.reasons + [f"check {check.name} failed" for check in checks if not check.passed]
    call(reviews.record(database, target, theirs, revision, not reasons))
    question = Question("review", f"review {ref} ({spell(found.version)})", "; ".join(reasons) or None, found.risk)
    call(decisions.log(database, target, workspace.caller(), question, "refused" if reasons else "allowed"))
    return replace(found, passed=not reasons, reasons=reasons, checks=checks)


def assess(workspace: WorkspaceHandle, ref: str, include_ignored: bool = False) -> ReviewBasis:
    """A review without its checks. It runs no command and records nothing."""
    workspace.flush()
    history, target = workspace.history(), workspace.branch
    database, call, number = workspace.connection.database, workspace.connection.call, target.workspace_id
    ours, theirs, in_force = history.view("now"), history.view(ref), policy_checks.in_force(workspace)
    source, policy = spell(tip_of(theirs)), in_force.policy
    try:
        merge = merge_restore_undo.merge(workspace, source, include_ignored=include_ignored, dry_run=True)
        changes, conflicts, repositories = merge.changes, [], merge.repositories
    except EditConflictError as error:
        base = last_shared(ours, theirs)
        conflicts, changes = error.edit.conflicts, history.diff(spell(base), source)
        repositories = call(events.between(database, number, changes, history.view(spell(base)), theirs))
    authors = call(reviews.authors(database, number, missing_from(theirs, ours)))
    ran = call(steps.behind(database, number, missing_from(theirs, ours), {step for _, _, step in authors if step}))
    risk = next((tier for tier in reversed(RISKS) if any(step.risk == tier for step in ran)), RISKS[0])
    trespasses = _trespasses(policy, changes, authors)
    reasons = [f"the merge conflicts at {count(len({c.path for c in conflicts}), 'path')}"] * bool(conflicts)
    reasons += [f"{count(len({t.path for t in trespasses}), 'path')} out of scope"] * bool(trespasses)
    is_too_risky = RISKS.index(risk) > RISKS.index(policy.review.max_risk)
    reasons += [f"its risk is {risk}, above {policy.review.max_risk}"] * is_too_risky
    standing = [e for e in call(effects.of_steps(database, number, [step.step for step in ran])) if e.state != "undone"]
    secrets = list(call(reads.of_steps(database, number, [step.step for step in ran], only_secrets=True)))
    found = Review(
        ref, target.name, str(tip_of(theirs)), False, reasons, changes, conflicts, trespasses, risk,
        [step for step in ran if step.risk in ("high", "critical")], standing, [], repositories, secrets,
        summaries.of_fork(history, last_shared(ours, theirs), tip_of(theirs)),
    )  # fmt: skip
    return ReviewBasis(found, ours, theirs, in_force)


def has_passed(workspace: WorkspaceHandle, seen: ReviewBasis) -> bool:
    """Whether the source, at its present version and under the present policy, passed its latest review."""
    connection = workspace.connection
    return not connection.call(reviews.unreviewed(connection.database, workspace.branch, seen.theirs, seen.rules[0]))


def _trespasses(
    policy: Policy, changes: list[Difference], authors: list[tuple[str, str | None, int | None]]
) -> list[Trespass]:
    """The changes to paths that are protected, or outside their author's scope.

    The log does not record who was an agent. So every actor counts as one, except this user and the people that the
    policy names.
    """
    bounds, by_path = Bounds(policy), defaultdict(set)
    for path, actor, _ in authors:
        by_path[path].add(actor)
    found = []
    for change in changes:
        is_directory = change.kind == "directory"
        for path in filter(None, (change.old_path, change.path)):
            above = (by_path.get(paths.spelled(each)) for each in paths.upwards(paths.in_tree(path)))
            for actor in sorted(next(filter(None, above), {None}), key=str):
                is_agent = policy.binds(Caller(actor, is_agent=actor != config.user_name(os.geteuid())))
                if is_agent and bounds.is_protected(path, is_directory):
                    found.append(Trespass(path, actor, "it is protected"))
                elif is_agent and bounds.is_out_of_scope(actor, path, is_directory):
                    found.append(Trespass(path, actor, "it is outside the actor's scope"))
    return found


def _check(scratch: ScratchBranch, name: str, command: str, seconds: float) -> CheckResult:
    with tempfile.TemporaryFile() as output:
        began, at_root = time.monotonic(), scratch._replace(context=scratch.context.moved_to("/"))
        status = at_root.run(["sh", "-c", command], output, seconds)
        text = redact(command_step.tail(output, _OUTPUT_BYTES))
    return CheckResult(name, command, status == 0, status, round(time.monotonic() - began, 3), text)
