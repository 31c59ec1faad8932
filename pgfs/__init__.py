"""A versioned FUSE filesystem on PostgreSQL."""

__version__ = "0.1.0"
