"""HTTP connections, through the proxy and with the certificates that the environment names."""

import os
import ssl
import urllib.request
from typing import Any
from urllib.parse import unquote, urlsplit

import urllib3

from weightsvc._base.errors import FormatError

_BUNDLE_VARIABLE = "REQUESTS_CA_BUNDLE"


def pool_for(url: str, **options: Any) -> urllib3.PoolManager:
    """Plain HTTP takes no proxy, which could read the token."""
    target = urlsplit(url)
    if target.scheme != "https":
        return urllib3.PoolManager(**options)
    if bundle := os.environ.get(_BUNDLE_VARIABLE):
        options["ssl_context"] = _trusting_also(bundle)
    proxy = urllib.request.getproxies().get("https")
    if not proxy or urllib.request.proxy_bypass(target.netloc):
        return urllib3.PoolManager(**options)
    try:
        address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        headers = urllib3.make_headers(proxy_basic_auth=address.auth and unquote(address.auth))
        return urllib3.ProxyManager(address._replace(auth=None).url, proxy_headers=headers, **options)
    # Its text is left out, since it may hold a password.
    except ValueError:
        raise FormatError("HTTPS_PROXY must look like http://HOST:PORT.") from None


def _trusting_also(bundle: str) -> ssl.SSLContext:
    """Beside the system's certificates and SSL_CERT_FILE, which a program may rely on."""
    context = urllib3.util.create_urllib3_context()
    context.load_default_certs()
    try:
        context.load_verify_locations(*((None, bundle) if os.path.isdir(bundle) else (bundle, None)))  # noqa: PTH112
    except OSError as error:
        raise FormatError(f"Cannot use {bundle}, which {_BUNDLE_VARIABLE} names: {error.strerror}.") from None
    return context
