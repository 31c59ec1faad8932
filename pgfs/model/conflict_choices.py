"""Says what each way to settle a conflict would keep in a revert or an undo, where "ours" and "theirs" say little."""

import re

from msgspec.structs import replace

from pgfs.model.changes import Conflict

TAKING_BACK = ("revert", "undo", "redo")
HINT = (
    "add --ours to keep what is there now at each conflict, or --theirs to put back what was there before and drop the"
    " later change; to keep some of both, merge those files by hand and then add --ours"
)
DATABASE_HINT = (
    "add --ours to take back only the files, or --theirs to take back the database too; to take back single tables,"
    " add --ours and then use pgfs db restore with --table"
)
KEEPS, DELETES = "keeps it as it is now", "deletes it, with the later change"
LEAVES_DELETED, BRINGS_BACK = "leaves it deleted", "brings it back as it was before"
CANNOT = "cannot settle this"

_BY_KIND = {
    "content": ("keeps the conflicting content as it is now", "puts back the earlier content there"),
    "attributes": ("keeps the present value", "puts back the earlier value"),
    "rename": ("keeps its present name", "gives it its earlier name back"),
    "collision": ("keeps the file that is here now", "puts the earlier file in its place"),
    "cycle": ("leaves it where it is now", "moves it back, and drops the later move"),
}
_SIDE = re.compile(r"(?<![^ ])(ours|theirs)(?= )")


def explained(conflict: Conflict, edit_kind: str) -> Conflict:
    """Fills in `ours` and `theirs`, unless the code that found the conflict has done so. Other edits have neither."""
    if edit_kind not in TAKING_BACK:
        return replace(conflict, ours=None, theirs=None)
    if conflict.ours or conflict.kind == "open":
        return conflict
    is_there_now = conflict.reason.startswith(("theirs deleted", "ours put"))
    ours, theirs = _BY_KIND.get(conflict.kind) or ((KEEPS, DELETES) if is_there_now else (LEAVES_DELETED, BRINGS_BACK))
    names = {"ours": "later work", "theirs": f"the {edit_kind}"}
    reason = _SIDE.sub(lambda side: names[side[1]], conflict.reason)
    return replace(conflict, reason=reason, ours=ours, theirs=theirs)
