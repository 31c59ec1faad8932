import os
import random
import shutil
import stat
import tracemalloc
from itertools import pairwise

import pytest

from pgfs.cli.diff_output import name_status, statistics
from pgfs.history.trees import compared_files
from pgfs.model import paths
from pgfs.model.changes import Difference
from pgfs.model.git.patches import Patch, Side
from tests.support.effort import LONG, SEED
from tests.support.handles import Workspace
from tests.support.random_operations import Generator
from tests.support.trees import snapshot, timestamp

NAMES = [
    "a", "b", "c", "x y", " lead", "trail ", "caf\udce9", "é", 'q"\\', "new\nline", "tab\t", "cr\r", "-dash", "\\xe9",
    "a b", "2026-01-01 10:00:00 +0000",
]  # fmt: skip
LINES = [b"one", b"two\r", b"", b"-- a/x", b"++ b/x", b"@@ -1 +1 @@", b"\\ No newline", b"caf\xe9 ", b"\x0c", b"a\rb"]


@pytest.fixture
def history(api, mount):
    with Workspace.open(mount.path) as workspace:
        yield workspace.history


def as_git_sees(root):
    found = {}
    for top, directories, names in os.walk(root):
        for path in (os.path.join(top, name) for name in directories + names):
            mode = os.lstat(path).st_mode
            if stat.S_ISLNK(mode):
                found[os.path.relpath(path, root)] = ("link", os.readlink(path))
            elif stat.S_ISREG(mode):
                with open(path, "rb") as file:
                    found[os.path.relpath(path, root)] = (0o755 if mode & 0o100 else 0o644, file.read())
    return found


def lay_out(tree, root):
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir()
    for path, (mode, content) in tree.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        if mode == "link":
            (root / path).symlink_to(content)
        else:
            (root / path).write_bytes(content)
            (root / path).chmod(mode)


def random_content(r):
    lines = [r.choice([*LINES, b"%d" % r.randrange(10**9)]) for _ in range(r.choice([1, 3, 40]))]
    text = r.choice([b"\n", b"\n", b"\r\n"]).join(lines) + r.choice([b"", b"\n"])
    return r.choice([b"", text, text, text, text, b"\0" + r.randbytes(r.randrange(300)), text * 400 + b"\0"])


def change(r, root):
    def clear(path):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
        return path

    def edited(path):
        content = path.read_bytes()
        at = r.randrange(len(content) + 1)
        return content[:at] + r.choice([b"", b"new\n", b"\0"]) + content[at + r.randrange(4) :]

    everything = sorted(root.rglob("*"))
    real = [path for path in everything if not path.is_symlink()]
    fresh = r.choice([root, *filter(os.path.isdir, real)]) / r.choice(NAMES)
    files, anything = list(filter(os.path.isfile, real)), r.choice(everything or [fresh])
    place = r.choice([fresh, fresh, anything])
    action = r.choice(["write", "write", "mkdir", "link", "remove", "move", "move", "copy", "edit", "chmod", "fifo"])
    if action == "mkdir":
        (clear(place).mkdir(), (place / r.choice(NAMES)).write_bytes(random_content(r)))
    elif action == "link":
        clear(place).symlink_to(r.choice(["nowhere", "no where\n", "/no/such/place"]))
    elif action == "fifo":
        os.mkfifo(clear(place))
    elif action == "remove":
        clear(anything)
    elif action == "move" and everything and not (place.is_relative_to(anything) or anything.is_relative_to(place)):
        anything.rename(clear(place))
    elif action == "copy" and files:
        content = edited(file := r.choice(files))
        file.unlink()
        clear(place).write_bytes(content)
    elif action == "edit" and files:
        (file := r.choice(files)).write_bytes(edited(file))
    elif action == "chmod" and files:
        r.choice(files).chmod(r.choice([0o600, 0o644, 0o755, 0o700, 0o4755]))
    else:
        clear(place).write_bytes(random_content(r))


@pytest.mark.parametrize("seed", range(SEED, SEED + LONG))
def test_git_applies_the_diff_of_random_trees_both_ways(mount, history, monkeypatch, seed):
    monkeypatch.setattr(compared_files, "MAX_TEXT_BYTES", 20_000)
    r, trees, copy, seen = random.Random(seed), [], mount.machine.scratch / "copy", b""
    for _ in range(16):
        for _ in range(12):
            change(r, mount.path)
        trees.append((timestamp(), as_git_sees(mount.path)))
    past = history()
    pairs = [*pairwise(trees), *(r.sample(trees, 2) for _ in range(8))]
    for number, ((old_ref, old), (new_ref, new)) in enumerate(pairs):
        patch = b"".join(line for p in past.patches(old_ref, new_ref, renames=number % 5 > 0) for line in p.lines())
        lay_out(old, copy)
        for options, expected in (([], new), (["-R"], old)):
            command = ["git", "apply", "--allow-empty", "--whitespace=nowarn", *options]
            done = mount.machine.execute(command, cwd=copy, input=patch, text=False)
            assert (as_git_sees(copy), done.stderr) == (expected, b"")
        seen += patch
    for feature in (b"rename from", b"GIT binary patch", b"file mode 120000", b"\\ No newline at end", b'"a/'):
        assert feature in seen


def test_renames_are_found_by_inode_and_by_content(mount, history, monkeypatch):
    monkeypatch.setattr(compared_files, "MAX_TEXT_BYTES", 20_000)
    mount.sh("""
        mkdir d hollow; seq 1 50 > d/kept; : > d/empty; seq 100 199 > d/edited; ln -s kept d/link; echo old > rewritten
        seq 200 299 > copied; seq 300 399 > alike; seq 400 499 > unlike; : > empty; seq 9000 > big; seq 9001 > grown
    """)
    before = timestamp()
    mount.sh("""
        mv d e; seq 500 524 >> e/edited; mv hollow void; mv rewritten anew; echo different > anew; : > other-empty
        cp copied copy; seq 300 389 > akin; seq 490 599 > foreign; cp big large; mv grown larger; echo >> larger
        rm copied alike unlike empty big
    """)
    assert [name_status(difference).split() for difference in history().diff(before)] == [
        ["R090", "alike", "akin"], ["R000", "rewritten", "anew"], ["R100", "copied", "copy"],
        ["R080", "d/edited", "e/edited"], ["R100", "d/empty", "e/empty"], ["R100", "d/kept", "e/kept"],
        ["R100", "d/link", "e/link"], ["D", "empty"], ["A", "foreign"], ["R100", "big", "large"],
        ["R", "grown", "larger"], ["A", "other-empty"], ["D", "unlike"], ["R", "hollow/", "void/"],
    ]  # fmt: skip
    assert mount.json("diff", before, "--name-status")[0] == {
        "path": "/akin", "change": "renamed", "kind": "file", "old_path": "/alike", "similarity": 90,
    }  # fmt: skip
    pair = ["--", "alike", "akin"]
    assert mount.run("diff", before, "--name-status", "--no-renames", *pair).stdout == "A\takin\nD\talike\n"
    for one in ([mount / "akin"], mount / "akin", str(mount / "akin")):
        assert history().diff(before, paths=one) == [Difference("/akin", "added", "file")]
    within = [mount / name for name in ("alike", "akin", "big", "large")]
    assert list(statistics(history().patches(before, paths=within))) == [
        " alike => akin | 10 ----------",
        " big => large  |  0",
        " 2 files changed, 10 deletions(-)",
    ]


def test_what_git_cannot_apply_is_left_out_with_a_note(mount):
    mount.sh("mkdir -p .git; echo 1 > .git/out; echo 2 > in; echo 3 > private; echo 4 > pipe")
    before, copy = timestamp(), mount.machine.scratch / "copy"
    lay_out({name: found for name, found in as_git_sees(mount.path).items() if "/" not in name}, copy)
    mount.sh(r"""
        mv .git/out out; mv in .git/in; chmod 600 private; rm pipe; mkfifo pipe; mkdir -p hollow sub/.GIT
        echo x | tee sub/.GIT/x sub/git~1 'sub/.git .' 'sub/a\.git' .gitignore; ln -s x .gitmodules
    """)
    done = mount.run("diff", before, "--binary")
    mount.machine.execute(["git", "apply"], cwd=copy, input=done.stdout)
    assert sorted(as_git_sees(copy)) == [".gitignore", "out", "private"]
    assert "leaves out 10 changes that git cannot apply (.git/in, .git/out, .gitmodules, ...)" in done.stderr


def test_a_huge_file_is_patched_in_bounded_memory(mount, history):
    size, before = 96 << 20, timestamp()
    with open(mount / "huge", "wb") as file:
        file.seek(size - 3)
        file.write(b"end")
    past = history()
    tracemalloc.start()
    try:
        patch = b"".join(line for patch in past.patches(before) for line in patch.lines())
        assert tracemalloc.get_traced_memory()[1] < size / 4
    finally:
        tracemalloc.stop()
    mount.machine.execute(["git", "apply"], cwd=mount.machine.scratch, input=patch, text=False)
    assert (mount.machine.scratch / "huge").read_bytes() == bytes(size - 3) + b"end"


@pytest.mark.parametrize("seed", range(SEED, SEED + 2 * LONG))
def test_a_diff_of_any_paths_lists_what_differs_between_snapshots(mount, workspace, seed):
    def entries():
        found = snapshot(mount.path, exact=False)
        parents = {os.path.dirname(path) for path in found}
        return {
            (paths.from_disk(path), "size" not in each): (
                [each.get(key) for key in ("mode", "content", "target")], path in parents,
            )
            for path, each in found.items()
        }  # fmt: skip

    def expected(old, new):
        for key in old.keys() | new.keys():
            if key in old and key in new:
                yield from [(key[0], "modified")] * (old[key][0] != new[key][0])
            elif not (old.get(key) or new[key])[1]:  # a directory is implied by what it holds
                yield key[0], "deleted" if key in old else "added"

    mount.sh("mkdir -p a/crowd; cd a/crowd; touch $(seq 60)")  # too many to list, beside few changes
    generator, r, trees = Generator(seed), random.Random(seed), []
    for _ in range(12):
        if trees and r.random() < 0.2:
            workspace.rollback(r.choice(trees)[0])
        for _ in range(r.choice([2, 20])):
            generator.next(mount.path)(mount.path)
        trees.append((workspace.savepoint().version, entries()))
    for (old_ref, old), (new_ref, new) in [*pairwise(trees), *(r.sample(trees, 2) for _ in range(12))]:
        everything = sorted(expected(old, new))
        known = sorted({path for path, _ in [*old, *new] if "/crowd/" not in path})
        for tops in (["/"], ["/a"], r.choices(known), r.choices(known, k=3)):
            within = [mount / os.fsdecode(paths.as_bytes(top[1:])) for top in tops]
            found = workspace.diff(old_ref, new_ref, within, renames=False)
            wanted = [each for each in everything if any(paths.contains(top, each[0]) for top in tops)]
            assert sorted((each.path, each.change) for each in found) == wanted


def test_the_counts_of_lines_are_those_of_the_patch():
    r = random.Random(SEED)
    for _ in range(5000):
        old = bytes(r.choices(b"ab\n\n", k=r.randrange(14)))
        cut = r.randrange(len(old) + 1)
        new = old[:cut] + bytes(r.choices(b"ab\n", k=r.randrange(4))) + old[cut + r.randrange(4) :]
        patch = Patch(Difference("/f", "modified", "file"), *(Side(0o100644, len(text), text) for text in (old, new)))
        lines = [line for hunk in patch.hunks() for line in hunk]
        assert patch.counts() == (sum(a is None for a, _ in lines), sum(b is None for _, b in lines)), (old, new)
