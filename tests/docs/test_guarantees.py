import re

from tests.docs.pages import ROOT


def test_each_guarantee_names_a_test_that_exists():
    defined = {name for file in ROOT.glob("tests/**/*.py") for name in re.findall(r"def (test_\w+)", file.read_text())}
    guarantees = re.split(r"^\d+\. ", (ROOT / "docs/reference/guarantees.md").read_text(), flags=re.MULTILINE)[1:]
    assert guarantees
    for guarantee in guarantees:
        named = set(re.findall(r"`(test_\w+)`", guarantee))
        assert named, guarantee
        assert named <= defined
