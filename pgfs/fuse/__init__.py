"""Translation between the kernel and the vfs."""
