"""The browser's front end: pages that are rendered on the server, from the same service layer as the commands."""
