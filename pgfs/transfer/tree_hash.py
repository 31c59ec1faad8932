"""The hash of a tree, as docs/guides/import-export.md defines it."""

import hashlib
import itertools
import os
import stat
from collections import defaultdict

from pgfs.model import paths
from pgfs.model.blocks import BLOCK_BITS, BLOCK_SIZE, Block
from pgfs.model.operations import Attributes
from pgfs.transfer.mounted_tree import MountedTree
from pgfs.transfer.source_items import xattr_pairs
from pgfs.transfer.stored_tree import Pieces, StoredTree
from pgfs.transfer.tally import Tally


def of_tree(tree: StoredTree | MountedTree, tally: Tally) -> bytes:
    """Reads all content, and hashes the tree from its leaves up."""
    contents: dict[int, bytes] = {}
    for entry, _, pieces in tree.read():
        if stat.S_ISREG(entry.attributes.mode) and entry.first_name is None:
            contents[entry.inode] = _of_content(entry.attributes.size, pieces, tally)
        tally.add_entry()
    listings: defaultdict[bytes, list[bytes]] = defaultdict(list)
    for path, inode, a, _ in reversed(tree.entries):
        if not stat.S_ISDIR(a.mode):
            payload = contents.get(inode) or a.target or _numbers(os.major(a.rdev), os.minor(a.rdev))
        else:
            payload = hashlib.sha256(b"directory" + b"".join(reversed(listings.pop(path, [])))).digest()
            if not path:
                return payload
        parent, name = paths.split(path)
        listings[parent].append(_string(name) + _of_entry(a, payload))
    # The top is not a directory, so the result is the hash of its entry, without the empty name.
    return listings[b""][0][len(_string(b"")) :]


def _of_entry(a: Attributes, payload: bytes) -> bytes:
    xattrs = b"".join(_string(name) + _string(value) for name, value in xattr_pairs(a))
    return hashlib.sha256(b"entry" + _numbers(a.mode) + _string(payload) + xattrs).digest()


def _of_content(size: int, pieces: Pieces, tally: Tally) -> bytes:
    digest = hashlib.sha256(b"file" + _numbers(size))
    for number, parts in itertools.groupby(pieces, lambda piece: piece[0] >> BLOCK_BITS):
        block = Block()
        for offset, piece in parts:
            block.write(offset % BLOCK_SIZE, piece)
        data = block.read(0, min(size - (number << BLOCK_BITS), BLOCK_SIZE))
        tally.add_bytes(len(data))
        if data != bytes(len(data)):
            digest.update(_numbers(number))
            digest.update(data)
    return digest.digest()


def _numbers(*values: int) -> bytes:
    return b"".join(value.to_bytes(8) for value in values)


def _string(value: bytes) -> bytes:
    return _numbers(len(value)) + value
