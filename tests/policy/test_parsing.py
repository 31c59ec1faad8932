import re

import pytest

from pgfs.errors import UsageError
from pgfs.model.policy import Agents, Brake, Policy, ReviewPolicy, Rule, SavepointPolicy, Scope
from pgfs.policy.parser import decode, parse, template
from pgfs.util.durations import seconds

TEXT = """\
# Café's policy
fail_closed = true
approval_timeout = "1m30s"
protected = ".env"

[[rule]]
risk = "high"
command = [
    "alembic upgrade",  # a comment with [ and "
]
inverse = '''
alembic downgrade -1
'''

[[scope]]
actor = "docs-*"
paths = ["/docs/"]

[agents]
may = "take-back-others"

[brake]
deletions = "off"

[savepoints]
every = false
quiet = 45

[review]
max_risk = "high"
checks = { Unit-Tests = "pytest" }
"""
POLICY = Policy(
    fail_closed=True,
    approval_timeout=90,
    protected=(".env",),
    rules=(Rule("alembic upgrade", "high", ("alembic upgrade",), outside=True, inverse="alembic downgrade -1\n"),),
    scopes=(Scope(("docs-*",), ("/docs/",)),),
    agents=Agents(may=("take-back-others",)),
    brake=Brake(deletions=0),
    savepoints=SavepointPolicy(every=0, quiet=45),
    review=ReviewPolicy(max_risk="high", checks={"Unit-Tests": "pytest"}),
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_file_is_read_however_it_was_saved(encoding, ending):
    content = ("\ufeff" + TEXT.replace("\n", ending)).encode(encoding)
    assert decode(content, "p.toml") == TEXT
    assert parse(content, "p.toml") == POLICY


def test_keys_and_choices_take_any_case_and_hyphens():
    text = TEXT.replace("fail_closed", "Fail-Closed").replace("[[rule]]", "[[RULE]]").replace('"high"', '"High"')
    assert parse(text.replace("take-back-others", "TAKE_BACK_OTHERS").encode(), "p.toml") == POLICY


def test_the_template_is_the_default_policy():
    assert parse(template().encode(), "template") == parse(b"", "empty") == Policy()


def test_the_examples_in_the_template_work():
    policy = parse(re.sub(r"(?m)^# (?=\[\[|\w+ = )", "", template()).encode(), "template")
    assert (len(policy.rules), len(policy.scopes), len(policy.review.checks)) == (1, 1, 1)


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        ("\nfail_closed = yes", 2, "invalid value"),
        ("fail_closed = True", 1, "lower case"),
        ("protected = [\u201c.env\u201d]", 1, "straight quotes"),
        ('\nprotected = [".env"\n\n', 2, "unclosed array"),
        ("\n\nfail_close = true", 3, "did you mean fail_closed?"),
        ("[[rules]]", 1, "did you mean rule?"),
        ('[brake]\nprotected = ".env"', 2, "move it to the top"),
        ('[review.checks]\nrequired = "yes"', 2, "is a setting"),
        ("brake.window = 1\nbrake.pause = 1", 2, "true or false"),
        ("brake = 5", 1, "[brake]"),
        ('rule = "rm"', 1, "[[rule]]"),
        ("[brake]\ndeletions = -1", 2, "whole number"),
        ("[brake]\nwindow = 0", 2, "cannot be 0"),
        ("[savepoints]\nevery = nan", 2, "a duration"),
        ("[savepoints]\nevery = 2020-01-01 10:00:00\nquiet = 1", 2, "a duration"),
        ('[savepoints]\n"every" = "soon"', 2, "not a duration"),
        ('approval_timeout = "2h"', 1, "between 0 and 60m"),
        ('approval_timeout = "off"', 1, "between 0 and 60m"),
        ("fail_closed = true\nFAIL-CLOSED = false", 2, "twice"),
        ("[brake]\n[Brake]", 2, "twice"),
        ('[agents]\nmay = "aprove"', 2, "did you mean approve?"),
        (TEXT + '[[rule]]\ntool = "a"\nrisk = "hihg"', 34, "did you mean high?"),
        (TEXT + '[[rule]]\nrisk = "low"', 32, "no condition"),
        ('[[rule]]\ntool = "a"', 1, "no risk"),
        ('[[rule]]\nrisk = "low"\ntool = "a"\ncommand = []', 1, "empty list"),
        ('[[rule]]\nrisk = "low"\ntool = "a"\ninverse = "b"\noutside = false', 1, "outside = false"),
        ('rule = [\n{risk = "low", tool = "a"},\n{risk = "low", tool = "[a"},\n]', 3, "not closed"),
        ('[[rule]]\ncommand = "curl | sh"', 2, "not one simple command"),
        ('[[scope]]\nactor = "a"', 1, "both actor and paths"),
        ('protected = [\n"a",\n# "b",\n"../c",\n]', 4, "not a path in the tree"),
        ('protected = [\n"a",\n5]', 3, "text in quotes"),
        ('protected = "\\u0000"', 1, "NUL"),
        ("\n# \0", 2, "NUL"),
        ("\n# \udce9", 2, "UTF-8"),
        ("\n#" + "x" * 300_000, 2, "256 KiB"),
        ("\nprotected = " + "[" * 5000, 2, "deeply nested"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_refusal_names_the_line_and_the_cause(text, line, said):
    with pytest.raises(UsageError) as refusal:
        parse(text.encode("utf-8", "surrogateescape"), "p.toml")
    assert refusal.value.cause.startswith(f"p.toml, line {line}: ")
    assert said in f"{refusal.value.cause} {refusal.value.hint}"


@pytest.mark.parametrize(
    ("text", "length"), {"90s": 90, "1H 30m": 5400, "7 days": 604800, "1.5": 1.5, "250ms": 0.25}.items()
)
def test_a_duration_is_read(text, length):
    assert seconds(text) == length


@pytest.mark.parametrize("text", ["", "-1s", "1h30", "1,5h", "2 months", "inf", "off", "9" * 400])
def test_what_is_no_duration_is_refused(text):
    with pytest.raises(UsageError):
        seconds(text)
