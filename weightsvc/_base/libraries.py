"""Recognising a library's objects, without importing a library that the program has not."""

import sys


def is_instance(value: object, library: str, kind: str) -> bool:
    """Tell whether a value is of the class `library.kind`. It cannot be if the library is not imported."""
    return isinstance(value, getattr(sys.modules.get(library), kind, ()))
