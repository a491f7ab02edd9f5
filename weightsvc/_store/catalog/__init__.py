"""The SQL catalog: versions, tags, tokens, and where each chunk lies."""
