"""The web console: pages rendered on the server, from the same service layer as the commands.

app.py has the routes, views/ the code of each page, and templates/ its HTML. Every change is previewed first, and is
applied only if the preview is still current. Stored content is always escaped, and never served as a page.
"""
