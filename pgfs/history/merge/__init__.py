"""Three-way merges of trees. docs/merging.md gives the rules."""
