"""Development databases in history. Each is one unit: its files are taken from one tree, and never merged."""
