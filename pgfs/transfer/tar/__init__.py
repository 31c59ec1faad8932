"""Reads and writes tar archives as streams, for `import` and `export`.

An archive is untrusted input. The reader never writes to a disk, and refuses the whole archive if it is damaged, or if
a member would end up outside the target directory.
"""
