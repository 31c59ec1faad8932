"""Says what happened in a repository as git would, in place of the changes to the files in its `.git`."""

import re
from collections.abc import Awaitable, Callable, Iterator, Sequence

from pgfs.errors import LockedError, ThinnedError
from pgfs.history.git.git_files import NAME, GitFiles, Reader
from pgfs.history.trees.changed_subtrees import ChangedSubtrees
from pgfs.history.trees.nodes import Node
from pgfs.model import paths
from pgfs.model.changes import Difference, RepositoryChange
from pgfs.model.git import refs
from pgfs.model.git.refs import Refs
from pgfs.model.versions import View
from pgfs.store.pg.database import Database
from pgfs.util.text import count

Drafted = Callable[[Difference], Awaitable[bytes]]
"""The content that a draft gives to a file."""

_GIT = f"/{NAME.decode()}/"
_HOLDS_REFS = re.compile(rb"(/(modules|worktrees)/.+?)?/(HEAD|packed-refs|(refs|reftable)/.+)", re.DOTALL)
_SHORT_ID = 7


async def between(
    database: Database, workspace: int, differences: Sequence[Difference], old: View, new: View | Drafted
) -> list[RepositoryChange]:
    """One entry for each `.git` that the differences touch. It tells only of the refs whose files are among them."""
    by_repository: dict[str, dict[bytes, Difference]] = {}
    for each in differences:
        ends = [(each.path, "added"), (each.old_path, "deleted")] if each.old_path else [(each.path, each.change)]
        for path, change in ends:
            project, found, within = f"{path}/".partition(_GIT)
            if found and (within or each.kind == "directory"):
                own = by_repository.setdefault(project + _GIT[:-1], {})
                own[paths.in_tree(f"/{within}")] = Difference(path, change, each.kind)
    reader, found_changes = Reader(ChangedSubtrees(database, workspace)), []
    for top, changed in sorted(by_repository.items()):
        try:
            said = await _of_refs(reader, paths.in_tree(top), changed, old, new)
        except (LockedError, ThinnedError):
            said = ["its refs cannot be read"]
        said = said + list(_of_settings(changed)) or [_of_the_rest(changed)]
        found_changes.append(RepositoryChange(top, said, len(changed)))
    return found_changes


async def _of_refs(
    reader: Reader, top: bytes, changed: dict[bytes, Difference], old: View, new: View | Drafted
) -> list[str]:
    async def load(view: View) -> GitFiles:
        return await GitFiles.load(reader, (await reader.subtrees.find(view, [top])).get(top))

    holders = {
        path: each
        for path, each in changed.items()
        if each.kind == "file" and b"/logs/" not in path.partition(b"/refs/")[0] + b"/" and _HOLDS_REFS.fullmatch(path)
    }
    if not holders:
        return []
    before = await load(old)
    if callable(new):
        after = GitFiles(reader, dict(before.stored))
        root = (await reader.subtrees.roots([old]))[0]
        after.nodes.setdefault(b"", Node(0, root.attributes, ()))
        for path, each in holders.items():
            if each.change == "deleted":
                after.put(path, None)
            elif not path.endswith(b".lock"):
                after.write(path, await new(each))
        after = await GitFiles.of(reader, after.nodes)
    else:
        after = await load(new)
    said = []
    for directory in sorted(before.git_directories() | after.git_directories()):
        if not any(path.startswith(directory + b"/") for path in holders):
            continue
        was, now = await before.own_refs(directory), await after.own_refs(directory)
        kind, _, name = paths.as_text(directory[1:]).partition("/")
        place = f"{'worktree' if kind == 'worktrees' else 'submodule'} {name}" if directory else "the repository"
        if (refs.HEAD in was) != (refs.HEAD in now):
            head = _position(now if refs.HEAD in now else was)
            said.append(f"{place} was created, on {head}" if refs.HEAD in now else f"{place} was deleted (on {head})")
            continue
        is_repacked = any(directory + name in holders for name in (b"/packed-refs", b"/reftable/tables.list"))
        names = [name for name in was.keys() | now.keys() if is_repacked or directory + b"/" + name in holders]
        names.sort(key=lambda name: (name.startswith(refs.REMOTES), name))
        moves = (_move(name, was.get(name), now.get(name)) for name in names if was.get(name) != now.get(name))
        said += [f"in {place}, {move}" if directory else move for move in moves]
    return said


def _move(name: bytes, was: bytes | None, now: bytes | None) -> str:
    if name == refs.STASH:
        return "the stash changed" if now else "the stash was emptied"
    short = paths.as_text(refs.short(name))
    if was and now:
        verb = "switched" if refs.target_of(was) or refs.target_of(now) else "moved"
        return f"{short} {verb} from {_value(was)} to {_value(now)}"
    kind = "branch " if name.startswith(refs.BRANCHES) else "tag " if name.startswith(b"refs/tags/") else ""
    return f"{kind}{short} was created at {_value(now)}" if now else f"{kind}{short} was deleted (was {_value(was)})"


def _value(value: bytes | None) -> str:
    target = refs.target_of(value)
    return paths.as_text(refs.short(target) if target else (value or b"nothing")[:_SHORT_ID])


def _position(known: Refs) -> str:
    commit = refs.target_of(known[refs.HEAD]) and refs.resolved(known, refs.HEAD)
    return _value(known[refs.HEAD]) + (f" at {_value(commit)}" if commit else "")


def _of_settings(changed: dict[bytes, Difference]) -> Iterator[str]:
    """These can make git run a program, so they are always named."""
    head = changed.get(b"/HEAD")
    for path, each in changed.items():
        if (head and head.change == each.change == "deleted") or each.kind == "directory":
            continue
        if path == b"/config" and each.change == "modified":
            yield "its configuration changed"
        elif path.startswith(b"/hooks/") and not path.endswith(b".sample"):
            yield f"hook {paths.as_text(path.removeprefix(b'/hooks/'))} was {each.change}"


def _of_the_rest(changed: dict[bytes, Difference]) -> str:
    files = [path for path, each in changed.items() if each.kind != "directory"] or list(changed)
    if files == [b"/index"]:
        return "the index changed, and no ref moved"
    return f"{count(len(files), 'file')} changed, and no ref moved"
