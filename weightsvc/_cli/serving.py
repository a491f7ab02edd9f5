"""The verbs for a server's operator: `serve`, and `token` with its own verbs."""

import dataclasses
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated

import typer

from weightsvc._cli.common import (
    REGISTRY_HELP,
    JsonOption,
    RegistryOption,
    check_location,
    print_json,
    print_table,
    print_to_stderr,
    say,
    time_text,
)
from weightsvc._registry.access import EVERY_MODEL, Role, Token

_DURATION = re.compile(r"(?P<count>[0-9]+)(?P<suffix>[smhd])")
_SECONDS_IN = {"s": 1, "m": 60, "h": 60 * 60, "d": 24 * 60 * 60}


def serve(
    host: Annotated[
        str, typer.Option(help="The address to listen on. Beyond loopback it needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8470,
    workers: Annotated[int, typer.Option(min=1, help="How many processes answer requests.")] = 1,
    certfile: Annotated[Path | None, typer.Option(help="A PEM certificate, to serve HTTPS.")] = None,
    keyfile: Annotated[Path | None, typer.Option(help="Its private key.")] = None,
    root_path: Annotated[
        str | None, typer.Option(help="The path prefix under which a proxy serves it.")
    ] = None,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Let anyone who can connect do anything.")
    ] = False,
    first_token: Annotated[
        bool,
        typer.Option(
            "--first-token", help="If there is no token yet, write an admin token to DIR/admin-token."
        ),
    ] = False,
    # Unlike the other verbs' option, this does not override WEIGHTSVC_DATABASE_URL and WEIGHTSVC_STORAGE_URL.
    registry: Annotated[
        str | None, typer.Option("--registry", callback=check_location, metavar="DIR", help=REGISTRY_HELP)
    ] = None,
) -> None:
    """Serve a registry over REST."""
    from weightsvc_api import _server

    # The server reads from the environment each setting that is not given here.
    settings: dict[str, str | bool] = {}
    if registry is not None:
        settings["registry"] = registry
    if root_path is not None:
        settings["root_path"] = root_path
    if no_auth:
        settings["no_auth"] = True
    _server.serve(settings, host, port, workers, (certfile, keyfile), first_token, say)


token = typer.Typer(no_args_is_help=True, rich_markup_mode=None)


@token.callback()
def _token(registry: RegistryOption = None) -> None:
    """Make, list and revoke tokens. Once there is one, the registry's server asks for one."""


@token.command("create")
def create_token(
    name: Annotated[str, typer.Argument(help="A note on who holds it.")] = "",
    role: Annotated[Role, typer.Option(help="write also pushes and tags; admin also deletes.")] = "read",
    models: Annotated[
        str, typer.Option(help="A pattern of the models that it sees, such as 'team-*'.")
    ] = EVERY_MODEL,
    expires: Annotated[
        str | None, typer.Option(help="A time from now, such as 12h or 90d, or an ISO date.")
    ] = None,
    registry: RegistryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make a token, and print its secret. Only a hash of that is stored."""
    from weightsvc._sources import backend_for

    expiry = None if expires is None else _parse_expiry(expires)
    created, secret = backend_for().upkeep.create_token(name, role, models, expiry)
    if as_json:
        print_json({**dataclasses.asdict(created), "secret": secret})
        return
    # Standard output holds only the secret, so that a script can capture it.
    note = f"made the {created.role} token {created.id}. Its secret is shown only this once."
    print_to_stderr("note", note)
    say(secret)


def _parse_expiry(text: str) -> datetime:
    """Return the moment that a duration from now, or an ISO date, stands for."""
    duration = _DURATION.fullmatch(text)
    try:
        if duration is None:
            return datetime.fromisoformat(text).astimezone()
        seconds = int(duration["count"]) * _SECONDS_IN[duration["suffix"]]
        return datetime.now(UTC) + timedelta(seconds=seconds)
    except (ValueError, OverflowError):
        raise typer.BadParameter(
            "expected a time such as 12h, 90d or 2030-01-31.", param_hint="--expires"
        ) from None


@token.command("list")
def list_tokens(registry: RegistryOption = None, as_json: JsonOption = False) -> None:
    """List the tokens."""
    from weightsvc._sources import backend_for

    tokens = backend_for().upkeep.list_tokens()
    if as_json:
        print_json(tokens)
        return
    rows = [
        (each.id, each.role, each.models, time_text(each.created), _validity_text(each), each.name)
        for each in tokens
    ]
    print_table(("ID", "ROLE", "MODELS", "CREATED", "VALID", "NAME"), rows)


def _validity_text(listed: Token) -> str:
    if listed.revoked:
        return "revoked"
    if listed.expires is None:
        return "for ever"
    if listed.expires <= datetime.now(UTC):
        return "expired"
    return f"until {time_text(listed.expires)}"


@token.command("revoke")
def revoke_token(
    token_id: Annotated[str, typer.Argument(metavar="ID")], registry: RegistryOption = None
) -> None:
    """Revoke a token, with effect from the next request."""
    from weightsvc._sources import backend_for

    revoked = backend_for().upkeep.revoke_token(token_id)
    say(f"Revoked the token {revoked.id}.")
