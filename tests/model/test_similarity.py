import random
import subprocess

from pgfs.model.git import similarity
from pgfs.model.git.similarity import pair_similar
from tests.support.effort import SEED


def lines(*numbers):
    return b"".join(b"line %04d\n" % number for number in numbers)


def test_equal_content_pairs_first_by_base_name_and_empty_files_never():
    gone = {b"/a/x": b"same\n", b"/a/y": b"same\n", b"/a/z": b"same\n", b"/empty": b""}
    added = {b"/b/a": b"same\n", b"/b/x": b"same\n", b"/b/z": b"same\nx", b"/void": b""}
    assert pair_similar(gone, added) == {b"/a/x": (b"/b/x", 100), b"/a/y": (b"/b/a", 100), b"/a/z": (b"/b/z", 83)}


def test_the_best_pair_wins_and_half_is_the_least():
    gone = {b"/far": lines(*range(6), *range(20, 24)), b"/near": lines(*range(9), 30), b"/other": lines(40, 41, 42)}
    added = {b"/new": lines(*range(10)), b"/unlike": lines(40, 50, 51)}
    assert pair_similar(gone, added) == {b"/near": (b"/new", 90)}
    assert pair_similar({b"/a": lines(1, 2)}, {b"/b": lines(1, 3)}) == {b"/a": (b"/b", 50)}
    assert pair_similar({b"/a": lines(1, 2)}, {b"/b": lines(2, 1)}) == {b"/a": (b"/b", 99)}


def test_it_finds_the_renames_that_git_finds(tmp_path):
    r, gone, added = random.Random(SEED), {}, {}
    for number in range(60):
        old = [r.randbytes(r.randrange(1, 60)).hex().encode() + r.choice([b"\n", b"\r\n"]) for _ in range(80)]
        kept = r.choice([0.1, 0.7, 0.9, 0.97])
        new = [line if r.random() < kept else b"%d\n" % r.getrandbits(99) for line in old]
        gone[b"old/%d" % number], added[b"new/n%d" % r.getrandbits(40)] = b"".join(old), b"".join(new)
    for path, content in (gone | added).items():
        (tmp_path / path.decode()).parent.mkdir(exist_ok=True)
        (tmp_path / path.decode()).write_bytes(content)
    command = ["git", "diff", "--no-index", "-M", "--name-status", "--diff-filter=R", "old", "new"]
    rows = map(bytes.split, subprocess.run(command, cwd=tmp_path, capture_output=True).stdout.splitlines())
    expected, found = {old: (new, int(status[1:])) for status, old, new in rows}, pair_similar(gone, added)
    assert len(expected) > 20
    # git's spans go through a small hash, whose collisions add a little.
    assert found.keys() >= {old for old, (_, percent) in expected.items() if percent > 52}
    for old, (new, percent) in found.items():
        assert new == expected[old][0]
        assert 0 <= expected[old][1] - percent <= 2


def test_many_files_with_one_header_are_each_measured_against_a_few(monkeypatch):
    measured, measure = [], similarity._percent
    monkeypatch.setattr(similarity, "_percent", lambda *arguments: measured.append(1) or measure(*arguments))
    count, header = 1000, lines(*range(10))
    names = random.Random(SEED).sample(range(count), count)
    gone = {b"/old%d" % n: header + b"only in %d\n" % n for n in range(count)}
    added = {b"/new%d" % names[n]: header + b"only in %d\nmore\n" % n for n in range(count)}
    assert {old: new for old, (new, _) in pair_similar(gone, added).items()} == {
        b"/old%d" % n: b"/new%d" % names[n] for n in range(count)
    }
    assert len(measured) <= 10 * count
