"""A ref is a version that exists, or a clear error. Times mean what Python reads in them."""

import time
from datetime import UTC, datetime, timedelta, timezone
from types import SimpleNamespace

import pytest
from hypothesis import strategies as st

from pgfs.errors import PgfsError
from pgfs.history import refs
from pgfs.model.refs import Ref
from pgfs.util import durations
from tests.support.fuzzing import MUCH, fuzz, mutated, outcome
from tests.support.handles import Workspace

PRESENT = datetime(2026, 12, 25, 14, tzinfo=UTC)
FORMS = [
    "now", "main", "side", "saved", "main@saved", "side@now", "step:1", "step:1^", "v68719476737", "68719476737",
    "14:03", "14:03:07.5", "2026-12-25", "2026-12-25 14:03", "2026-12-25T14:03:07.123456Z",
    "2026-12-25 14:03:07,1+01:30", "@1798207387.123456789", "main@1798207387", "0s ago", "1h30m ago", "2.5 weeks ago",
    "side@10 ms ago",
]  # fmt: skip
TOKENS = [*"0199:.,@^+-TZv ", "999999", "step:", " ago", "1s", "1 w", "24:00", "0000", "main@"]
UNITS = {"w": "weeks", "d": "day", "h": "hrs", "m": "min", "s": "seconds"}


@pytest.fixture(scope="module")
def ask(mounted_pair):
    with mounted_pair.main.step("edit"):
        (mounted_pair.ours / "a").write_text("one")
    mounted_pair.main.savepoint("saved")
    with Workspace.open(mounted_pair.ours) as workspace:
        call, database, branch = workspace.connection.call, workspace.connection.database, workspace.branch
        query = "select array_agg(version) from pgfs_data.log where workspace = $1"
        yield SimpleNamespace(
            versions=call(database.value(query, branch.workspace_id)),
            version=lambda text: outcome(lambda: call(refs.resolve(database, branch, Ref.here(text)))),
            moment=lambda text: outcome(
                lambda: call(refs.moment(database, Ref(Ref.here(text).text, PRESENT, "UTC", 0)))
            ),
        )


@fuzz(20, mutated(st.sampled_from(FORMS), TOKENS) | st.lists(st.sampled_from(TOKENS)).map("".join) | st.text())
def test_any_text(ask, text):
    version, moment = ask.version(text), ask.moment(text)
    assert len(version.cause) < 2000 if isinstance(version, PgfsError) else version in ask.versions
    assert moment is None or isinstance(moment, PgfsError) or moment.tzinfo


@fuzz(10, st.datetimes(datetime(1970, 1, 2), datetime(9999, 1, 1)), st.integers(-900, 900), st.sampled_from("T "))
def test_a_time_with_its_zone(ask, shown, minutes, separator):
    moment = shown.replace(tzinfo=timezone(timedelta(minutes=minutes)))
    seconds = (moment.replace(microsecond=0) - datetime.fromtimestamp(0, UTC)) // timedelta(seconds=1)
    assert ask.moment(moment.isoformat(separator)) == ask.moment(f"@{seconds}.{moment.microsecond:06}999") == moment


@fuzz(10, st.dictionaries(st.sampled_from(list(UNITS)), st.integers(0, 99_999), min_size=1), st.booleans())
def test_a_time_ago_is_that_of_its_duration(ask, terms, is_long):
    text = "".join(f"{n / 100} {UNITS[unit]} " if is_long else f"{n / 100}{unit}" for unit, n in terms.items())
    meant = PRESENT - timedelta(seconds=durations.seconds(text))
    assert abs(ask.moment(f"{text} ago") - meant) < timedelta(milliseconds=1)


@pytest.mark.parametrize("text", ["999999 days ago", "@999999999999", "0001-01-01 00:00+01", "9999-12-31 24:00"])
def test_a_time_outside_the_calendar_is_not_valid(ask, text):
    assert "not a valid time" in ask.moment(text).cause


def test_a_comma_in_a_count_is_not_taken_for_a_point(ask):
    assert ask.moment("1,000s ago") is None
    assert ask.version(f"@{time.time():.6f}".replace(".", ",")) in ask.versions


def test_a_long_ref_is_refused_unread(ask):
    for text in ("1s" * MUCH + " ago", "a" * MUCH + "@now", "step:" + "1" * MUCH):
        assert "at most" in ask.version(text).cause
    assert "at most" in ask.moment("1s" * MUCH + " ago").cause


def test_half_a_character(ask):
    assert "is not a savepoint" in ask.version("\ud800").cause
