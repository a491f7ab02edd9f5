"""Keras layers on the KNN ops, one to a file. `weightsvc.layers` is their public face."""
