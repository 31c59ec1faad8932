"""After gc, whole or interrupted, among writes, forks, rollbacks, deletes and purges, a tree is exact or refused."""

import contextlib
import os
import random
import time

import pytest

import pgfs
from pgfs.api.admin import garbage_collection, purges
from pgfs.api.branches import deletion
from pgfs.api.reading.grep import grep
from pgfs.api.reading.log import deleted, log
from pgfs.model.versions import segment_of
from pgfs.store import unused_chunks
from pgfs.upkeep.gc import collector
from tests.support.effort import LONG, SEED
from tests.support.handles import Workspace
from tests.support.random_operations import NAMES, Generator
from tests.support.stored import LOST, Reader
from tests.support.trees import commit, snapshot

SEEDS = range(SEED, SEED + LONG)


class Interrupted(Exception):
    pass


class World:
    def __init__(self, mount, main, seed):
        self.random, self.operations = random.Random(seed), Generator(seed)
        self.main, self.scratch, self.machine = main, mount.machine.scratch, mount.machine
        self.mounted = {"main": mount.path}
        self.trees = {}
        """As each version read before gc could touch it."""
        self.made_at, self.saved, self.gone = {}, {}, set()
        self.names = (f"n{number}" for number in range(10_000))
        self.counts = dict.fromkeys(("refused", "exact", "interrupted", "lost"), 0)

    @contextlib.contextmanager
    def branch(self):
        name = self.random.choice(sorted(self.mounted))
        with Workspace.open(self.mounted[name]) as workspace:
            yield workspace

    def query(self, text):
        self.main.flush()
        return self.main.connection.call(self.main.connection.database.fetch(text, self.main.branch.workspace_id))

    def note_versions(self):
        reader = Reader(self.main)
        for version, at in self.query(
            "select version, at from pgfs_data.log o where workspace = $1 and not exists ("
            " select from pgfs_data.operation e where e.workspace = $1 and o.version >= e.version"
            " and o.version < e.version + e.span)"
        ):
            if version not in self.trees:
                self.trees[version], self.made_at[version] = reader.tree(version), at.timestamp()
                assert self.trees[version] is not None

    def whole_version(self):
        self.note_versions()
        usable = [v for v, tree in self.trees.items() if v not in self.gone and LOST not in contents(tree)]
        return f"v{self.random.choice(usable)}"

    def write(self):
        path = self.mounted[self.random.choice(sorted(self.mounted))]
        for _ in range(self.random.randrange(1, 12)):
            self.operations.next(path)(path)
            if self.random.random() < 0.3:
                commit(path)

    def save(self):
        with self.branch() as workspace:
            point = workspace.savepoint(next(self.names))
            self.saved[workspace.branch.name, point.name] = int(point.version)

    def forget(self):
        if own := [name for branch, name in self.saved if branch == "main"]:
            self.main.delete_savepoint(name := self.random.choice(own))
            del self.saved["main", name]

    def roll_back(self):
        with self.branch() as workspace:
            version = self.kept_version()
            self.require_rest(version, workspace.rollback(f"v{version}").left_out, workspace.branch.name)

    def kept_version(self):
        """Half of the time one with thinned files, if there is any."""
        self.note_versions()
        kept = [version for version in self.trees if version not in self.gone]
        partial = [version for version in kept if LOST in contents(self.trees[version])]
        return self.random.choice(self.random.choice([kept, partial or kept]))

    def require_rest(self, version, left_out, branch):
        found = Reader(self.main).tree(self.main.history().version(branch))
        expected = {path: entry[2] for path, entry in self.trees[version].items()}
        assert len(left_out) == list(expected.values()).count(LOST)
        assert {path: entry[2] for path, entry in found.items()} == {p: c for p, c in expected.items() if c != LOST}

    def restore(self):
        with self.branch() as workspace:
            workspace.restore(self.whole_version(), workspace.location.top)

    def merge(self):
        with self.branch() as workspace, contextlib.suppress(pgfs.ConflictError):
            workspace.merge(self.random.choice(sorted(self.mounted)), prefer="theirs")

    def fork(self):
        if len(self.mounted) < 3:
            name, version = next(self.names), self.kept_version()
            made = self.main.fork(name, at=f"v{version}", mount=self.scratch / name)
            self.mounted[name] = made.mount
            self.require_rest(version, made.left_out, name)

    def delete(self):
        if others := sorted(self.mounted.keys() - {"main"}):
            self.note_versions()
            pgfs.unmount(self.mounted.pop(name := self.random.choice(others)))
            deletion.delete_branch(self.main, name)
            self.saved = {key: version for key, version in self.saved.items() if key[0] != name}

    def purge(self):
        self.note_versions()
        stored = [
            (path, *entry) for v, tree in self.trees.items() if v not in self.gone for path, entry in tree.items()
        ]
        if not (files := [each for each in stored if each[3] not in (None, LOST) and any(each[3][-16:])]):
            return
        path, inode, _, content = self.random.choice(files)
        if self.random.random() < 0.5:
            purges.purge(self.main, self.mounted["main"] / os.fsdecode(path[1:]))
            self.forget_purged(inode)
        elif len(secret := content[-16:]) == 16 and not set(secret) & set(b"\0*"):
            purges.purge(self.main, matching=secret)
            self.star(secret)
        self.verify(time.time(), True)

    def forget_purged(self, inode):
        """Which other files were ever at the path is for purge's own tests. Here each must be in all trees or none."""
        reader = Reader(self.main)
        now = {version: reader.tree(version) for version in self.trees.keys() - self.gone}
        purged = {e[0] for version, tree in now.items() for path, e in self.trees[version].items() if path not in tree}
        assert inode in purged
        for version in self.trees:
            self.trees[version] = {path: entry for path, entry in self.trees[version].items() if entry[0] not in purged}

    def star(self, secret):
        """Other versions of a file that held it may have only a part of it, which is starred too."""
        reader = Reader(self.main)
        for version in self.trees.keys() - self.gone:
            for path, (inode, attributes, content) in reader.tree(version).items():
                if (old := self.trees[version][path][2]) != content:
                    changed = [(a, b) for a, b in zip(old, content, strict=True) if a != b]
                    assert all(a in secret and b == ord("*") for a, b in changed), (version, path, changed[:20])
                    self.trees[version][path] = inode, attributes, content
                assert content in (None, LOST) or secret not in content

    def collect(self):
        self.note_versions()
        since = self.random.choice([time.time(), self.random.choice(list(self.made_at.values()))])
        globs = [self.random.choice(NAMES[:4])] if self.random.random() < 0.3 else []
        stop = self.random.choice([None, self.random.randrange(40)])
        steps = iter(range(1 << 30))

        def progress(_):
            if next(steps) == stop:
                raise Interrupted

        try:
            garbage_collection.gc(self.main, keep=time.time() - since, paths=globs, progress=progress)
        except Interrupted:
            self.counts["interrupted"] += 1
        self.verify(since + 1, bool(globs))

    def verify(self, since, only_content):
        reader = Reader(self.main)
        heads = [
            row[0]
            for row in self.query("select head from pgfs_data.branch where workspace = $1 and deleted_at is null")
        ]
        for version, expected in self.trees.items():
            found = reader.tree(version)
            is_owed = version in (*heads, *self.saved.values()) or self.made_at[version] > since
            if found is None:
                assert version in self.gone or not (is_owed or only_content), version
                self.gone.add(version)
                self.counts["refused"] += 1
                continue
            assert version not in self.gone
            for path, (inode, attributes, content) in found.items():
                if content == LOST and not is_owed and only_content:
                    expected[path] = (*expected[path][:2], LOST)
                    self.counts["lost"] += 1
                assert (inode, attributes, content) == expected[path], (version, path)
            assert found.keys() == expected.keys(), version
            self.counts["exact"] += 1
        assert self.main.history().check().problems == []
        self.verify_history()

    def verify_history(self):
        """What is still listed is true."""
        history, name = self.main.history(), self.main.branch.workspace
        self.main.flush()
        rows = self.main.connection.call(self.main.connection.database.fetch(
            "select version, pgfs_data.path_names(path), content from pgfs.file_history"
            " where workspace = $1 and content is not null and via is null", name,
        ))  # fmt: skip
        for version, names, content in rows:
            _, attributes, expected = self.trees[version][b"/" + b"/".join(names)]
            if version in self.gone and b"*" in content:  # star() could not read this tree
                content = bytes(old if new == ord("*") else new for old, new in zip(expected, content, strict=False))
            assert content == (attributes.target or expected) or expected == LOST, version
        for removal in deleted(history, self.mounted["main"]):
            assert int(removal.ref[1:]) not in self.gone
        for entry in log(history, self.mounted["main"], expand=True):
            if (version := int(entry.version)) in self.trees:
                assert entry.thinned == (version in self.gone)
        for version in self.random.sample([v for v in self.trees if segment_of(v) == 1], 3):
            with pytest.raises(pgfs.ThinnedError) if version in self.gone else contextlib.nullcontext():
                assert history.version(f"@{self.made_at[version]:.6f}") == version
        assert not list(grep(history, "no file holds this", all_branches=True))
        for name in os.listdir(self.mounted["main"]):
            assert all(entry.at for entry in log(history, self.mounted["main"] / name))


def contents(tree):
    return [content for _, _, content in tree.values()]


@pytest.mark.parametrize("seed", SEEDS)
def test_every_ref_is_exact_or_refused(mount, workspace, monkeypatch, seed):
    monkeypatch.setattr(collector, "ROWS_PER_STEP", 12)
    monkeypatch.setattr(unused_chunks, "_CHUNKS_PER_STEP", 5)
    world = World(mount, workspace, seed)
    weights = {
        "write": 14,
        "save": 2,
        "forget": 1,
        "roll_back": 3,
        "restore": 1,
        "merge": 2,
        "fork": 2,
        "delete": 1,
        "collect": 4,
        "purge": 2,
    }
    for action in ["write"] * 3 + world.random.choices(list(weights), list(weights.values()), k=50):
        getattr(world, action)()
    world.note_versions()
    garbage_collection.gc(workspace, keep=0)
    world.verify(time.time(), False)
    again = garbage_collection.gc(workspace, keep=0)
    assert (again.versions, again.rows, again.chunks) == (0, 0, 0)
    for path in world.mounted.values():
        live = snapshot(path)
        pgfs.unmount(path)
        pgfs.mount(path)
        assert snapshot(path) == live
    while len(world.mounted) > 1:
        world.delete()
    while world.saved:
        world.forget()
    garbage_collection.gc(workspace, keep=0)
    world.verify(time.time(), False)
    reader = Reader(workspace)
    kept = [version for version in world.trees if reader.tree(version)]  # the head, and bases for merges
    assert len(kept) < len(world.trees) / 10
    assert {row[0] for row in world.query("select hash from pgfs_data.chunk where workspace = $1")} == reader.chunks
    assert min(world.counts["refused"], world.counts["exact"]) > 0
