"""Integration with coding agents: installs their hooks, and makes forks in place of their git worktrees.

The code that handles each hook event is in pgfs.agents and in the daemon.
"""
