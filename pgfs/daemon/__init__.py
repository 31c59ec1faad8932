"""The processes of a mount, and how commands find and reach them."""
