"""The weightsvc REST service."""

from weightsvc_api._app import create_app

__all__ = ["create_app"]
