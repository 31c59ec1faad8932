"""Watches the databases that live elsewhere, for savepoints, steps and reverts. It changes no tree itself."""
