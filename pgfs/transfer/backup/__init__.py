"""A whole workspace as one stream, out and in. docs/internals/storage.md defines it."""
