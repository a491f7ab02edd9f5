"""A model's folder as other libraries lay it out: a Hugging Face folder, or a SavedModel.

This module knows which of the folder's files those libraries load the weights from, and which other files
belong to the model, such as its config and its tokenizer. Those become the files of a version. They are
chosen by an allow-list, since a folder may also hold code, logs and secrets.
"""

import contextlib
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from weightsvc._base.errors import CorruptionError, FormatError, LimitError, NotFoundError, WeightsvcError
from weightsvc._base.names import VERSION_FILES_SCOPE, WEIGHTS_VARIANT, join, relative_to, scopes_of
from weightsvc._checkpoint.attachments import check_paths, folded, path_fault, stored_name
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, files_of, hidden_variables
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.memory import with_hidden
from weightsvc._checkpoint.partial import lacking_files, without
from weightsvc._checkpoint.reader import Reader, Request
from weightsvc._formats import shards, unlisted
from weightsvc._formats.folder_vocabularies import vocabularies_in
from weightsvc._formats.headers import parse_object, read_whole
from weightsvc._formats.table import FORMATS
from weightsvc._formats.tensorflow.paths import SAVED_MODEL_GRAPHS
from weightsvc._formats.tensors import Plain, Tensor, TensorReader, in_memory, variant
from weightsvc._io.files import File, Folder
from weightsvc._io.local import expand_user, folder_and_name

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# What follows the name of a file of weights in the name of its shards' index.
INDEX_SUFFIX = ".index.json"

# Where each library's `from_pretrained` looks for the weights, in its own order. Variants such as
# model.fp16.safetensors are missing because a library loads those only when it is asked to.
_TRANSFORMERS_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_DIFFUSERS_WEIGHTS = (
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
)
_PEFT_WEIGHTS = (ADAPTER_WEIGHTS, "adapter_model.bin")
# As in model.fp16.safetensors, or the index model.safetensors.index.fp16.json. The name is in either group.
VARIANT_NAME = r"[A-Za-z0-9_-]{1,64}"
_VARIANT_WEIGHTS = re.compile(
    rf"(?:(?:diffusion_)?pytorch_)?model\."
    rf"(?:({VARIANT_NAME})\.(?:safetensors|bin)|(?:safetensors|bin)\.index\.({VARIANT_NAME})\.json)"
)
# Other programs call their configs config.json too. One of transformers or timm has one of these keys.
KEYS_OF_MODEL_CONFIGS = {"model_type", "architectures", "architecture", "transformers_version"}
# The start of the names under which the Hub's libraries save one model in several formats.
_HUB_WEIGHTS = re.compile(r"(pytorch_|tf_|flax_)?model[.-]")
# What transformers' Trainer and accelerate write with `torch.save` beside a model.
TRAINER_STATE = re.compile(
    r"training_args\.bin|(optimizer|scheduler|scaler|sampler)(_[0-9]+)?\.(pt|bin)|rng_state(_[0-9]+)?\.pth"
    r"|(random_states|custom_checkpoint)_[0-9]+\.pkl"
)
# One of these lies beside such files. A model that is a plain torch.nn.Module has no config.
_SIGNS_OF_A_TRAINER = (CONFIG, ADAPTER_CONFIG, "trainer_state.json", "random_states_0.pkl")

# The files that belong to a model, by their paths within its folder.
_README_OR_LICENCE = r"(README|LICEN[CS]E|NOTICE)(\.md|\.txt)?"
_HUGGING_FACE_FILES = re.compile(
    rf"""
    # Configs.
    ( config | config_sentence_transformers | modules
    | ( generation | tokenizer | (video_)?(pre)?processor | feature_extractor | adapter
      | quanti[sz](e|ation) | sentence_[a-z_]+ )_config
    )\.json
    # The tokenizer.
    | (tokenizer|special_tokens_map|added_tokens|(target_|entity_)?vocab(-src|-tgt)?|normalizer|tekken)\.json
    | (vocab|merges|dict)\.txt | bpe\.codes | [^/]+\.(spm|tiktoken)
    | (spiece|spm(_char)?|tokenizer|sentencepiece(\.bpe)?)\.model
    | (byte_maps|emoji|word_pronunciation|word_shape)\.json | prophetnet\.tokenizer
    # Chat templates.
    | chat_template\.(json|jinja) | additional_chat_templates/[^/]+\.jinja
    # The further modules of a sentence transformer.
    | [0-9]+_\w+/(config\.json|model\.safetensors)
    | {_README_OR_LICENCE}
    """,
    re.VERBOSE,
)
_SAVED_MODEL_FILES = re.compile(
    rf"""
    (saved_model|fingerprint|keras_metadata|tfhub_module)\.pb | saved_model\.pbtxt
    # Any asset but code.
    | assets(\.extra)?/.+ (?<!\.py) (?<!\.pyc) (?<!\.sh) (?<!\.so)
    | {_README_OR_LICENCE}
    """,
    re.VERBOSE,
)
# Only these inner folders are listed, since a run's folder may hold any number of files.
_INNER_FOLDERS = re.compile(r"assets(\.extra)?|additional_chat_templates")
# A sentence transformer's module, such as 1_Pooling. Without a modules.json, such a name is rather a run's.
_MODULE_FOLDER = re.compile(r"[0-9]+_\w+")

_NOT_FETCHED = "the Hub's cache lacks this file, which `hf download` fetches"

# The formats in which each kind of folder keeps its weights.
_SAVED_MODEL_ORIGINS = ("tensorflow", "graphdef")
_HUGGING_FACE_ORIGINS = ("safetensors", "pytorch", "keras2-h5", "flax", "onnx")


# Where the weights lie.


def pretrained_weights(directory: Folder) -> list[File]:
    """Return the files that `from_pretrained` would load from a directory, going by the configs in it.

    There are two if the directory holds both a model and an adapter, and none if it has no config.
    """
    found = []
    if config := directory.file(CONFIG):
        found.append(_weights_of_model(directory, config))
    if directory.file(ADAPTER_CONFIG):
        found.append(_first_file(directory, _PEFT_WEIGHTS))
    return [file for file in found if file]


def is_trainer_state(file: File) -> bool:
    """Tell whether a file holds the own state of the Trainer or of accelerate, and so not the model."""
    if not TRAINER_STATE.fullmatch(file.name):
        return False
    return _first_file(file.folder, _SIGNS_OF_A_TRAINER) is not None


def _weights_of_model(directory: Folder, config: File) -> File | None:
    """Return the file that diffusers or transformers would load, whichever of them wrote the config."""
    settings: dict[str, Any] = {}
    # Another program's config.json need not be valid JSON.
    with contextlib.suppress(CorruptionError, LimitError):
        settings = parse_object(read_whole(config), str(config))
    if "_diffusers_version" in settings:
        return _first_file(directory, _DIFFUSERS_WEIGHTS)
    named_in_config = settings.get("transformers_weights")
    if isinstance(named_in_config, str):
        return shards.file_named_by(config, named_in_config, "the weights", follow_links=True)
    if KEYS_OF_MODEL_CONFIGS.isdisjoint(settings) and _has_weights_of_other_names(directory):
        return None
    weights = _first_file(directory, _TRANSFORMERS_WEIGHTS)
    if weights and weights.name == "model.safetensors":
        return _index_that_lists(directory, weights) or weights
    return weights


def _has_weights_of_other_names(directory: Folder) -> bool:
    """Tell whether a directory has a file of weights under a name that the Hub's libraries never give."""
    suffixes = tuple(suffix for row in FORMATS for suffix in row.suffixes)
    return any(
        name.lower().endswith(suffixes) and not (_HUB_WEIGHTS.match(name) or TRAINER_STATE.fullmatch(name))
        for name in directory.names()
    )


def _index_that_lists(directory: Folder, file: File) -> File | None:
    """Return an index in the directory that has the file as one of its shards."""
    for name in directory.names() or [_TRANSFORMERS_WEIGHTS[1]]:
        if name.endswith(".safetensors.index.json") and (index := directory.file(name)):
            # An index may be left over from an earlier save, without its shards.
            with contextlib.suppress(WeightsvcError):
                if file in shards.read_index(index):
                    return index
    return None


def _first_file(directory: Folder, names: Sequence[str]) -> File | None:
    for name in names:
        if file := directory.file(name):
            return file
    return None


# The files beside the weights.


def with_files_in(directory: Folder, weights: Reader, place: File | Folder) -> Reader:
    """Add the files that belong to the model to the reader of its weights, which lie at `place`.

    Only a SavedModel and a Hugging Face folder have files, and any folder may have vocabularies. A file that
    the model needs but that cannot be had becomes a hidden variant, so that a push without it is refused.
    """
    if isinstance(place, File) and weights.origin in _HUGGING_FACE_ORIGINS:
        weights = _with_vocabularies_in(directory, weights, place)
    is_saved_model = weights.origin in _SAVED_MODEL_ORIGINS
    if is_saved_model:
        definitions, allowed = SAVED_MODEL_GRAPHS, _SAVED_MODEL_FILES
    elif weights.origin in _HUGGING_FACE_ORIGINS:
        definitions, allowed = (CONFIG, ADAPTER_CONFIG), _HUGGING_FACE_FILES
    else:
        return weights
    definition = _first_file(directory, definitions)
    not_fetched = [path for path in directory.not_fetched() if allowed.fullmatch(path)]
    main_file = place if isinstance(place, File) else definition
    if main_file is None or not (definition or set(definitions) & set(not_fetched)):
        return weights

    taken: dict[str, File] = {}
    left: list[str] = []
    # Of two paths that differ only in case, a version can hold one.
    taken_without_case: set[str] = set()
    for path, file in _contents(directory, is_saved_model):
        is_allowed = (
            allowed.fullmatch(path) and not path_fault(path) and folded(path) not in taken_without_case
        )
        if file and is_allowed and shards.lies_within(file, directory, main_file):
            taken[path] = file
            taken_without_case.add(folded(path))
            continue
        is_variables_folder = is_saved_model and path == "variables/"
        if not (file == main_file or _is_shard_of(main_file, path) or is_variables_folder):
            left.append(path)
    lacking = {path: _NOT_FETCHED for path in not_fetched if not re.fullmatch(_README_OR_LICENCE, path)}
    lacking |= _pickled_modules(directory, taken)
    if not directory.can_list:
        lacking |= _not_found_by_name(directory, is_saved_model, allowed, taken)
    reader = _WeightsAndFiles(_with_variant(weights, main_file), _reader_of(weights.label, taken, lacking))
    reader.files_left = left
    return reader


def _with_variant(weights: Reader, main_file: File) -> Reader:
    """Add the name of the variant that the weights are, if their file's name has one."""
    match = _VARIANT_WEIGHTS.fullmatch(re.sub(r"-[0-9]{5}-of-[0-9]{5}", "", main_file.name))
    if match is None:
        return weights
    name = in_memory(WEIGHTS_VARIANT, np.frombuffer((match[1] or match[2]).encode(), np.uint8))
    return _WeightsAndFiles(weights, TensorReader(weights.label, "files", (), None, hidden=[name]))


def _with_vocabularies_in(directory: Folder, weights: Reader, place: File) -> Reader:
    """Add the vocabularies that a pull wrote beside the weights, if there are any."""
    vocabularies = list(vocabularies_in(directory, place))
    if not vocabularies:
        return weights
    return _WeightsAndFiles(weights, TensorReader(weights.label, "files", (), None, hidden=vocabularies))


def with_files(checkpoint: Checkpoint, given: object) -> Checkpoint:
    """Return the checkpoint with the `files` argument of `save` laid over its own files.

    A file whose folder is a scope, such as "model/config.json", belongs to that scope too.
    """
    if not isinstance(given, Mapping):
        raise FormatError(f"`files` maps names to bytes or paths, and is no {type(given).__name__}.")
    files: dict[str, Variable | Array] = dict(files_of(checkpoint))
    check_paths([*files, *given])
    for path, content in given.items():
        if isinstance(content, bytes | bytearray | memoryview):
            files[path] = np.frombuffer(bytes(content), np.uint8)
        else:
            files[path] = _variable_of_local_file(path, content)
    stored = {stored_name(path): content for path, content in files.items()}
    # A file that the checkpoint lacks stays a loss, unless it is given now.
    stored = {variable.name: variable for variable in lacking_files(checkpoint)} | stored
    for scope in sorted(scopes_of(given) & scopes_of(checkpoint)):
        for path in given:
            within = relative_to(path, scope)
            if within and not path_fault(within):
                stored[join(scope, stored_name(within))] = files[path]
    replaced = [variable for variable in hidden_variables(checkpoint) if variable.name in stored]
    return with_hidden(without(checkpoint, replaced), VERSION_FILES_SCOPE, stored)


def _contents(directory: Folder, is_saved_model: bool) -> Iterator[tuple[str, File | None]]:
    """Yield each path with its file. An inner folder that is not listed comes as "NAME/" with None."""
    if not directory.can_list:
        paths = unlisted.saved_model_paths if is_saved_model else unlisted.hugging_face_paths
        yield from ((path, file) for path in sorted(paths(directory)) if (file := directory.file(path)))
        return
    has_modules = directory.file("modules.json") is not None
    for name in directory.names():
        inner = directory.folder(name)
        if inner is None:
            yield name, directory.file(name)
        elif _INNER_FOLDERS.fullmatch(name) or (has_modules and _MODULE_FOLDER.fullmatch(name)):
            for path, file in inner.files().items():
                yield f"{name}/{path}", file
        else:
            yield f"{name}/", None


def _pickled_modules(directory: Folder, taken: Collection[str]) -> dict[str, str]:
    """Return the weights of a sentence transformer's modules that exist only as pickles, each with why."""
    why = "pickles are not taken; give it in `files`, or pull it to model.safetensors beside it"
    pickled = {}
    for path in taken:
        module, _, name = path.partition("/")
        is_module = name == CONFIG and _MODULE_FOLDER.fullmatch(module)
        weights = f"{module}/pytorch_model.bin"
        if not is_module or f"{module}/model.safetensors" in taken:
            continue
        if directory.file(weights) or weights in directory.not_fetched():
            pickled[weights] = why
    return pickled


def _not_found_by_name(
    directory: Folder, is_saved_model: bool, allowed: re.Pattern[str], taken: Collection[str]
) -> dict[str, str]:
    """Return the files that a model without a listing must have but that were not found, each with why."""
    if is_saved_model:
        assets = [path for path in unlisted.asset_paths(directory) if allowed.fullmatch(path)]
        return {path: "the graph names it, but it is not served" for path in assets if path not in taken}
    if "tokenizer_config.json" in taken and set(taken).isdisjoint(unlisted.VOCABULARIES):
        return {"tokenizer.json": "the folder cannot be listed, and has no vocabulary under a usual name"}
    return {}


def _is_shard_of(main_file: File, path: str) -> bool:
    shard = shards.NUMBERED_SHARD.fullmatch(path)
    return shard is not None and shard[1] + shard[4] == main_file.name.removesuffix(INDEX_SUFFIX)


def _variable_of_local_file(path: str, source: object) -> Variable:
    """Return the bytes of the file at `source` as a variable, to be read later and stored as `path`."""
    if not isinstance(source, str | os.PathLike):
        raise FormatError(f"The file {path!r} must be bytes or a path, not {type(source).__name__}.")
    folder, name = folder_and_name(expand_user(source))
    file = folder.open(name)
    if not isinstance(file, File):
        raise NotFoundError(f"No file {os.fspath(source)!r:.200} to save as {path!r}. Give content as bytes.")
    return files_of(Checkpoint(_reader_of(str(file), {path: file}, lacking={})))[path]


def _reader_of(label: str, files: Mapping[str, File], lacking: Mapping[str, str]) -> Reader:
    """Return a reader that has each file as a hidden vector of bytes, and each that lacks as a variant."""
    vectors = [
        Tensor(stored_name(path), "uint8", (file.size,), Plain(file, 0)) for path, file in files.items()
    ]
    vectors += [variant(stored_name(path), (), why) for path, why in lacking.items() if not path_fault(path)]
    return TensorReader(label, "files", tensors=(), storage=None, hidden=vectors)


class _WeightsAndFiles(Reader):
    """Joins two readers, and passes each request to the one that has its entry."""

    def __init__(self, weights: Reader, files: Reader) -> None:
        super().__init__(weights.label, [*weights.entries, *files.entries], weights.metadata, weights.origin)
        self._weights = weights
        self._files = files
        self._file_entries = set(files.entries)

    def read(self, requests: Sequence[Request]) -> list[Array]:
        of_files = iter(self._files.read([r for r in requests if r.entry in self._file_entries]))
        of_weights = iter(self._weights.read([r for r in requests if r.entry not in self._file_entries]))
        return [next(of_files if r.entry in self._file_entries else of_weights) for r in requests]

    def close(self) -> None:
        self._weights.close()
