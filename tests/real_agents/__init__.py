"""scripts/test-agents. Its cases need about 1.5 GB of other vendors' programs, so they are no part of the suite."""
