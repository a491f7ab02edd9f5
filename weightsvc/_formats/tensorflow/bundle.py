"""The reader of tensor bundles: the V2 checkpoints of TensorFlow 1 and 2, and SavedModels' variables."""

import functools
import math

import numpy as np
from google.protobuf.message import DecodeError

from weightsvc._base.errors import CorruptionError, LimitError
from weightsvc._base.limits import MAX_HEADER_BYTES
from weightsvc._base.names import QUANTISED, SAVED_MODEL_METADATA
from weightsvc._checkpoint.boxes import whole
from weightsvc._checkpoint.dtypes import STRING, Array
from weightsvc._checkpoint.reader import Entry, PartReader
from weightsvc._checkpoint.selection import Selection
from weightsvc._formats.runs import read_selection
from weightsvc._formats.tensorflow.index import Stored, Tensor, read_index
from weightsvc._formats.tensorflow.keras_config import keras_metadata_beside
from weightsvc._formats.tensorflow.names import OBJECT_GRAPH_KEY, full_names_in, name_keys
from weightsvc._formats.tensorflow.paths import INDEX_SUFFIX
from weightsvc._formats.tensorflow.shards import Shards
from weightsvc._formats.tensorflow.values import Numbers, Strings
from weightsvc._io.checksums import BLOCK_BYTES, MalformedError
from weightsvc._io.files import File, OpenFile

ORIGIN = "tensorflow"


class BundleReader(PartReader):
    def __init__(self, index_file: File) -> None:
        super().__init__(str(index_file)[: -len(INDEX_SUFFIX)], (), origin=ORIGIN)
        index = read_index(index_file)
        self._shards = Shards(index_file, index)
        self._stored: dict[Entry, tuple[Stored, ...]] = {}
        # What has been learnt about large parts by reading them, so that the next slice costs little.
        self._values: dict[tuple[Entry, int], Numbers | Strings] = {}

        graph = next((tensor for tensor in index.tensors if tensor.key == OBJECT_GRAPH_KEY), None)
        full_names = self._read_full_names(graph) if graph else {}
        namings = name_keys([tensor.key for tensor in index.tensors], full_names)
        self.entries = [
            self._add(tensor, *naming) for tensor, naming in zip(index.tensors, namings, strict=True)
        ]
        self._keras_metadata = keras_metadata_beside(index_file) if graph else None
        if self._keras_metadata:
            name = SAVED_MODEL_METADATA
            self.entries.append(Entry(name, name, STRING, (), (whole(()),), hidden=True))

    def read_part(self, entry: Entry, part: int, selection: Selection, out: Array) -> None:
        if entry.name == SAVED_MODEL_METADATA:
            out[()] = self._keras_metadata
            return
        stored = self._stored[entry][part]
        with self._shards[stored.shard].reading(entry.name) as file:
            try:
                read_run = functools.partial(self._values_of(file, entry, part).read_run, file)
                read_selection(entry.parts[part].shape, entry.itemsize, selection, out, read_run)
            except MalformedError as fault:
                raise self._shards.damage(file, stored, fault) from None

    def _add(self, tensor: Tensor, name: str, aliases: tuple[str, ...], hidden: bool) -> Entry:
        aliases += (QUANTISED,) if tensor.is_quantised else ()
        entry = Entry(name, tensor.key, tensor.dtype, tensor.shape, tensor.parts, aliases, hidden)
        self._stored[entry] = tensor.stored
        return entry

    def _values_of(self, file: OpenFile, entry: Entry, part: int) -> Numbers | Strings:
        if known := self._values.get((entry, part)):
            return known
        stored, count = self._stored[entry][part], math.prod(entry.parts[part].shape)
        values = Strings(file, stored, count) if entry.dtype == STRING else Numbers(stored)
        return self._values.setdefault((entry, part), values) if stored.size > BLOCK_BYTES else values

    def _read_full_names(self, graph: Tensor) -> dict[str, str]:
        damaged = CorruptionError(f"The object graph of {self.label} cannot be parsed. Save it again.")
        if (graph.dtype, graph.parts) != (STRING, (whole(()),)):
            raise damaged
        if (size := graph.stored[0].size) > MAX_HEADER_BYTES:
            raise LimitError(
                f"The object graph of {self.label} has {size} bytes; the limit is {MAX_HEADER_BYTES}."
            )
        value = np.empty((), object)
        self.read_part(self._add(graph, graph.key, (), True), 0, (), value)
        try:
            return full_names_in(value.item())
        except DecodeError:
            raise damaged from None
