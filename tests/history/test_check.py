"""Each kind of damage is caught, and never read as data."""

import errno
import os

import pytest

from pgfs.api.connection import ServerConnection, chosen_dsn
from pgfs.api.handle import find
from pgfs.history import check
from pgfs.model.progress import unseen
from pgfs.store.trees import Trees
from tests.support.trees import commit

VICTIM_CHUNK = "hash = sha256('victim')"
VICTIM = "inode = (select inode from pgfs.tree(:ws) where path = '/d/victim')"


@pytest.fixture
def stored(machine):
    mount = machine.mount("work", "-w", f"check-{os.urandom(6).hex()}")
    mount.sh("mkdir d && printf victim > d/victim && ln d/victim link && sync .pgfs && printf fine > fine")
    mount.sh("pgfs savepoint && touch undone && pgfs rollback && mkdir last")
    mount.unmount()
    return mount


def damage(mount, statement):
    own = "workspace = (pgfs_data.find_branch(:ws)).workspace"
    mount.machine.psql(statement.replace(":own", own).replace(":ws", f"'{mount.workspace}'"))


DAMAGE = {
    "chunk changed": (f"update pgfs_data.chunk set data = 'VICTIM' where :own and {VICTIM_CHUNK}", "damaged; /"),
    "chunk lost": (f"delete from pgfs_data.chunk where :own and {VICTIM_CHUNK}", "missing; /"),
    "link count": (f"update pgfs_data.inode_version set nlink = 3 where :own and {VICTIM}", "count of 3, not 2"),
    "directory's link count": ("update pgfs_data.inode_version set nlink = 9 where :own and inode = 1", "9, not 4"),
    "inode lost": (f"delete from pgfs_data.inode_version where :own and {VICTIM}", "inode that is not stored"),
    "entry lost": ("delete from pgfs_data.entry_version where :own and name = 'fine'", "no path leads to it"),
    "cycle": ("update pgfs_data.entry_version set inode = 1 where :own and name = 'victim'", "more than one name"),
    "block lost": (f"delete from pgfs_data.block_version where :own and {VICTIM}", "not those that were written"),
    "actor forged": ("update pgfs_data.operation set actor = 'x' where :own and path = '/undone'", "not those"),
    "rollback redirected": ("update pgfs_data.segment set base = base - 1 where :own and number = 2", "not those"),
    "batch lost": ("delete from pgfs_data.batch where :own and first_version = 68719476737", "chain breaks"),
    "chain forged": (
        "update pgfs_data.batch set chain = sha256('') where :own and last_version = 137438953472",
        "breaks",
    ),
    "head moved": ("update pgfs_data.branch set head = head - 1 where :own", "does not end at its head"),
    "row slipped in": (
        "insert into pgfs_data.entry_version select workspace, 1, 68719479999, 2, 'x' from pgfs_data.branch where :own",
        "No batch wrote",
    ),
    "checkpoint wrong": (
        "insert into pgfs_data.checkpoint select workspace, 1, head, '{}', '{}' from pgfs_data.branch where :own",
        "checkpoint that differs",
    ),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_caught(stored, kind):
    statement, complaint = DAMAGE[kind]
    damage(stored, statement)
    done = stored.run("check", status=1)
    assert complaint in done.stdout
    assert "all is well" not in done.stdout


@pytest.fixture
def forked(machine):
    """A fork that differs from main in a small part of the tree."""
    mount = machine.mount("work", "-w", f"check-{os.urandom(6).hex()}")
    mount.sh("mkdir -p same/deep a/b/moved gone && touch same/{1..200} same/deep/f a/b/moved/f a/old gone/f")
    mount.sh("ln same/1 a/twin && pgfs fork side && touch later")
    script = "rm -r gone a/twin; mv a/b/moved a; mkdir a/d; echo 1 >a/d/new; ln same/2 a/d/link; chmod 600 a/old"
    mount.run("run", "--branch", "side", "--", "sh", "-ec", script)
    mount.unmount()
    return mount


def test_a_fork_is_walked_only_where_it_differs(forked, api, monkeypatch):
    listed, listings = [], Trees.listings
    monkeypatch.setattr(Trees, "listings", lambda it, view, some: listed.extend(some) or listings(it, view, some))
    with ServerConnection(chosen_dsn(None)) as connection:
        found = connection.call(check.check(connection.database, find(connection, forked.workspace), None, unseen))
    sizes = "select count(distinct inode) from pgfs.tree('{}') where path <> '/'"
    trees = [int(forked.machine.psql(sizes.format(f"{forked.workspace}/{name}"))) + 1 for name in ("main", "side")]
    same = int(forked.machine.psql(f"select inode from pgfs.tree('{forked.workspace}') where path = '/same/deep'"))
    assert (found.problems, found.inodes, listed.count(same)) == ([], sum(trees), 1)


ON_FORK = ":own and version >> 36 = 2"
AT = "(select inode from pgfs.tree(:ws || '/side') where path = '{}')".format
FORK_DAMAGE = {
    "link count": (
        f"update pgfs_data.inode_version set nlink = 3 where {ON_FORK} and inode = {AT('/same/2')}",
        "3, not 2",
    ),
    "directory's link count": (f"update pgfs_data.inode_version set nlink = 9 where {ON_FORK} and inode = 1", "of 9"),
    "inode lost": (f"delete from pgfs_data.inode_version where :own and inode = {AT('/a/d/new')}", "not stored"),
    "entry lost": (f"delete from pgfs_data.entry_version where {ON_FORK} and name = 'new'", "no path leads to it"),
    "removal lost": (f"delete from pgfs_data.entry_version where {ON_FORK} and name = 'twin'", "of 1, not 2"),
    "second name": (
        f"update pgfs_data.entry_version set inode = {AT('/same/3')} where :own and name = 'new'",
        "1, not 2",
    ),
    "move half lost": (
        f"delete from pgfs_data.entry_version where {ON_FORK} and name = 'moved' and inode is null",
        "one name",
    ),
    "entry in an unchanged directory": (
        f"insert into pgfs_data.entry_version select workspace, {AT('/same/deep')}, head, null, 'f'"
        " from pgfs_data.branch where :own and name = 'side'",
        "no path leads to it",
    ),
    "checkpoint of an unchanged directory": (
        f"insert into pgfs_data.checkpoint select workspace, {AT('/same/deep')}, head, '{{}}', '{{}}'"
        " from pgfs_data.branch where :own and name = 'side'",
        "checkpoint that differs",
    ),
}


@pytest.mark.parametrize("kind", FORK_DAMAGE)
def test_damage_to_a_fork_alone_is_caught(forked, kind):
    statement, complaint = FORK_DAMAGE[kind]
    damage(forked, statement)
    said = forked.run("check", status=1).stdout.splitlines()
    assert [line for line in said if "on branch side" in line and complaint in line]
    assert not [line for line in said if "on branch main" in line]


@pytest.mark.parametrize("kind", ["chunk changed", "chunk lost"])
def test_a_damaged_chunk_fails_its_own_file_and_no_other(stored, kind):
    damage(stored, DAMAGE[kind][0])
    stored.mount()
    with pytest.raises(OSError, match="Input/output") as failure:
        (stored / "link").read_bytes()
    assert failure.value.errno == errno.EIO
    assert (stored / "fine").read_text() == "fine"
    assert "Chunk" in stored.log_text()
    assert "pgfs check" in stored.refused("cat", "now", "link")
    assert "missing or damaged" in stored.refused("sql", f"select pgfs.read('{stored.workspace}', 'link')")


def test_damage_ahead_of_a_read_fails_only_its_own_block(stored):
    stored.mount()
    (stored / "long").write_bytes(data := os.urandom(12 << 20))
    stored.unmount()
    slices = "select slices from pgfs_data.block_version where :own and block = 6"
    damage(stored, f"update pgfs_data.chunk set data = 'x' where :own and hash = substring(({slices}) from 497 for 32)")
    stored.mount()
    with open(stored / "long", "rb", buffering=0) as file:
        for block in range(12):
            if block == 6:
                with pytest.raises(OSError, match="Input/output"):
                    os.pread(file.fileno(), 1 << 20, block << 20)
            else:
                assert os.pread(file.fileno(), 1 << 20, block << 20) == data[block << 20 : (block + 1) << 20]


def test_a_kept_head_shows_that_history_was_cut_off(stored):
    earlier = stored.json("check")["head"]
    stored.mount()
    stored.sh("touch -d @0 fine")
    stored.unmount()
    latest = stored.json("check", "--head", earlier)["head"]

    version, chain = earlier[1:].split(":")
    for table, column in (("operation", "version"), ("inode_version", "version"), ("batch", "last_version")):
        damage(stored, f"delete from pgfs_data.{table} where :own and {column} > {version}")
    damage(stored, f"update pgfs_data.branch set head = {version}, chain = '\\x{chain}' where :own")
    assert stored.json("check")["ok"]
    assert "does not lead through" in stored.run("check", "--head", latest, status=1).stdout
    stored.refused("check", "--head", "abc", status=2)


def test_a_directory_that_has_seen_many_names_is_listed_from_a_checkpoint(mount):
    (mount / "kept").write_text("x")
    mount.run("savepoint")
    for number in range(4000):
        (mount / f"temporary-{number}").mkdir()
        (mount / f"temporary-{number}").rmdir()
    (mount / "late").touch()
    commit(mount)
    unread = "select count(*) n from pgfs_data.find_branch(:ws) b, pgfs_data.view_of(b.workspace, b.head) v,"
    assert mount.sql(f"{unread} pgfs_data.entries_since_checkpoint(b.workspace, 1, v)")[0]["n"] < 6000
    mount.remount()
    assert sorted(os.listdir(mount)) == ["kept", "late"]
    assert mount.run("ls", "save-1").stdout == "kept\n"
