"""From a fork to a branch that can be pushed."""

import pytest

from tests.support import programs
from tests.support.git import KINDS, START, commands_in, commit, state


@pytest.mark.parametrize("kind", KINDS)
def test_a_fork_becomes_a_branch_that_can_be_pushed(pair, tmp_path, kind):
    pair.diverge(
        f"{KINDS[kind]}; {commit('first')}; {commit('gone')}; echo '*.log' > .gitignore; git add ."
        "; git commit -qm rules",
        f"{commit('ours')}; echo s > staged; git add staged; git write-tree; echo dirty > first",
        f"git checkout -qb work; {commit('theirs')}; rm gone; echo 2 > first; echo n > $'new\\n\\xff'; echo l > a.log",
    )
    before = state(pair.ours), pair.ours.sh("cat first; git ls-files -s")
    made = pair.ours.json("export", "side", "--git-branch", "fix/it", "-m", "rest")
    assert (state(pair.ours), pair.ours.sh("cat first; git ls-files -s")) == before
    objects = "--object-format=sha256" * (kind == "SHA-256")
    pair.ours.sh(f"git init -q --bare {objects} {tmp_path}; git push -q {tmp_path} fix/it")
    pushed = pair.ours.sh(f"cd {tmp_path}; git fsck --strict; git rev-parse fix/it fix/it^^{{tree}} fix/it^{{tree}}")
    expected = pair.theirs.sh("git rev-parse HEAD^{tree}; git add -A; git write-tree")
    assert pushed == f"{made['commit']}\n{expected}"
    assert pair.ours.sh("git log -3 --format=%s fix/it").split() == ["rest", "theirs", "rules"]


def test_a_tree_with_nothing_uncommitted_gets_no_commit(pair):
    pair.diverge(f"mkdir -p a/b; cd a; {START}", theirs=f"cd a; {commit('theirs')}")
    pair.ours.sh("cd a/b; pgfs export side --git-branch same")
    assert pair.ours.sh("git -C a rev-parse same") == pair.theirs.sh("git -C a rev-parse HEAD")
    assert "exists already" in pair.ours.machine.refused(
        "-C", pair.ours / "a", "export", "side", "--git-branch", "same"
    )
    assert "in no git repository" in pair.ours.refused("export", "side", "--git-branch", "new")


def test_files_that_became_directories_and_links_are_committed(pair):
    pair.diverge(
        f"{START}; mkdir d e; touch d/f e/f; git add .; git commit -qm more",
        theirs=f"rm -r first d e; mkdir first nested; touch first/f d; ln -s first e; cd nested; {START}",
    )
    assert pair.ours.json("export", "side", "--git-branch", "new")["warnings"] == [
        "Left out the nested repository nested/."
    ]
    assert pair.ours.sh("git ls-tree -r --name-only new").split() == ["d", "e", "first/f"]


def test_nothing_from_either_repository_is_run(pair, tmp_path):
    run = f"touch {tmp_path}/ran"
    traps = f"git config core.fsmonitor '{run}'; git config filter.crypt.clean '{run}; rev'"
    traps += f"; echo '{run}' | tee .git/hooks/{{reference-transaction,post-index-change}}; chmod +x .git/hooks/*"
    pair.diverge(f"{START}; echo 'secret filter=crypt' > .gitattributes; {traps}", theirs="echo 2 > first")
    pair.ours.run("export", "side", "--git-branch", "plain")
    pair.theirs.sh("echo password > secret")
    assert "needs a filter" in pair.ours.refused("export", "side", "--git-branch", "leak")
    assert not (tmp_path / "ran").exists()
    assert pair.ours.sh("git branch; git show plain:first") == "* main\n  plain\n2\n"


@pytest.mark.parametrize("name", ["", "a b", "-f", "@{-1}", "HEAD", "a..b"])
def test_a_bad_name_is_refused(pair, name):
    pair.diverge(START)
    assert "not a valid name" in pair.ours.refused("export", "side", f"--git-branch={name}", status=2)


def test_an_unmounted_workspace_is_exported_too(mount):
    mount.sh(f"{START}; pgfs fork try; pgfs run --branch try -- touch new")
    mount.unmount()
    mount.machine.run("-w", mount.workspace, "export", "try", "--git-branch", "try")
    mount.mount()
    assert mount.sh("git ls-tree --name-only try").split() == ["first", "new"]


PACKAGE = """mkdir -p {0}/package; echo '{{"name": "dep", "version": "1.0.0"}}' > {0}/package/package.json
echo 'module.exports = 7' > {0}/package/index.js; tar czf {0}/dep.tgz -C {0} package"""
PROJECT = (
    f"""{START}; echo node_modules > .gitignore; echo '{{"name": "p"}}' > package.json; git add .; git commit -qm p"""
)


def test_a_merge_that_changes_a_lock_file_names_the_install_command(pair, tmp_path):
    offline = f"export npm_config_cache={tmp_path}/cache npm_config_offline=true npm_config_audit=false"
    pair.diverge(f"{PACKAGE.format(tmp_path)}; {PROJECT}", theirs=f"{offline}; npm install {tmp_path}/dep.tgz")
    (command,) = commands_in(pair.main.merge("side").warnings)
    pair.ours.sh(f"{offline}; cd /; {command}")
    assert pair.ours.sh("node -p 'require(\"dep\")'") == "7\n"
    pair.theirs.sh("echo x > source")
    assert pair.main.merge("side").warnings == []


def test_the_store_of_pnpm_is_not_shown_by_git(mount, tmp_path):
    pnpm = f"HOME={tmp_path} XDG_DATA_HOME={tmp_path} {programs.NODE_MODULES}/.bin/pnpm"
    mount.sh(
        f"{PACKAGE.format(tmp_path)}; {PROJECT}; {pnpm} add --offline --config.update-notifier=false {tmp_path}/dep.tgz"
    )
    assert mount.sh("ls .pnpm-store; git status --short") == "v10\n M package.json\n?? pnpm-lock.yaml\n"
    assert mount.sh("rm -r .pnpm-store; mkdir .pnpm-store; ls -A .pnpm-store") == ""
    mount.check()


def test_what_a_filter_stores_for_git_lfs_is_kept(pair, tmp_path):
    store = "mkdir -p $GIT_DIR/lfs/objects/ab && cat > $GIT_DIR/lfs/objects/ab/cd && echo pointer"
    pair.diverge(f"{START}; echo 'big filter=lfs' > .gitattributes", theirs="echo data > big")
    settings = f"export GIT_CONFIG_GLOBAL={tmp_path}/config; git config --global filter.lfs.clean '{store}'"
    pair.ours.sh(f"{settings}; pgfs export side --git-branch new")
    assert pair.ours.sh("git show new:big; cat .git/lfs/objects/ab/cd") == "pointer\ndata\n"


def test_a_clashing_name_and_a_shallow_history_are_explained(pair, tmp_path):
    pair.diverge(
        f"(cd {tmp_path}; {START}; {commit('far')}; {commit('tip')}); {START}",
        theirs=f"git fetch -q --depth 1 file://{tmp_path} main; git checkout -q FETCH_HEAD",
    )
    assert "beside the branch main" in pair.ours.refused("export", "side", "--git-branch", "main/fix")
    assert "git fetch --unshallow" in pair.ours.refused("export", "side", "--git-branch", "fix")
