"""`restore_initializer`."""
