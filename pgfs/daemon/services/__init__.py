"""The programs that a mount keeps running outside the sandbox, such as the servers of its development databases."""
