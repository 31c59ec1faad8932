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
_MOST_TOUCHED = 0.25  # of a tree; beyond that, a whole walk is quicker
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
    inodes, sound = 0, None
    for other in await workspaces.branches(database, workspace):
        progress(f"walking the tree of {other.name}")
        trees, earlier = Trees(database, workspace), count
        view = await trees.view((await workspaces.head(database, other)).version)
        with suppress(ThinnedError):  # a branch that was deleted long ago
            async with Pin(database, workspace, tip_of(view)):
                size = await _size_if_sound(trees, view, *sound) if sound else None
                size = size or await _check_tree(trees, other, view, report)
            inodes, sound = inodes + size, (view, size) if count == earlier else sound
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


async def _check_tree(trees: Trees, branch: Branch, view: View, report: Callable[[Problem], None]) -> int:
    """Checks names and link counts. Returns the number of inodes in the tree."""

    def complain(path: bytes, fault: str) -> None:
        report(Problem("tree", f"{paths.spelled(path)} on branch {branch.name} {fault}."))

    names, linked = await _walk(trees, view, complain)
    for inode, (path, nlink) in linked.items():
        if nlink != names[inode]:
            complain(path, f"has a link count of {nlink}, not {names[inode]}")
    for inode in await trees.linked_inodes(view) - names.keys() if names else ():
        complain(b"Inode %d" % inode, "has links, but no path leads to it")
    return len(names)


async def _size_if_sound(trees: Trees, view: View, sound: View, sound_size: int) -> int | None:
    """Checks a tree only where it differs from one without problems, so that a fork costs as much as its changes.

    Each inode must gain or lose as many names there as its link count says. Returns the number of inodes in the tree,
    or None if it needs a whole walk.
    """
    faults: list[str] = []
    with suppress(ThinnedError):
        touched = await trees.touched([view, sound])
        if len(touched) > sound_size * _MOST_TOUCHED:
            return None
        touched |= await trees.touched([sound, view])
        if not await trees.relisted([sound, view]) <= touched:
            return None
        before, _ = await _walk(trees, sound, lambda _, fault: faults.append(fault), touched)
        after, _ = await _walk(trees, view, lambda _, fault: faults.append(fault), touched)
        inodes = list(touched | before.keys() | after.keys())
        old, new = await _names_due(trees, sound, inodes), await _names_due(trees, view, inodes)
        if not faults and all(after[inode] - before[inode] == new[inode] - old[inode] for inode in inodes):
            return sound_size + len(new) - len(old)
    return None


async def _names_due(trees: Trees, view: View, inodes: list[int]) -> Counter[int]:
    """How many names each linked inode must have."""
    found = await trees.attributes(view, inodes)
    return Counter({inode: 1 if stat.S_ISDIR(a.mode) else a.nlink for inode, a in found.items() if a.nlink})


async def _walk(
    trees: Trees, view: View, complain: Callable[[bytes, str], None], only: Set[int] | None = None
) -> tuple[Counter[int], dict[int, tuple[bytes, int]]]:
    """Checks the root, and the directories below it that are among `only`.

    Returns the number of names that each inode has in them, and a path and the link count of each hard-linked file.
    """
    root = (await trees.attributes(view, [ROOT])).get(ROOT)
    if root is None:
        complain(b"", "is missing")
        return Counter(), {}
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
                elif only is None or inode in only:
                    directories.append((path + b"/" + name, inode, attributes.nlink))
    return names, linked


async def _intact_listings(trees: Trees, view: View, directories: list[int]) -> dict[int, Entries]:
    """Leaves out each directory that names a missing inode."""
    with suppress(DamageError):
        return await trees.listings(view, directories)
    found = {}
    for directory in directories:
        with suppress(DamageError):
            found[directory] = await trees.listing(view, directory)
    return found
