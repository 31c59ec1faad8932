"""Names the install command after a merge that has changed a lock file, and not the packages beside it."""

import os
import posixpath
import shlex

from pgfs.history.edits.draft import Draft
from pgfs.model import installers, paths

_NAMES = {name for files in installers.BY_DIRECTORY.values() for name in files}


async def advice(draft: Draft) -> list[str]:
    written = {op.path for op in draft.operations if op.change in ("created", "modified")}
    notes = []
    for directory in sorted({paths.split(path)[0] for path in written if paths.split(path)[1] in _NAMES}):
        for packages, files in installers.BY_DIRECTORY.items():
            place = directory + b"/" + packages
            present = [name for name in files if await draft.find(directory + b"/" + name)]
            if not present or directory + b"/" + present[0] not in written:
                continue
            is_untouched = await draft.find(place) and not any(path.startswith(place + b"/") for path in written)
            if is_untouched or paths.spelled(place) in draft.ignored:
                where = posixpath.normpath(posixpath.join(draft.mount or ".", os.fsdecode(directory[1:])))
                lock, skipped = (paths.spelled(path)[1:] for path in (directory + b"/" + present[0], place))
                notes.append(
                    f"{lock} has changed, but {skipped} was not merged."
                    f" To install what it lists: cd {shlex.quote(where)} && {files[present[0]]}"
                )
    return notes
