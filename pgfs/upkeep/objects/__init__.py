"""All that moves or deletes what a workspace has in object storage."""
