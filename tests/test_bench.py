import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from bench import chart, everyday
from bench.__main__ import PARTS
from bench.lab import Samples
from bench.report import Target


def test_the_table_and_the_chart_show_the_ratios_of_medians():
    samples, other = Samples(), "<a|b>"
    samples.taken["untar"] |= {"disk": [1, 1, 50], "pgfs": [16, 2, 17], other: [2]}
    samples.taken["rm"] |= {"disk": [0.5], "pgfs": [0.125], other: [1]}
    samples.taken["pip install"] |= {"disk": [1], "pgfs": [32], other: [1]}

    table, ratios = everyday.tabulate(samples, ["disk", "pgfs", other])

    assert table.markdown().splitlines()[2:] == [
        r"| Step | disk | pgfs | <a\|b> | Target for pgfs | Met |",
        "|---|--:|--:|--:|--:|--:|",
        "| untar | 1.00 s | 16.0 s, 16.0x | 2.00 s, 2.00x | at most 6x | **no** |",
        "| rm | 500 ms | 125 ms, 0.25x | 1.00 s, 2.00x | at most 6x | yes |",
        "| **geometric mean of the above** |  | **2.00x** | **2.00x** | at most 2x | yes |",
        "| pip install | 1.00 s | 32.0 s, 32.0x | 1.00 s, 1.00x |  |  |",
    ]
    assert [Target(50, at_least=True).judge(figure)[2] for figure in (49, 51)] == ["**no**", "yes"]

    svg = ElementTree.fromstring(chart.draw("a & b", ratios))
    bars = [(float(bar.get("x")), float(bar.get("width"))) for bar in svg.findall("{*}rect")]
    assert [16 * width / bars[0][1] for _, width in bars] == pytest.approx([16, 0.25, 2, 32, 2, 2, 2, 1], abs=0.01)
    assert max(map(sum, bars)) < float(svg.get("width"))
    assert {"a & b", other, "untar", "geometric mean", "16.0"} <= {text.text for text in svg.findall("{*}text")}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("part", PARTS)
def test_each_part_runs_at_a_small_scale(part):
    command = [sys.executable, "-m", "bench", part, "--scale", "0.005", "--rounds", "1"]
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True, timeout=880)
    if os.geteuid() and part in ("everyday", "sandbox", "reads"):
        assert "needs root" in done.stderr
    else:
        assert done.returncode == 0, done.stderr
        assert "--:|" in done.stdout
