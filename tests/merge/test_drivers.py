"""Files that both sides changed: by lines, and by other drivers."""

import json
import random
import subprocess

import pytest

from pgfs.errors import PgfsError, UsageError
from pgfs.history.merge.drivers import Drivers
from pgfs.history.merge.json_merge import merge_json
from pgfs.model.edits import EditConflictError
from tests.support.effort import LONG, SEED
from tests.support.pairs import files


def edited(r, lines):
    lines = list(lines)
    for _ in range(r.randint(1, 3)):
        at = r.randint(0, len(lines))
        lines[at : at + r.randint(0, 2)] = [
            r.choice(["}", "", f"new {r.randrange(4)}"]) for _ in range(r.randint(0, 3))
        ]
    return lines


def test_text_merges_agree_with_git(pair, tmp_path):
    r, cases = random.Random(SEED), {}
    for number in range(150 * LONG):
        base = [r.choice(["}", "", "return", f"line {n}", f"line {n}"]) for n in range(r.randint(0, 40))]
        newline, end = r.choice(["\n", "\n", "\r\n"]), r.random()
        versions = (base, edited(r, base), edited(r, base))
        cases[str(number)] = [(newline.join(lines) + newline * (end > r.random() / 5)).encode() for lines in versions]

    def write(directory, side):
        for name, contents in cases.items():
            (directory / name).write_bytes(contents[side])

    def by_git(contents, *options):
        for name, content in zip("bot", contents, strict=True):
            (tmp_path / name).write_bytes(content)
        done = subprocess.run(["git", "merge-file", "-p", *options, *"obt"], cwd=tmp_path, capture_output=True)
        return None if done.returncode else done.stdout

    write(pair.ours, 0)
    pair.diverge()
    write(pair.ours, 1)
    write(pair.theirs, 2)
    clean = {name: merged for name in cases if (merged := by_git(cases[name])) is not None}
    assert len(cases) / 4 < len(clean) < len(cases) * 3 / 4
    with pytest.raises(EditConflictError) as raised:
        pair.main.merge("side")
    assert not {conflict.path[1:] for conflict in raised.value.edit.conflicts} & clean.keys()
    pair.main.merge("side", prefer="theirs")
    assert {name: (pair.ours / name).read_bytes() for name in clean} == clean


def test_the_tree_chooses_built_in_drivers_and_the_caller_any(pair):
    names = "a.json CHANGES x.lock 'it $(touch hacked).gen' keep"
    pair.diverge(
        f"printf '%s\n' '*.json json' 'CHANGES union' '*.lock ours' '/keep ours' > .pgfsmerge; echo {{}} | tee {names}",
        f"""echo '{{"a": 1}}' | tee {names}""",
        f"""echo '{{"b": 2}}' | tee {names}""",
    )
    done = pair.ours.run(
        "merge", "side", "--json", "--driver=*.lock=theirs", "--driver=*.gen=echo %P | tee %A; cat %O %B >> %A"
    )
    assert json.loads(done.stdout)["version"]
    merged = files(pair.ours)
    del merged[".pgfsmerge"]
    assert merged == {
        "a.json": '{"a": 1, "b": 2}',
        "CHANGES": '{"a": 1} {"b": 2}',
        "x.lock": '{"b": 2}',
        "keep": '{"a": 1}',
        "it $(touch hacked).gen": 'it $(touch hacked).gen {} {"b": 2}',
    }


def test_a_driver_that_fails_changes_nothing(pair):
    pair.diverge("seq 5 > f", "sed -i 1d f", "sed -i 5d f; echo n > n")
    for driver, error, words in [
        ("false %A", EditConflictError, "conflicts at 1 path"),
        ("binary", EditConflictError, "conflicts at 1 path"),
        ("no-such-program %A", PgfsError, "could not run"),
        ("rm %A", PgfsError, "left no file"),
        ("jsn", UsageError, "neither a built-in driver nor a command"),
        (lambda *_: 1 / 0, ZeroDivisionError, "division"),
    ]:
        with pytest.raises(error, match=words):
            pair.main.merge("side", drivers={"f": driver})
    pair.ours.sh("echo 'f touch ran %A' > .pgfsmerge")
    with pytest.raises(PgfsError, match="Line 1 of"):
        pair.main.merge("side")
    assert files(pair.ours).keys() == {"f", ".pgfsmerge"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_rules_are_read_as_people_save_them(encoding):
    drivers = Drivers({})
    drivers.read_rules(
        "# locks\r\n\r\n *.json\tJSON  # by key\r\nmy notes.txt union\r\n/d/*.json ours".encode(encoding)
    )
    assert [drivers.of(path) for path in (b"/e/a.json", b"/d/a.json", b"/my notes.txt", b"/a")] == [
        "json", "ours", "union", "text",
    ]  # fmt: skip


def test_a_drivers_glob_is_read_as_every_other():
    drivers = Drivers({"*.json": "json", "./d/": "ours"})
    assert [drivers.of(path) for path in (b"/odd\n\xff/a.json", b"/d/a.json", b"/e/d/a")] == ["json", "ours", "text"]
    for glob in ("", "!*.json", "*.{json,yaml}", "../a", "# a"):
        with pytest.raises(UsageError):
            Drivers({glob: "json"})


@pytest.mark.parametrize("layout", [{"indent": 2}, {"indent": "\t"}, {}, {"separators": (",", ":")}])
def test_json_keeps_its_layout_and_order(layout):
    def text(version, needs, **rest):
        return (json.dumps({"version": version, "needs": needs, **rest, "big": 10**30}, **layout) + "\n").encode()

    merged = merge_json(
        text(1, {"m": 1}, old=[]), text(1, {"m": 1, "z": 1}), text(2, {"a": [1], "m": 1}, old=[], new={}), None
    )
    assert merged == text(2, {"a": [1], "m": 1, "z": 1}, new={})


def test_json_conflicts():
    base, ours, theirs = b'{"a": 0, "b": 0}', b'{"a": true, "b": 0}', b'{"a": 1, "b": 1.50}'
    assert merge_json(base, ours, theirs, None) is None
    assert merge_json(base, ours, theirs, "ours") == b'{"a": true, "b": 1.50}'
    assert merge_json(base, b'{"b": 0}', theirs, None) is None
    for broken in (b"{", b"", b'{"\xff": 1}', b"[" * 100_000):
        assert merge_json(base, ours, broken, None) is None


def test_a_function_may_read_the_workspace_and_must_return_bytes(pair):
    pair.diverge("echo 1 > f; echo 4 > g", "echo 2 > f", "echo 3 > f")
    with pytest.raises(UsageError, match="returned str"):
        pair.main.merge("side", drivers={"f": lambda *_: "text"})
    pair.main.merge("side", drivers={"f": lambda *_: pair.main.read("now", "g")})
    assert files(pair.ours)["f"] == "4"


def test_json_keeps_its_byte_order_mark_unless_one_side_removes_it():
    base, ours, theirs = (text.encode("utf-8-sig") for text in ('{"a": 1}', '{"a": 2}', '{"a": 1, "b": 3}'))
    assert merge_json(base, ours, theirs, None) == '{"a": 2, "b": 3}'.encode("utf-8-sig")
    assert merge_json(base, ours, theirs[3:], None) == b'{"a": 2, "b": 3}'
