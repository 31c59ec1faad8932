"""A program that was written against a release keeps working."""

from tests.release import surface


def test_the_python_api_the_flags_the_tools_the_metrics_and_the_sql_columns_are_as_pinned(machine):
    present, pinned = surface.present(machine), surface.pinned()
    assert surface.breaks(pinned, present) == []
    assert present == pinned, "pin what is new: python -m tests.release.surface"


def test_only_additions_that_are_optional_are_no_break():
    old = {"f": ["0 path!", "limit=None"]}
    assert surface.breaks(old, {"f": ["0 path", "limit=None", "actor=None"], "g": ["0 name!"]}) == []
    for new, said in (
        ({}, "f is gone"),
        ({"f": ["0 path!", "limit=10"]}, "f has lost limit=None"),
        ({"f": [*old["f"], "actor!"]}, "f now needs actor!"),
    ):
        assert surface.breaks(old, new) == [said]
