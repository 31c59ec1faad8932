"""Everything that talks to PostgreSQL, and the spool that feeds it."""
