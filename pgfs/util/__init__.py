"""Small general-purpose helpers. They know nothing of workspaces, and import nothing of pgfs but its errors."""
