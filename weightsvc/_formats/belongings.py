"""The files that belong to the model in a Hugging Face folder or a SavedModel, by an allow-list."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from weightsvc._base.errors import FormatError, NotFoundError
from weightsvc._base.names import VERSION_FILES_SCOPE
from weightsvc._checkpoint.attachments import check_paths, folded, path_fault, stored_name
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, files_of
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.memory import with_hidden
from weightsvc._checkpoint.reader import Reader, Request
from weightsvc._formats import placed
from weightsvc._formats.neighbours import lies_within
from weightsvc._io.files import File, Folder
from weightsvc._io.local import expand_user, folder_and_name

_PAPERS = r"(README|LICEN[CS]E|NOTICE)(\.md|\.txt)?"
_OF_HUB = re.compile(
    r"(config|(generation|tokenizer|(video_)?(pre)?processor|feature_extractor|adapter|quanti[sz](e|ation)"
    r"|sentence_[a-z_]+)_config|config_sentence_transformers|modules|tokenizer|special_tokens_map|added_tokens"
    r"|(target_|entity_)?vocab(-src|-tgt)?|normalizer|chat_template|tekken)\.json"
    r"|(vocab|merges|dict)\.txt|bpe\.codes|[^/]+\.(spm|tiktoken)"
    r"|(spiece|spm|tokenizer|sentencepiece(\.bpe)?)\.model|(chat_template|additional_chat_templates/[^/]+)\.jinja"
    # The further modules of a sentence transformer.
    rf"|[0-9]+_\w+/(config\.json|model\.safetensors)|{_PAPERS}"
)
_OF_SAVED_MODEL = re.compile(
    r"(saved_model|fingerprint|keras_metadata|tfhub_module)\.pb|saved_model\.pbtxt"
    rf"|assets(\.extra)?/.+(?<!\.py)(?<!\.pyc)(?<!\.sh)(?<!\.so)|{_PAPERS}"
)
# Only these are looked into, since a run's folder may hold anything.
_INNER_FOLDERS = re.compile(r"assets(\.extra)?|additional_chat_templates")
# Without a modules.json, such a name is rather that of a run or a step.
_MODULE_FOLDER = re.compile(r"[0-9]+_\w+")
_HUB_ORIGINS = ("safetensors", "pytorch", "keras2-h5", "flax", "onnx")


class _WithFiles(Reader):
    def __init__(self, weights: Reader, files: Reader) -> None:
        super().__init__(weights.label, [*weights.entries, *files.entries], weights.metadata, weights.origin)
        self._weights, self._files, self._file_entries = weights, files, set(files.entries)

    def read(self, requests: Sequence[Request]) -> list[Array]:
        of_files = iter(self._files.read([r for r in requests if r.entry in self._file_entries]))
        of_weights = iter(self._weights.read([r for r in requests if r.entry not in self._file_entries]))
        return [next(of_files if r.entry in self._file_entries else of_weights) for r in requests]

    def close(self) -> None:
        self._weights.close()


def with_belongings(weights: Reader, home: Folder, place: File | Folder) -> Reader:
    """`place` is what stands for the weights."""
    is_graph = weights.origin in ("tensorflow", "graphdef")
    signs = ("saved_model.pb", "saved_model.pbtxt") if is_graph else ("config.json", "adapter_config.json")
    sign = next(filter(None, map(home.file, signs)), None)
    if sign is None or not (is_graph or weights.origin in _HUB_ORIGINS):
        return weights
    allowed, anchor = _OF_SAVED_MODEL if is_graph else _OF_HUB, place if isinstance(place, File) else sign
    taken, left, spellings = {}, [], dict[str, str]()
    for path, file in _contents(home):
        is_allowed = allowed.fullmatch(path) and not path_fault(path)
        # Of two that differ only in case, a version can hold one.
        if (
            file
            and is_allowed
            and lies_within(file, home, anchor)
            and spellings.setdefault(folded(path), path) == path
        ):
            taken[path] = file
        elif not _holds_weights(path, file, anchor, is_graph):
            left.append(path)
    reader = _WithFiles(weights, _reader_of(weights.label, taken))
    reader.files_left = left
    return reader


def with_files(checkpoint: Checkpoint, given: object) -> Checkpoint:
    """Lay the `files` of `save` over the checkpoint's own."""
    if not isinstance(given, Mapping):
        raise FormatError(f"`files` maps names to bytes or paths, and is no {type(given).__name__}.")
    files: dict[str, Variable | Array] = dict(files_of(checkpoint))
    check_paths([*files, *given])
    for path, content in given.items():
        is_bytes = isinstance(content, bytes | bytearray | memoryview)
        files[path] = np.frombuffer(bytes(content), np.uint8) if is_bytes else _of_path(path, content)
    return with_hidden(checkpoint, VERSION_FILES_SCOPE, {stored_name(path): v for path, v in files.items()})


def _of_path(path: str, source: object) -> Variable:
    if not isinstance(source, str | os.PathLike):
        raise FormatError(f"The file {path!r} must be bytes or a path, not {type(source).__name__}.")
    folder, name = folder_and_name(expand_user(source))
    if not isinstance(file := folder.open(name), File):
        raise NotFoundError(f"No file {os.fspath(source)!r:.200} to save as {path!r}. Give content as bytes.")
    return files_of(Checkpoint(_reader_of(str(file), {path: file})))[path]


def _reader_of(label: str, files: Mapping[str, File]) -> Reader:
    tensors = (
        placed.Tensor(stored_name(path), "uint8", (file.size,), placed.Plain(file, 0))
        for path, file in files.items()
    )
    return placed.PlacedReader(label, "files", (), files.values(), hidden=tensors)


def _contents(home: Folder) -> Iterator[tuple[str, File | None]]:
    has_modules = home.file("modules.json") is not None
    for name in home.names():
        if not (inner := home.folder(name)):
            yield name, home.file(name)
        elif _INNER_FOLDERS.fullmatch(name) or (has_modules and _MODULE_FOLDER.fullmatch(name)):
            yield from ((f"{name}/{path}", file) for path, file in inner.files().items())
        else:
            yield f"{name}/", None


def _holds_weights(path: str, file: File | None, anchor: File, is_graph: bool) -> bool:
    stem, _, suffix = anchor.name.removesuffix(".index.json").rpartition(".")
    is_shard = re.fullmatch(rf"{re.escape(stem)}-[0-9]+-of-[0-9]+\.{re.escape(suffix)}", path) is not None
    return file == anchor or is_shard or (is_graph and path == "variables/")
