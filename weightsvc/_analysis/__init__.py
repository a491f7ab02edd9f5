"""Statistics and differences, over any Checkpoint."""
