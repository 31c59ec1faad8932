"""Says what a merge of a repository could not settle, with commands that can be pasted."""

import os
import posixpath
import shlex
from typing import NamedTuple

from pgfs.history.git.git_files import GitFiles, common_of
from pgfs.history.git.objects import Commits
from pgfs.history.git.ref_merge import Saved
from pgfs.model import paths
from pgfs.model.git import config, refs
from pgfs.model.git.refs import HEAD
from pgfs.util.text import listed

_MOST_NAMED = 20


class _Behind(NamedTuple):
    """A checkout whose files and index have the other side's changes, while its commit does not."""

    branch: bytes
    other: bytes | None
    """The ref of the other side's commit. None if that is an ancestor, so that the changes take commits back."""
    is_ancestor: bool
    """Our commit is an ancestor of theirs."""


class Advice:
    def __init__(self, is_merge: bool) -> None:
        self._is_merge = is_merge
        self._saved: dict[tuple[bytes, bytes], bytes] = {}
        self._behind: dict[bytes, _Behind] = {}
        self._unstaged: dict[bytes, set[bytes]] = {}
        self.settings_left: list[bytes] = []
        self.unmerged: dict[bytes, list[bytes]] = {}
        """For each git directory, the paths whose conflicts have come with the other side's index."""
        self.source = ""
        """For a merge, the ref that it takes from."""

    def note_saved(self, directory: bytes, saved: list[Saved]) -> None:
        self._saved |= {(directory, each.saved_as): each.ref for each in saved}

    async def note_checkout(
        self,
        directory: bytes,
        base: GitFiles,
        result: GitFiles,
        theirs: GitFiles,
        commits: Commits,
        unstaged: list[bytes],
    ) -> None:
        self._unstaged.setdefault(directory, set()).update(name for name in unstaged if not name.endswith(b"/"))
        old, now, new = [await side.refs(directory) for side in (base, result, theirs)]
        former, own, commit = (refs.resolved(side, HEAD) for side in (old, now, new))
        if not own or commit in (own, former) or result.is_rebasing(directory) or await result.is_bare(directory):
            return
        branch = refs.target_of(now.get(HEAD)) or HEAD
        if not commit or await commits.contains(own, commit):
            if not self._is_merge and await commits.contains(own, former):
                self._behind.setdefault(directory, _Behind(branch, None, False))
            return
        names = [refs.target_of(new.get(HEAD)), *(name for _, name in self._saved)]
        is_kept = not self._is_merge and branch != (refs.target_of(new.get(HEAD)) or HEAD)  # the user has switched
        if (other := next((name for name in names if name and now.get(name) == commit), None)) and not is_kept:
            self._behind[directory] = _Behind(branch, other, await commits.contains(commit, own))

    async def worded(self, files: GitFiles, top: bytes, mount: str | None) -> list[str]:
        """`top` is the path of the `.git` in the tree. Without a mount, the commands are to be run at its root."""
        notes, told = [], set()
        here = "" if mount else ", at the root of a mount"
        root = posixpath.join(mount or ".", os.fsdecode(top[1:]))
        for directory, behind in self._behind.items():
            if directory in files.nodes:
                work_tree = await _work_tree(files, directory, root)
                cause, purpose, command = self._of_checkout(directory, behind, work_tree, root)
                notes.append(f"{_place(top, directory)}{cause} {purpose}{here}: {command}")
                told.add((common_of(directory), behind.other))
        for directory, unmerged in self.unmerged.items():
            named = listed([paths.as_text(name) for name in unmerged], 5)
            notes.append(
                f"{_place(top, directory)}The other side had not resolved its conflicts in {named}."
                " Its merge or rebase does not come, so resolve them here, or undo this and finish it there."
            )
        for (directory, saved_as), ref in self._saved.items():
            if (directory, saved_as) not in told and directory in files.nodes:
                git, name = _git(await _work_tree(files, directory, root)), os.fsdecode(saved_as)
                notes.append(
                    f"{_place(top, directory)}{_text(ref)} stays as it is. {self._whose()} saved as {_text(saved_as)}."
                    f" To make a branch of that{here}: {git} branch {shlex.join([posixpath.basename(name), name])}"
                )
        if left := sorted({top + path for path in self.settings_left}):
            names = [os.fsdecode(path[1:]) for path in left]
            if self._is_merge:
                place = ("-C", mount) if mount else ()
                command = shlex.join(["pgfs", *place, "restore", self.source, "--", *names])
                notes.append(
                    f"git's hooks and configuration are not merged, since they can run programs: {listed(names, 5)}."
                    f" To take the other side's, once you have read them: {command}"
                )
            else:
                notes.append(f"Someone has changed {listed(names, 5)} since, so the work's changes stay there.")
        return notes

    def _of_checkout(self, directory: bytes, behind: _Behind, work_tree: str, root: str) -> tuple[str, str, str]:
        git, branch, unstaged = _git(work_tree), _text(behind.branch), sorted(self._unstaged.get(directory, ()))
        add = f"{git} update-index --add --remove -- {shlex.join(map(os.fsdecode, unstaged))}"
        staging = [f"{git} add --update" if len(unstaged) > _MOST_NAMED else add] * bool(unstaged)
        if not behind.other:
            cause = f"{branch} keeps the commits of this work, since others have built on them."
            commit = f"{git} commit --allow-empty -m 'Revert earlier work'"
            return cause, "To commit the revert, with all that is staged", " && ".join([*staging, commit])
        other = shlex.quote(os.fsdecode(behind.other))
        if (common_of(directory), behind.other) in self._saved:
            cause = f"{branch} stays as it is. {self._whose()} saved as {_text(behind.other)}."
        else:
            cause = f"The checkout stays on {branch}, and its files have the changes of {_text(behind.other)}."
        if behind.is_ancestor:
            return cause, f"To move {branch} there", " && ".join([*staging, f"{git} reset --soft {other}"])
        merge_head = shlex.quote(posixpath.normpath(root + os.fsdecode(directory) + "/MERGE_HEAD"))
        message = shlex.quote(f"Merge {os.fsdecode(refs.short(behind.other))}")
        commands = [*staging, f"{git} rev-parse {other} >> {merge_head}", f"{git} commit -m {message}"]
        return cause, "To record the merge in git, with all that is staged", " && ".join(commands)

    def _whose(self) -> str:
        return "The other side's commits are" if self._is_merge else "The commits from before this work are"


async def _work_tree(files: GitFiles, directory: bytes, root: str) -> str:
    own = root + os.fsdecode(directory)
    if common_of(directory) != directory:
        relative = posixpath.dirname(os.fsdecode(await files.read(directory + b"/gitdir")).strip())
    elif await files.is_bare(directory):
        relative = "."
    else:
        relative = dict(config.settings(await files.read(directory + b"/config")) or ()).get("core.worktree", "..")
    return posixpath.normpath(posixpath.join(own, relative))


def _git(work_tree: str) -> str:
    return f"git -C {shlex.quote(work_tree)}"


def _place(top: bytes, directory: bytes) -> str:
    return "git: " if top + directory == b"/.git" else f"git, in {paths.spelled(top + directory)[1:]}: "


def _text(ref: bytes) -> str:
    return paths.as_text(ref.removeprefix(refs.BRANCHES))
