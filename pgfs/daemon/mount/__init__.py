"""One mount, as its daemon puts it together.

Every mount has a `MountCore`, which answers the kernel and is built without the database. `lifecycle` connects it to
the kernel, and ends or hands over that connection. All that needs the database belongs to one of three kinds of mount:
`WritableMount`, `FollowerMount` and `PastMount`. A kind is built whole, once it has joined the workspace. That happens
before a first daemon mounts, but during a takeover the kernel is already being served, with its requests held back.
"""
