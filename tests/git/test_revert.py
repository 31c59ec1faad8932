"""Taking back work in a repository, while someone else goes on working in it."""

import pytest

from tests.support.git import KINDS, START, commands_in, commit, state, step
from tests.support.pairs import files

FORGET = "git reflog expire --expire=now --all; git gc -q --prune=now"


@pytest.fixture
def remote(pair, tmp_path):
    pair.ours.sh(f"cd {tmp_path}; {START}")
    return tmp_path


@pytest.mark.parametrize("kind", KINDS)
def test_a_reset_is_taken_back_after_a_fetch_a_gc_and_staging(pair, remote, kind):
    pair.ours.sh(f"{KINDS[kind]}; {commit('first')}; {commit('unpushed')}; echo s > staged; git add staged")
    number = step(pair, "git reset -q --hard HEAD~")
    fetch = "git tag other" if kind == "SHA-256" else f"git fetch -q {remote} main:refs/remotes/origin/main"
    pair.ours.sh(f"{fetch}; echo l > later; git add later; {FORGET}")
    edit = pair.main.revert(number)
    assert (edit.warnings, edit.repositories_left) == ([], [])
    assert state(pair.ours) == f"main unpushed first {'far ' * (kind == 'sparse index')}A  later A  staged"
    assert len(pair.ours.sh("git for-each-ref").splitlines()) == 2


def test_a_commit_goes_but_not_its_objects(pair):
    pair.ours.sh(START)
    number = step(pair, commit("agent"))
    made = pair.ours.sh("git rev-parse HEAD; touch first; git status > /dev/null").strip()
    assert pair.main.revert(number).warnings == []
    assert state(pair.ours) == "main first"
    assert pair.ours.sh(f"git cat-file -t {made}; git reflog --format=%gs") == "commit\ncommit (initial): first\n"


def test_a_gc_by_someone_else_is_not_undone(pair):
    pair.ours.sh(f"{START}; git gc -q; {commit('second')}")
    number = step(pair, commit("agent"))
    pair.ours.sh("git gc -q")
    assert [change for change in pair.main.revert(number).changes if "/objects/" in change.path] == []
    assert state(pair.ours) == "main second first"


@pytest.mark.parametrize("upkeep", [":", "git gc -q --aggressive"])
def test_commits_that_others_built_on_stay_and_their_revert_can_be_committed(pair, upkeep):
    pair.ours.sh(f"{START}; seq 9 > f; git add f; git commit -qm f")
    number = step(pair, f"sed -i s/1/one/ f; git commit -qam edit; {commit('agent')}")
    pair.ours.sh(f"sed -i s/9/nine/ f; git commit -qam person; {upkeep}")
    (warning,) = pair.main.revert(number).warnings
    assert "main keeps the commits of this work" in warning
    assert state(pair.ours) == "main person agent edit f first D  agent  M f"
    pair.ours.sh(f"cd /; {commands_in([warning])[0]}")
    assert state(pair.ours) == "main Revert earlier work person agent edit f first"
    assert pair.ours.sh("git for-each-ref refs/pgfs; git show HEAD:f | xargs") == "1 2 3 4 5 6 7 8 nine\n"


def test_lost_commits_are_saved_if_the_branch_has_moved_on(pair):
    pair.ours.sh(f"{START}; {commit('unpushed')}")
    lost = pair.ours.sh("git rev-parse HEAD")
    number = step(pair, f"git reset -q --hard HEAD~; {FORGET}")
    pair.ours.sh(commit("person"))
    note = pair.ours.run("revert", "--step", number).stderr
    assert f"saved as refs/pgfs/main-{lost[:10]}" in note
    assert state(pair.ours) == "main person first A  unpushed"
    pair.ours.sh(commands_in([note])[0])
    assert pair.ours.sh("git status --short; git rev-parse HEAD^2") == lost


def test_a_checkout_goes_back_unless_someone_has_committed_there(pair):
    pair.ours.sh(START)
    number = step(pair, f"git checkout -qb feat; {commit('agent')}")
    pair.main.revert(number)
    assert (state(pair.ours), pair.ours.sh("git branch")) == ("main first", "* main\n")
    pair.main.undo()
    pair.ours.sh(commit("person"))
    pair.main.revert(number)
    assert state(pair.ours) == "feat person agent first D  agent"


def test_a_branch_that_someone_has_checked_out_is_not_deleted(pair):
    pair.ours.sh(START)
    number = step(pair, "git branch a; git branch b")
    pair.ours.sh("git checkout -q a; git pack-refs --all")
    pair.main.revert(number)
    assert pair.ours.sh("git branch") == "* a\n  main\n"


def test_a_branch_that_was_deleted_because_the_work_merged_it_is_saved(pair):
    pair.ours.sh(f"{START}; git checkout -qb topic; {commit('person')}; git checkout -q main")
    number = step(pair, "git merge -q topic")
    pair.ours.sh("git branch -qd topic")
    (command,) = commands_in(pair.main.revert(number).warnings)
    pair.ours.sh(command)
    assert pair.ours.sh("git log --branches --topo-order --format=%s").split() == ["person", "first"]


def test_a_deleted_branch_whose_name_is_taken_by_a_directory_is_saved(pair):
    pair.ours.sh(f"{START}; git checkout -qb a; {commit('wanted')}; git checkout -q main")
    number = step(pair, "git branch -qD a")
    pair.ours.sh("git branch a/b")
    pair.main.revert(number)
    assert pair.ours.sh("git fsck; git for-each-ref --format='%(subject)'").split() == ["first", "first", "wanted"]


def test_each_entry_of_the_stash_counts_by_itself(pair):
    stash = "echo {0} > first; git stash push -qm {0}".format
    pair.ours.sh(f"{START}; {stash('one')}; {stash('two')}")
    number = step(pair, f"git stash clear; {FORGET}; {stash('agent')}")
    pair.ours.sh(stash("three"))
    pair.main.revert(number, prefer="ours")
    assert (
        pair.ours.sh("git fsck --no-dangling; git stash list --format=%s | cut -d' ' -f3 | xargs") == "three two one\n"
    )
    assert pair.ours.sh("git stash drop -q; git stash pop -q; cat first") == "two\n"


def test_a_worktree_comes_back_with_its_branch(pair):
    pair.ours.sh(f"{START}; git worktree add -qb topic t; cd t; {commit('unpushed')}; echo d > dirty")
    number = step(pair, "git worktree remove --force t; git branch -qD topic")
    pair.ours.sh(commit("later"))
    assert pair.main.revert(number).warnings == []
    assert state(pair.ours, "t") == "topic unpushed first ?? dirty"


def test_a_new_worktree_goes_unless_someone_has_worked_in_it(pair):
    pair.ours.sh(START)
    number = step(pair, "git worktree add -qb a a; git worktree add -qb b b")
    pair.ours.sh(f"git -C a status; cd b; {commit('person')}")
    assert pair.main.revert(number).repositories_left == ["/.git/worktrees/b"]
    assert pair.ours.sh("git branch; ls .git/worktrees") == "+ b\n* main\nb\n"
    assert state(pair.ours, "b") == "b person first  D first"


def test_a_submodule_is_taken_back_by_its_parts(pair, remote):
    pair.ours.sh(f"{START}; git -c protocol.file.allow=always submodule -q add {remote} lib/sub; git commit -qm sub")
    pair.ours.sh(f"cd lib/sub; {commit('inner')}")
    number = step(pair, "cd lib/sub; git reset -q --hard HEAD~")
    pair.ours.sh(f"git -C lib/sub tag person; {commit('outer')}")
    assert pair.main.revert(number).warnings == []
    assert (state(pair.ours, "lib/sub"), pair.ours.sh("git -C lib/sub tag")) == ("main inner first", "person\n")


def test_a_clone_goes_even_after_a_fetch_but_not_after_a_commit(pair, remote):
    number = step(pair, f"git clone -q {remote} idle; git clone -q idle used")
    pair.ours.sh(f"cd {remote}; {commit('new')}")
    pair.ours.sh(f"git -C idle fetch -q; git -C idle gc -q; git -C idle status; cd used; {commit('person')}")
    assert pair.main.revert(number).repositories_left == ["/used/.git"]
    assert pair.ours.sh("ls") == "used\n"
    assert state(pair.ours, "used") == "main person first  D first"


@pytest.mark.parametrize(
    "damage",
    [
        "rm -rf .git",
        "mv .git old",
        "mv .git old; rm -rf old",
        "rm -rf .git; git init -q; git add .; git commit -qm anew",
        "rm -rf .git/objects",
        "rm -rf .git/refs .git/packed-refs .git/logs",
        "mv .git/objects/pack .git/elsewhere",
        "mv .git/objects out",
        "echo junk | tee .git/index .git/HEAD .git/packed-refs .git/config",
        "for f in .git/objects/pack/*.pack .git/objects/??/*; do chmod +w $f; echo junk > $f; done",
    ],
)
def test_a_damaged_repository_is_mended(pair, damage):
    pair.ours.sh(f"{START}; git gc -q; {commit('second')}; git branch other; echo s > staged; git add staged")
    number = step(pair, damage)
    pair.ours.sh("echo p > person")
    edit = pair.main.revert(number)
    assert (edit.warnings, edit.repositories_left) == ([], [])
    assert state(pair.ours) == "main second first A  staged ?? person"
    assert pair.ours.sh("git branch") == "* main\n  other\n"


def test_a_repository_that_both_worked_in_comes_back_from_its_removal(pair):
    pair.ours.sh(f"mkdir p; cd p; {START}")
    step(pair, f"cd p; {commit('agent')}", "remover")
    pair.ours.sh(f"cd p; {commit('person')}")
    step(pair, "rm -rf p", "remover")
    pair.main.revert(actor="remover")
    assert state(pair.ours, "p") == "main person agent first D  agent"


def test_a_rebase_that_the_work_left_unfinished_is_gone(pair):
    pair.ours.sh(f"{START}; git checkout -qb topic; echo t > first; git commit -qam t")
    pair.ours.sh("git checkout -q main; echo m > first; git commit -qam m")
    number = step(pair, "git rebase topic > /dev/null 2>&1 || true")
    pair.ours.sh("git tag person")
    pair.main.revert(number)
    assert state(pair.ours) == "main m first"
    assert "rebas" not in pair.ours.sh("git status")


def test_settings_are_taken_back_by_line(pair):
    pair.ours.sh(START)
    number = step(pair, "git config agent.key 1; echo 'exit 1' > .git/hooks/pre-commit")
    pair.ours.sh("git config person.key 2")
    pair.main.revert(number)
    assert pair.ours.sh("git config --get-regexp key; ls .git/hooks | grep -c 'commit$' || :") == "person.key 2\n0\n"


def test_an_excluded_repository_is_left_alone(pair):
    pair.ours.sh(START)
    assert pair.main.revert(step(pair, commit("agent")), exclude=[".git"]).repositories_left == ["/.git"]
    assert (state(pair.ours), files(pair.ours)) == ("main agent first  D agent", {"first": "first"})


@pytest.mark.parametrize("way", ["revert", "undo"])
def test_a_push_to_a_bare_repository_is_taken_back_by_its_parts(pair, remote, way):
    push = f"git -C {remote} push -q {pair.ours.path}/site.git"
    pair.ours.sh(f"git clone -q --bare {remote} site.git; mkdir plain.git; cd {remote}; {commit('agent')}")
    number = step(pair, f"{push} main main:agent; touch plain.git/HEAD")
    pair.ours.sh(f"cd {remote}; {commit('person')}; {push} main:person")
    edit = pair.main.revert(number) if way == "revert" else pair.main.undo(f"step:{number}")
    assert (edit.warnings, pair.ours.sh("ls plain.git")) == ([], "")
    listed = pair.ours.sh("cd site.git; git fsck 2>&1; git branch --format='%(refname:short) %(subject)'")
    assert listed == "main first\nperson person\n"


def test_a_lock_that_the_work_left_goes_but_not_someone_elses(pair):
    pair.ours.sh(START)
    number = step(pair, f"{commit('agent')}; touch .git/index.lock")
    pair.ours.sh("touch .git/config.lock")
    pair.main.revert(number)
    assert (pair.ours.sh("ls .git/*.lock"), state(pair.ours)) == (".git/config.lock\n", "main first")


def test_a_branch_that_someone_is_rebasing_does_not_move(pair):
    pair.ours.sh(f"{START}; {commit('second')}; {commit('unpushed')}")
    number = step(pair, "git reset -q --hard HEAD~")
    pair.ours.sh("git rebase -x false HEAD~ > /dev/null 2>&1 || true")
    (command,) = commands_in(pair.main.revert(number).warnings)
    pair.ours.sh(f"git rebase --abort; {command}")
    assert pair.ours.sh("git log --branches --topo-order --format=%s").split() == ["unpushed", "second", "first"]
