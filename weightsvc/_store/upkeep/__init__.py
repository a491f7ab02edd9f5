"""Maintenance of a store: `gc` frees space, `check` verifies every byte, and `recover` rebuilds the catalog.

gc and check start with an `audit` of the catalog against the journal. gc executes a plan that `planning`
makes from three answers: `retention` says what may go and when, `marking` what is needed, and `repacking`
what should move.

`backup` copies a store. It leaves each pack to `copying`, and the journal and the catalog to `destination`.
"""
