import os
import subprocess

from pgfs.api.transfer.import_export import import_, stored_tree
from pgfs.model.progress import unseen
from pgfs.store.content import ciphers
from pgfs.transfer import directory_reader, verify
from pgfs.transfer.ingest import Ingest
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


def read(top):
    chunks = {}
    with Ingest(ciphers.CLEAR, lambda some, _: chunks.update(some), Tally("Reading", unseen)) as ingest:
        items, stamps = directory_reader.read(top, ingest)
    return items, stamps, lambda hashes: {digest: bytes(chunks[digest]) for digest in hashes}


def test_a_body_is_proven_by_the_files_bytes_and_not_by_its_fingerprint(scratch):
    (scratch / "same").write_bytes(os.urandom(3 << 20))
    (scratch / "changed").write_bytes(bytes(3 << 20))
    (scratch / "grown").touch()
    items, stamps, fetch = read(scratch)
    with (scratch / "changed").open("r+b") as file:
        os.pwrite(file.fileno(), b"x", (3 << 20) - 1)
    (scratch / "grown").write_text("more")
    proven = verify.proven_bodies(items, scratch, stamps, {}, fetch, Tally("Verifying", unseen))
    assert proven == {stamps[b"/same"]: items[b"/same"].body}


def test_a_proven_body_vouches_only_for_a_stored_file_that_has_it(new_workspace, scratch):
    for directory, texts in {"stored": ("one", "two", "three"), "original": ("one", "owt", "three")}.items():
        (scratch / directory).mkdir()
        for name, text in zip(("same", "other", "longer"), texts, strict=True):
            (scratch / directory / name).write_text(text)
    os.truncate(scratch / "stored/longer", 1 << 20)
    import_(workspace := new_workspace(), "stored")
    tree, top = stored_tree(workspace.history(), workspace.history().version("now")), scratch / "original"
    items, stamps, fetch = read(top)
    proven = verify.proven_bodies(items, top, stamps, {}, fetch, Tally("Verifying", unseen))
    assert len(proven) == 3
    assert verify.differences(tree, top, stamps, tally := Tally("Verifying", unseen), proven) == {b"/other", b"/longer"}
    assert tally.bytes == 0
