"""`python killed.py call|return FUNCTION ARGUMENTS...` runs pgfs, which gets SIGKILL as it first gets to that point."""

import os
import signal
import sys
import threading

from pgfs.api.transfer import (
    ejection,  # noqa: F401 (importing is slow while every call is watched)
)
from pgfs.cli.program import main

moment, function = sys.argv.pop(1), sys.argv.pop(1)


def watch(frame, event, _):
    if event == moment and frame.f_code.co_qualname == function:
        os.kill(os.getpid(), signal.SIGKILL)


sys.setprofile(watch)
threading.setprofile(watch)
main()
