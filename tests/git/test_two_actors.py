"""Random git commands by two actors, and then a revert or a merge."""

import itertools
import random
import uuid

import pytest

from tests.support.effort import LONG, SEED
from tests.support.git import KINDS, commands_in, commit

# {n} is a new name, and {b} some branch. A command may fail, as people's do.
CAREFUL = [
    commit("{n}"), commit("{n}"), commit("{n}"),
    "echo {n} > {n}; git add {n}",
    "git branch {n}", "git tag {n}", "git checkout -qb {n}", "git checkout -q {b}", "git branch -qd {b}",
    "git merge -q --no-edit {b}",
    "echo {n} > {n}; git add {n}; git stash push -qm {n} -- {n}",
    "git -C {remote} commit -q --allow-empty -m {n}; git fetch -q {remote} main:refs/remotes/origin/main",
    "git status", "git gc -q", "git pack-refs --all",
]  # fmt: skip
RECKLESS = [
    "git reset -q --hard HEAD~", "git reset -q --hard {b}", "git reset -q --hard", "git reset -q HEAD~",
    "git commit -q --amend --allow-empty -m {n}", "git rebase -q {b}",
    "git branch -qD {b}", "git branch -f {b} HEAD", "git branch -M {n}", "git tag | head -1 | xargs git tag -d",
    "git stash clear", "git stash drop -q", "git checkout -q --detach HEAD~",
    "git reflog expire --expire=now --all; git gc -q --prune=now",
]  # fmt: skip
KEPT = "git rev-list --branches --tags --glob=refs/pgfs HEAD; git stash list --format=%H"


class Player:
    def __init__(self, pair, seed, remote):
        self.random, self.remote, self.names, self.script = random.Random(seed), remote, itertools.count(), []
        kind = self.random.choice(sorted(KINDS))
        pair.ours.sh(f"cd {remote}; {KINDS[kind]}; {commit('far-first')}")
        self.start = f"{KINDS[kind]}; {commit('first')}; {commit('second')}; git branch old HEAD~"

    def play(self, mount, commands, actor=None):
        branch = self.random.choice(mount.sh("git for-each-ref refs/heads --format='%(refname:short)'").split() or "-")
        command = self.random.choice(commands).format(n=f"n{next(self.names)}", b=branch, remote=self.remote)
        self.script.append(f"{mount.path.name} {actor or 'person'}: {command}")
        mount.sh(f'export PGFS_ACTOR={actor or "person"}; exec bash -c "({command}) || :"')


def lines(mount, script):
    return set(mount.sh(script).split())


def check(mount, edit, commits, staged, script):
    """Also after each command that the edit has offered."""
    for command in [":", *commands_in(edit.warnings)]:
        mount.sh(command)
        assert mount.sh("git fsck --strict --no-dangling 2>&1; git status > /dev/null") == "", script
        assert commits - lines(mount, KEPT) == set(), script
        assert staged - lines(mount, "git ls-files") == set(), script


@pytest.mark.parametrize("seed", range(SEED, SEED + 6 * LONG))
def test_a_revert_keeps_the_other_actors_work_and_brings_back_what_was_destroyed(pair, tmp_path, seed):
    player, mount, agent = Player(pair, seed, tmp_path), pair.ours, uuid.uuid4().hex
    mount.sh(player.start)
    commits, staged, seen = lines(mount, KEPT), set(), set()
    mount.sh(f"export PGFS_ACTOR={agent}; exec touch arrived")
    for _ in range(20):
        seen |= lines(mount, KEPT)
        if player.random.random() < 0.5:
            player.play(mount, CAREFUL + RECKLESS * 2, agent)
            continue
        before, reachable = lines(mount, "git ls-files"), lines(mount, KEPT)
        player.play(mount, CAREFUL)
        after = lines(mount, "git ls-files")
        commits = (commits - reachable) | ((commits | (lines(mount, KEPT) - seen)) & lines(mount, KEPT))
        staged = (staged - (before - after)) | ((after - before) & lines(mount, "git diff --cached --name-only"))
    check(mount, pair.main.revert(actor=agent, prefer="ours"), commits, staged, "\n".join(player.script))


@pytest.mark.parametrize("seed", range(SEED, SEED + 6 * LONG))
def test_a_merge_keeps_our_work_and_brings_theirs(pair, tmp_path, seed):
    player = Player(pair, seed, tmp_path)
    pair.diverge(player.start)
    base = lines(pair.ours, KEPT)
    for mount in player.random.choices([pair.ours, pair.theirs], k=20):
        player.play(mount, CAREFUL * 2 + RECKLESS)
    commits = (lines(pair.ours, KEPT) | lines(pair.theirs, KEPT)) - base
    staged = lines(pair.ours, "git diff --cached --name-only --diff-filter=A") - {"first", "second"}
    branch = pair.ours.sh("git branch --show-current")
    check(pair.ours, pair.main.merge("side", prefer="ours"), commits, staged, "\n".join(player.script))
    assert pair.ours.sh("git branch --show-current") == branch
