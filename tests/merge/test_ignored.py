"""Ignored paths, and what a merge leaves alone."""

import os
import random
import re
import subprocess

import pytest

import pgfs
from pgfs.model import paths
from pgfs.policy.globs import ignore_rules
from tests.support.effort import LONG, SEED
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


def test_the_repositorys_own_settings_count(pair):
    settings = "git config core.excludesFile rules; git config core.ignoreCase true"
    pair.diverge(f"git init -q; {settings}; echo '*.a' > rules; echo '*.b' > .gitignore", theirs="touch x.a X.B x.c")
    assert pair.theirs.sh("git check-ignore x.a X.B x.c") == "x.a\nX.B\n"
    assert pair.main.merge("side").ignored == ["/X.B", "/x.a"]


def test_what_a_merge_leaves_alone_is_explained(pair):
    pair.diverge("echo out/ > .gitignore", "mkdir out; echo 1 > out/f", "echo 2 > out; git init -q")
    with pytest.raises(pgfs.UsageError, match="depend on each other"):
        pair.main.merge("side", ".git/HEAD")
    with pytest.raises(pgfs.EditConflictError) as raised:
        pair.main.merge("side", prefer="theirs")
    assert "theirs cannot win" in raised.value.edit.conflicts[0].reason


def test_a_merge_that_deletes_a_repository_says_so(pair):
    pair.diverge(REPOSITORY, theirs="rm -rf .git")
    assert "the other side deleted .git" in pair.ours.run("merge", "side").stderr
    assert "pgfs merge side -- a" in pair.ours.refused("merge", "side", "a", status=2)
    assert "not a value that a dry run printed" in pair.ours.refused("merge", "side", "--expect", "junk", status=2)


_PIECES = [
    "a", "b", "1", "é", ".", "*", "*", "**", "?", "/", "/", "\\", "\\*", " ", "!", "#", "[", "]", "-",
    "[a-b]", "[b-a]", "[!a]", "[^a]", "[]a]", "[[:digit:]]", "[[:alpha:]1]", "[[:nothing:]]",
]  # fmt: skip


def test_random_patterns_match_as_in_git(tmp_path):
    names = ["a", "b", "1", "ab", "a1", "*", "é", "a b", "]", "-", "a ", " ", "!a", "#", "[", "\\", ".a"]
    names += [f"{a}/{b}" for a in names[:4] for b in names] + ["a/a/a", "a/b/1", "b/1/a"]
    chance = random.Random(SEED)
    # git leaves it undefined what ** means beside other characters, and treats it differently after a plain prefix.
    patterns = ("".join(chance.choices(_PIECES, k=chance.randint(1, 4))) for _ in range(600 * LONG))
    patterns = [pattern for pattern in patterns if not re.search(r"[^/*]\*\*", pattern)]
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    for number, pattern in enumerate(patterns):
        (tmp_path / str(number)).mkdir()
        (tmp_path / f"{number}/.gitignore").write_text(pattern + "\n")
    asked = "\0".join(f"{number}/{name}" for number in range(len(patterns)) for name in names)
    command = ["git", "-c", "core.excludesFile=", "check-ignore", "-z", "--stdin"]
    ignored = set(subprocess.run(command, cwd=tmp_path, input=asked, capture_output=True, text=True).stdout.split("\0"))
    assert len(ignored) > len(patterns)
    for number, pattern in enumerate(patterns):
        rules = [rule for rule in ignore_rules(pattern.encode()) if rule.ignores]
        for name in names:
            way = [above[1:] for above in paths.upwards(b"/" + name.encode()) if above]
            found = any(rule.matches(each, each != way[0]) for rule in rules for each in way)
            assert found == (f"{number}/{name}" in ignored), (pattern, name)
