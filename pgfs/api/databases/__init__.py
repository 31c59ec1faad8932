"""Development databases: PostgreSQL servers whose data is part of a branch. docs/guides/databases.md explains them."""
