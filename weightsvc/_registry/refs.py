"""Parsing and checking the names of models and versions.

A ref is `gravnet:7`, `gravnet:prod` or `gravnet@<digest>`, perhaps after a server's URL. What follows the
model's name is its selector. The end of this module is about a version's parents, which are refs, paths or
URLs.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from weightsvc._base.errors import FormatError, LimitError
from weightsvc._base.limits import MAX_LABEL_LENGTH, MAX_PARENT_LENGTH, MAX_PARENTS

LATEST = "latest"

_LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_DIGEST = re.compile(r"@[0-9a-f]{8,64}")
_URL = re.compile(r"https?://", re.IGNORECASE)
_HOST_AND_PORT = re.compile(r"[\w.-]+:[0-9]+/")
_MODEL_AND_SELECTOR = re.compile(r"([^:@]*)(?::(.*)|(@.*))?", re.DOTALL)


@dataclass(frozen=True)
class Ref:
    model: str
    # A number, a tag, "latest" or "@digest". None names the model as a whole.
    selector: str | None = None
    server: str | None = None

    def __str__(self) -> str:
        text = self.model
        if self.selector is not None:
            text += self.selector if self.selector.startswith("@") else f":{self.selector}"
        return f"{self.server}/{text}" if self.server else text


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def is_ref_url(text: str) -> bool:
    """Return whether a source names a version on a server. Any other http(s) URL is a file."""
    if not is_url(text) or "?" in text:
        return False
    path = text.partition("#")[0].partition("://")[2].partition("/")[2]
    return re.search("[:@]", path.rstrip("/").rpartition("/")[2]) is not None


def check_model(model: object) -> str:
    return _check_label(model, "model")


def check_draft(draft: object) -> str:
    return _check_label(draft, "draft")


def check_tag(tag: object) -> str:
    checked = _check_label(tag, "tag")
    if checked.isdigit():
        raise FormatError(f"{tag!r} cannot be a tag: the registry gives out version numbers. Try 'v{tag}'.")
    if checked == LATEST:
        raise FormatError("'latest' always means the newest version and cannot be set as a tag.")
    return checked


def check_selector(selector: str) -> str:
    if not selector.startswith("@"):
        return _check_label(selector, "version or tag")
    if not _DIGEST.fullmatch(selector):
        raise FormatError(f"{selector[1:100]!r} is not a digest: expected 8 to 64 lower-case hex digits.")
    return selector


def normalise_server(url: str) -> str:
    """Return the one spelling of a server's URL, so that two spellings compare equal."""
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError as error:
        raise FormatError(f"The server URL is not valid: {error}.") from None
    # The URL is left out of this message, since it holds a secret.
    if "@" in parts.netloc:
        raise FormatError("A server URL cannot hold a user name or password.")
    if not parts.hostname or parts.query or parts.fragment:
        raise FormatError(f"{url!r} is not a server URL: expected http(s)://HOST[:PORT][/PREFIX].")
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    if port not in (None, {"http": 80, "https": 443}[parts.scheme]):
        host += f":{port}"
    return f"{parts.scheme}://{host}{parts.path.rstrip('/')}"


def parse_ref(text: object) -> Ref:
    """Parse a ref, or a bare model name."""
    if not isinstance(text, str):
        raise FormatError(f"A ref must be a string such as 'gravnet:7', not {type(text).__name__}.")
    server = None
    if is_url(text):
        url = normalise_server(text)
        if not urlsplit(url).path:
            raise FormatError(f"{url} names no model: expected {url}/MODEL or {url}/MODEL:VERSION.")
        server, _, text = url.rpartition("/")
        server = normalise_server(server)
    elif _HOST_AND_PORT.match(text):
        raise FormatError(f"{text!r:.200} lacks a scheme. Start a server's URL with http:// or https://.")
    match = _MODEL_AND_SELECTOR.fullmatch(text)
    assert match is not None  # The pattern splits any text; the checks below judge the pieces.
    model, version, digest = match.groups()
    selector = digest or version
    return Ref(check_model(model), None if selector is None else check_selector(selector), server)


def parse_version_ref(text: object) -> Ref:
    """Parse a ref that must name a version."""
    ref = parse_ref(text)
    if ref.selector is None:
        raise FormatError(f"'{ref}' names a model but no version of it. Try '{ref}:latest'.")
    return ref


def parse_target(text: object) -> Ref:
    """Parse where to save: a model, and perhaps a tag to move. `model:latest` is the same as `model`."""
    ref = parse_ref(text)
    if ref.selector in (None, LATEST):
        return Ref(ref.model, None, ref.server)
    check_tag(ref.selector)
    return ref


def _check_label(label: object, kind: str) -> str:
    if not isinstance(label, str) or not _LABEL.fullmatch(label) or len(label) > MAX_LABEL_LENGTH:
        raise FormatError(
            f"{label!r:.200} cannot name a {kind}: use up to {MAX_LABEL_LENGTH} letters, digits, "
            "'.', '_' or '-', starting with a letter or a digit."
        )
    return label


# A version's parents.

_REF_AT_END = re.compile(r"(?:.*/)?([A-Za-z0-9][A-Za-z0-9._-]*)(?::[A-Za-z0-9._-]+|@[0-9a-f]+)")


def check_parents(parents: Sequence[str]) -> list[str]:
    """Return the parents as they are stored: each only once, and URLs without what may be secret."""
    if len(parents) > MAX_PARENTS or any(len(parent) > MAX_PARENT_LENGTH for parent in parents):
        raise LimitError(
            f"A version may have {MAX_PARENTS} parents, of up to {MAX_PARENT_LENGTH} characters."
        )
    for parent in parents:
        if not (parent and parent.isprintable()):
            raise FormatError(f"A parent is a ref, a path or a URL in printable text, not {parent!r:.80}.")
    return list(dict.fromkeys(map(_without_secrets, parents)))


def as_seen_from(location: str, sources: Iterable[str]) -> list[str]:
    """Return the sources, with each version of the registry at `location` shortened to MODEL:NUMBER."""
    shortened = []
    for source in sources:
        ref = source.removeprefix(f"{location}/")
        shortened.append(ref if is_local_ref(ref) else source)
    return shortened


def within_parent_limits(sources: Sequence[str]) -> list[str]:
    """Return the sources that can be parents. One that the user did not name must not fail a push."""
    storable = [source for source in sources if len(source) <= MAX_PARENT_LENGTH and source.isprintable()]
    return storable[:MAX_PARENTS]


def is_local_ref(parent: str) -> bool:
    """Return whether a parent names a version in the same registry as its child."""
    return "/" not in parent and model_in(parent) is not None


def model_in(parent: str) -> str | None:
    """Return the model that a parent may name. A registry has many addresses, so the address is ignored."""
    match = _REF_AT_END.fullmatch(parent)
    return match[1] if match else None


def _without_secrets(parent: str) -> str:
    """Return a URL without its user, password, query and fragment."""
    if "://" not in parent:
        return parent
    try:
        parts = urlsplit(parent)
    except ValueError:
        raise FormatError("A parent is not a valid URL.") from None
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
