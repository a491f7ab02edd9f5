"""Nests of models, optimizers, arrays and plain values. Start with walking.py or with restoring.py."""
