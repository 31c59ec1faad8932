"""What a fork or a rollback must not take along: git's locks, and its paths to the original."""

import pytest

from tests.support.git import KINDS, START, commands_in, commit, state, step

LOCKS = ".git/index.lock .git/refs/heads/main.lock .git/packed-refs.lock .git/packed-refs.new sub/.git/HEAD.lock"
LOCKED = f"{START}; git init -q sub; mkdir .git/kept; touch {LOCKS} yarn.lock .git/kept/Cargo.lock"
FIND = "find . -name '*.lock' -o -name '*.new' | sort | xargs"
UNLOCKED = "./.git/kept/Cargo.lock ./yarn.lock\n"


def test_a_lock_does_not_come_back(pair):
    pair.ours.sh(LOCKED)
    locked = pair.main.version()
    pair.side.rollback("main")
    assert pair.theirs.sh(FIND) == UNLOCKED
    pair.ours.sh(f"rm {LOCKS}")
    assert pair.main.rollback(locked, dry_run=True).changes == []
    for going_back in (lambda: pair.main.rollback(locked), lambda: pair.main.restore(locked, ".")):
        going_back()
        assert pair.ours.sh(f"{commit('second')}; {FIND}") == UNLOCKED
    pair.main.fork("locked", at=locked)
    assert "index.lock" not in pair.ours.run("ls", "locked", ".git").stdout
    assert "index.lock" in pair.ours.run("ls", locked, ".git").stdout


def test_a_revert_brings_back_no_lock(pair):
    pair.ours.sh(LOCKED)
    pair.main.revert(step(pair, "rm -rf .git sub"))
    assert pair.ours.sh(FIND) == UNLOCKED


def test_a_commit_that_waits_for_its_editor_survives_a_rollback(pair):
    editor = "pgfs savepoint editing; echo x > other; pgfs rollback editing; echo message >"
    pair.ours.sh(f"{START}; echo 2 > first; GIT_EDITOR='{editor}' git commit -qa")
    assert state(pair.ours) == "main message first"


@pytest.mark.parametrize("kind", ["plain", "SHA-256", "split index"])
def test_the_fork_of_a_linked_worktree_has_a_repository_of_its_own(mount, kind):
    mount.sh(f"mkdir ../repo; cd ../repo; {KINDS[kind]}; {commit('first')}; git config remote.r.url /secret")
    mount.sh("git -C ../repo worktree add -qb topic $PWD; echo s > staged; git add staged")
    assert mount.run("fork", "try", "--mount", "../try").stderr == ""
    assert (
        mount.sh(f"cd ../try; {commit('forked')}; git remote get-url r; grep -c secret .git/config || :")
        == "/secret\n0\n"
    )
    assert state(mount, "../try") == "topic forked first A  staged"
    assert state(mount) == "topic first A  staged"
    for _ in range(2):
        mount.sh(commands_in([mount.run("merge", "try").stderr])[0])
        assert state(mount) == "topic first A  staged ?? forked"
        mount.sh("pgfs -C ../try merge main")
        assert state(mount, "../try") == "topic forked first A  staged"
    assert mount.sh("git log --branches='merged-*' --topo-order --format=%s").split() == ["forked", "first"]
    mount.sh("pgfs unmount ../try")


def test_a_worktree_inside_the_tree_belongs_to_the_fork(mount):
    mount.sh(f"{START}; git worktree add -qb topic deep/t; git worktree add -qb outside ../outside")
    mount.sh(f"pgfs fork try --mount ../try; cd ../try/deep/t; {commit('forked')}")
    assert (state(mount, "deep/t"), state(mount, "../try/deep/t")) == ("topic first", "topic forked first")
    mount.sh("pgfs unmount ../try")
