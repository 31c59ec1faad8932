"""A mode and an access ACL are one value to a merge and a revert."""

import pytest

from pgfs import EditConflictError
from tests.support.acls import rights


def test_an_acl_merges_with_the_other_sides_content(pair):
    pair.diverge("echo a > file; mkdir d", "echo b > file", "setfacl -m u:1234:rw file; setfacl -dm u:1234:r d")
    pair.main.merge("side")
    assert rights(pair.ours) == rights(pair.theirs)
    assert (pair.ours / "file").read_text() == "b\n"


def test_one_sides_mask_never_becomes_the_other_sides_group_rights(pair):
    pair.diverge("touch file; chmod 640 file; setfacl -m u:1234:r file", "setfacl -b file", "chmod 660 file")
    with pytest.raises(EditConflictError) as raised:
        pair.main.merge("side")
    assert [conflict.reason for conflict in raised.value.edit.conflicts] == ["each side gave it another mode or ACL"]
    pair.ours.run("merge", "side", "--theirs")
    assert rights(pair.ours) == rights(pair.theirs)


def test_a_revert_takes_back_an_acl_with_its_mode(pair):
    pair.ours.sh("echo a > file; chmod 640 file")
    before = rights(pair.ours)
    pair.ours.sh("PGFS_ACTOR=granter setfacl -m u:1234:rw file; echo b >> file")
    pair.ours.run("revert", "--actor", "granter")
    assert rights(pair.ours) == before
    assert (pair.ours / "file").read_text() == "a\nb\n"
