"""Import pygit2 from here. A plain import fails on a machine without CA certificates, which pgfs does not need."""

import os
import ssl

__all__ = ["pygit2"]

_paths, _given = ssl.get_default_verify_paths(), os.environ.get("SSL_CERT_DIR")
if not (_paths.cafile or _paths.capath):
    os.environ["SSL_CERT_DIR"] = os.path.dirname(__file__)  # any directory satisfies it
try:
    import pygit2
finally:
    if _given is None:
        os.environ.pop("SSL_CERT_DIR", None)
    else:
        os.environ["SSL_CERT_DIR"] = _given
