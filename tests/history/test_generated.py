"""Sources come first, and what is generated is folded, in every list of changes."""

import re
import sqlite3
from contextlib import closing

import pytest

from pgfs.errors import UsageError
from tests.support.git import KINDS

START = f"""
{KINDS["plain"]}; mkdir src data vendor; printf 'node_modules/\\n.env\\n*.log\\ndata/\\nvendor/\\n' > .gitignore
echo one > src/app.js; echo KEY=1 > .env; echo kept > vendor/patched.js; echo notes > data/notes
git add -f .gitignore src vendor; git commit -qm first
"""
WORK = """
mkdir -p node_modules/left/lib .venv/lib; for n in 1 2 3 4 5; do echo needle $n > node_modules/left/lib/$n.js; done
echo sample > node_modules/left/.env; echo '*' > .venv/.gitignore; echo x > .venv/lib/x.py
echo needle >> src/app.js; echo more >> vendor/patched.js; echo swap > src/.app.js.swp; echo started > dev.log
git commit -qam second; rm -r .env data
"""
SHOWN = ["src/app.js", "vendor/patched.js", ".env", "data/store"]
FOLDS = [
    "./: 1 added (dev.log)", ".venv/: 2 added", "data/: 1 deleted", "node_modules/: 6 added",
    "src/: 1 added (.app.js.swp)",
]  # fmt: skip


@pytest.fixture
def moved(mount):
    """Does the work as step 1, and gives the commits before and after it."""
    mount.sh(START)
    with closing(sqlite3.connect(mount / "data/store")) as database:
        database.execute("create table orders (id)")
    mount.run("savepoint", "before")
    mount.run("run", "--", "bash", "-euc", WORK)
    return [line[:7] for line in mount.sh("git rev-parse HEAD~ HEAD").split()]


def folded(text):
    return [line[2:].partition(";")[0] for line in text.splitlines() if line.startswith("# ")]


def patched(text):
    return re.findall(r"^diff --git a/(\S+)", text, re.MULTILINE)


def listed(text):
    return re.findall(r"^[ADM]\t(\S+)", text, re.MULTILINE)


def test_a_diff_has_the_sources_then_what_git_cannot_show_then_a_line_for_each_directory(mount, moved):
    lines = [f".git/: main moved from {moved[0]} to {moved[1]}", *FOLDS]
    done = mount.run("diff", "before")
    assert (patched(done.stdout), folded(done.stdout)) == (SHOWN, lines)
    assert "# node_modules/: 6 added; --expand shows them" in done.stdout
    assert "11 generated paths" in done.stderr
    assert "add --binary" in done.stderr
    assert folded(mount.run("diff", "before", "--stat").stdout) == lines
    expanded = patched(mount.run("diff", "before", "--expand").stdout)
    assert (expanded[:4], len(expanded)) == (SHOWN, 15)
    assert len(patched(mount.run("diff", "before", "--", "node_modules/left").stdout)) == 6
    everything = [each["path"][1:] for each in mount.json("diff", "before", "--no-renames")]
    assert {*expanded, ".git/index"} <= set(everything)
    assert len(mount.run("diff", "before", "--name-status", "--no-renames").stdout.splitlines()) == len(everything)


def test_lists_of_changes_fold_and_tell_of_the_repository(mount, moved):
    assert re.search(r" 3 \(\+\d+ generated\) ", mount.run("steps").stdout)
    back = f".git/: main moved from {moved[1]} to {moved[0]}"
    for command in (
        ["rollback", "before", "--dry-run"], ["revert", "--step", "1", "--dry-run"], ["revert", "--step", "1"]
    ):  # fmt: skip
        text = mount.run(*command).stdout
        assert (listed(text), folded(text)[0]) == ([*SHOWN[:3], "node_modules/left/.env"], back)
        assert "node_modules/: 5 deleted" in folded(text)
    assert listed(mount.run("steps", "1").stdout) == SHOWN


def test_a_log_folds_each_generated_directory(mount, moved):
    text = mount.run("log", "--since", "before").stdout
    assert re.search(r"/\.git/: main moved from {} to {} ".format(*moved), text)
    assert re.search(r"/node_modules/: \d+ operations on 9 paths \(step 1, --expand lists them\)", text)
    assert re.findall(r"unlink +(/\.env|/data/store)", text) == ["/data/store", "/.env"]
    assert "/node_modules/left" not in text
    assert mount.run("log", "-n", "3").stdout.splitlines() == text.splitlines()[:3]
    for opening in (["--expand"], ["node_modules"], ["--json"]):
        assert "/node_modules/left/lib/5.js" in mount.run("log", "--since", "before", *opening).stdout
    mount.sh("rm node_modules/left/.env; rm -r node_modules")
    ref, *_ = (first := mount.run("log", "--deleted").stdout.splitlines()[0]).split()
    assert "node_modules/: 8 paths deleted" in first
    mount.run("restore", ref, "node_modules")
    assert len(mount.sh("find node_modules -type f").split()) == 6


def test_paths_can_be_left_out(mount, workspace, moved):
    def tops(*arguments):
        return {each["path"].split("/")[1] for each in mount.json(*arguments)}

    everything = tops("diff", "before")
    assert (
        tops("diff", "before", "--no-ignored") == tops("log", "--since", "before", "--no-ignored") == {"src", "vendor"}
    )
    assert tops("diff", "before", "--exclude", "node_modules", "--exclude", "*.log") == everything - {
        "node_modules", "dev.log"
    }  # fmt: skip
    rest = mount.run("diff", "before", "--name-status", "--no-renames", "--", ":!node_modules", ":^.*").stdout
    assert listed(rest) == ["data/notes", "data/store", "dev.log", "src/app.js", "vendor/patched.js"]
    assert len(mount.json("log", "--exclude", ".git", "--exclude", "/.env", "--exclude", "data/", "-n", "3")) == 3
    assert tops("grep", "needle") == {"node_modules", "src"}
    assert tops("grep", "needle", "--no-ignored") == tops("grep", "needle", "--exclude", "node_modules/") == {"src"}
    assert mount.run("grep", "--", "needle", "src").stdout.endswith(":src/app.js:2:needle\n")
    assert [each.difference.path for each in workspace.patches("before", ignored=False, exclude="*.swp")] == [
        "/src/app.js", "/vendor/patched.js"
    ]  # fmt: skip


def test_a_path_that_never_existed_is_an_error(mount, workspace):
    mount.sh("mkdir a; echo 1 > a/f; echo 1 > same; mv a b; mv b c")
    mount.run("savepoint")
    for command in (["diff", "--", "same", "sam"], ["log", "sam"], ["log", "--deleted", "sam"], ["grep", "1", "sam"]):
        assert "Nothing has ever been at /sam" in mount.run(*command, status=2).stderr
    assert "not a pattern" in mount.run("diff", "--", "*.py", status=2).stderr
    with pytest.raises(UsageError):
        workspace.diff(paths="sam")
    assert mount.run("diff", "--", "same", "a/f", "b/f").stdout == ""


def test_git_apply_takes_a_folded_patch_but_never_skips_a_binary_file(mount, tmp_path):
    start = "echo out/ > .gitignore; printf 'a\\0' > image; echo 1 > text"
    mount.sh(f"{start}; cd {tmp_path}; {start}")
    mount.run("savepoint")
    mount.sh("mkdir out; echo built > out/file; echo 2 >> text")
    (tmp_path / "folded").write_text(mount.run("diff").stdout)
    assert mount.sh(f"cd {tmp_path}; git apply folded; cat text; git apply -R folded") == "1\n2\n"
    mount.sh("printf 'b\\0' > image")
    done = mount.run("diff")
    assert "Binary files a/image and b/image differ" in done.stdout
    assert "1 binary file (image)" in done.stderr
    (tmp_path / "short").write_text(done.stdout)
    assert "cannot apply binary patch" in mount.sh(f"cd {tmp_path}; LC_ALL=C git apply short 2>&1 || true")
    (tmp_path / "whole").write_text(mount.run("diff", "--binary").stdout)
    assert mount.sh(f"cd {tmp_path}; git apply whole; cat image text out/file") == "b\x001\n2\nbuilt\n"


def test_du_lists_a_generated_directory_as_one_row_after_the_sources(mount, moved):
    def rows(*options):
        return re.findall(r" (/\S+)( \(generated\))?$", mount.run("du", ".", *options).stdout, re.MULTILINE)

    found = rows("--depth", "3")
    assert [bool(mark) for _, mark in found] == sorted(bool(mark) for _, mark in found)
    assert {("/src/app.js", ""), ("/.env", ""), ("/node_modules", " (generated)")} <= set(found)
    assert [name for name, _ in found if name.startswith(("/node_modules/", "/.git/"))] == []
    assert ("/node_modules/left/lib", " (generated)") in rows("--depth", "3", "--expand")


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("git checkout -qb feat", "HEAD switched from main to feat; branch feat was created at ID"),
        ("git tag v1; git gc -q", "tag v1 was created at ID"),
        ("echo x >> src/app.js; git stash -q", "the stash changed"),
        ("git config core.pager x; touch .git/hooks/pre-push", "its configuration changed; hook pre-push was added"),
        ("rm -rf .git", "the repository was deleted (on main at ID)"),
    ],
)
def test_what_happened_in_a_repository(mount, script, said):
    commit = mount.sh(f"{START}\ngit rev-parse HEAD")[:7]
    mount.run("savepoint")
    mount.sh(script)
    assert f"# .git/: {said.replace('ID', commit)}\n" in mount.run("diff").stdout
