"""The policy: how its TOML file is parsed, and how it judges an action.

parser.py reads the file into a model.policy.Policy. risk_rules.py rates a command or a tool call, bounds.py says where
an agent may write, unreadable.py what it may not read, and redaction.py removes secrets from what the journal keeps.
Nothing here uses the database or runs a command.
"""
