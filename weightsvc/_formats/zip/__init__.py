"""Zip archives of weights: .npz and .keras."""
