import stat

from pgfs.model.operations import Attributes
from pgfs.model.versions import first_version
from pgfs.vfs.past.snapshots import AT, Snapshots

NOW = (AT, b"now")


def add(snapshots, place, counter):
    view = ((first_version(1), first_version(1) + counter),)
    snapshot = snapshots.add(place, view, Attributes.new(stat.S_IFDIR, 0, 0))
    snapshot.lookups += 1
    return snapshot


def test_a_tree_gets_its_lasting_name_even_if_that_was_asked_for_too_early():
    snapshots = Snapshots()
    entered = add(snapshots, NOW, 1)
    assert add(snapshots, entered.lasting_place, 1) is not entered
    add(snapshots, NOW, 2)
    assert snapshots.named(entered.lasting_place) is entered
