"""TensorFlow's files, read and written without TensorFlow.

A V2 checkpoint, which TensorFlow calls a tensor bundle, is an index and some data files. A SavedModel keeps
its variables in one. Start with paths.py, which says what files a checkpoint consists of, and bundle.py,
which reads them. The index is a sorted table (table.py) of protocol buffers (messages.py) that index.py
checks. v1.py reads the older format, and frozen.py a graph that has its weights as constants.
saved_model.py fits a version's weights to a SavedModel's graph, which saved_graph.py reads.
"""

from collections.abc import Collection

from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, dtype_of
from weightsvc._checkpoint.partial import Losses
from weightsvc._checkpoint.reader import Reader
from weightsvc._checkpoint.streaming import Progress
from weightsvc._formats.format import Format
from weightsvc._formats.tensorflow import paths
from weightsvc._formats.tensorflow.dtypes import NUMBERS_BY_DTYPE
from weightsvc._io.files import File
from weightsvc._io.local import Output


class _TensorFlow(Format):
    def recognises(self, file: File) -> bool:
        return paths.is_table(file)

    def main_file(self, file: File) -> File:
        return paths.index_through_links(file.folder, file.name) or file

    def open(self, file: File) -> Reader:
        from weightsvc._formats.tensorflow.bundle import BundleReader
        from weightsvc._formats.tensorflow.v1 import V1Reader

        if paths.is_index(file.name):
            return BundleReader(file)
        return V1Reader(file)

    def cannot_hold(self, checkpoint: Checkpoint) -> Losses:
        return {
            variable: f"a TensorFlow checkpoint has no dtype {dtype_of(variable)}"
            for variable in checkpoint.values()
            if dtype_of(variable) not in NUMBERS_BY_DTYPE
        }

    def hidden_to_write(self, checkpoint: Checkpoint) -> Collection[Variable]:
        from weightsvc._formats.tensorflow.writer import hidden_by_key

        return hidden_by_key(checkpoint).values()

    def write(self, checkpoint: Checkpoint, output: Output, on_progress: Progress | None) -> None:
        from weightsvc._formats.tensorflow.writer import write_bundle

        write_bundle(checkpoint, output, on_progress)


FORMAT = _TensorFlow()
