"""A quota, in two mounts of one workspace."""

import errno
import io
import os
import tarfile

import pytest

import pgfs
from pgfs.util import sizes
from tests.support.harness import wait_until

MIB = 1 << 20
OVERSHOOT = MIB + MIB // 4


@pytest.fixture
def pair(pair):
    yield pair
    pair.main.set_quota(None)


def allow(pair, room):
    return pair.main.set_quota(pair.main.quota().stored + room).limit


def failure(action, *arguments):
    try:
        action(*arguments)
    except OSError as error:
        return error.errno
    return None


def archive(data):
    stream, member = io.BytesIO(), tarfile.TarInfo("imported")
    member.size = len(data)
    with tarfile.open(fileobj=stream, mode="w") as tar:
        tar.addfile(member, io.BytesIO(data))
    return io.BytesIO(stream.getvalue())


def test_one_large_write_stops_at_the_quota_and_keeps_what_was_acknowledged(pair):
    limit, data = allow(pair, 2 * MIB), os.urandom(16 * MIB)
    before = os.statvfs(pair.ours)
    assert before.f_blocks == limit // before.f_frsize
    assert before.f_bavail * before.f_frsize == pytest.approx(2 * MIB, abs=8192)
    with (pair.ours / "large").open("wb", buffering=0) as file:
        written = file.write(data)
        assert failure(file.write, data[written:]) == errno.EDQUOT
    assert pair.main.read("now", "large") == data[:written]
    assert limit <= pair.main.status().quota.stored <= limit + OVERSHOOT
    assert os.statvfs(pair.ours).f_bavail == 0
    assert failure((pair.theirs / "other").mkdir) == errno.EDQUOT
    assert "New data is refused" in pair.ours.run("status").stdout
    allow(pair, MIB)
    for mount in (pair.ours, pair.theirs):
        (mount / "again").write_text("fits")


def test_what_compresses_or_repeats_is_not_refused_early(pair):
    (pair.ours / "original").write_bytes(data := os.urandom(200_000))
    allow(pair, MIB)
    (pair.ours / "text").write_bytes(b"".join(b"%d" % n + b" and so on" * 100 for n in range(3000)))
    for number in range(10):
        (pair.ours / f"copy{number}").write_bytes(data)
    pair.main.import_(archive(bytes(range(256)) * 10_000))
    assert not pair.main.quota().reached


def test_a_full_workspace_can_still_be_tidied_and_taken_back(pair):
    pair.diverge("seq 20 > text; echo x | tee a b c", "sed -i 1s/1/ours/ text", "sed -i 20s/20/theirs/ text")
    with pair.main.step("edit") as step:
        pair.ours.sh("sed -i 8s/8/step/ text")
    pair.ours.sh("sed -i 14s/14/later/ text")
    assert pair.main.set_quota(1).reached
    for refused in (
        lambda: pair.main.merge("side"),
        lambda: pair.main.import_(archive(b"new")),
        lambda: pair.main.savepoint(attachments={"note": b"new"}),
    ):
        with pytest.raises(pgfs.QuotaError, match="its quota is 1 B"):
            refused()
    assert failure(os.setxattr, pair.ours / "a", "user.note", b"new") == errno.EDQUOT
    pair.main.savepoint("full")
    pair.ours.sh("rm a; mv b moved; truncate -s 0 c; sync .pgfs")
    assert (sorted(os.listdir(pair.ours)), (pair.ours / "c").read_text()) == (["c", "moved", "text"], "")
    pair.main.restore("full", "a")
    pair.main.rollback("full")
    pair.main.revert(step.number)
    pair.main.fork("when-full")
    assert [word for word in (pair.ours / "text").read_text().split() if word.isalpha()] == ["ours", "later"]
    assert (pair.ours / "c").read_text() == "x\n"


def test_an_import_stops_at_the_quota_and_space_that_is_freed_lifts_it(pair):
    limit = allow(pair, MIB)
    with pytest.raises(pgfs.QuotaError):
        pair.main.import_(archive(os.urandom(20 * MIB)))
    assert limit <= pair.main.quota().stored <= limit + OVERSHOOT
    assert os.listdir(pair.ours) == []
    assert failure((pair.ours / "new").touch) == errno.EDQUOT
    pair.ours.machine.psql(
        f"""delete from pgfs_data.chunk c using pgfs_data.workspace w
        where w.name = '{pair.main.name}' and c.workspace = w.id and not exists (
            select from pgfs_data.block_version b where b.workspace = w.id and position(c.hash in b.slices) > 0)"""
    )
    wait_until(lambda: failure((pair.ours / "new").touch) is None)


def test_the_command_sets_it_but_not_for_an_agent(pair):
    assert pair.ours.json("quota", "10G")["limit"] == 10 << 30
    assert "set-policy" in pair.ours.refused("quota", "off", status=3, env={"PGFS_ACTOR": "agent"})
    assert pair.side.quota().limit == 10 << 30
    assert pair.main.set_quota("off").limit is None
    for wrong in ("", "0", "-1G", "ten", "1e9", "10GG", "9999999P", 0):
        with pytest.raises(pgfs.UsageError):
            pair.main.set_quota(wrong)


def test_sizes():
    spelled = ("512", "500MiB", "1.5 kb", "2t", "1Gi")
    assert [sizes.parse(text) for text in spelled] == [512, 500 << 20, 1500, 2 << 40, 1 << 30]
    assert [sizes.spell(size) for size in (1023, 1536, MIB - 1)] == ["1023 B", "1.5 KiB", "1.0 MiB"]
