"""Merges the refs of one repository by their values, with the HEAD of each of its worktrees."""

import re
from typing import NamedTuple

from pgfs.history.git.git_files import GitFiles
from pgfs.history.git.objects import Commits
from pgfs.model import paths
from pgfs.model.git import refs
from pgfs.model.git.refs import BRANCHES, HEAD, STASH, Refs

SAVED = b"refs/pgfs/"

_COPIES = (refs.REMOTES, b"refs/prefetch/")
"""The next fetch brings these up to date."""
_OF_CHECKOUT = (b"refs/bisect/", b"refs/rewritten/", b"refs/worktree/")
_REBASED = (b"/rebase-merge/head-name", b"/rebase-apply/head-name")
_BRANCHES_SEARCHED = 50


class Saved(NamedTuple):
    """A value that its ref could not get, and that no other branch was known to contain."""

    ref: bytes
    saved_as: bytes

    @classmethod
    def of(cls, ref: bytes, value: bytes) -> "Saved":
        """The name depends on the value, so that it never replaces another."""
        return cls(ref, SAVED + re.sub(rb"\W+", b"-", refs.short(ref))[:100] + b"-" + value[:10])


class RefMerge:
    """`worktrees` are the git directories that share these refs, including their own."""

    def __init__(
        self, base: GitFiles, ours: GitFiles, theirs: GitFiles, common: bytes, worktrees: list[bytes], commits: Commits
    ) -> None:
        self._base, self._ours, self._theirs = base, ours, theirs
        self._common, self._worktrees, self._commits = common, worktrees, commits
        self._wanted: dict[bytes, bytes | None] = {}
        self._contested: Refs = {}
        self._heads: dict[bytes, bytes] = {}
        self.saved: list[Saved] = []
        self.followed: set[bytes] = set()
        """The worktrees that end up on their side's branch and commit."""

    async def apply(self, result: GitFiles, is_merge: bool) -> None:
        """`result` must have the refs of ours. If it is no merge, it takes work back."""
        old, mine, new = [await each.own_refs(self._common) for each in (self._base, self._ours, self._theirs)]
        rebased = await self._being_rebased(is_merge)
        for name in (old.keys() | new.keys()) - {HEAD, STASH}:
            value = new.get(name)
            if value in (old.get(name), mine.get(name)) or (is_merge and name.startswith(_OF_CHECKOUT)):
                continue
            is_free = mine.get(name) == old.get(name) and name not in rebased
            if is_free and not (is_merge and await self._was_passed_over(name, mine, new)):
                self._wanted[name] = value
            elif value and not await self._commits.contains(mine.get(name) or old.get(name), value):
                self._contested[name] = value
        self._refuse_clashes(mine)
        for directory in self._worktrees:
            await self._decide_head(directory, mine, is_merge)
        if not is_merge:
            await self._keep_merged_branches(old, mine, new)
        for name, value in sorted(self._contested.items()):
            if refs.is_id(value) and not name.startswith(_COPIES):
                self._save(name, value)
        await self._write(result)
        for directory in self._worktrees:
            now, theirs = await result.refs(directory), await self._theirs.refs(directory)
            if (now.get(HEAD), refs.resolved(now, HEAD)) == (theirs.get(HEAD), refs.resolved(theirs, HEAD)):
                self.followed.add(directory)

    async def _being_rebased(self, is_merge: bool) -> set[bytes]:
        """These branches must not move: `git rebase --abort` would put them back, and `--continue` would fail."""
        found = set()
        for path in (directory + name for directory in self._worktrees for name in _REBASED):
            old, mine, new = [await side.read(path) for side in (self._base, self._ours, self._theirs)]
            if is_merge or mine != old or mine == new:  # or else the rebase is being taken back
                found.add(mine.strip())
        return found

    async def _was_passed_over(self, name: bytes, mine: Refs, new: Refs) -> bool:
        """Whether they merged our tree earlier and kept their own value, so that it lacks our commits."""
        if not (value := mine.get(name)) or Saved.of(name, value).saved_as not in new:
            return False
        return not await self._commits.contains(new.get(name), value)

    def _refuse_clashes(self, mine: Refs) -> None:
        """git cannot have both `a` and `a/b`."""
        if added := [(name, value) for name, value in self._wanted.items() if value and name not in mine]:
            staying = {b"/" + name for name in mine if self._wanted.get(name, True)}
            directories = {above for name in staying for above in paths.upwards(name)}
            for name, value in added:
                if b"/" + name in directories or paths.is_within(b"/" + name, staying):
                    self._contested[name] = value
                    del self._wanted[name]

    async def _decide_head(self, directory: bytes, common: Refs, is_merge: bool) -> None:
        old, mine, new = [await each.refs(directory) for each in (self._base, self._ours, self._theirs)]
        head, theirs, commit = mine.get(HEAD), new.get(HEAD), refs.resolved(new, HEAD)
        is_as_base = (head, refs.resolved(mine, HEAD)) == (old.get(HEAD), refs.resolved(old, HEAD))
        if theirs and is_merge:
            if is_as_base and commit and head != commit and not refs.target_of(head):
                head = self._heads[directory] = commit
        elif theirs and is_as_base and head != theirs:
            target = refs.target_of(theirs)
            if not (target and commit) or self._wanted.get(target, common.get(target)):  # or it has been deleted since
                head = self._heads[directory] = theirs
        branch = refs.target_of(head)
        if branch and self._wanted.get(branch, True) is None and (is_merge or head != theirs):
            del self._wanted[branch]  # it is checked out
        if theirs and refs.is_id(theirs) and theirs not in (head, old.get(HEAD)):
            tips = [self._wanted.get(branch, common.get(branch)) if branch else head, *self._branches(common)]
            if not await self._any_contains(tips, theirs):
                self._save(HEAD, theirs)

    async def _keep_merged_branches(self, old: Refs, mine: Refs, new: Refs) -> None:
        """Someone may have deleted a branch because the work had merged it. Its commits are not the work's."""
        dropped = [mine.get(name) for name in self._wanted if name.startswith(BRANCHES)]
        for name, value in old.items() if dropped else ():
            is_deleted = name.startswith(BRANCHES) and name not in mine and new.get(name) == value
            if is_deleted and await self._any_contains(dropped, value):
                self._contested |= {} if await self._any_contains(self._branches(mine), value) else {name: value}

    def _branches(self, mine: Refs) -> list[bytes | None]:
        final: dict[bytes, bytes | None] = {**mine, **self._wanted}
        return [value for name, value in final.items() if name.startswith(BRANCHES)][:_BRANCHES_SEARCHED]

    async def _any_contains(self, tips: list[bytes | None], commit: bytes) -> bool:
        for tip in dict.fromkeys(tips):
            if await self._commits.contains(tip, commit):
                return True
        return False

    def _save(self, name: bytes, value: bytes) -> None:
        self.saved.append(saved := Saved.of(name, value))
        self._wanted[saved.saved_as] = value

    async def _write(self, result: GitFiles) -> None:
        top, deleted = self._common + b"/", {name for name, value in self._wanted.items() if value is None}
        log, stash = refs.merged_stash(
            *[await each.read(top + b"logs/" + STASH) for each in (self._base, self._ours, self._theirs)]
        )
        if log != refs.merged_stash(b"", await self._ours.read(top + b"logs/" + STASH), b"")[0]:
            result.write(top + b"logs/" + STASH, log)
        if log or await self._ours.read(top + b"logs/" + STASH):
            self._wanted[STASH] = stash
            deleted.update([STASH] * (stash is None))
        packed = await result.read(top + b"packed-refs")
        is_as_base = packed == await self._base.read(top + b"packed-refs")
        may_be_damaged = is_as_base and packed != await self._theirs.read(top + b"packed-refs")
        if (deleted or may_be_damaged) and (rest := refs.packed_without(packed, deleted)) != packed:
            result.write(top + b"packed-refs", rest)
        for name in deleted:
            result.put(top + name, None)
            result.put(top + b"logs/" + name, None)
        present = await result.own_refs(self._common)
        for name, value in self._wanted.items():
            if value is not None and present.get(name) != value:
                result.write(top + name, value + b"\n")
        for directory, value in self._heads.items():
            result.write(directory + b"/" + HEAD, value + b"\n")
