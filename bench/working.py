"""A worker's end of bench.workers."""

import json
import os
import select


def serve(step, report):
    """`step` returns how many seconds to rest after it."""
    while os.read(0, 1):
        print("null", flush=True)
        while not select.select([0], [], [], step())[0]:
            pass
        if not os.read(0, 1):
            return
        print(json.dumps(report()), flush=True)
