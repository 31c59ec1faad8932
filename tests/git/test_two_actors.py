"""Random git commands by two actors, and then a revert or a merge."""

import itertools
import random
import uuid

import pytest

from tests.support.effort import LONG, SEED
from tests.support.git import KINDS, commands_in, commit, step

# {n} is a new name, and {b} some branch. A command may fail, as people's do.
CAREFUL = [
    commit("{n}"), commit("{n}"), commit("{n}"),
    "echo {n} > {n}; git add {n}",
    "git branch {n}", "git tag {n}", "git checkout -qb {n}", "git checkout -q {b}", "git branch -qd {b}",
    "git merge -q --no-edit {b}",
    "echo {n} > {n}; git add {n}; git stash push -qm {n} -- {n}",
    "git -C {remote} commit -q --allow-empty -m {n}; git fetch -q {remote} main:refs/remotes/origin/main",
    "git status", "git gc -q", "git pack-refs --all",
    "git tag -am {n} {n}", "echo {n} > {n}; git add -N {n}", "git worktree add -qb {n} trees/{n}",
]  # fmt: skip
RECKLESS = [
    "git reset -q --hard HEAD~", "git reset -q --hard {b}", "git reset -q --hard", "git reset -q HEAD~",
    "git commit -q --amend --allow-empty -m {n}", "git rebase -q {b}",
    "git branch -qD {b}", "git branch -f {b} HEAD", "git branch -M {n}", "git tag | head -1 | xargs git tag -d",
    "git stash clear", "git stash drop -q", "git checkout -q --detach HEAD~",
    "git reflog expire --expire=now --all; git gc -q --prune=now",
    "git rebase -q -x false HEAD~", "git rebase --abort", "ls -d trees/* | head -1 | xargs git worktree remove -f",
]  # fmt: skip
PLACES = [".", ".", ".", "tree", "near/sub"]
"""The main checkout, a linked worktree and a submodule."""
EVERYWHERE = "for place in . tree near/sub; do (cd $place; {}); done".format
KEPT = EVERYWHERE("git rev-list --branches --tags --glob=refs/pgfs HEAD; git stash list --format=%H")
FILES = EVERYWHERE('git ls-files | sed "s|^|$place/|"')
ADDED = EVERYWHERE('git diff --cached --name-only --diff-filter=A | sed "s|^|$place/|"')
FSCK = EVERYWHERE("git -c advice.sparseIndexExpanded=false fsck --strict --no-dangling 2>&1; git status > /dev/null")
WRITE_TREES = EVERYWHERE("git write-tree || :")
"""With a sparse index, `git fsck` misses a tree after a plain `git add`."""


class Player:
    def __init__(self, pair, seed, remote):
        self.random, self.remote, self.names, self.script = random.Random(seed), remote, itertools.count(), []
        kind = self.random.choice(sorted(KINDS))
        pair.ours.sh(f"cd {remote}; {KINDS[kind]}; {commit('far-first')}")
        self.start = (
            f"{KINDS[kind]}; git -c protocol.file.allow=always submodule -q add {remote} near/sub; git commit -qm sub;"
            f" {commit('first')}; {commit('second')}; git branch old HEAD~; git worktree add -qb linked tree"
        )

    def command(self, mount, commands):
        place = self.random.choice(PLACES)
        branches = mount.sh(f"git -C {place} for-each-ref refs/heads --format='%(refname:short)'").split()
        branch, number = self.random.choice(branches or "-"), next(self.names)
        command = self.random.choice(commands).format(n=f"n{number}", b=branch, remote=self.remote)
        # With the real time, whether a rebase changes a commit's id would depend on the machine's speed.
        return f"export GIT_COMMITTER_DATE='@{3_000_000_000 + number} +0000'; cd {place}; {command}"

    def play(self, mount, commands, actor=None):
        command = self.command(mount, commands)
        self.script.append(f"{mount.path.name} {actor or 'person'}: {command}")
        mount.sh(f'export PGFS_ACTOR={actor or "person"}; exec bash -c "({command}) || :"')


def lines(mount, script):
    return set(mount.sh(script).split())


def check(mount, warnings, commits, staged, script):
    """Also after each command that the edit has offered."""
    script = "\n".join([*script, *warnings])
    for command in [":", *commands_in(warnings)]:
        mount.sh(command)
        assert mount.sh(FSCK) == "", script
        assert commits - lines(mount, KEPT) == set(), script
        assert staged - lines(mount, FILES) == set(), script


@pytest.mark.parametrize("seed", range(SEED, SEED + 4 * LONG))
def test_a_revert_keeps_the_other_actors_work_and_brings_back_what_was_destroyed(pair, tmp_path, seed):
    player, mount, agent = Player(pair, seed, tmp_path), pair.ours, uuid.uuid4().hex
    mount.sh(player.start)
    commits, staged, seen = lines(mount, KEPT), set(), set()
    mount.sh(f"export PGFS_ACTOR={agent}; exec touch arrived")
    for _ in range(20):
        seen |= (reachable := lines(mount, KEPT))
        if player.random.random() < 0.5:
            player.play(mount, CAREFUL + RECKLESS * 2, agent)
            continue
        before = lines(mount, FILES)
        player.play(mount, CAREFUL)
        after, kept = lines(mount, FILES), lines(mount, KEPT)
        commits = (commits - reachable) | ((commits | (kept - seen)) & kept)
        staged = (staged - (before - after)) | ((after - before) & lines(mount, ADDED))
    mount.sh(WRITE_TREES)
    check(mount, pair.main.revert(actor=agent, prefer="ours").warnings, commits, staged, player.script)


@pytest.mark.parametrize("seed", range(SEED, SEED + 4 * LONG))
def test_a_merge_keeps_our_work_and_brings_theirs(pair, tmp_path, seed):
    player = Player(pair, seed, tmp_path)
    pair.diverge(player.start)
    base = lines(pair.ours, KEPT)
    for mount in player.random.choices([pair.ours, pair.theirs], k=20):
        player.play(mount, CAREFUL * 2 + RECKLESS)
    commits = (lines(pair.ours, KEPT) | lines(pair.theirs, KEPT)) - base
    staged = {path for path in lines(pair.ours, ADDED) if "/n" in path}
    branch = pair.ours.sh("git branch --show-current")
    pair.ours.sh(WRITE_TREES)
    check(pair.ours, pair.main.merge("side", prefer="ours").warnings, commits, staged, player.script)
    assert pair.ours.sh("git branch --show-current") == branch


@pytest.mark.parametrize("seed", range(SEED, SEED + 3 * LONG))
def test_one_step_is_reverted_and_that_is_undone_after_more_work(pair, tmp_path, seed):
    player, mount = Player(pair, seed, tmp_path), pair.ours
    mount.sh(player.start)
    for _ in range(6):
        player.play(mount, CAREFUL)
    commits = lines(mount, KEPT)
    script = "; ".join(f"({player.command(mount, RECKLESS)}) || :" for _ in range(3))
    player.script.append(f"the step: {script}")
    number = step(pair, f"touch arrived; {script}")
    seen = commits | lines(mount, KEPT)
    for _ in range(4):
        player.play(mount, CAREFUL)
    own = lines(mount, KEPT) - seen
    mount.sh(WRITE_TREES)
    edit = pair.main.revert(number, prefer="ours")
    check(mount, [], commits | own, set(), player.script)
    player.play(mount, ["git gc -q --prune=now", "git pack-refs --all", "git status"])
    check(mount, pair.main.undo(edit.version, prefer="ours").warnings, own, set(), player.script)
