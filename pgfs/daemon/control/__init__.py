"""The Unix socket through which commands and hooks send requests to a mount's daemon.

`protocol` defines the requests, `client` sends them and `server` receives them; daemon/mount/ answers them. `protocol`
and `client` are on the path of `savepoint` and `rollback`, so they must stay quick to import.
"""
