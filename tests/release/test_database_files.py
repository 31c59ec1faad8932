"""The files with which a release described a development database are read alike by this version."""

import msgspec

from pgfs.model.databases import Address, Attachment, Definition, Manifest

IN_THE_BRANCH = b'{"variable": "DATABASE_URL", "postgresql": 15}'
ATTACHED = b"""{"variable": "URL", "postgresql": 17, "attached": {
    "address": {"host": "localhost", "port": 5432, "user": "app", "database": "shop"},
    "env_file": "/.env", "max_bytes": 1024}}"""
MANIFEST = b"""{"digest": "ab", "postgresql": 15, "tools": 17, "cluster": "7", "roles": ["app"],
    "search_path": "public", "since": 1.5}"""


def test_those_of_format_2():
    attachment = Attachment(Address("localhost", 5432, "app", "shop"), "/.env", 1024)
    assert msgspec.json.decode(IN_THE_BRANCH, type=Definition) == Definition("DATABASE_URL", 15)
    assert msgspec.json.decode(ATTACHED, type=Definition) == Definition("URL", 17, attachment)
    assert msgspec.json.decode(MANIFEST, type=Manifest) == Manifest("ab", 15, 17, "7", ["app"], "public", 1.5)
