"""Which hosts may get a token without TLS: this machine, and those in WEIGHTSVC_ALLOW_HTTP."""

import ipaddress
import os

from weightsvc._base.environment import ALLOW_HTTP_VARIABLE
from weightsvc._base.errors import AccessError, FormatError
from weightsvc._io.http import origin_of


def check_token_may_go_to(url: str, advice: str = "") -> None:
    """Raise AccessError if others could read a token on its way to `url`. `advice` ends the message."""
    try:
        scheme, host, port = origin_of(url)
    except ValueError:
        raise FormatError("The server's URL is not valid: expected http(s)://HOST[:PORT].") from None
    host = host or ""
    if scheme == "https" or _is_this_machine(host) or _is_allowed(host, port):
        return
    raise AccessError(
        f"The token is not sent to http://{host}:{port}, since others could read it on the way. Use "
        f"https://, or if you trust the network, add {host} to {ALLOW_HTTP_VARIABLE}, a list of hosts with "
        f"commas between.{advice}"
    )


def _is_this_machine(host: str) -> bool:
    """Tell by the host's spelling alone, since a name may resolve differently the next time."""
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host == "localhost"
    address = getattr(address, "ipv4_mapped", None) or address
    # A connection to 0.0.0.0, which a server prints when it listens everywhere, stays on this machine too.
    return address.is_loopback or address.is_unspecified


def _is_allowed(host: str, port: int | None) -> bool:
    """Tell whether the list has the host, either with this port or with none."""
    entries = os.environ.get(ALLOW_HTTP_VARIABLE, "").lower().split(",")
    allowed = {entry.strip().removeprefix("http://").rstrip("/") for entry in entries}
    # An IPv6 address needs its brackets only before a port.
    return not allowed.isdisjoint({host, host.strip("[]"), f"{host}:{port}"} - {""})
