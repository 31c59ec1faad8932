"""Queries on history, such as log, blame, grep and SQL. None of them changes a tree."""
