"""Finding what a path, a ref or a URL names, and which registry is meant.

A mapping of arrays is a source too, but reading one may take a framework. So
`weightsvc._frameworks.capture.open_source` adds that to `open`.
"""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from weightsvc._base.environment import (
    DATABASE_VARIABLE,
    REGISTRY_VARIABLE,
    STORAGE_VARIABLE,
    TOKEN_VARIABLE,
    default_registry_path,
)
from weightsvc._base.errors import AccessError, FormatError, NotFoundError, UnauthenticatedError
from weightsvc._base.names import near_matches
from weightsvc._base.secret import Secret
from weightsvc._checkpoint.checkpoint import Checkpoint, sources_of, with_sources
from weightsvc._formats import archives, tensorflow
from weightsvc._formats.locate import USUAL_WEIGHTS, Located, locate, locate_unlisted
from weightsvc._formats.tensorflow.paths import INDEX_SUFFIX
from weightsvc._formats.unreadable import error_for, failed_download, is_page
from weightsvc._io.files import File, Folder, split_suffix
from weightsvc._io.local import expand_user, folder_and_name
from weightsvc._io.remote import folder_on
from weightsvc._io.urls import host_and_path, scheme_of
from weightsvc._registry.backend import Backend
from weightsvc._registry.refs import (
    Ref,
    is_ref_url,
    is_url,
    model_in,
    normalise_server,
    parse_ref,
    parse_version_ref,
)

PathOrUrl = str | os.PathLike[str]
Source = Checkpoint | PathOrUrl | Mapping[str, Any]
Parents = Iterable[Checkpoint | PathOrUrl] | None
Files = Mapping[str, bytes | PathOrUrl] | None

_chosen_default: ContextVar[str | None] = ContextVar("default_registry", default=None)


def open(source: Checkpoint | PathOrUrl) -> Checkpoint:
    """Open a checkpoint by its path or URL, or a version by its ref. A path that exists wins over a ref."""
    if isinstance(source, Checkpoint):
        # This is a view, so that closing it leaves the caller's checkpoint open.
        return source.scope("")
    found = file_or_ref(source)
    if isinstance(found, Checkpoint):
        return found
    if found.selector is None and found.server is None:
        raise no_such_path(found.model, f" For a model in the registry, name a version: '{found}:latest'.")
    ref = parse_version_ref(str(found))
    return backend_for(ref.server).open_version(ref.model, str(ref.selector))


@contextlib.contextmanager
def default_registry(location: str) -> Iterator[None]:
    """Within this, `location` is the registry of refs that name no server, whatever the environment says."""
    token = _chosen_default.set(location)
    try:
        yield
    finally:
        _chosen_default.reset(token)


def default_location() -> str:
    """Return the directory or URL of the registry for refs that name no server."""
    return _chosen_default.get() or os.environ.get(REGISTRY_VARIABLE) or str(default_registry_path())


def backend_for(location: PathOrUrl | None = None, token: str | None = None) -> Backend:
    """Return the embedded store or the client for a registry. Each is imported only when it is needed."""
    if location is None:
        text = default_location()
    else:
        text = _as_text(location, "A registry is a directory or a URL")
    if is_url(text):
        from weightsvc._registry.client.backend import RemoteBackend

        server = normalise_server(text)
        if token is None:
            token = token_for(server)
        return RemoteBackend(server, Secret(token, functools.partial(token_for, server)))

    from weightsvc._store.persistence import Persistence
    from weightsvc._store.store import Store

    directory = registry_directory(text)
    if location is not None or _chosen_default.get() is not None:
        # The environment's database and storage belong to the environment's registry only.
        return Store(Persistence(directory))
    return Store(Persistence(directory, os.environ.get(DATABASE_VARIABLE), os.environ.get(STORAGE_VARIABLE)))


def token_for(server: str) -> str | None:
    """Return the environment's token if `server` is the default registry, and never for one a ref names."""
    default = default_location()
    if is_url(default) and normalise_server(default) == server:
        return os.environ.get(TOKEN_VARIABLE)
    return None


def registry_directory(location: str) -> Path:
    """Return the directory of an embedded registry, or raise a FormatError for any URL."""
    if "://" in location:
        scheme = location.partition("://")[0]
        message = f"A registry is a directory or an http(s) URL, not a {scheme}:// URL."
        if scheme == "s3":
            message += (
                f" To open one on S3, such as a backup, give that URL in {STORAGE_VARIABLE}, and a directory "
                f"for its catalog in {REGISTRY_VARIABLE}."
            )
        raise FormatError(message)
    return expand_user(location)


def file_or_ref(source: PathOrUrl) -> Checkpoint | Ref:
    """Open `source` if it is a file's URL or a path that exists, or else parse it as a ref or a model."""
    text = _as_text(source, "A source is a Checkpoint, a path or a ref")
    if is_ref_url(text):
        return parse_ref(text)
    if located := _locate(text):
        # A parent is recorded as the very file, since which is a directory's newest checkpoint changes.
        place = str(located.place) if scheme_of(text) else str(Path(str(located.place)).absolute())
        checkpoint = located.open()
        _check_one_save(located)
        return with_sources(checkpoint, [place.removesuffix(INDEX_SUFFIX)])
    if isinstance(source, str):
        try:
            return parse_ref(text)
        except FormatError as error:
            if "/" not in text and (":" in text or "@" in text):
                raise FormatError(f"{text!r} is neither a file nor a ref. {error}") from None
    raise no_such_path(text)


def _locate(text: str) -> Located | None:
    if scheme_of(text):
        return locate_url(text)
    path = expand_user(text)
    if located := locate(*folder_and_name(path)):
        return located
    for parent in path.parents:
        folder, name = folder_and_name(parent)
        if (file := folder.file(name)) and archives.FORMAT.recognises(file):
            return archives.locate_inside(file, path.relative_to(parent).as_posix())
    return None


def _check_one_save(located: Located) -> None:
    """Raise if a web server's files were replaced while they were fetched one after another."""
    folder = located.place.folder if isinstance(located.place, File) else located.place
    files = [file for file in (located.directory or folder).files_found() if not is_page(file)]
    # If the earlier ones are still the same, then all were on the server at the time of the last.
    for file in files[:-1]:
        file.check_unchanged()


def no_such_path(text: str, advice: str = "") -> NotFoundError:
    """Return the error for a path that does not exist, with a similar one that does."""
    path = expand_user(text)
    try:
        similar = near_matches(path.name, [other.name for other in path.parent.iterdir()])
    except OSError:
        similar = []
    if similar:
        advice = f" Did you mean {str(Path(text).parent / similar[0])!r}?{advice}"
    return NotFoundError(f"No file, directory or checkpoint prefix {text!r}.{advice}")


def as_parents(backend: Backend, parents: Any) -> list[str]:
    """Return the `parents` argument of `save`, which may be a single parent, as it is recorded."""
    return [name for parent in list_parents(parents) for name in _as_parent(backend, parent)]


def list_parents(parents: Any) -> list[Any]:
    """Return the `parents` argument of `save` as a list."""
    if isinstance(parents, str | os.PathLike | Checkpoint) or not isinstance(parents, Iterable):
        return [parents]
    return list(parents)


def _as_parent(backend: Backend, parent: object) -> Sequence[str]:
    """Return a ref with its version's number, a path as an absolute one, and a URL as it is."""
    if isinstance(parent, Checkpoint):
        return sources_of(parent)
    if not isinstance(parent, str | os.PathLike) or not parent:
        raise FormatError(f"A parent is a Checkpoint, a ref, a path or a URL, not {parent!r:.80}.")
    text = os.fspath(parent)
    if os.path.lexists(text):
        return [str(Path(text).absolute())]
    plain = text.removeprefix(f"{backend.location}/") if is_url(text) else text
    if model_in(plain) and "/" not in plain:
        ref = parse_version_ref(plain)
        return [f"{ref.model}:{backend.resolve(ref.model, str(ref.selector)).number}"]
    return [text]


def tensorflow_prefix(source: PathOrUrl) -> Path | None:
    """Return the absolute prefix of the TensorFlow V2 checkpoint that `open` would open, or None."""
    located = locate(*folder_and_name(expand_user(source)))
    # TensorFlow itself finds no files whose suffixes are in upper case.
    if located and located.format is tensorflow.FORMAT and str(located.place).endswith(INDEX_SUFFIX):
        return Path(str(located.place)).absolute().with_suffix("")
    return None


def _as_text(location: object, expected: str) -> str:
    """Return a path or URL as text, or raise a FormatError that starts with `expected`."""
    if not isinstance(location, str | bytes | os.PathLike):
        raise FormatError(f"{expected}, not {type(location).__name__}.")
    text = os.fsdecode(location)
    if not text or "\0" in text:
        raise FormatError(f"{expected}, not {text!r}.")
    return text


# A URL is taken to lead into an archive only after a segment with such a suffix, which saves requests.
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz")


def locate_url(url: str) -> Located:
    """Return the one file or folder behind a URL that a format opens, or raise an error that says why not."""
    host, path = host_and_path(url)
    if located := _inside_archive(folder_on(host, ()), path):
        return located
    if not host.can_list and not path[-1]:
        folder = folder_on(host, path[:-1])
        if located := _by_usual_names(folder, ""):
            return located
        raise NotFoundError(
            f"A web server lists no files, and {folder}/ serves no SavedModel, no TensorFlow checkpoint file "
            f"and none of {', '.join(USUAL_WEIGHTS)}. Give the URL of a file."
        )
    folder, name = folder_on(host, path[:-1]), path[-1] if path else ""
    try:
        # A web server sends a page for a directory, and some do for any name.
        if not host.can_list and (file := folder.file(name)) and failed_download(file):
            if located := _without_listing(folder, name):
                return located
            raise error_for(file)
        if located := locate(folder, name):
            return located
    except UnauthenticatedError as error:
        raise UnauthenticatedError(f"{error}{_advice_for_a_model(folder, name)}") from None
    except AccessError:
        # A prefix is no file, so S3 refuses it, and a web server refuses a directory.
        if host.refuses_absent_names and (located := _without_listing(folder, name)):
            return located
        raise
    if host.can_list:
        advice = _near_match(folder, name)
    elif located := _by_usual_names(folder, name):
        return located
    else:
        advice = f" The server answered 404.{_advice_for_a_model(folder, name)}"
    raise NotFoundError(f"No file, directory or checkpoint prefix {folder.label_of(name)!r}.{advice}")


def _inside_archive(root: Folder, path: Sequence[str]) -> Located | None:
    """Find the checkpoint at a URL's path if that leads into an archive."""
    segments = [segment for segment in path if segment]
    for length in range(1, len(segments)):
        if split_suffix(segments[length - 1])[1] in _ARCHIVE_SUFFIXES:
            file = root.file("/".join(segments[:length]))
            if file and archives.FORMAT.recognises(file):
                return archives.locate_inside(file, "/".join(segments[length:]))
    return None


def _without_listing(folder: Folder, name: str) -> Located | None:
    """Try a name that is no file as a TensorFlow checkpoint's prefix, and then as a directory."""
    if name and (index := folder.file(name + INDEX_SUFFIX)) and not failed_download(index):
        return locate(folder, name + INDEX_SUFFIX)
    return _by_usual_names(folder, name)


def _by_usual_names(folder: Folder, name: str) -> Located | None:
    directory = folder.folder(name)
    return locate_unlisted(directory) if directory else None


def _near_match(folder: Folder, name: str) -> str:
    with contextlib.suppress(AccessError):
        if similar := near_matches(name, folder.names()):
            return f" Did you mean {folder.label_of(similar[0])!r}?"
    return ""


def _advice_for_a_model(folder: Folder, name: str) -> str:
    """Return advice for a URL that has no suffix, and so may have been meant as a model in a registry."""
    if "." in name:
        return ""
    return f" For a model in a registry, name a version: '{folder.label_of(name)}:latest'."
