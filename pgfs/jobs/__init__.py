"""Background jobs that run in processes of their own, with `python -m`.

They use the service layer, which the daemon may not import, so a daemon or a command starts them by module name.
"""
