"""The kernel's side of a mount: FUSE requests come in, and cache invalidations and watcher events go out.

This is the only package that imports pyfuse3. It translates, and leaves every rule of the filesystem to the vfs. The
kernel may cache all that it is told for ever, so each change that did not come through the kernel needs a notice.
"""
