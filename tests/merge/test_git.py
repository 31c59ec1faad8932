"""Ignored paths, and .git."""

import os

import pytest

import pgfs
from tests.support.pairs import files

COMMIT = "git add -A; git commit -qm work"
REPOSITORY = f"git init -q --template= -b main; echo a > a; {COMMIT}"


def test_ignored_paths_are_listed_and_can_be_merged_later(pair):
    pair.diverge(
        "printf '%s\n' build/ '*.log' cache > .gitignore; mkdir build cache; echo 1 > build/out; echo 1 > cache/x",
        "echo ours > cache/x; echo ours > ours.log",
        "echo 2 > build/out; echo t > t.log; echo .env >> .gitignore; echo key > .env; echo s > source",
    )
    assert pair.main.merge("side").ignored == ["/.env", "/build", "/t.log"]
    merged = {".gitignore": "build/ *.log cache .env", "cache/x": "ours", "ours.log": "ours", "source": "s"}
    assert files(pair.ours) == merged | {"build/out": "1"}
    again = pair.main.merge("side")
    assert (again.version, again.ignored) == (None, ["/.env", "/build", "/t.log"])
    pair.ours.sh("rm source")
    pair.main.merge("side", include_ignored=True)
    del merged["source"]
    assert files(pair.ours) == merged | {"build/out": "2", "t.log": "t", ".env": "key"}
    assert pair.main.merge("side").ignored == []


def test_ignored_files_keep_a_deleted_directory_and_follow_a_renamed_one(pair):
    pair.diverge(
        "echo '*.pyc' > .gitignore; mkdir a b; echo a > a/a.py; echo b > b/b.py",
        "echo x > a/a.pyc; echo x > b/b.pyc",
        "rm -r a; mv b c",
    )
    pair.main.merge("side")
    assert files(pair.ours) == {".gitignore": "*.pyc", "a/a.pyc": "x", "c/b.py": "b", "c/b.pyc": "x"}


def test_what_is_ignored_is_what_git_ignores(pair):
    rules = {
        ".gitignore": "*.o\n!keep.o\n/top\nlogs/\ndocs/**\n!docs/*.md\n\\#hash\nsp\\ \n[a-\nonly/*\n!only/src\r\n",
        "sub/.gitignore": "!*.o\n!logs\nlocal\n",
        "all/.gitignore": "*\n!*/\n!*.py\n!.gitignore\n",
        ".git/info/exclude": "private\n",
    }
    names = ["x.o", "keep.o", "top", "d/top", "logs/a", "d/logs", "docs/a.md", "docs/a.txt", "docs/d/a.md", "#hash"]
    names += ["sp ", "only/a", "only/src/a", "only/src/a.o", "sub/x.o", "sub/logs/a", "sub/d/local", "local", "private"]
    names += ["all/a", "all/d/a.py", "all/d/a", "forced/logs/other", "caf\udce9.o"]
    pair.ours.sh(f"{REPOSITORY}; mkdir -p forced/logs; echo 1 > forced/logs/tracked; {COMMIT}")
    for name, text in rules.items():
        os.makedirs((pair.ours / name).parent, exist_ok=True)
        (pair.ours / name).write_text(text)
    pair.diverge(theirs="echo 2 > forced/logs/tracked")
    for name in names:
        os.makedirs((pair.theirs / name).parent, exist_ok=True)
        (pair.theirs / name).write_text("x")
    seen = set(pair.theirs.sh("git ls-files -z --others --exclude-standard").split("\0")) & set(names)
    assert 8 < len(seen) < len(names) - 8
    pair.main.merge("side")
    assert set(files(pair.ours)) & set(names) == seen
    assert files(pair.ours)["forced/logs/tracked"] == "2"


def test_a_repository_that_one_side_changed_is_taken_whole(pair):
    pair.diverge(REPOSITORY, "touch -d 2001-01-01 a; git status --short", f"echo b > b; {COMMIT}; git gc -q")
    assert pair.main.merge("side").repositories_left == []
    assert pair.ours.sh("git fsck --strict; git status --short; git rev-list --count HEAD") == "2\n"
    pair.ours.sh("echo c > c")
    pair.main.undo()
    assert pair.ours.sh("git fsck --strict; git status --short; git rev-list --count HEAD") == "?? c\n1\n"


def test_a_repository_that_both_changed_is_left_with_a_note_that_works(pair):
    pair.diverge(REPOSITORY, f"echo o > o; {COMMIT}", f"echo t > t; {COMMIT}")
    head = pair.ours.sh("git rev-parse HEAD")
    note = pair.ours.run("merge", "side").stderr
    assert files(pair.ours) == {"a": "a", "o": "o", "t": "t"}
    assert pair.ours.sh("git fsck --strict; git rev-parse HEAD") == head
    assert note.startswith("Both sides changed .git, so it was left alone.")
    pair.ours.sh(note.partition("root: ")[2])
    assert pair.ours.sh("git rev-parse FETCH_HEAD") == pair.theirs.sh("git rev-parse HEAD")
    # It was never taken, so that it has not changed since is no reason to take it now.
    pair.theirs.sh(f"echo u > u; {COMMIT}")
    assert pair.main.merge("side").repositories_left == ["/.git"]
    assert pair.side.merge("main").repositories_left == ["/.git"]


def test_staging_counts_as_a_change_to_a_repository(pair):
    pair.diverge(f"{REPOSITORY}; cp a b", "git add b", "git branch other")
    assert pair.main.merge("side").repositories_left == ["/.git"]
    assert pair.ours.sh("git status --short") == "A  b\n"


def test_a_nested_repository_is_a_unit_of_its_own(pair):
    pair.diverge(
        f"mkdir both; cd both; {REPOSITORY}",
        f"cd both; echo o > o; {COMMIT}",
        f"(cd both; echo t > t; {COMMIT}); mkdir new; cd new; {REPOSITORY}",
    )
    note = pair.ours.run("merge", "side").stderr
    pair.ours.sh(note.partition("root: ")[2])
    assert pair.ours.sh("git -C both show FETCH_HEAD:t; git -C new fsck --strict; git -C new show HEAD:a") == "t\na\n"


def test_what_a_merge_leaves_alone_is_explained(pair):
    pair.diverge("echo out/ > .gitignore", "mkdir out; echo 1 > out/f", "echo 2 > out; git init -q")
    with pytest.raises(pgfs.UsageError, match="only as a whole"):
        pair.main.merge("side", ".git/HEAD")
    with pytest.raises(pgfs.EditConflictError) as raised:
        pair.main.merge("side", prefer="theirs")
    assert "theirs cannot win" in raised.value.edit.conflicts[0].reason


def test_a_merge_that_deletes_a_repository_says_so(pair):
    pair.diverge(REPOSITORY, theirs="rm -rf .git")
    assert "the other side deleted .git" in pair.ours.run("merge", "side").stderr
    assert "pgfs merge side -- a" in pair.ours.refused("merge", "side", "a", status=2)
    assert "not a value that a dry run printed" in pair.ours.refused("merge", "side", "--expect", "junk", status=2)
