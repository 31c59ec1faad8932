"""Random histories, read at every version before and after a purge."""

import os
import random
import shutil

import pytest

from pgfs.model.paths import as_text
from tests.support.effort import LONG, SEED
from tests.support.random_operations import Generator
from tests.support.trees import commit

MIB = 1 << 20
SEEDS = range(SEED, SEED + LONG)


def read_all(mount, version):
    """Each path that is not a directory, with its inode and what it holds."""
    root, found = mount / f".pgfs/at/{version}", {}
    for top, directories, names in os.walk(root):
        for path in (os.path.join(top, name) for name in directories + names):
            if os.path.islink(path):
                content = os.readlink(path)
            elif os.path.isfile(path):
                with open(path, "rb") as file:
                    content = hash(file.read())
            else:
                continue
            found[os.path.relpath(path, root)] = os.lstat(path).st_ino - os.lstat(root).st_ino, content
    return found


@pytest.mark.parametrize("seed", SEEDS)
def test_exactly_the_files_that_were_ever_at_a_path_go(mount, work, seed):
    generator, versions = Generator(seed), [work.version()]
    chance = generator.random
    mount.sh("mkdir -p a/a b/a")
    for _ in range(90):
        if chance.random() < 0.05:
            work.rollback(chance.choice(versions))
        elif chance.random() < 0.03:
            work.restore(chance.choice(versions), ".")
        elif generator.next(mount.path)(mount.path):
            continue
        versions.append(work.version())
    trees = {version: read_all(mount, version) for version in versions}
    for _ in range(2):
        paths = sorted({path for tree in trees.values() for path in tree})
        if not paths:
            break
        names = chance.choice(paths).split("/")
        top = "/".join(names[: chance.randint(1, len(names))])
        gone = {inode for t in trees.values() for path, (inode, _) in t.items() if f"{path}/".startswith(f"{top}/")}
        work.purge(top)
        trees = {v: {path: file for path, file in tree.items() if file[0] not in gone} for v, tree in trees.items()}
        assert {version: read_all(mount, version) for version in versions} == trees
        live = {os.path.relpath(os.path.join(t, n), mount) for t, _, below in os.walk(mount) for n in below}
        assert live == trees[versions[-1]].keys()
    assert list(work.log(expand=True))
    assert all(removal.path != "/(purged)" for removal in work.deleted())
    assert "/(purged)" not in {match.path for match in work.grep("^")}
    assert mount.sql("select path from pgfs.file_history where workspace = :ws and path = '/(purged)'") == []
    changed = {change.path[1:] for change in work.diff(versions[0], renames=False) if change.kind != "directory"}
    assert changed == {as_text(os.fsencode(path)) for path in trees[versions[-1]]}
    work.rollback(chance.choice(versions))
    work.revert(actor=next(iter(work.log())).actor, prefer="theirs")
    for name in os.listdir(mount):
        (shutil.rmtree if (mount / name).is_dir() else os.unlink)(mount / name)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_secret_that_is_written_in_pieces_goes_from_every_version(mount, work, seed):
    chance, secret, start = random.Random(seed), b"0123456789ab", MIB - 20
    (mount / "f").touch()
    versions = [work.version()]
    for _ in range(150):
        draw, place = chance.random(), start + chance.choice([0, 14, 14, 28])
        if draw < 0.06:
            work.rollback(chance.choice(versions[-12:]))
        elif draw < 0.09:
            os.truncate(mount / "f", chance.choice([0, place + 5]))
        else:
            first = max(chance.randrange(-3, len(secret)), 0)
            piece = secret[first : first + chance.randint(1, 8)] if draw < 0.9 else b"xy"
            with open(mount / "f", "r+b", buffering=0) as file:
                os.pwrite(file.fileno(), piece, place + first)
        if chance.random() < 0.6:
            commit(mount / "f")
            versions.append(work.version())
    before = [work.read(version, "f")[start:] for version in versions]
    assert any(secret in content for content in before)
    work.purge(matching=secret)
    for version, old in zip(versions, before, strict=True):
        new = work.read(version, "f")[start:]
        for masked, was, must in zip(new, old, old.replace(secret, b"*" * len(secret)), strict=True):
            assert masked == must or (masked == ord("*") and was in secret), (old, new)
