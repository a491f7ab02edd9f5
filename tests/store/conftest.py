"""The store's tests run on every kind of registry, with the fixtures of tests/registry."""

from tests.registry.conftest import blobs, place, registry, upkeep

__all__ = ["blobs", "place", "registry", "upkeep"]
