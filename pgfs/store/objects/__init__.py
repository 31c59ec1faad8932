"""Keeps the chunks of large files in S3-compatible object storage, while their rows stay in PostgreSQL.

Chunks are uploaded in *packs*, in three steps: a row in `pack` announces the upload, the object is written, and one
transaction marks the pack as stored and points the chunks' rows at it. So no chunk refers to an object that was not
uploaded, and gc can find every upload that was interrupted. `pgfs.upkeep.objects` deletes and repacks objects.
"""
