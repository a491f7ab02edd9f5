"""gc and check."""
