"""The weightsvc REST service and its web page: a thin layer over the embedded store.

Start reading at `_app`, which lists the layers that a request passes on its way to a route in `_routes`.
`_server` runs that application for `weightsvc serve`.
"""

from weightsvc_api._app import create_app

__all__ = ["create_app"]
