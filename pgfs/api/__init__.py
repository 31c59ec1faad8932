"""The service layer: everything that the commands, the console, the MCP server and the Python API can do.

A service is a plain function. Most take a WorkspaceHandle (handle.py) to change a branch, or a History (history.py) to
read one. Neither of those two imports a service. methods.py turns the services into the methods of pgfs.Workspace.

A service never prints: it returns a record from pgfs.model, or raises PgfsError. Imports inside functions are only
there to keep commands starting fast, since the database code is slow to import. They never hide a cycle.
"""
