from typing import Annotated

import typer

from weightsvc._cli.options import RegistryOption
from weightsvc._cli.output import say


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8470,
    workers: Annotated[int, typer.Option(min=1, help="How many processes answer requests.")] = 1,
    registry: RegistryOption = None,
) -> None:
    """Serve a registry over REST."""
    from weightsvc_api import _server

    from weightsvc._sources import default_location

    _server.serve(host, port, workers, lambda url: say(f"Serving {default_location()} at {url}"))
