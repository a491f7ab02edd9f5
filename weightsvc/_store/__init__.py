"""The embedded registry: blobs in a directory or in S3, and a catalog in SQLite or PostgreSQL.

The blobs are the truth. `packs` hold the chunks, `manifests` list the chunks of each version, and the
`journal` records each change, whose meaning `reducer` gives. The `catalog` is an index of the blobs, which
`follower` keeps up to date and `rebuilding` can fill anew. `persistence` opens both halves and hands out
transactions.

Start with docs/storage.md, which states the invariants, and then with `store`, the entry point. A push goes
through `patching` and `publishing`, and a read through `version_reader`. `upkeep` has gc, check and recover.
"""
