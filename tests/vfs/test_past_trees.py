import stat

from pgfs.model.operations import Attributes
from pgfs.model.versions import first_version
from pgfs.vfs.past.trees import AT, PastTrees
from pgfs.vfs.recovery_log import RecoveryTable

NOW = (AT, b"now")


def add(trees, place, counter):
    view = ((first_version(1), first_version(1) + counter),)
    tree = trees.add(place, view, Attributes.new(stat.S_IFDIR, 0, 0))
    tree.lookups += 1
    return tree


def test_a_tree_gets_its_lasting_name_even_if_that_was_asked_for_too_early():
    trees = PastTrees(RecoveryTable())
    entered = add(trees, NOW, 1)
    assert add(trees, entered.lasting_place, 1) is not entered
    add(trees, NOW, 2)
    assert trees.named(entered.lasting_place) is entered
