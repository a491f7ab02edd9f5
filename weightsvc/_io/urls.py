"""The table of URL schemes, and which parts of a URL are secret.

Every command imports this module, so it imports a client only when a URL needs one.
"""

import functools
import importlib
import re
from typing import TYPE_CHECKING

from weightsvc._base.errors import FormatError
from weightsvc._base.secret import Secret

if TYPE_CHECKING:
    from weightsvc._io.remote import Host, Segments

OBJECT_STORES = ("s3", "gs", "az")
# The module in this package whose `parse` takes such a URL.
SCHEMES = {"http": "web", "https": "web", "hf": "hub", **dict.fromkeys(OBJECT_STORES, "object_stores")}

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_QUERY = re.compile(r"\?[^\s\"')]+")
_USER = re.compile(r"(?i)^(https?://)[^/?#]*@")
# The names of the parameters by which a query grants access, such as X-Amz-Signature, sig and api_key.
_CREDENTIAL = re.compile(
    r"(?i)signature|credential|secret|password|authorization|(sig|token|auth|hmac|jwt|.key)_*$"
)


def scheme_of(text: str) -> str | None:
    """Return a URL's scheme in lower case, or None if the text is no URL."""
    match = _SCHEME.match(text)
    return match[1].lower() if match else None


def host_and_path(url: str) -> "tuple[Host, Segments]":
    """Return the Host that serves a URL, and the URL's path on it."""
    scheme = scheme_of(url)
    if scheme not in SCHEMES:
        known = ", ".join(f"{name}://" for name in SCHEMES)
        raise FormatError(f"weightsvc reads no {scheme}:// URLs. Give a path, a ref or one of {known}.")
    module = importlib.import_module(f"{__package__}.{SCHEMES[scheme]}")
    found: tuple[Host, Segments] = module.parse(url)
    return found


def without_queries(message: str) -> str:
    """Return a message without the queries of the URLs that it quotes, since a query may be a signature."""
    return _QUERY.sub("", message)


def as_secret(url: str) -> Secret:
    """Return a URL, or its query, as a Secret whose stored pickle has neither a password nor a signature.

    The pickle keeps the query's other parameters, since they may say which file is meant.
    """
    address, mark, query = _USER.sub(r"\1", url).partition("?")
    kept = [pair for pair in query.split("&") if not _CREDENTIAL.search(pair.partition("=")[0])]
    if kept:
        address += mark + "&".join(kept)
    return Secret(url, functools.partial(str, address))
