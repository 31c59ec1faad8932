"""git's formats and algorithms, which pgfs follows so that its diffs agree with git's: patches, renames, the index."""
