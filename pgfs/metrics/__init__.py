"""Prometheus metrics and health checks of this machine's mounts, as text and over HTTP.

The figures come from the daemons' control sockets. Nothing here touches a mount, so a stuck mount cannot hang it.
"""
