"""The directory .pgfs, which shows the tree at any ref to programs that only read files."""
