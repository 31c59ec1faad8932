"""Operations as plain values, for tests that need no kernel."""

import stat

from pgfs.model.operations import Attributes, Caller, Operation


def write(data=b"data", version=0):
    attributes = Attributes.new(stat.S_IFREG | 0o644, 0, 0)
    return Operation("write", Caller("test"), 2, b"/a", attributes, ((2, attributes),), data=data, version=version)
