"""A mount's membership of its branch: following what others commit, and taking turns at the write lease.

A mount writes only while it holds the lease and its tree is the branch's head. store/log/leases.py has the SQL
statements, and docs/internals/architecture.md the protocol.
"""
