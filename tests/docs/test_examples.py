"""Types each page's examples into a shell, in their order."""

import contextlib
import json
import re
import shlex

import pytest

from tests.docs import pages, remotes, scenes
from tests.docs.scenes import SCENES
from tests.docs.terminal import Terminal
from tests.support.harness import AGENT_HOMES

LANGUAGES = {"sh", "python", "sql", "toml"}
VERSION = r"\bv\d{8,}"
# What differs from run to run. Words, paths and small numbers must be as the page shows them.
VARYING = {
    r"\d{4}-\d\d-\d\d": "DATE",
    r"\d\d:\d\d:\d\d": "TIME",
    r"\d[\d,.]* [KMG]?i?B\b": "SIZE",
    r"\b[\da-f]{8,}\b": "ID",
    r"\d{4,}|\d+%": "NUMBER",
    r"\bsed\w{6}\b": "TEMPORARY",
}


def shape(output):
    for pattern, name in VARYING.items():
        output = re.sub(pattern, name, output)
    return [" ".join(line.split()) for line in output.strip().splitlines()]


class Reader:
    """Follows one page, with a home of its own."""

    def __init__(self, machine, variables):
        self.scratch, self.home = machine.scratch, machine.scratch / "me"
        self.home.mkdir()
        self.versions = {}  # those that the page has shown, and the real ones that a reader would copy instead
        environment = {
            name: value
            for name, value in machine.environment.items()
            if name not in AGENT_HOMES and not name.startswith("XDG_")
        }
        environment |= {"HOME": str(self.home), "PATH": f"{self.home}/.local/bin:{environment['PATH']}"}
        self.terminal = Terminal(self.home, environment | {"CHECKOUT": str(pages.ROOT)} | variables)
        self.terminal.type('. "$CHECKOUT/tests/docs/props.sh"')

    def close(self):
        self.terminal.close()

    def follow(self, example, text, cue):
        self.terminal.paste(cue.before)
        text = re.sub(VERSION, lambda shown: self.versions.get(shown[0], shown[0]), text)
        printed = self.terminal.type(self._command(example.language, text), cue.answers, cue.status)
        assert re.search(cue.prints, printed), f"$ {text}\n{printed}"
        if example.output:
            assert shape(printed.replace(str(self.home), "/home/me")) == shape(example.output), printed
            self.versions |= zip(re.findall(VERSION, example.output), re.findall(VERSION, printed), strict=True)
        if example.table:
            rows = json.loads(printed)
            cells = [tuple("" if cell is None else str(cell).strip() for cell in row.values()) for row in rows]
            assert (*map(tuple, rows[:1]), *cells) == example.table

    def _command(self, language, text):
        if language == "sh":
            return text
        if language == "sql":
            return f"pgfs sql --json {shlex.quote(text)}"
        (file := self.scratch / f"example.{language}").write_text(text)
        return f"pgfs policy set {file}" if language == "toml" else f"python {file}"


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.root] * scene.needs_root)
        for name, scene in SCENES.items()
        if "" not in scene.not_run
    ],
)
def test_the_examples_run(own_machine, name):
    scene = SCENES[name]
    remote = getattr(remotes, scene.remote)(own_machine.scratch) if scene.remote else contextlib.nullcontext(({}, {}))
    with remote as (names, variables), contextlib.closing(Reader(own_machine, variables)) as reader:
        try:
            reader.terminal.paste(scene.start)
            for example, cue in scene.cued(scenes.examples()[name]):
                reader.follow(example, scenes.replaced(example.text, scene.instead | names), cue)
            reader.terminal.paste(scene.end)
        finally:
            own_machine.unmount_all()
    for workspace in own_machine.json("workspaces"):
        own_machine.run("-w", workspace["name"], "check")


def test_each_example_is_run_or_says_why_not():
    found = scenes.examples()
    faults = [f"{name}.toml has no page, no heading or no examples" for name in SCENES if name not in found]
    for name, examples in found.items():
        if not (scene := SCENES.get(name)):
            faults.append(f"{name}.md has examples, and needs tests/docs/scenes/{name}.toml")
            continue
        faults += [
            f"{name}: nothing runs ```{example.language} {example.text[:40]!r}; list it under not_run"
            for example, _ in scene.cued(examples)
            if example.language not in LANGUAGES
        ]
        faults += [
            f"{name}.toml: no example holds {key!r}"
            for key in [*scene.on, *scene.instead, *scene.not_run]
            if not any(key in example.text for example in examples)
        ]
        faults += [f"{name}.toml: {key!r} needs a reason" for key, reason in scene.not_run.items() if not reason]
    assert not faults, "\n".join(faults)
