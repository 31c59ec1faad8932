"""Merging two sides of a repository."""

import pytest

from tests.support.git import KINDS, START, commands_in, commit, state


def follow(mount, edit):
    for command in commands_in(edit.warnings):
        mount.sh(f"cd /; {command}")


@pytest.mark.parametrize("kind", KINDS)
def test_commits_come_while_staged_work_and_other_branches_stay(pair, kind):
    pair.diverge(
        f"{KINDS[kind]}; {commit('first')}",
        "echo s > staged; git add staged; git branch own",
        f"{commit('theirs')}; git tag -am tag v1; git gc -q",
    )
    edit = pair.main.merge("side")
    assert (edit.warnings, edit.repositories_left) == ([], [])
    merged = f"main theirs first {'far ' * (kind == 'sparse index')}A  staged"
    assert (state(pair.ours), pair.ours.sh("git branch; git tag")) == (merged, "* main\n  own\nv1\n")
    pair.ours.sh("git branch later")
    pair.main.undo()
    assert state(pair.ours) == merged.replace("theirs ", "")
    assert pair.ours.sh("git branch; git tag") == "  later\n* main\n  own\n"


def test_git_status_is_nothing_to_merge(pair):
    pair.diverge(START, theirs="touch -d 2001-01-01 first; git status")
    assert pair.main.merge("side").changes == []


def test_the_checked_out_branch_stays(pair):
    pair.diverge(START, theirs=f"git checkout -qb feat; {commit('theirs')}; git branch -qD main")
    edit = pair.main.merge("side")
    assert state(pair.ours) == "main first A  theirs"
    assert pair.ours.sh("git log --format=%s feat").split() == ["theirs", "first"]
    follow(pair.ours, edit)
    assert state(pair.ours) == "main theirs first"


@pytest.mark.parametrize("checkout", [":", "git checkout -qb feat", "git checkout -q --detach"])
def test_when_both_have_committed_the_command_records_the_merge(pair, checkout):
    name = '"it\'s *"'
    pair.diverge(
        f"mkdir 'a b'; cd 'a b'; {START}; seq 9 > {name}; git add .; git commit -qm lines",
        f"cd 'a b'; sed -i s/1/one/ {name}; git commit -qam ours",
        f"cd 'a b'; {checkout}; sed -i s/9/nine/ {name}; git commit -qam edit; {commit('new')}; echo more >> new",
    )
    heads = [mount.sh("git -C 'a b' rev-parse HEAD") for mount in (pair.ours, pair.theirs)]
    edit = pair.main.merge("side")
    assert len(edit.warnings) == 1
    assert pair.ours.sh("git -C 'a b' rev-parse HEAD") == heads[0]
    follow(pair.ours, edit)
    assert pair.ours.sh("cd 'a b'; git fsck; git rev-parse HEAD^1 HEAD^2; git status -s") == "".join(heads) + " M new\n"
    assert pair.ours.sh(f"git -C 'a b' show HEAD:{name} | xargs") == "one 2 3 4 5 6 7 8 nine\n"


def test_merging_back_moves_their_branch_only_once_it_has_their_commits(pair):
    pair.diverge(START, commit("ours"), commit("theirs"))
    edit = pair.main.merge("side")
    pair.side.merge("main")
    assert state(pair.theirs) == "main theirs first A  ours"
    follow(pair.ours, edit)
    follow(pair.theirs, pair.side.merge("main"))
    assert pair.theirs.sh("git status -s; git rev-parse HEAD") == pair.ours.sh("git rev-parse HEAD")


def test_hooks_and_configuration_come_only_when_asked_for(pair, tmp_path):
    trap = f"echo 'touch {tmp_path}/ran' > .git/hooks/post-index-change; chmod +x .git/hooks/post-index-change"
    trap += f"; git config core.fsmonitor 'touch {tmp_path}/ran'; git config include.path other"
    pair.diverge(START, theirs=f"{commit('theirs')}; {trap}; mkdir new; cd new; {START}; git remote add r /r; {trap}")
    edit = pair.main.merge("side")
    assert pair.ours.sh("touch first; git status -s; git -C new remote; git -C new status -s") == "?? new/\nr\n"
    assert state(pair.ours, "new") == "main first"
    assert not (tmp_path / "ran").exists()
    follow(pair.ours, edit)
    assert pair.ours.sh("git config include.path; git -C new config include.path") == "other\nother\n"


def test_an_unfinished_rebase_does_not_come(pair):
    pair.diverge(f"{START}; {commit('second')}", theirs="git rebase -x false HEAD~ > /dev/null 2>&1 || true")
    pair.main.merge("side")
    assert state(pair.ours) == "main second first"
    assert "rebas" not in pair.ours.sh("git status; ls .git")


def test_both_sides_stashes_are_kept(pair):
    stash = "echo {0} > first; git stash push -qm {0}".format
    pair.diverge(f"{START}; {stash('base')}", stash("ours"), stash("theirs"))
    pair.main.merge("side")
    assert sorted(pair.ours.sh("git fsck; git stash list --format=%s | cut -d' ' -f3").split()) == [
        "base", "ours", "theirs",
    ]  # fmt: skip


def test_a_submodule_that_theirs_added_or_moved_works(pair, tmp_path):
    add = f"git -c protocol.file.allow=always submodule -q add {tmp_path}"
    pair.diverge(
        f"(cd {tmp_path}; {START}); {START}; {add} old; git commit -qm old; git -C old checkout -q --detach",
        "git -C old tag own",
        f"(cd old; git checkout -qb work; {commit('inner')}); {add} new; git commit -qam new",
    )
    pair.main.merge("side")
    assert [state(pair.ours, each) for each in (".", "old", "new")] == [
        "main new old first",
        "inner first",
        "main first",
    ]


def test_a_worktree_that_theirs_added_belongs_to_our_repository(pair):
    pair.diverge(
        f"{START}; echo skipped > .gitignore",
        theirs=f"git worktree add -qb topic t; git worktree add -qd skipped; cd skipped; {commit('detached')}",
    )
    pair.main.merge("side")
    pair.ours.sh(f"cd t; {commit('ours')}")
    assert pair.ours.sh("git worktree list | cut -d' ' -f1").split() == [str(pair.ours.path), f"{pair.ours.path}/t"]
    assert sorted(pair.ours.sh("git log --all --format=%s").split()) == ["detached", "first", "ours"]
    assert pair.theirs.sh("git log --format=%s topic") == "first\n"


def test_a_repository_that_one_side_deleted_and_the_other_worked_in_is_left(pair):
    pair.diverge(f"for d in a b; do (mkdir $d; cd $d; {START}); done", f"rm -rf a/.git; cd b; {commit('ours')}")
    pair.theirs.sh(f"rm -rf b/.git; cd a; {commit('theirs')}")
    assert pair.main.merge("side").repositories_left == ["/a/.git", "/b/.git"]
    assert (state(pair.ours, "b"), pair.ours.sh("ls -A a")) == ("main ours first", "first\ntheirs\n")


@pytest.mark.parametrize("kind", KINDS)
def test_a_tracked_file_in_an_ignored_directory_is_merged(pair, kind):
    tracked = "mkdir -p near/out; echo 1 > near/out/f; git add near; git commit -qm f; echo out > .gitignore"
    pair.diverge(f"{KINDS[kind]}; {tracked}; {commit('first')}", theirs="echo 2 | tee near/out/f near/out/other")
    assert pair.main.merge("side").ignored == ["/near/out/other"]
    assert (pair.ours / "near/out/f").read_text() == "2\n"


def test_a_branch_that_we_are_rebasing_does_not_move(pair):
    pair.diverge(f"{START}; {commit('second')}", "git rebase -x false HEAD~ > /dev/null 2>&1 || true", commit("theirs"))
    edit = pair.main.merge("side")
    pair.ours.sh("git rebase --abort")
    follow(pair.ours, edit)
    assert pair.ours.sh("git log --branches --topo-order --format=%s").split() == ["theirs", "second", "first"]


def test_conflicts_that_theirs_has_not_resolved_are_named(pair):
    edits = "git checkout -qb t; echo t > first; git commit -qam t; git checkout -q main; echo m > first"
    pair.diverge(f"{START}; {edits}; git commit -qam m", theirs="git merge t || true")
    (warning,) = pair.main.merge("side").warnings
    assert "had not resolved its conflicts in first" in warning


def test_a_repository_that_theirs_has_absorbed_is_named_with_a_way_to_its_commits(pair, tmp_path):
    pair.diverge(
        f"(cd {tmp_path}; {START}); {START}; git clone -q {tmp_path} sub; git submodule -q add {tmp_path} sub",
        theirs=f"git submodule -q absorbgitdirs; cd sub; {commit('inner')}",
    )
    pair.ours.sh(commands_in([pair.ours.run("merge", "side").stderr])[0])
    assert pair.ours.sh("git -C sub log --branches --topo-order --format=%s").split() == ["inner", "first"]


def test_a_bare_repository_is_merged_by_its_parts_unless_git_tracks_or_ignores_it(pair):
    pair.diverge(
        f"{START}; git clone -q --bare . site.git; echo skipped.git > .gitignore",
        "git -C site.git branch ours; git -C site.git gc -q",
        f"{commit('theirs')}; git push -q site.git main; git -C site.git gc -q; touch site.git/hooks/update"
        "; git init -q --bare skipped.git; git init -q --bare data.git; touch data.git/hooks/update; git add data.git",
    )
    assert pair.main.merge("side").ignored == ["/skipped.git"]
    listed = pair.ours.sh("ls */hooks/update; cd site.git; git fsck; git branch --format='%(refname:short) %(subject)'")
    assert listed == "data.git/hooks/update\nmain theirs\nours first\n"


def test_an_ignored_worktree_with_relative_paths_does_not_come(pair):
    relative = "echo ../../../skipped/.git > .git/worktrees/skipped/gitdir"
    pair.diverge(f"{START}; echo skipped > .gitignore", theirs=f"git worktree add -q skipped; {relative}")
    pair.main.merge("side")
    assert pair.ours.sh("git branch") == "* main\n  skipped\n"
