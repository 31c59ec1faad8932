"""The fsspec filesystem pgfs://WORKSPACE[@REF]/PATH, which fsspec finds through an entry point.

It needs no mount, and caches no listing: each call resolves its ref again. It calls only the service layer.
"""
