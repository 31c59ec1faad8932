"""SQL that several queries share. $1 is the workspace, and `o` an operation."""

from pgfs.model.limits import DATABASES, LAYER
from pgfs.model.versions import COUNTER_BITS

SETS_UP_SANDBOX = f"(o.actor = 'pgfs' and o.path ^@ '{LAYER}') is true"
IN_DATABASES = f"((o.path || '/') ^@ '{DATABASES}/') is true"
CHANGES_TREE = (
    f"o.kind not in ('close', 'flush') and o.version & {(1 << COUNTER_BITS) - 1} <> 0 and not {SETS_UP_SANDBOX}"
)
"""SQL condition: `o` changes the tree. A close, a flush, a segment's start and a sandbox's setup do not."""
