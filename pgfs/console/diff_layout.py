"""Lays out a diff for a page, with limits on the number of files and on the lines of each."""

import base64
import re
import stat
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby, zip_longest
from typing import NamedTuple

from markupsafe import Markup

from pgfs.api.reading import overview, timeline
from pgfs.api.reading.comparison import Changes
from pgfs.console import images
from pgfs.console.highlighting import Highlighter
from pgfs.console.listings import SourceListing
from pgfs.console.visit import Visit
from pgfs.history.trees.compared_files import MAX_TEXT_BYTES
from pgfs.model import paths
from pgfs.model.changes import Difference, RepositoryChange
from pgfs.model.git.patches import Patch, Side
from pgfs.model.overview import Fold
from pgfs.model.versions import spell
from pgfs.util import sizes

FILES_A_PAGE = 50
_LINES_A_FILE, _LINES_A_PAGE, _LINES_ALONE = 500, 4000, 20_000
_LARGEST_INLINE_IMAGE = 1 << 20
_MOST_FOLDS = 50
_READING_ORDER = {"added": 1, "deleted": 2}
_BULKY = (".lock", "-lock.json", "-lock.yaml", "/go.sum", ".min.js", ".min.css", ".js.map", ".css.map")
"""Such files are listed, but their lines are shown only on a page of their own."""
_WORD = re.compile(r"\w+|.", re.DOTALL)


class DiffLine(NamedTuple):
    sign: str
    old: int | None
    new: int | None
    markup: Markup
    lacks_newline: bool


class DiffBlock(NamedTuple):
    """Either unchanged lines, or removed lines together with the lines that replace them."""

    same: list[DiffLine]
    removed: list[DiffLine]
    added: list[DiffLine]

    def pairs(self) -> list[tuple[DiffLine | None, DiffLine | None]]:
        return [*((line, line) for line in self.same), *zip_longest(self.removed, self.added)]


@dataclass
class ShownFile:
    difference: Difference
    added: int = 0
    removed: int = 0
    hunks: list[list[DiffBlock]] = field(default_factory=list)
    images: tuple[str | None, str | None] = (None, None)
    notes: list[str] = field(default_factory=list)
    is_cut: bool = False
    is_alone: bool = False


class Shown(NamedTuple):
    changes: Changes
    files: list[ShownFile]
    folds: list[Fold]
    more_folds: int
    folded: int
    """How many of the changes are in a fold or a repository."""
    repositories: list[RepositoryChange]
    counts: dict[str, int]
    page: int
    pages: int
    is_split: bool
    branch: str
    """The branch that has the history of the new side."""
    databases: list[Difference]


def lay_out(visit: Visit, changes: Changes) -> Shown:
    """`only` in the URL narrows it to a file or a directory, which is then not folded."""
    within, tops = visit.path_in("only" if visit.text("only") else "path"), [paths.in_tree(visit.path_in("only"))]
    wanted = [each for each in changes.differences if paths.is_within(paths.in_tree(each.path), tops)]
    version = changes.new or changes.source
    found = overview.of(visit.history, wanted, changes.old, version, [within], changes.repositories)
    listed, folds = sorted(found.sources, key=_reading_order) + found.valuable, found.folds
    if visit.text("only"):  # the ignored files that lie among the sources of that directory
        listed += [each for fold in folds if fold.path == within for each in fold.differences]
        folds = [fold for fold in folds if fold.path != within]
    pages = max(1, -(-len(listed) // FILES_A_PAGE))
    page = min(visit.number("page") or 1, pages)
    files, highlighter, budget = [], Highlighter(), _LINES_A_PAGE
    for patch in changes.patches(listed[(page - 1) * FILES_A_PAGE : page * FILES_A_PAGE]):
        path = patch.difference.path
        most = _LINES_ALONE if path == within else 0 if path.endswith(_BULKY) else min(_LINES_A_FILE, budget)
        shown = ShownFile(patch.difference, notes=_notes(patch), is_alone=path == within)
        shown.images = _image(visit, changes.old, patch, patch.old), _image(visit, changes.new, patch, patch.new)
        budget -= _fill(shown, patch, most, highlighter)
        files.append(shown)
    counts = dict(Counter(each.change for each in wanted))
    more = max(0, len(folds) - _MOST_FOLDS)
    other = version and timeline.other_branch_of(visit.history, version)
    branch, is_split = other if other and "@" not in other else visit.branch_name, visit.text("layout") == "split"
    folded = len(wanted) - len(listed) - len(found.databases)
    return Shown(
        changes,
        files,
        folds[:_MOST_FOLDS],
        more,
        folded,
        found.repositories,
        counts,
        page,
        pages,
        is_split,
        branch,
        found.databases,
    )


def _reading_order(each: Difference) -> tuple[bool, int]:
    return paths.looks_like_log(each.path) or each.path.endswith(_BULKY), _READING_ORDER.get(each.change, 0)


def _fill(shown: ShownFile, patch: Patch, most: int, highlighter: Highlighter) -> int:
    """Returns how many lines it shows."""
    shown.added, shown.removed = patch.counts()
    if not (shown.added or shown.removed) or most <= 0:
        shown.is_cut = bool(shown.added or shown.removed)
        return 0
    hunks, count = [], 0
    for hunk in patch.hunks():
        if taken := hunk[: most - count]:
            hunks.append(taken)
        count += len(taken)
        if len(taken) < len(hunk):
            shown.is_cut = True
            break
    # An unchanged line is shown from the new side.
    last_old = max((old or 0 for hunk in hunks for old, new in hunk if not new), default=0)
    last_new = max((new or 0 for hunk in hunks for _, new in hunk), default=0)
    old, new = (
        SourceListing(patch.difference.path, (side and side.content) or b"", highlighter, last)
        for side, last in ((patch.old, last_old), (patch.new, last_new))
    )
    shown.hunks = [list(_blocks(hunk, old, new)) for hunk in hunks]
    return count


def _blocks(hunk: list[tuple[int | None, int | None]], old: SourceListing, new: SourceListing) -> Iterator[DiffBlock]:
    for is_same, group in groupby(hunk, all):
        numbers = list(group)
        if is_same:
            yield DiffBlock([_line(" ", new, one, other) for one, other in numbers], [], [])
            continue
        removed, added = [one for one, _ in numbers if one], [other for _, other in numbers if other]
        marks = [_differing(old.lines[a - 1], new.lines[b - 1]) for a, b in zip(removed, added, strict=False)]
        marks += [((0, 0), (0, 0))] * abs(len(removed) - len(added))
        yield DiffBlock(
            [],
            [_line("-", old, number, None, mark) for number, (mark, _) in zip(removed, marks, strict=False)],
            [_line("+", new, None, number, mark) for number, (_, mark) in zip(added, marks, strict=False)],
        )


def _line(
    sign: str, listing: SourceListing, old: int | None, new: int | None, marked: tuple[int, int] = (0, 0)
) -> DiffLine:
    number = new or old or 0
    return DiffLine(
        sign, old, new, listing.markup(number, marked), listing.lacks_newline and number == len(listing.lines)
    )


def _differing(old: str, new: str) -> tuple[tuple[int, int], tuple[int, int]]:
    """The span of each line that differs from the other. Both are empty if the lines have little in common."""
    start = _alike(old, new)
    end = _alike(old[start:][::-1], new[start:][::-1])
    if len(old[:start].strip()) + end < min(len(old.strip()), len(new.strip())) / 4:
        return (0, 0), (0, 0)
    return (start, len(old) - end), (start, len(new) - end)


def _alike(one: str, other: str) -> int:
    """The length of the common prefix, in whole words."""
    for mine, theirs in zip(_WORD.finditer(one), _WORD.finditer(other), strict=False):
        if mine[0] != theirs[0]:
            return mine.start()
    return min(len(one), len(other))


def _image(visit: Visit, version: int | None, patch: Patch, side: Side | None) -> str | None:
    path = (side is patch.old and patch.difference.old_path) or patch.difference.path
    if not (side and side.content and stat.S_ISREG(side.mode) and not patch.keeps_content):
        return None
    if not (kind := images.media_type(path, side.content)):
        return None
    if version and not visit.flag("sandbox"):
        return visit.url("/raw", at=spell(version), path=path)
    # An SVG's own URL would run its scripts, if it were opened in a tab.
    is_safe = kind != images.SVG and side.size <= _LARGEST_INLINE_IMAGE
    return f"data:{kind};base64,{base64.b64encode(side.content).decode()}" if is_safe else None


def _notes(patch: Patch) -> list[str]:
    old, new, notes = patch.old, patch.new, []
    sides = [side for side in (old, new) if side]
    if old and new and old.mode != new.mode:
        notes.append(f"Mode {stat.filemode(old.mode)} became {stat.filemode(new.mode)}.")
    if patch.difference.kind != "file":
        notes.append(f"A {patch.difference.kind}.")
    elif patch.keeps_content:
        notes.append("The content is the same.")
    elif patch.is_withheld:
        notes.append("Agents may not read it.")
    elif patch.is_binary:
        unread = [side for side in sides if side.content is None]
        what = "Too large to compare" if any(side.size > MAX_TEXT_BYTES for side in unread) else "Binary"
        what = "gc has thinned its content" if unread and what == "Binary" else what
        notes.append(f"{what}: {' → '.join(sizes.spell(side.size) for side in sides)}.")
    elif not any(side.size for side in sides):
        notes.append("An empty file.")
    return notes
