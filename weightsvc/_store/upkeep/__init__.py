"""Maintenance of a store: `gc` frees space, `check` verifies every byte, and `recover` rebuilds the catalog.

gc and check start with an `audit` of the catalog against the journal. gc leaves the rewriting of packs to
`repacking`, and has `orphans` prove that a blob is dead before it deletes it.

`backup` copies a store. It leaves each pack to `copying`, and the journal and the catalog to `destination`.
"""
