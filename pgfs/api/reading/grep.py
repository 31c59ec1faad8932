"""Searches every version of every file."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from datetime import datetime

from pgfs.api.history import History
from pgfs.api.path_filter import PathFilter
from pgfs.errors import UsageError
from pgfs.history import refs
from pgfs.history.search import chunk_layouts, log
from pgfs.history.search.chunk_layouts import FilePieces, Prefix
from pgfs.history.search.file_versions import FileSelection, FileVersion, FileVersions, VersionPage
from pgfs.history.search.grep import Searcher, without_repeats
from pgfs.model.history import Match
from pgfs.model.paths import PathLike
from pgfs.model.refs import Ref
from pgfs.store import workspaces
from pgfs.store.content import keyring
from pgfs.store.log import operations
from pgfs.store.trees import Trees
from pgfs.util import grep_patterns


def grep(
    history: History,
    pattern: str | Sequence[str],
    paths: PathLike | Sequence[PathLike] = (),
    *,
    ignore_case: bool = False,
    fixed: bool = False,
    word: bool = False,
    since: str | None = None,
    until: str | None = None,
    at: str | None = None,
    all_branches: bool = False,
    files_only: bool = False,
    every_version: bool = False,
    exclude: str | Sequence[str] = (),
    ignored: bool = True,
    progress: Callable[[int], None] = lambda _: None,
    on_unreadable: Callable[[str], None] = lambda _: None,
) -> Iterator[Match]:
    """The lines that match a regular expression, or any of several, newest first.

    A line is given once for a path, with the newest version that holds it, unless `every_version` is set.
    `files_only` gives one match for each file, and `at` searches one tree instead of history.
    `exclude` and `ignored` are as in diff(). `progress` is called with how many versions have been searched, and
    `on_unreadable` with the path of each file that the policy keeps the caller from searching.
    """
    patterns = grep_patterns.compiled([pattern] if isinstance(pattern, str) else pattern, ignore_case, fixed, word)
    if at is not None and (since is not None or until is not None or all_branches):
        raise UsageError(
            "--at searches one tree, and so takes no --since, --until or --all-branches.", "leave out one or the other"
        )
    connection, workspace = history.connection, history.branch.workspace_id
    database = connection.database
    connection.call(keyring.unlocked(database, workspace))
    chosen = history.path_filter(paths, exclude, ignored)
    chosen.views = [] if at is None else [history.view(at)]
    chosen.require_known()
    within = [history.tree_path(path) for path in chosen.given]
    (after, first), (before, last) = (_bound(history, ref, all_branches) for ref in (since, until))
    selection = FileSelection(
        within, after, before, (first or 0, FileSelection().versions[1] if last is None else last)
    )
    versions = FileVersions(database, workspace, selection)
    if at is not None:
        pages = versions.in_tree(history.version(at))
    else:
        branches = connection.call(workspaces.branches(database, workspace)) if all_branches else [history.branch]
        pages = versions.on_timelines([branch.id for branch in branches])

    check = history.read_check

    async def readable(files: list[FileVersion]) -> list[FileVersion]:
        if not check:
            return files
        await check.require("search", {file.inode: file.path for file in files if file.path in within})
        withheld = await check.withhold("search", {file.inode: file.saved_as or file.path for file in files})
        for path in sorted({file.saved_as or file.path for file in files if file.inode in withheld}):
            on_unreadable(path)
        return [file for file in files if file.inode not in withheld]

    def batches() -> Iterator[list[FilePieces | Prefix]]:
        searched = 0
        for batch in connection.iterate(chunk_layouts.file_pieces(database, workspace, _kept(chosen, pages, readable))):
            yield batch
            searched += sum(isinstance(part, Prefix) or part.is_last for part in batch)
            progress(searched)

    def lay_out(prefix: Prefix) -> Iterator[list[FilePieces | Prefix]]:
        return connection.iterate(
            chunk_layouts.page_pieces(database, workspace, VersionPage(prefix.view, [prefix.file]))
        )

    def fetch(hashes: set[bytes]) -> dict[bytes, bytes]:
        return connection.call(Trees(database, workspace).chunks(hashes))

    # The search itself stays in the caller's thread, where Ctrl-C can stop a pattern that takes for ever.
    repeats = every_version or at is not None
    found = Searcher(patterns, fetch, lay_out, files_only, repeats).search(batches())
    if repeats:
        return (match for _, match in found)
    return without_repeats(found, by_line=not files_only, by_branch=all_branches)


async def _kept(
    chosen: PathFilter,
    pages: AsyncIterator[VersionPage],
    readable: Callable[[list[FileVersion]], Awaitable[list[FileVersion]]],
) -> AsyncIterator[VersionPage]:
    async for page in pages:
        yield page._replace(files=await readable(await chosen.select(page.files, lambda f: (f.path, None, False))))


def _bound(history: History, ref: str | None, all_branches: bool) -> tuple[datetime | None, int | None]:
    """Converts --since or --until to a time or a version.

    A version is preferred, since jumps of the clock do not affect it. But only a time applies to all branches.
    """
    if ref is None:
        return None, None
    call, database, wanted = history.connection.call, history.connection.database, Ref.here(ref)
    moment = call(refs.moment(database, wanted))
    if moment and (all_branches or moment > wanted.present):
        return moment, None
    shared = call(log.bound(database, history.branch, wanted))
    if moment or ((version := history.version(ref)) == shared and not all_branches):
        return None, shared
    return call(operations.time_of(database, history.branch.workspace_id, version)), None
