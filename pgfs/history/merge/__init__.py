"""Three-way merges of trees. docs/guides/forks.md gives the rules."""
