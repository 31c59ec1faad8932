"""Makes bad input out of good, and holds a parser to a clear error within bounds."""

import contextlib
import copy
import math
import os
import re
import resource
import signal
from pathlib import Path

import hypothesis
from hypothesis import HealthCheck, Phase
from hypothesis import strategies as st

from pgfs.errors import PgfsError
from tests.support.effort import LONG, SEED

MUCH = 200_000
"""Work that grows with the square of this overruns any bound here."""
NUMBERS = (0, 1, -1, 2, 255, 2**31 - 1, 2**31, 2**32, 2**36, 2**36 + 1, 2**37, 2**62, 2**63 - 1, -(2**63), 2**64 - 1)
TEXTS = (
    "", " ", "\0", "a\0b", "\n", "é", "\U0001f600", "\u0663", "²", "'", '"', "\\", "%s", "/", "..", "@", "-1", "1e999",
    "null", "{}", "[]", "[1]", "{", "infinity", "9999-12-31T23:59:59-23:59", "0001-01-01T00:00:00+23:59", "x" * 300,
)  # fmt: skip
SURROGATES = ("\ud800", "\udce9")
_BYTES = (b"\0", b"\xff", b"\x80", b"\xff" * 4, b"\x7f\xff\xff\xff", bytes(8), b"\n", b'"', b"\\", b"[", b"9", b" ")
MSGPACK = (b"\xdd\x7f\xff\xff\xff", b"\xdf\x7f\xff\xff\xff", b"\xc6\x7f\xff\xff\xff", b"\x91", b"\xc0", b"\xa1\xff")
"""An array, a map and bytes that claim billions; a level of nesting; nil; text that is not UTF-8."""
_PHASES = [Phase.explicit, Phase.generate, *[Phase.shrink] * bool(os.environ.get("PGFS_TEST_SHRINK"))]


def fuzz(examples, *strategies):
    """Like `given`, with the suite's seed and effort."""
    settings = hypothesis.settings(
        max_examples=examples * LONG, deadline=None, database=None, derandomize=False, phases=_PHASES,
        suppress_health_check=list(HealthCheck),
    )  # fmt: skip
    return lambda test: hypothesis.seed(SEED)(settings(hypothesis.given(*strategies)(test)))


@st.composite
def mutated(draw, valid, tokens=(), much=MUCH):
    """Bytes or text from a strategy, after a few edits. `tokens` mean something to its parser."""
    value, random = draw(valid), draw(st.randoms(use_true_random=True))
    is_text = isinstance(value, str)
    pieces = st.sampled_from([*tokens, *(TEXTS + SURROGATES if is_text else _BYTES)])
    pieces |= st.text(min_size=1, max_size=2) if is_text else st.binary(min_size=1, max_size=2)
    edits = st.sampled_from(["overwrite", "overwrite", "insert", "insert", "delete", "copy", "repeat", "cut"])
    for edit in draw(st.lists(edits, min_size=1, max_size=3)):
        at, other, span = random.randint(0, len(value)), random.randint(0, len(value)), random.choice([1, 1, 2, 5, 30])
        before, rest = value[:at], value[at:]
        if edit == "overwrite":
            value = before + (piece := draw(pieces)) + rest[len(piece) :]
        elif edit == "insert":
            value = before + draw(pieces) + rest
        elif edit == "delete":
            value = before + rest[span:]
        elif edit == "copy":
            value = before + value[other : other + span] + rest
        elif edit == "repeat":
            piece = random.choice([rest[:span], draw(pieces)])
            value = before + (piece * (random.choice([20, 1000, much]) // max(len(piece), 1))) + rest
        else:
            value = before
    return value


def values(*more):
    """Any that JSON and MessagePack can both hold, and `more`."""
    plain = st.one_of(
        st.sampled_from([None, True, False, 0.5, -0.5, 1e308, "x" * MUCH, *more]), st.sampled_from(NUMBERS),
        st.sampled_from(TEXTS), st.text(max_size=5), st.integers(-3, 300),
    )  # fmt: skip
    return plain | st.recursive(
        plain, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
        max_leaves=4,
    )  # fmt: skip


@st.composite
def altered(draw, valid, others, surrogates=False):
    """Lists and dicts from a strategy, with a few parts replaced, removed or doubled. Most keep their type."""
    top, random = [copy.deepcopy(draw(valid))], draw(st.randoms(use_true_random=True))
    for _ in range(draw(st.sampled_from([1, 1, 2, 3]))):
        holder, key = random.choice(list(_places(top)))
        edit, old = draw(st.sampled_from(["bend", "bend", "bend", "replace", "remove", "double"])), holder[key]
        if edit == "bend" and type(old) in (int, float):
            holder[key] = draw(st.sampled_from([old - 1, old + 1, -old, *NUMBERS]))
        elif edit == "bend" and isinstance(old, str | bytes):
            new = draw(mutated(st.just(old)))
            holder[key] = new if surrogates or isinstance(new, bytes) else new.encode("utf-8", "replace").decode()
        elif edit == "remove" and holder is not top:
            del holder[key]
        elif edit == "double" and holder is not top and isinstance(holder, list):
            holder.insert(key, copy.deepcopy(old))
        else:
            holder[key] = copy.deepcopy(draw(others))
    return top[0]


def _places(holder):
    for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], list | dict):
            yield from _places(holder[key])


class Overrun(Exception):
    pass


def _overrun(*_):
    raise Overrun("it used more processor time than its input warrants")


def data_bytes(pid="self"):
    """What RLIMIT_DATA counts."""
    return int(re.search(r"VmData:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


@contextlib.contextmanager
def bounded(mib=200, seconds=10):
    """The kernel holds this process to so much more memory and processor time. A busy machine changes neither."""
    used = sum(resource.getrusage(resource.RUSAGE_SELF)[:2])
    wanted = {resource.RLIMIT_DATA: data_bytes() + (mib << 20), resource.RLIMIT_CPU: math.ceil(used + seconds)}
    before = {kind: resource.getrlimit(kind) for kind in wanted}
    handler = signal.signal(signal.SIGXCPU, _overrun)
    try:
        for kind, limit in wanted.items():
            resource.setrlimit(kind, (limit, before[kind][1]))
        yield
    finally:
        for kind, limits in before.items():
            resource.setrlimit(kind, limits)
        signal.signal(signal.SIGXCPU, handler)


def require_clear(error):
    """Not in the words of a layer below, which know nothing of the input."""
    assert error.cause.strip()
    assert error.hint.strip()
    assert not error.cause.startswith(("The daemon failed", "The database failed", "PostgreSQL refused")), error.cause


def outcome(parse, *arguments, mib=200, **options):
    """Its result, or its PgfsError. Anything else fails the test."""
    try:
        with bounded(mib):
            return parse(*arguments, **options)
    except PgfsError as error:
        require_clear(error)
        return error
