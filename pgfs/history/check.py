"""Verifies a workspace: its log and chunks, and the tree of each branch."""

import re
import stat
from collections import Counter
from collections.abc import Callable, Set
from contextlib import suppress

from pgfs.errors import DamageError, ThinnedError, UsageError
from pgfs.history import attachments
from pgfs.model import paths
from pgfs.model.branches import Branch
from pgfs.model.checks import Check, Problem, Seal
from pgfs.model.operations import ROOT
from pgfs.model.progress import Show
from pgfs.model.versions import View, spell, tip_of
from pgfs.store import workspaces
from pgfs.store.log.audit import Audit, has_chain
from pgfs.store.pg.database import Database
from pgfs.store.pins import Pin
from pgfs.store.trees import Entries, Trees

MAX_PROBLEMS = 1000
"""Further problems are counted, but not listed."""
_DIRECTORIES_AT_ONCE = 200
_WITHOUT_KEY = "Without the key, chunks' checksums were verified, but they were not decrypted: a forged one would pass."


async def check(
    database: Database, branch: Branch, kept_head: str | None, progress: Show, excused: Set[bytes] = frozenset()
) -> Check:
    """The `excused` chunks may be missing."""
    kept = None if kept_head is None else _parse_head(kept_head)
    problems: list[Problem] = []
    count = 0

    def report(problem: Problem) -> None:
        nonlocal count
        count += 1
        if count <= MAX_PROBLEMS:
            problems.append(problem)

    workspace = branch.workspace_id
    # Read first, so that the audit covers it even while the branch is being written.
    head = await database.row(
        "select head, chain from pgfs_data.branch where workspace = $1 and id = $2", workspace, branch.id
    )
    assert head
    audit = Audit(database, workspace, report, progress, excused)
    await audit.run()
    for savepoint, name in await attachments.missing(database, workspace, excused):
        report(Problem("chunk", f'Attachment "{name}" of savepoint {savepoint} lacks a chunk.'))
    inodes = 0
    for other in await workspaces.branches(database, workspace):
        progress(f"walking the tree of {other.name}")
        view = await Trees(database, workspace).view((await workspaces.head(database, other)).version)
        with suppress(ThinnedError):  # a branch that was deleted long ago
            async with Pin(database, workspace, tip_of(view)):
                inodes += await _check_tree(database, other, view, report)
    if kept and not await has_chain(database, branch, *kept):
        is_thinned = await database.value("select pgfs_data.is_thinned($1, $2)", workspace, kept[0])
        fault = "was thinned by gc, and no longer shows whether it led" if is_thinned else "does not lead"
        report(Problem("log", f"The history of {branch} {fault} through {kept_head}."))
    spelled = f"{spell(head[0])}:{head[1].hex()}"
    unverified = _WITHOUT_KEY if audit.lacks_key else None
    purges = [Seal(seal["id"], seal["at"], seal["actor"]) for seal in audit.seals if seal["kind"] == "purge"]
    totals = audit.operations, audit.batches, audit.chunks, inodes
    return Check(not count, spelled, *totals, count, problems, unverified, purges)


def _parse_head(text: str) -> tuple[int, bytes]:
    if not (match := re.fullmatch(r"v([0-9]{1,18}):([0-9a-f]{64})", text.strip().lower())):
        raise UsageError(
            "That is not a head as pgfs check prints it.", "give all of it: the version, a colon and the hash"
        )
    return int(match[1]), bytes.fromhex(match[2])


async def _check_tree(database: Database, branch: Branch, view: View, report: Callable[[Problem], None]) -> int:
    """Checks names and link counts. Returns the number of inodes in the tree."""

    def complain(path: bytes, fault: str) -> None:
        report(Problem("tree", f"{paths.spelled(path)} on branch {branch.name} {fault}."))

    trees = Trees(database, branch.workspace_id)
    root = (await trees.attributes(view, [ROOT])).get(ROOT)
    if root is None:
        complain(b"", "is missing")
        return 0
    names = Counter({ROOT: 1})
    linked: dict[int, tuple[bytes, int]] = {}
    directories = [(b"", ROOT, root.nlink)]
    while directories:
        some, directories[-_DIRECTORIES_AT_ONCE:] = directories[-_DIRECTORIES_AT_ONCE:], []
        listings = await _intact_listings(trees, view, [directory for _, directory, _ in some])
        false_checkpoints = await trees.false_checkpoints(view, list(listings))
        for path, directory, nlink in some:
            if (entries := listings.get(directory)) is None:
                complain(path, "names an inode that is not stored")
                continue
            if directory in false_checkpoints:
                complain(path, "has a checkpoint that differs from its entries")
            if nlink != (expected := 2 + sum(stat.S_ISDIR(attributes.mode) for _, _, attributes in entries)):
                complain(path, f"has a link count of {nlink}, not {expected}")
            for name, inode, attributes in entries:
                names[inode] += 1
                if not stat.S_ISDIR(attributes.mode):
                    if attributes.nlink != 1 or names[inode] > 1:
                        linked[inode] = (path + b"/" + name, attributes.nlink)
                elif names[inode] > 1:
                    complain(path + b"/" + name, "is a directory with more than one name")
                else:
                    directories.append((path + b"/" + name, inode, attributes.nlink))
    for inode, (path, nlink) in linked.items():
        if nlink != names[inode]:
            complain(path, f"has a link count of {nlink}, not {names[inode]}")
    for inode in await trees.linked_inodes(view) - names.keys():
        complain(b"Inode %d" % inode, "has links, but no path leads to it")
    return len(names)


async def _intact_listings(trees: Trees, view: View, directories: list[int]) -> dict[int, Entries]:
    """Leaves out each directory that names a missing inode."""
    with suppress(DamageError):
        return await trees.listings(view, directories)
    found = {}
    for directory in directories:
        with suppress(DamageError):
            found[directory] = await trees.listing(view, directory)
    return found
