"""Mounts and unmounts. Whoever changes a mount point first takes its lock, with registry.turn_at()."""
