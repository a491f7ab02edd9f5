"""JAX, and libraries on it such as flax. Start with framework.py."""
