"""A tar archive is imported as tarfile reads it, or not at all."""

import io
import stat
import tarfile

from hypothesis import strategies as st

from pgfs.api.transfer.import_export import import_
from pgfs.errors import PgfsError
from pgfs.store.content.ciphers import Cipher
from pgfs.transfer.ingest import Ingest
from pgfs.transfer.tally import Tally
from pgfs.transfer.tar import compression, tar_reader
from tests.support.fuzzing import NUMBERS, SURROGATES, TEXTS, fuzz, mutated, outcome
from tests.support.handles import Workspace

KEYS = [
    "path", "linkpath", "size", "uid", "mtime", "atime", "hdrcharset", "SCHILY.xattr.user.a", "GNU.sparse.map",
    "GNU.sparse.size", "GNU.sparse.realsize", "GNU.sparse.major", "GNU.sparse.minor", "GNU.sparse.name",
]  # fmt: skip
extended = st.dictionaries(
    st.sampled_from(KEYS),
    st.sampled_from([*TEXTS, SURROGATES[1], *map(str, NUMBERS), "0,3", "1,1,2,1", "nan", "9" * 18]),
    max_size=3,
)


def archive(headers, form=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w", format=form) as tar:
        for name, kind, link in [
            ("d", tarfile.DIRTYPE, ""), ("d/" + "f" * 120, tarfile.REGTYPE, ""), ("g", tarfile.REGTYPE, ""),
            ("h", tarfile.LNKTYPE, "g"), ("s", tarfile.SYMTYPE, "g"),
        ]:  # fmt: skip
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.size = kind, link, 3 * (kind == tarfile.REGTYPE)
            member.pax_headers = headers if name in "dgs" else {}
            tar.addfile(member, io.BytesIO(name[-1].encode() * 3))
    return stream.getvalue().rstrip(b"\0").ljust(tar.offset, b"\0")


@st.composite
def with_another_header(draw):
    """Under a checksum that fits."""
    whole = archive({}, draw(st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])))
    start = draw(st.sampled_from([at for at in range(0, len(whole), 512) if whole[at + 257 : at + 262] == b"ustar"]))
    header = bytearray(whole[start : start + 512])
    for at, length in draw(
        st.lists(
            st.sampled_from(
                [(0, 100), (100, 8), (108, 8), (124, 12), (136, 12), (157, 100), (329, 8), (386, 24), (482, 13)]
            ),
            max_size=2,
        )
    ):
        filling = draw(
            st.sampled_from([b"\0", b"7", b"\xff", b"\x80\x7f", b"\x80\0\0\0\0\0\1"])
            | st.binary(min_size=1, max_size=3)
        )
        header[at : at + length] = (filling * length)[:length]
    header[156:157] = draw(st.sampled_from([header[156:157]] * 8 + [bytes([kind]) for kind in b"0123456SLKxgDV"]))
    header[148:156] = b"%06o\0 " % (sum(header[:148] + header[156:]) + 256)
    return whole[:start] + bytes(header) + whole[start + 512 :]


def packed(kind):
    with compression.wrap(kind, stream := io.BytesIO(), "wb") as file:
        file.write(archive({}))
    return stream.getvalue()


def read(content):
    with Ingest(Cipher(), lambda *_: None, Tally("Reading", lambda _: None)) as intake:
        return tar_reader.read(io.BytesIO(content), intake)


@fuzz(10, mutated(st.sampled_from(sorted(compression.SIGNATURES.values())).map(packed)))
def test_damage_under_a_compression_changes_nothing_unnoticed(content):
    items = outcome(read, content, mib=400)
    assert isinstance(items, PgfsError) or items == read(archive({}))


archives = extended.map(archive) | with_another_header() | mutated(extended.map(archive))


@fuzz(15, archives)
def test_any_archive_is_read(content):
    if not isinstance(items := outcome(read, content), PgfsError):
        for path, item in items.items():
            assert b".." not in path.split(b"/")
            assert (item.body is not None) == stat.S_ISREG(item.attributes.mode)


@fuzz(8, archives)
def test_any_archive_is_imported_whole_or_not_at_all(mounted_pair, content):
    mounted_pair.empty()
    with Workspace.open(mounted_pair.ours) as workspace:
        if isinstance(outcome(import_, workspace, io.BytesIO(content), mib=400), PgfsError):
            assert workspace.history().ls("now") == []
        elif b"GNU.sparse" not in content:
            with tarfile.open(fileobj=io.BytesIO(content)) as tar:
                for name, member in {member.name.strip("/"): member for member in tar}.items():
                    if member.type == tarfile.REGTYPE:
                        assert (mounted_pair.ours / name).read_bytes() == tar.extractfile(member).read()
