"""Commits a work tree onto its own HEAD, and stores the result as a branch of another repository.

git does the work, so that ignore rules, line endings and the user's own filters apply as in any commit. An agent may
have written either repository's configuration or hooks. So git runs in a temporary repository, which has neither.
"""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pgfs.errors import PgfsError, UsageError
from pgfs.model.git import config
from pgfs.util.text import listed

_HARMLESS = re.compile(
    r"core\.(repositoryformatversion|filemode|symlinks|ignorecase|autocrlf|eol|excludesfile|attributesfile"
    r"|sharedrepository)|extensions\.(objectformat|refstorage)|(user|author|committer)\.(name|email)"
)
_SHARED = ("refs", "packed-refs", "logs", "reftable", "shallow")
_KEPT_VARIABLES = ("GIT_AUTHOR_", "GIT_COMMITTER_", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM")


class Made(NamedTuple):
    commit: str
    is_new: bool
    """The tree had changes that were not committed."""
    warnings: list[str]


class _Repository(NamedTuple):
    work_tree: Path
    directory: Path
    common: Path
    """It differs from `directory` in a linked worktree."""

    @classmethod
    def at(cls, work_tree: Path) -> "_Repository":
        asked = ("rev-parse", "--path-format=absolute", "--git-dir", "--git-common-dir")
        return cls(work_tree, *map(Path, _git(work_tree, work_tree / ".git", *asked).splitlines()))

    def settings(self) -> list[tuple[str, str, str]]:
        """Each one's scope, key and value."""
        words = _git(self.work_tree, self.directory, "config", "--list", "--show-scope", "-z").split("\0")
        pairs = (word.partition("\n") for word in words[1::2])
        return [
            (scope, key, value if has else "true") for scope, (key, has, value) in zip(words[::2], pairs, strict=False)
        ]


def make(source: Path, destination: Path, name: str, message: str, admit: Callable[[list[str]], None]) -> Made:
    """Both paths are work trees. Only objects and the one ref are written to the destination's repository.

    `admit` is called with the names of the uncommitted files, before git stores any of them.
    """
    theirs, ours = _Repository.at(source), _Repository.at(destination)
    with tempfile.TemporaryDirectory(prefix="pgfs-git-") as temporary:
        scratch = _Scratch(Path(temporary), theirs, ours)
        ref = scratch.new_ref(name)
        head = _git(source, theirs.directory, "rev-parse", "--quiet", "--verify", "HEAD", may_fail=True).strip()
        warnings = scratch.stage_all(admit)
        tree = scratch.git("write-tree").strip()
        is_new = not head or tree != scratch.git("rev-parse", f"{head}^{{tree}}").strip()
        parents = ("-p", head) if head else ()
        commit = scratch.git("commit-tree", *parents, tree, given=message + "\n").strip() if is_new else head
        scratch.deliver(commit, ref)
    return Made(commit, is_new, warnings)


class _Scratch:
    """A repository with their index and work tree, our refs, and the objects of both."""

    def __init__(self, directory: Path, theirs: _Repository, ours: _Repository) -> None:
        self._directory, self._theirs, self._ours = directory, theirs, ours
        for name in ("objects/info", "info"):
            (directory / name).mkdir(parents=True)
        stores = (os.fsencode(each.common / "objects") + b"\n" for each in (ours, theirs))
        (directory / "objects/info/alternates").write_bytes(b"".join(stores))
        (directory / "HEAD").write_text("ref: refs/heads/.invalid\n")
        for name in _SHARED:
            if (ours.common / name).exists():
                (directory / name).symlink_to(ours.common / name)
        for file in (*theirs.directory.glob("index"), *theirs.directory.glob("sharedindex.*")):
            shutil.copy2(file, directory)  # by its time, git tells which entries it cannot trust
        for file in (*theirs.common.glob("info/exclude"), *theirs.common.glob("info/attributes")):
            shutil.copyfile(file, directory / "info" / file.name)
        own = ours.settings()
        filters = {(scope in ("global", "system"), key.rpartition(".")[0]) for scope, key, _ in own + theirs.settings()}
        self._filters = [name for _, name in filters if name.startswith("filter.") and (True, name) not in filters]
        # Without its filter a file could be committed unencrypted, so git must fail on it.
        settings = [(key, value) for _, key, value in own if _HARMLESS.fullmatch(key)]
        settings += [(f"{name}.required", "true") for name in self._filters]
        settings += [("core.hookspath", os.devnull), ("core.fsmonitor", ""), ("core.logallrefupdates", "true")]
        (directory / "config").write_bytes(config.written(settings))

    def git(self, *arguments: str, given: str = "", may_fail: bool = False) -> str:
        return _git(self._theirs.work_tree, self._directory, *arguments, given=given, may_fail=may_fail)

    def new_ref(self, name: str) -> str:
        ref = f"refs/heads/{name}"
        if self.git("check-ref-format", "--branch", name, may_fail=True) != name + "\n":
            raise UsageError(f"{name!r} is not a valid name for a git branch.", "use a name such as fix/price")
        if self.git("rev-parse", "--quiet", "--verify", ref, may_fail=True):
            raise PgfsError(
                f"The git branch {name} exists already.", "give another name, or delete it with git branch -D"
            )
        for other in self.git("for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads").split("\n"):
            if other.startswith(f"{name}/") or name.startswith(f"{other}/"):
                raise PgfsError(f"git cannot have a branch {name} beside the branch {other}.", "give another name")
        return ref

    def stage_all(self, admit: Callable[[list[str]], None]) -> list[str]:
        """As `git add --all`, which would run git inside each submodule, under that one's configuration."""
        words = self.git("diff-files", "--name-status", "-z", "--ignore-submodules=dirty").split("\0")
        changes = list(zip(words[::2], words[1::2], strict=False))
        self.git("update-index", "--force-remove", "-z", "--stdin", given=_joined([p for c, p in changes if c == "D"]))
        untracked = self.git("ls-files", "--others", "--exclude-standard", "-z").split("\0")[:-1]
        nested = [path for path in untracked if path.endswith("/")]
        files = [path for change, path in changes if change != "D"] + [p for p in untracked if not p.endswith("/")]
        admit(files)
        try:
            self.git("update-index", "--add", "--remove", "--replace", "-z", "--stdin", given=_joined(files))
        except PgfsError as error:
            if not (self._filters and "filter" in error.cause):
                raise
            raise PgfsError(
                f"A file needs a filter of the repository's own, which pgfs does not run: {error.cause}",
                "commit that file with git first, as in: pgfs run --branch BRANCH -- git commit --all",
            ) from None
        return [
            f"Left out the nested {'repository' if len(nested) == 1 else 'repositories'} {listed(nested, 5)}."
        ] * bool(nested)

    def deliver(self, commit: str, ref: str) -> None:
        wanted = f"{commit}\n--not\n" + self.git("for-each-ref", "--format=%(objectname)")
        (packs := self._ours.common / "objects/pack").mkdir(exist_ok=True)
        (own := self._directory / "objects/pack").mkdir(exist_ok=True)
        options = ("--quiet", "--revs", "--non-empty", "--delta-base-offset")
        try:
            self.git("pack-objects", *options, f"{own}/pack", given=wanted)
        except PgfsError:
            if not (self._theirs.common / "shallow").exists():
                raise
            raise PgfsError(
                "That tree's history is shallow, and this repository lacks the commits before it.",
                "fetch them in either repository, as in: pgfs run --branch BRANCH -- git fetch --unshallow",
            ) from None
        for store in (each / "lfs/objects" for each in (self._theirs.common, self._directory)):
            if store.is_dir():
                shutil.copytree(store, self._ours.common / "lfs/objects", copy_function=_copy_new, dirs_exist_ok=True)
        for file in sorted(own.iterdir(), key=lambda file: file.suffix == ".idx"):  # git finds a pack by its index
            _copy_new(file, packs / file.name)
        self.git("update-ref", "-m", "pgfs export", ref, commit, "")


def _git(work_tree: Path, directory: Path, *arguments: str, given: str = "", may_fail: bool = False) -> str:
    environment = {k: v for k, v in os.environ.items() if not k.startswith("GIT_") or k.startswith(_KEPT_VARIABLES)}
    command = ["git", f"--git-dir={directory}", f"--work-tree={work_tree}", *arguments]
    try:
        done = subprocess.run(command, cwd=work_tree, env=environment, input=os.fsencode(given), capture_output=True)
    except FileNotFoundError:
        raise PgfsError("git is not installed.", "install git 2.31 or later") from None
    if done.returncode and not may_fail:
        reason = os.fsdecode(done.stderr).strip().rpartition("\n")[2].removeprefix("fatal: ")
        is_nameless = arguments[0] == "commit-tree" and re.search("email|ident", reason)
        hint = "set user.name and user.email with git config" if is_nameless else "git fsck checks the repository"
        raise PgfsError(f"git {arguments[0]} failed: {reason.rstrip('.')}.", hint)
    return "" if done.returncode else os.fsdecode(done.stdout)


def _joined(names: list[str]) -> str:
    return "".join(name + "\0" for name in names)


def _copy_new(source: str | Path, destination: str | Path) -> None:
    """An object counts as whole once it has its name."""
    if not (target := Path(destination)).exists():
        shutil.copy(source, partial := target.with_name(f"tmp_{target.name}"))
        partial.rename(target)
