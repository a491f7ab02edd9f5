"""Orbax's arrays, through TensorStore, which wrote them."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from weightsvc._base.environment import missing_extra
from weightsvc._base.errors import AccessError, UnavailableError
from weightsvc._base.limits import MIB
from weightsvc._base.names import name_fault
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.selection import Selection, shifted
from weightsvc._io.checksums import MalformedError
from weightsvc._io.copies import temporary_copy
from weightsvc._io.files import Folder

# A chunk is decoded whole, and a push reads it in many slices.
_CACHE_BYTES = 2560 * MIB


class Arrays:
    def __init__(self, folder: Folder, is_zarr3: bool, is_complete: bool) -> None:
        self._folder, self._url = folder, folder.url()
        self._driver, self._is_complete = "zarr3" if is_zarr3 else "zarr", is_complete
        self._is_ocdbt = folder.file("manifest.ocdbt") is not None
        self._opened: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_root", "_context")} | {
            "_opened": {}
        }

    def open_all(self, names: list[str]) -> list[Any]:
        with self._errors():
            opening = {name: self._open(name) for name in names if name not in self._opened}
            self._opened |= {name: future.result() for name, future in opening.items()}
        return [self._opened[name] for name in names]

    def read(self, name: str, selection: Selection) -> Array:
        index = (slice(at.start, at[-1] + 1, at.step) if isinstance(at, range) else at for at in selection)
        with self._errors():
            return np.asarray(self.open_all([name])[0].oindex[tuple(index)].read().result())

    def _open(self, name: str) -> Any:
        if self._is_ocdbt:
            store = {"driver": "ocdbt", "base": self._root, "path": f"{name}/"}
        elif name_fault(name):
            raise MalformedError(f"an array is called {name!r:.200}")
        else:
            store = self._root | {"path": f"{self._root['path']}{name}/"}
        spec = {
            "driver": self._driver,
            "kvstore": store,
            "recheck_cached_data": False,
            "recheck_cached_metadata": False,
            # Otherwise a chunk that was lost reads as zeros. Old releases left out those of zeros.
            "fill_missing_data_reads": not self._is_complete,
        }
        return self._library().open(spec, read=True, context=self._context)

    @functools.cached_property
    def _context(self) -> Any:
        return self._library().Context({"cache_pool": {"total_bytes_limit": _CACHE_BYTES}})

    @functools.cached_property
    def _root(self) -> dict[str, Any]:
        scheme, is_url, rest = (url := self._url or self._copied()).partition("://")
        if not is_url:
            # TensorStore refuses a path with "..".
            return {"driver": "file", "path": f"{os.path.realpath(url)}/"}
        bucket, _, path = rest.partition("/")
        root = {
            "driver": {"gs": "gcs"}.get(scheme, scheme),
            "bucket": bucket,
            "path": path and f"{path.rstrip('/')}/",
        }
        if scheme == "s3" and (endpoint := os.environ.get("AWS_ENDPOINT_URL")):
            root |= {"endpoint": endpoint, "aws_region": os.environ.get("AWS_REGION", "us-east-1")}
        return root

    def _copied(self) -> str:
        """TensorStore reaches only directories and buckets."""
        return temporary_copy(self._folder, self)

    def _library(self) -> Any:
        try:
            import tensorstore
        except ImportError:
            need = f"{self._folder} is an Orbax checkpoint, which needs TensorStore"
            raise missing_extra(need, "orbax") from None
        return tensorstore

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, IndexError, RuntimeError) as error:
            said = f"{str(error).partition(' [')[0]:.400}"
            if said.startswith(("PERMISSION_DENIED", "UNAUTHENTICATED")):
                raise AccessError(f"Cannot read {self._folder}: {said}") from None
            if said.startswith(("UNAVAILABLE", "ABORTED", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED")):
                raise UnavailableError(f"Cannot read {self._folder}: {said}") from None
            raise MalformedError(said) from None


class Shard(NamedTuple):
    arrays: Arrays
    stored_as: str
    offset: Shape

    def read(self, name: str, shape: Shape, selection: Selection, out: Array) -> None:
        out[...] = self.arrays.read(self.stored_as, shifted(selection, self.offset))
