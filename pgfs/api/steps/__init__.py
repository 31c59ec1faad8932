"""Steps: begins, ends, lists and supervises them, and starts a command as a step.

The branch's daemon keeps the steps that are running, so beginning one needs a mount.
"""
