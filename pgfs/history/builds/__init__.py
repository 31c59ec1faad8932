"""The times that a rollback or an edit gives to files, so that the next build is right. See docs/guides/rollback.md."""
