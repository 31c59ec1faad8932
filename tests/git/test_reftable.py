"""The newest git, with repositories that keep their refs in a reftable."""

import pytest

from tests.git import test_export, test_merge, test_revert, test_two_actors
from tests.support import programs
from tests.support.effort import LONG, SEED
from tests.support.git import START, commit, state, step


@pytest.fixture(autouse=True)
def reftables(pair, monkeypatch):
    environment = pair.ours.machine.environment
    monkeypatch.setitem(environment, "PATH", f"{programs.CACHE}/git/bin:{environment['PATH']}")
    monkeypatch.setitem(environment, "GIT_DEFAULT_REF_FORMAT", "reftable")


@pytest.mark.parametrize(
    "check",
    [
        test_revert.test_a_checkout_goes_back_unless_someone_has_committed_there,
        test_revert.test_lost_commits_are_saved_if_the_branch_has_moved_on,
        test_revert.test_each_entry_of_the_stash_counts_by_itself,
        test_revert.test_a_worktree_comes_back_with_its_branch,
        test_revert.test_a_rebase_that_the_work_left_unfinished_is_gone,
        test_merge.test_the_checked_out_branch_stays,
        test_merge.test_git_status_is_nothing_to_merge,
    ],
    ids=lambda check: check.__name__,
)
def test_it_is_like_any_other_repository(pair, check):
    check(pair)
    assert pair.ours.sh("git rev-parse --show-ref-format") == "reftable\n"


def test_what_happens_to_a_branch_is_told(pair):
    pair.ours.sh(START)
    number = step(pair, commit("second"))
    old, new = pair.ours.sh("git log --reverse --format=%h").split()
    assert f"main moved from {old} to {new}" in pair.ours.run("diff", "--stat", "--task", "last").stdout
    assert f"main moved from {new} to {old}" in pair.ours.run("revert", "--step", number, "--dry-run").stdout


def test_sha_256_and_an_export_work(pair, tmp_path):
    test_merge.test_commits_come_while_staged_work_and_other_branches_stay(pair, "SHA-256")
    pair.empty()
    test_export.test_a_fork_becomes_a_branch_that_can_be_pushed(pair, tmp_path, "plain")


@pytest.mark.parametrize(
    "damage",
    ["rm -rf .git", "rm -r .git/reftable", "echo junk > .git/HEAD", "git refs migrate --ref-format=files"],
)
def test_many_refs_and_their_logs_come_back(pair, damage):
    many = "seq 700 | sed 's|.*|create refs/heads/b& HEAD|' | TZ=Asia/Kathmandu git update-ref -m many --stdin"
    pair.ours.sh(f"{START}; {many}; {commit('second')}; git tag -am tag v1; git gc -q")
    seen = "git rev-parse --show-ref-format; git show-ref -d; git log -g --all --date=iso --format='%H %gd %gn %gs'"
    before = pair.ours.sh(seen)
    pair.main.revert(step(pair, damage))
    assert pair.ours.sh(seen) == before
    pair.ours.sh(f"{commit('third')}; git gc -q")
    assert state(pair.ours) == "main third second first"


@pytest.mark.parametrize("seed", range(SEED, SEED + LONG))
def test_random_commands(pair, tmp_path, seed):
    for name in ("revert", "merge"):
        (tmp_path / name).mkdir()
    test_two_actors.test_a_revert_keeps_the_other_actors_work_and_brings_back_what_was_destroyed(
        pair, tmp_path / "revert", seed
    )
    pair.empty()
    test_two_actors.test_a_merge_keeps_our_work_and_brings_theirs(pair, tmp_path / "merge", seed)
