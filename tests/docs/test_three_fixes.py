import sys

from tests.docs.pages import ROOT
from tests.support.harness import mounted_paths

EXAMPLE = ROOT / "docs/guides/three_fixes.py"


def run(machine, script, status=0):
    """It must leave no mount, no file and no workspace."""
    (temporary := machine.scratch / "temporary").mkdir()
    done = machine.execute([sys.executable, script], status=status, env={"TMPDIR": str(temporary)})
    assert not [path for path in mounted_paths() if path.is_relative_to(temporary)]
    assert not list(temporary.iterdir())
    assert not [each for each in machine.json("workspaces") if each["name"].startswith("three-fixes")]
    return done


def test_three_fixes_are_tried_and_the_right_one_is_merged(machine):
    printed = run(machine, EXAMPLE).stdout
    for name, outcome in {"no-centuries": "fail", "gregorian": "pass", "shortcut": "fail"}.items():
        assert f" on {name}: done: sed " in printed
        assert f"{name}: the tests {outcome}\n" in printed
    assert " on shortcut: refused: rm test_leap.py" in printed
    assert printed.endswith("return year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)\n")


def test_it_cleans_up_when_no_fix_passes(machine):
    (script := machine.scratch / "hopeless.py").write_text(EXAMPLE.read_text().replace("[2000, 2024]", "[2023]"))
    assert "no fix passes the tests" in run(machine, script, status=1).stderr
