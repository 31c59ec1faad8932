"""The MCP server, through which an agent uses pgfs.

Each tool is a struct (tool.py) that calls the service layer in pgfs/api. No tool erases history or runs a command, and
every result is small enough for a model's context (results.py).
"""
