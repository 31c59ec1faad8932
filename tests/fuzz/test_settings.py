"""What people write by hand: agents' settings, DSNs, password files, durations and sizes."""

import json
import os

import pytest
from hypothesis import strategies as st

from pgfs.agents import jsonc, settings_file, vendors
from pgfs.errors import PgfsError
from pgfs.model.dsn import Dsn
from pgfs.store.pg import password_file
from pgfs.util import durations, sizes
from tests.support.fuzzing import altered, bounded, fuzz, mutated, outcome, values

SETTINGS = {"a": [1.5, None, "//"], "hooks": {"Stop": [{"hooks": [{"type": "command", "command": "x"}]}], "Other": []}}
texts = st.builds(
    lambda value, indent: json.dumps(value, indent=indent),
    altered(st.just(SETTINGS), values()),
    st.sampled_from([None, 2]),
)
whole = st.sampled_from([json.dumps(SETTINGS), "// mine\r\n" + json.dumps(SETTINGS, indent="\t") + " /* end */"])
edited = mutated(whole, [*'{}[],:"', "//", "/*", "*/", "/**/", "\r", "\ufeff", "\\u", '"a":1,'], much=20_000)


def without_comments(text):
    for start in reversed(list(jsonc.comments(text))):
        text = text[:start] + " " + text[jsonc._skip(text, start) :]
    return text.removeprefix(jsonc.BOM)


@fuzz(15, texts | edited)
def test_json_is_read_as_python_reads_it(text):
    with bounded():
        try:
            value = jsonc.parse(text).value
        except jsonc.JsonError as fault:
            value = fault
    if not isinstance(value, jsonc.JsonError):
        assert value == json.loads(without_comments(text))
    elif not any(limit in value.cause for limit in ("twice", "nested")):
        with pytest.raises((ValueError, RecursionError)):
            json.loads(text)


@fuzz(10, texts | edited)
def test_settings_that_are_accepted_take_hooks_and_come_back(tmp_path, text):
    entries, traces = vendors.named("codex").entries(False), settings_file.OriginalLayout()
    (file := tmp_path / "settings.json").write_bytes(text.encode("utf-8", "surrogatepass"))
    if not isinstance(outcome(settings_file.load, file, entries), PgfsError):
        with bounded():
            hooked = settings_file.with_hooks(text, entries, traces)
            assert settings_file.ours(hooked) == {event: [group] for event, group in entries.items()}
            assert settings_file.without_hooks(hooked, traces) == text


DSNS = [
    "postgresql://me:hunter2@a:1,[::1]:2/db?sslmode=require&connect_timeout=5",
    "postgres://%2Frun%2Fpg/db?password=hunter2&passfile=/p",
    r"host=a port=5 password='hunter2\'' dbname=a\ b user=me",
]


@fuzz(25, mutated(st.sampled_from(DSNS), [*"=:,[]?&%", "%00", "%ff", " host=", "://"]))
def test_a_dsn_means_the_same_when_written_again(text):
    if not isinstance(dsn := outcome(Dsn.parse, text), PgfsError):
        with bounded():
            assert Dsn.parse(dsn.reveal()).settings == dsn.settings
            assert "password" not in Dsn.parse(str(dsn)).settings
            assert all(host.for_driver() for host in dsn.hosts()[:100])
            assert b"\0" not in b"".join(map(os.fsencode, dsn.settings.values()))


@pytest.mark.parametrize("text", ["password=caf\udce9", "postgres://u:caf%e9@h", "postgres://h/a%00b"], ids=ascii)
def test_a_dsn_that_is_not_text_is_refused(text):
    assert "not UTF-8" in outcome(Dsn.parse, text).cause


@fuzz(
    10,
    mutated(st.just(b"# mine\nother:*:*:*:wrong\nh:5432:d:u:right\\:\n*:*:*:other:wrong"), [b":", b"*"]),
    st.text(st.characters(codec="utf-8", exclude_characters="\r\n")),
)
def test_a_password_is_found_after_any_lines(tmp_path, lines, password):
    (file := tmp_path / "pgpass").touch(0o600)
    host = Dsn({"host": "mine", "dbname": "d", "user": "u", "passfile": str(file)})
    escaped = password.replace("\\", "\\\\").replace(":", "\\:")
    file.write_bytes(lines)
    earlier = outcome(password_file.find, host)
    assert earlier is None or any(line.startswith(b"*") for line in lines.splitlines())
    file.write_bytes(lines + f"\nmine:*:d:u:{escaped}\n".encode())
    assert outcome(password_file.find, host) == (password if earlier is None else earlier)


@fuzz(
    15, mutated(st.sampled_from(["90s", "1h30m", "7 days", "0.5", "off", "500MiB", "1.5 TB", "10G"]), [*"019.", "ms"])
)
def test_durations_and_sizes(text):
    if not isinstance(seconds := outcome(durations.seconds, text), PgfsError):
        assert 0 <= seconds <= durations.LONGEST
        assert durations.seconds(durations.spell(seconds)) == pytest.approx(seconds, abs=1e-9)
    if not isinstance(size := outcome(sizes.parse, text), PgfsError):
        assert sizes.parse(sizes.spell(min(size, sizes.LARGEST))) == pytest.approx(min(size, sizes.LARGEST), rel=0.05)
