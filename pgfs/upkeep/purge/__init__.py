"""Erases a path or a secret from all of a workspace's history.

One transaction changes all rows, so a purge happens completely or not at all. Each place that may still hold the data
is reported as a remnant.
"""
