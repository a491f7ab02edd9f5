"""A directory that cannot be listed: one on a web server, or in a bucket that may only be read.

Its files are found by asking for names. Most have names that their libraries fix, and the others are named in
a file of the model, as a SavedModel's assets are in its graph.
"""

import contextlib
import json
from collections.abc import Iterator

from weightsvc._formats.headers import parsing, read_whole
from weightsvc._formats.protobuf import Message, root_message
from weightsvc._formats.unreadable import is_page
from weightsvc._io.files import File, Folder

# The files that hold a tokenizer's vocabulary. A tokenizer has one or more, unless its tokens are bytes.
VOCABULARIES = (
    *("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt", "vocab-src.json", "dict.txt"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model"),
    *("source.spm", "spm_char.model", "prophetnet.tokenizer", "byte_maps.json"),
)
_HUGGING_FACE_NAMES = (
    *("config.json", "adapter_config.json", "generation_config.json", "tokenizer_config.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("feature_extractor_config.json", "quantize_config.json", "quantization_config.json"),
    *("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"),
    *VOCABULARIES,
    *("merges.txt", "bpe.codes", "target.spm", "target_vocab.json", "vocab-tgt.json", "entity_vocab.json"),
    *("special_tokens_map.json", "added_tokens.json", "normalizer.json"),
    *("emoji.json", "word_pronunciation.json", "word_shape.json"),
    *("chat_template.jinja", "chat_template.json", "README.md", "LICENSE", "NOTICE"),
)
_SAVED_MODEL_NAMES = (
    *("saved_model.pb", "saved_model.pbtxt", "fingerprint.pb", "keras_metadata.pb", "tfhub_module.pb"),
    *("assets.extra/tf_serving_warmup_requests", "README.md", "LICENSE", "NOTICE"),
)

# The numbers of the fields, with a line for each of TensorFlow's messages.
_META_GRAPHS = 2  # SavedModel
_COLLECTIONS, _ASSETS = 4, 6  # MetaGraphDef
_KEY, _VALUE = 1, 2  # An entry of a map, and Any
_ANY_LIST = 5  # CollectionDef
_ITEMS = 1  # CollectionDef.AnyList
_FILENAME = 2  # AssetFileDef


class UnlistedFolder(Folder):
    """A folder that lists nothing, and takes the page that some servers send for any name for no file."""

    can_list = False

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def names(self) -> list[str]:
        return []

    def open(self, name: str) -> File | None:
        return self.file(name)

    def file(self, name: str) -> File | None:
        file = self._folder.file(name)
        return None if file is None or is_page(file) else file

    def folder(self, name: str) -> Folder | None:
        inner = self._folder.folder(name)
        return UnlistedFolder(inner) if inner else None

    def label_of(self, name: str) -> str:
        return self._folder.label_of(name)

    def files_found(self) -> list[File]:
        return self._folder.files_found()

    def __str__(self) -> str:
        return str(self._folder)


def hugging_face_paths(directory: Folder) -> list[str]:
    """Return the paths at which a Hugging Face folder may have the files of its model."""
    paths = list(_HUGGING_FACE_NAMES)
    if modules := directory.file("modules.json"):
        # A sentence transformer lists the folders of its modules. Another program's file lists none.
        with contextlib.suppress(ValueError, TypeError, LookupError):
            for module in json.loads(read_whole(modules)):
                if module["path"]:
                    paths += [f"{module['path']}/config.json", f"{module['path']}/model.safetensors"]
    return paths


def saved_model_paths(directory: Folder) -> list[str]:
    """Return the paths at which a SavedModel may have the files of its model."""
    return [*_SAVED_MODEL_NAMES, *asset_paths(directory)]


def asset_paths(directory: Folder) -> list[str]:
    """Return the paths of the assets that a SavedModel's graph names."""
    graph = directory.file("saved_model.pb")
    if graph is None:
        return []
    with parsing(graph, "SavedModel"), root_message(graph) as saved_model:
        assets = (asset for meta_graph in saved_model.messages(_META_GRAPHS) for asset in _assets(meta_graph))
        return sorted({f"assets/{asset.text(_FILENAME)}" for asset in assets})


def _assets(meta_graph: Message) -> Iterator[Message]:
    yield from meta_graph.messages(_ASSETS)
    # TensorFlow 1 keeps them in a collection.
    for entry in meta_graph.messages(_COLLECTIONS):
        if entry.text(_KEY) == "saved_model_assets":
            for item in entry.message(_VALUE).message(_ANY_LIST).messages(_ITEMS):
                yield item.message(_VALUE)
