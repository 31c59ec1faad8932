"""SQL that several queries share. $1 is the workspace, and `o` an operation."""

from pgfs.model.limits import LAYER
from pgfs.model.versions import COUNTER_BITS

SETS_UP_SANDBOX = f"(o.actor = 'pgfs' and o.path ^@ '{LAYER}') is true"
CHANGES_TREE = (
    f"o.kind not in ('close', 'flush') and o.version & {(1 << COUNTER_BITS) - 1} <> 0 and not {SETS_UP_SANDBOX}"
)
"""So it is no mere mark in the log, nor the start of a segment, nor the setting up of a sandbox."""
