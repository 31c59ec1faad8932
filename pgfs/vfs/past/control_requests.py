"""Turns what is written to .pgfs/rollback or .pgfs/revert into the arguments of a pgfs command."""

import re

from pgfs.errors import UsageError

ROLLBACK, REVERT = NAMES = b"rollback", b"revert"

_LONGEST = 1000
_COMMON = ("--dry-run", "--force")
_OPTIONS = {
    ROLLBACK: _COMMON,
    REVERT: (*_COMMON, "--ours", "--theirs", "--include-late", "--inverses=skip"),
}
"""None of these starts or ends a program. The command has the daemon's rights, which the writer may lack."""
_EXAMPLES = {ROLLBACK: "echo before-refactor > .pgfs/rollback", REVERT: "echo 42 > .pgfs/revert"}


def request_in(data: bytes, is_in_comment: bool) -> tuple[bytes, bool]:
    """What a write has apart from comments and blanks, and whether it ends inside a comment.

    A result consists of comments, so that a copy of one asks for nothing, in whatever pieces it is written back.
    """
    text = b"#" + data if is_in_comment else data.removeprefix(b"\xef\xbb\xbf")
    lines = [line.strip() for line in text.split(b"\n")]
    return b"\n".join(line for line in lines if line and not line.startswith(b"#")), lines[-1].startswith(b"#")


def arguments(name: bytes, request: bytes) -> list[str]:
    hint = f"write one line in one piece, as in: {_EXAMPLES[name]}"
    text = request.decode(errors="surrogateescape").replace("\t", " ")
    if len(text) > _LONGEST or not text.isprintable():
        raise UsageError(f"A request is one line of at most {_LONGEST:,} printable characters in UTF-8.", hint)
    subject, *given = (part.strip() for part in re.split(r"(?:^| )(?=--)", text))
    options = ["=".join(option.split()) for option in given]
    if unknown := [option for option in options if option not in _OPTIONS[name]]:
        raise UsageError(f"This file does not take {unknown[0]}.", f"it takes {', '.join(_OPTIONS[name])}")
    if not subject:
        raise UsageError(f"The request does not begin with a {'ref' if name == ROLLBACK else 'step'}.", hint)
    if name == ROLLBACK:
        return ["rollback", *options, "--", subject]
    if subject.startswith("task:"):
        return ["revert", *options, f"--task={subject.removeprefix('task:')}"]
    return ["revert", *options, f"--step={','.join(subject.replace(',', ' ').split())}"]


def torn(name: bytes) -> UsageError:
    return UsageError(
        "A line came in several writes, and the first of them was taken as the whole request.",
        f"write the line in one piece, as in: {_EXAMPLES[name]}",
    )
