"""An edited chunk is stored as a patch on a similar one, and everything that handles chunks agrees with that."""

import io
import random
import uuid

import pytest

import pgfs
from bench.cost import library_text
from pgfs.store.content.patches import LARGEST_PATCH, difference
from tests.release import reader
from tests.support.buckets import noise

OWN = "workspace = (select id from pgfs_data.workspace where name = :ws)"


@pytest.fixture
def work(mount, api):
    with pgfs.open(mount) as workspace:
        yield workspace


def stored(mount):
    """How many chunks are whole, and how many are patches."""
    [row] = mount.sql(f"select count(data) as whole, count(patch) as patches from pgfs_data.chunk where {OWN}")
    return row["whole"], row["patches"]


def edits(mount, work, count, name="f"):
    """Saves a file of one chunk, and then edits of it. Returns the content at each savepoint."""
    data, saved = noise(6000), {}
    for number in range(count + 1):
        (mount / name).write_bytes(data)
        saved[work.savepoint(f"s{number}").name] = data
        data = data[: 500 * (number + 1)] + b"edit" + data[500 * (number + 1) :]
    return saved


@pytest.mark.parametrize("alphabet", [bytes(range(256)), b"ab", b"a"])
def test_a_patch_gives_the_new_bytes(alphabet):
    chance, made = random.Random(0), 0
    for _ in range(150):
        new = bytearray(base := bytes(chance.choices(alphabet, k=chance.choice([2048, 9000, 65536]))))
        for _ in range(chance.randrange(12)):
            at, other = chance.choice([0, len(new), chance.randrange(len(new))]), chance.randrange(len(new))
            added = chance.choice([b"", chance.randbytes(chance.randrange(300)), new[other : other + 500]])
            new[at : at + chance.randrange(100)] = added
        if patch := difference(base, bytes(new)):
            made += 1
            assert reader.patched(base, patch) == new
            assert len(patch) <= min(LARGEST_PATCH, len(new) // 4)
    assert made > 100
    assert difference(noise(9000), noise(9000, 1)) is None


@pytest.mark.parametrize("piece", [1 << 20, 8192])
@pytest.mark.parametrize("name", ["f", "temporary"])
def test_saves_of_one_line_store_little_and_each_is_readable(mount, work, name, piece):
    chance, lines, saved = random.Random(0), library_text()[:200_000].splitlines(keepends=True), {}
    for number in range(41):
        text = b"".join(lines)
        with open(mount / name, "wb", buffering=0) as file:
            for start in range(0, len(text), piece):
                file.write(text[start : start + piece])
        (mount / name).rename(mount / "f")
        saved[work.savepoint().name] = text
        lines[chance.randrange(len(lines))] = b"x = %d\n" % chance.getrandbits(number + 1)
    # Whole chunks would take 1,600 kB. A batch that ends in the middle of a save may add one, however.
    [row] = mount.sql(f"select sum(coalesce(length(data), size))::integer as n from pgfs_data.chunk where {OWN}")
    [split] = mount.sql(
        f"select count(*) - count(distinct (inode, generation)) as n from pgfs_data.block_version where {OWN}"
    )
    assert row["n"] < 400_000 + split["n"] * 3 * 65536
    assert {name: work.read(name, "f") for name in saved} == saved
    assert mount.sql("select length(pgfs.read(:ws, '/f')) as n") == [{"n": len(text)}]
    mount.remount()
    assert (mount / "f").read_bytes() == text


def test_a_new_mount_continues_on_the_stored_base(mount, work):
    data = edits(mount, work, 2)["s2"]
    mount.remount()
    for content in (data, data + b"more"):
        (mount / "f").write_bytes(content)
        work.savepoint()
    assert (stored(mount), work.read("now", "f")) == ((1, 3), data + b"more")


def test_gc_keeps_a_base_while_a_patch_needs_it(mount, work):
    saved = edits(mount, work, 3)
    assert stored(mount) == (1, 3)
    for name in saved:
        work.delete_savepoint(name)
    assert mount.json("gc", "--keep", "0s", "--dry-run")["chunks"] == mount.json("gc", "--keep", "0s")["chunks"] == 2
    assert (stored(mount), work.read("now", "f"), mount.json("du")["unused"]) == ((1, 1), saved["s3"], 0)
    (mount / "f").write_bytes(b"")
    mount.run("gc", "--keep", "0s")
    assert stored(mount) == (0, 0)
    (mount / "f").write_bytes(saved["s2"])  # the mount still remembers a similar chunk
    assert (work.read("now", "f"), stored(mount)) == (saved["s2"], (1, 0))


@pytest.mark.parametrize("holder", ["base", "patch", "both"])
def test_purge_finds_a_secret_in_a_base_in_a_patch_and_across_them(mount, work, holder):
    secret, data = uuid.uuid4().hex.encode(), noise(6000)
    middles = {"base": (secret, b""), "patch": (b"", secret), "both": (secret[:16], secret)}[holder]
    versions = {f"s{n}": data[:3000] + middle + data[3000:] for n, middle in enumerate(middles)}
    for name, content in versions.items():
        (mount / "f").write_bytes(content)
        work.savepoint(name)
    assert stored(mount) == (1, 1)
    mount.run("purge", "--matching", "-", "--yes", input=secret.decode())
    assert [work.read(name, "f") for name in versions] == [v.replace(secret, b"*" * 32) for v in versions.values()]
    assert not mount.sql(
        f"select 1 from pgfs_data.chunk where position('{secret[16:].decode()}' in coalesce(data, patch)) > 0"
    )


@pytest.mark.parametrize("is_thinned", [False, True])
def test_purging_a_file_removes_the_base_that_it_gave_to_another(mount, work, is_thinned):
    data = noise(6000)
    for name, content in (("private", data + b"the password"), ("example", data)):
        (mount / name).write_bytes(content)
        work.version()
    if is_thinned:
        (mount / "private").write_bytes(b"")
        mount.run("gc", "--keep", "0s")
    assert stored(mount) == (1, 1)
    mount.run("purge", "--yes", "private")
    assert mount.sql(f"select length(data) from pgfs_data.chunk where {OWN}") == [{"length": 6000}]
    assert work.read("now", "example") == data


@pytest.mark.parametrize("damage", ["data = substring(data from 2)", "patch = substring(patch for 11)", "base = hash"])
def test_damage_is_reported_and_writing_again_repairs_it(mount, work, damage):
    saved = edits(mount, work, 1)
    own, column = OWN.replace(":ws", f"'{mount.workspace}'"), damage.split()[0]
    mount.machine.psql(f"update pgfs_data.chunk set {damage} where {own} and {column} is not null")
    assert "damaged" in mount.run("check", status=1).stdout
    assert "Chunk" in mount.refused("cat", "now", "f")
    for content in reversed(saved.values()):
        (mount / "g").write_bytes(content)
        assert work.read("now", "g") == content
    assert work.read("now", "f") == saved["s1"]


def test_the_server_stores_the_whole_chunk_if_a_patch_does_not_give_it(mount, work):
    (mount / "f").write_bytes(b"abcdef")
    work.version()
    for data, base in (("abc", "abcdef"), ("abd", "abcdef"), ("bcd", "missing")):
        row = f"(id, sha256('{data}'), '{data}', null, null, null, null, sha256('{base}'), '\\x000001000000000003')"
        mount.machine.psql(
            f"select pgfs_data.store_chunks(id, array[{row}::pgfs_data.chunk])"
            f" from pgfs_data.workspace where name = '{mount.workspace}'"
        )
    assert stored(mount) == (3, 1)


def test_a_backup_has_whole_chunks(mount, work):
    saved = edits(mount, work, 2)
    work.backup(stream := io.BytesIO())
    assert {row["data"] for row in reader.tables_of(stream.getvalue())["chunk"]} == set(saved.values())


def test_a_tenant_stores_patches_but_only_in_a_batch(mount, work, machines):
    dsn = mount.json("token", "create", "writer", "--write")["dsn"]
    admin = mount.json("token", "create", "admin", "--admin")["dsn"]
    mount.unmount()
    theirs = machines(None, dsn).mount("theirs", "-w", mount.workspace)
    for content in (data := noise(6000), data[:-10]):
        (theirs / "f").write_bytes(content)
        theirs.run("log", "-n", "1")
    assert (stored(mount), theirs.run("cat", "now", "f", text=False).stdout) == ((1, 1), content)
    forged = "insert into pgfs_data.chunk (workspace, hash, data, base) select id, sha256('a'), 'a', sha256('b')"
    assert "a patch comes with a batch" in theirs.machine.psql(f"{forged} from pgfs_data.workspace", status=1)
    theirs.unmount()
    machines(None, admin).run("-w", mount.workspace, "purge", "--matching", "-", "--yes", input=data[-9:], text=False)
    assert (stored(mount), work.read("now", "f")) == ((2, 0), content)
