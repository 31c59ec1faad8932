import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgfs.errors import UsageError
from pgfs.model import names, paths
from pgfs.model.dsn import Dsn
from pgfs.util.ranges import Ranges
from pgfs.util.text import count

positions = st.integers(0, 30)


@given(st.lists(st.tuples(st.booleans(), positions, positions)), positions, positions)
def test_ranges_behave_like_a_set(steps, start, end):
    ranges, model = Ranges(), set()
    for adds, low, high in steps:
        if adds:
            ranges.add(low, high)
            model |= set(range(low, high))
        else:
            ranges.cut(low)
            model -= set(range(low, 31))
    assert [n for low, high in ranges for n in range(low, high)] == sorted(model)
    assert all(low < high for low, high in [*ranges, *ranges.gaps(start, end)])
    assert [n for low, high in ranges.gaps(start, end) for n in range(low, high)] == sorted(
        set(range(start, end)) - model
    )


@given(
    st.lists(st.sampled_from([b"\\", b"x", b"5c", b"e9", b"\xe9", b"\xc3\xa9"]) | st.binary(max_size=2)).map(b"".join)
)
def test_a_path_survives_being_text(raw):
    assert paths.as_bytes(paths.as_text(raw)) == raw


def test_only_what_must_be_is_escaped():
    assert paths.as_text("/é\\n".encode() + b"\xe9\\xe9") == "/é\\n\\xe9\\x5cxe9"


@given(st.text())
def test_any_directory_gives_a_valid_name(text):
    assert names.split(names.derive(text) + "-2")[1] == "main"


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("postgres://", {}),
        ("postgresql://u:p%40@h:5/d", {"user": "u", "password": "p@", "host": "h", "port": "5", "dbname": "d"}),
        ("postgresql://u:a@b+c@[::1]/d", {"user": "u", "password": "a@b+c", "host": "::1", "dbname": "d"}),
        ("postgresql://h?password=p&user=me@corp", {"host": "h", "password": "p", "user": "me@corp"}),
        ("postgresql://a:1,b:2", {"host": "a,b", "port": "1,2"}),
        ("postgresql://%2Frun%2Fpg/d", {"host": "/run/pg", "dbname": "d"}),
        ("postgresql:///d?host=/a%20b", {"host": "/a b", "dbname": "d"}),
        (r"host = h  password='it\'s://x' dbname=a\ b user=''", {"host": "h", "password": "it's://x", "dbname": "a b"}),
    ],
)  # fmt: skip
def test_dsns(text, settings):
    dsn = Dsn.parse(text)
    assert dsn.settings == Dsn.parse(dsn.reveal()).settings == settings
    assert Dsn.parse(str(dsn)).settings == {key: value for key, value in settings.items() if key != "password"}


@pytest.mark.parametrize(
    "text", ["password=top secret", "password=top secret=1", "password='secret", "pg://u:secret@h"]
)
def test_an_unreadable_dsn_is_not_repeated(text):
    with pytest.raises(UsageError) as refusal:
        Dsn.parse(text)
    assert "secret" not in refusal.value.cause + refusal.value.hint


def test_a_count_has_its_nouns_plural():
    counts = [count(1, "directory"), count(2, "directory"), count(0, "key"), count(1000, "file")]
    assert counts == ["1 directory", "2 directories", "0 keys", "1,000 files"]
