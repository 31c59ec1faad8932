"""Small programs that set up namespaces for a command.

`keeper` holds a sandbox, `plain_run` starts a run without one, `supervisor` keeps a service outside it, and `probe`
checks the kernel for `pgfs doctor`. They start without Python's site-packages, to be quick, so they must not import a
third-party library.
"""

import os
import sys


def command(module: str) -> list[str]:
    """The command line that runs a module's main() without `site`, which is slow.

    Its arguments begin at sys.argv[2].
    """
    script = f"import sys; sys.path.append(sys.argv[1]); from pgfs.sandbox.{module} import main; main()"
    return [sys.executable, "-I", "-S", "-c", script, os.path.dirname(os.path.dirname(os.path.dirname(__file__)))]
