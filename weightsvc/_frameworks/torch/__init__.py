"""PyTorch. Start with framework.py."""
