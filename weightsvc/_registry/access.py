"""Tokens, the roles and models that they allow, and the name under which a change is recorded."""

import fnmatch
import getpass
import hashlib
import os
import re
import secrets
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple, get_args

from weightsvc._base.errors import FormatError
from weightsvc._base.limits import MAX_LABEL_LENGTH

# Each role may do all that those before it may.
Role = Literal["read", "write", "admin"]
ROLES: tuple[Role, ...] = get_args(Role)
EVERY_MODEL = "*"


@dataclass(frozen=True)
class Token:
    """What is known of a token. Its secret is not: only a hash of that is stored."""

    id: str
    name: str
    role: Role
    models: str
    created: datetime
    expires: datetime | None
    revoked: bool


class Grant(NamedTuple):
    """What a caller may do: a role, for the models whose names match a pattern."""

    role: Role
    models: str = EVERY_MODEL

    def includes(self, role: Role) -> bool:
        return ROLES.index(self.role) >= ROLES.index(role)

    def sees(self, model: str) -> bool:
        return matches(model, self.models)


class Actor(NamedTuple):
    """Who makes a change."""

    name: str | None
    # An id that is the same in each attempt of a request, so that the change is made only once.
    request: str | None = None


def local_user() -> str:
    """Return a printable name for the user who runs this process."""
    try:
        name = getpass.getuser()
    except (KeyError, OSError):
        # A container's user often has no name.
        name = str(os.getuid())
    return name if name.isprintable() else ascii(name)


def new_secret() -> str:
    return f"wsvc_{secrets.token_urlsafe(32)}"


def hash_of(secret: str) -> bytes:
    # A secret has 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def matches(model: str, pattern: str) -> bool:
    return pattern == EVERY_MODEL or fnmatch.fnmatchcase(model, pattern)


def check_pattern(pattern: str) -> str:
    if not re.fullmatch(rf"[A-Za-z0-9._*?-]{{1,{MAX_LABEL_LENGTH}}}", pattern):
        raise FormatError(
            f"{pattern!r:.200} is no pattern of models: use a name with * or ?, as in 'team-*'."
        )
    return pattern
