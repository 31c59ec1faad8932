"""Messages between a daemon and its keeper: a length, and a marshalled tuple.

marshal is safe here, since no sandboxed process can reach the socket.
"""

import marshal

HEADER_BYTES = 4
MOST_DESCRIPTORS = 8
REMEMBERED_ENDS = 1000


def packed(*message: object) -> bytes:
    body = marshal.dumps(message)  # type: ignore[arg-type]
    return len(body).to_bytes(HEADER_BYTES) + body
