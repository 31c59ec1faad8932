"""The service layer: every front end calls this, and it never prints."""
