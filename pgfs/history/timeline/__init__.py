"""A page of a branch's events, at a cost that does not grow with its history."""
