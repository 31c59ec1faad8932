import subprocess

from pgfs.api.transfer.import_export import import_, stored_tree
from pgfs.model.progress import unseen
from pgfs.transfer import directory_reader, verify
from pgfs.transfer.tally import Tally

BASE = "echo text > file; cp file copy; ln file twin; ln -s file link; echo a > holes; truncate -s 3M holes; mkdir d"
CHANGES = {
    "true": set(),
    "echo next > copy": {"copy"},
    "truncate -s +1 copy": {"copy"},
    "truncate -s -1 holes": {"holes"},
    "printf x | dd of=holes bs=1 seek=2000000 conv=notrunc": {"holes"},
    "ln -sf copy link": {"link"},
    "rm twin; cp file twin": {"twin"},
    "ln -f file copy": {"file", "twin"},
    "rmdir d; mkfifo d": {"d"},
    "mv copy d": {"copy", "d/copy"},
}


def test_each_kind_of_difference_is_found(new_workspace, scratch):
    for number, change in enumerate(CHANGES):
        (scratch / str(number)).mkdir()
        subprocess.run(["bash", "-ec", f"{BASE}; {change}"], cwd=str(number), check=True, capture_output=True)
    import_(workspace := new_workspace(), "0")
    tree = stored_tree(workspace.history(), workspace.history().version("now"))
    for number, (change, expected) in enumerate(CHANGES.items()):
        top = scratch / str(number)
        found = verify.differences(tree, top, directory_reader.fingerprints_of(top), Tally("Verifying", unseen))
        assert {path[1:].decode() for path in found} == expected, change
