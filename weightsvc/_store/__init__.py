"""The registry in a directory, or in PostgreSQL and S3. docs/storage.md describes it."""
