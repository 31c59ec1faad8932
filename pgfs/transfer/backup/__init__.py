"""A whole workspace as one stream, out and in. docs/operating/backup.md defines it."""
