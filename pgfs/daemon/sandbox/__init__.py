"""A mount's sandbox, as its daemon runs it. docs/guides/sandbox.md describes it, and pgfs/sandbox is its keeper."""
