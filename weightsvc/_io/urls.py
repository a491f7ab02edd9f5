"""From a URL to its place. Every command line reads this, so it imports no client until one is needed."""

import importlib
import re
from typing import TYPE_CHECKING

from weightsvc._base.errors import FormatError

if TYPE_CHECKING:
    from weightsvc._io.remote import Host, Segments

OBJECT_STORES = ("s3", "gs", "az")
# The module in this package whose `parse` takes such a URL.
SCHEMES = {"http": "web", "https": "web", "hf": "hub", **dict.fromkeys(OBJECT_STORES, "buckets")}

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_QUERY = re.compile(r"\?[^\s\"')]+")


def scheme_of(text: str) -> str | None:
    return match[1].lower() if (match := _SCHEME.match(text)) else None


def host_and_path(url: str) -> "tuple[Host, Segments]":
    if (module := SCHEMES.get(scheme := str(scheme_of(url)))) is None:
        known = ", ".join(f"{name}://" for name in SCHEMES)
        raise FormatError(f"weightsvc reads no {scheme}:// URLs. Give a path, a ref or one of {known}.")
    found: tuple[Host, Segments] = importlib.import_module(f"{__package__}.{module}").parse(url)
    return found


def without_queries(message: str) -> str:
    """A library's message may quote a URL, whose query may be a signature."""
    return _QUERY.sub("", message)
