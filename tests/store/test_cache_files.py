import os

import pytest

from pgfs.store.content import cache_files

PAGE, DISK = 4096, 1000 * 4096


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PGFS_HOME", str(tmp_path))
    return cache_files.create("workspace", "stamp")


def names(directory):
    return sorted(int(path.name) for path in directory.iterdir())


def test_what_was_used_longest_ago_goes_first(directory):
    for number in range(10):
        cache_files.add(directory, {str(number): b"x"}, 10 * PAGE, 0)
        os.utime(directory / str(number), (0, number or 100))
    assert names(directory) == list(range(10))
    cache_files.add(directory, {"10": b"x"}, 10 * PAGE, 0)
    assert names(directory) == [0, 4, 5, 6, 7, 8, 9, 10]
    cache_files.add(directory, {"11": bytes(11 * PAGE)}, 10 * PAGE, 0)
    assert 11 not in names(directory)


def test_it_leaves_the_disk_its_reserve_and_gives_way(directory, monkeypatch):
    others = 0
    monkeypatch.setattr(cache_files, "_free", lambda: DISK - others - PAGE * len(names(directory)))
    for number in range(100):
        cache_files.add(directory, {str(number): b"x"}, DISK, DISK - 20 * PAGE)
        assert 0 < len(names(directory)) <= 20
    others = 15 * PAGE
    cache_files.give_way(DISK, DISK - 20 * PAGE)
    assert len(names(directory)) == 4
    others = 30 * PAGE
    cache_files.add(directory, {"100": b"x"}, DISK, DISK - 20 * PAGE)
    assert names(directory) == []


def test_nothing_comes_back_after_a_drop(directory):
    other = cache_files.create("other", "stamp")
    for each in (directory, other):
        cache_files.add(each, {"1": b"x"}, DISK, 0)
    cache_files.drop("workspace")
    with pytest.raises(FileNotFoundError):
        cache_files.add(directory, {"2": b"x"}, DISK, 0)
    assert list(cache_files.top().glob("*/*/*")) == [other / "1"]
