"""A workspace for tests that use both the public methods and the service layer's internals."""

import pgfs
from pgfs.api.handle import WorkspaceHandle


class Workspace(WorkspaceHandle):
    """A WorkspaceHandle that also has the methods of pgfs.Workspace, such as savepoint() and fork()."""

    def __getattr__(self, name):
        return getattr(pgfs.Workspace(self), name)
