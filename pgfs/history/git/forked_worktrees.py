"""Cuts the ties by which git would lead from a fork back to the original's repository."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from pgfs.history.edits.draft import Draft
from pgfs.history.git.git_files import GitFiles, Reader, common_of
from pgfs.history.git.worktrees import git_files_for, write
from pgfs.history.trees.changed_subtrees import ChangedSubtrees
from pgfs.model import paths
from pgfs.model.git import config, refs

_GIT = b"/.git"


async def untie(draft: Draft) -> None:
    reader = Reader(subtrees := ChangedSubtrees(draft.database, draft.branch.workspace_id))
    git = (await subtrees.find(draft.view, [_GIT]))[_GIT]
    if git.is_directory:
        await _point_inwards(draft, await GitFiles.load(reader, git))
        return
    pointer = os.fsdecode(git.attributes.target or (await reader.read([git]))[0].removeprefix(b"gitdir:").strip())
    files = None
    if os.path.isabs(pointer) or (pointer.startswith("../") and draft.mount):
        with suppress(OSError):
            files = _copy_of(Path(draft.mount or "/", pointer))
    elif not pointer.startswith("../"):
        return  # it is in the tree
    if not files:
        draft.warnings.append(
            f"The repository of this tree is {pointer}, which could not be copied."
            " A commit in the fork may move the original's git branch."
        )
        return
    root = await draft.find(b"")
    assert root
    directory = replace(root.attributes, xattrs=None)
    await draft.remove(_GIT)
    for path in sorted({above for name in (*files, b"/refs/.") for above in paths.upwards(paths.split(name)[0])}):
        await draft.put(_GIT + path, directory)
    for name, (data, mtime) in files.items():
        seconds, nanoseconds = divmod(mtime, 10**9) if mtime else draft.now
        like = replace(directory, mode=stat.S_IFREG | directory.mode & 0o666, mtime=seconds, mtime_ns=nanoseconds)
        await write(draft, _GIT + name, data, like)


async def _point_inwards(draft: Draft, repository: GitFiles) -> None:
    """Gives each worktree inside the tree a relative path to its git directory."""
    for directory in repository.git_directories():
        if common_of(directory) != directory:
            for path, attributes in await git_files_for(draft, await repository.read(directory + b"/gitdir")):
                reader = repository.reader
                (text,) = await reader.read((await reader.subtrees.find(draft.view, [path])).values())
                if text.startswith(b"gitdir: /") and text.strip().endswith(_GIT + directory):
                    upwards = b"../" * (path.count(b"/") - 1)
                    await write(draft, path, b"gitdir: %s.git%s\n" % (upwards, directory), attributes)


def _copy_of(own: Path) -> dict[bytes, tuple[bytes, int]] | None:
    """A repository like that of a linked worktree or a submodule. It borrows the objects and the configuration.

    Each file comes with its time, or 0. git needs that of the index.
    """
    common = (own / (os.fsdecode(_read(own / "commondir")).strip() or ".")).resolve()
    if not (own / "HEAD").exists() or (common / "reftable").exists():
        return None
    found = refs.unpacked(_read(common / "packed-refs"))
    for file in (common / "refs").rglob("*"):
        if file.is_file() and file.suffix != ".lock":
            found[os.fsencode(file.relative_to(common))] = file.read_bytes().strip()
    formats = [
        (key, value)
        for key, value in config.settings(_read(common / "config")) or ()
        if key.startswith(("core.repositoryformatversion", "extensions.")) and key != "extensions.worktreeconfig"
    ]
    includes = [("include.path", str(path)) for path in (common / "config", own.resolve() / "config.worktree")]
    settings = [*formats, ("core.hookspath", str(common / "hooks")), *includes, ("core.bare", "false")]
    made = {
        b"/config": config.written(settings),
        b"/packed-refs": b"".join(b"%s %s\n" % (v, name) for name, v in sorted(found.items()) if refs.is_id(v)),
        b"/objects/info/alternates": os.fsencode(common / "objects") + b"\n",
        **{b"/" + name: value + b"\n" for name, value in found.items() if refs.target_of(value)},
    }
    copied = [(own, name) for name in ("HEAD", "index", "info/sparse-checkout")]
    copied += [(own, file.name) for file in own.glob("sharedindex.*")]
    copied += [(common, name) for name in ("shallow", "info/exclude", "info/attributes", "logs/refs/stash")]
    return {name: (data, 0) for name, data in made.items()} | {
        b"/" + os.fsencode(name): (file.read_bytes(), file.stat().st_mtime_ns)
        for directory, name in copied
        if (file := directory / name).is_file()
    }


def _read(file: Path) -> bytes:
    return file.read_bytes() if file.exists() else b""
