"""The content of files: chunks, slices, encryption, and the cache on local disk.

A file is divided into blocks of 1 MiB. A block is a list of slices, and each slice refers to a range of a chunk. A
chunk is up to 64 KiB of content, stored once per workspace under its hash. docs/internals/storage.md gives the format.

Chunks are created and read only through the workspace's `Cipher`, which verifies every chunk that it decodes. So damage
in the database, the bucket or the cache is detected, and never read as content.
"""
