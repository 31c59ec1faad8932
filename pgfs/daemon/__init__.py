"""The processes that serve a mount, and how commands find and reach them.

`launch` starts `mount_process`, the daemon, which builds the mount in `mount/`. Commands find it in the `registry`, and
send requests through `control/`. The daemon runs on one trio thread, so a blocking call there stalls every program that
uses the mount. The daemon may die at any moment: state that its successor needs must be in the recovery log or with the
holder (`takeover/`).
"""
