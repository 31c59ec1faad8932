"""The values that all layers share: operations, versions, paths, the policy, and the results of commands.

Nothing here uses the database or a mount. A result struct is also what `--json` prints and what the Python API returns,
so its name and fields are public. In a result, a version is a string of digits, since it may not fit a JSON number.
Other structs are written to the spool or sent to a daemon, so their fields are a stored format.
"""
