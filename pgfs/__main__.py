"""`python -m pgfs` runs every command in its own process, and never uses the command server."""

from pgfs.cli.program import main

if __name__ == "__main__":
    main()
