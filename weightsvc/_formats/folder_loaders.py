"""Which library's `from_pretrained` a folder is for, as far as its configs tell. No library is imported."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from weightsvc._base.errors import CorruptionError, LimitError
from weightsvc._base.limits import MAX_HEADER_BYTES
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, files_of, nbytes_of
from weightsvc._formats.headers import parse_object
from weightsvc._formats.model_folders import ADAPTER_WEIGHTS, CONFIG, KEYS_OF_MODEL_CONFIGS
from weightsvc._formats.unlisted import VOCABULARIES

# The list of a sentence transformer's modules.
_MODULES = "modules.json"
_TRANSFORMER_MODULE = re.compile(rb'"sentence_transformers\.[\w.]*Transformer"')
_CLASS_NAME = re.compile(r"[A-Z][A-Za-z0-9_]{0,127}")


class Loader(NamedTuple):
    """A class that loads a folder."""

    # "transformers", "peft", "sentence_transformers" or "diffusers".
    library: str
    class_name: str
    has_tokenizer: bool = False

    def code(self, repo: str, revision: str) -> str:
        """Return the lines of Python that load a revision of a repository."""
        arguments = f'"{repo}", revision="{revision}"'
        imports = f"from {self.library} import {self.class_name}"
        if self.library == "sentence_transformers":
            lines = [f"model = {self.class_name}({arguments})"]
        elif self.library == "peft":
            lines = [f"model = {self.class_name}.from_pretrained(base_model, {arguments})"]
        else:
            lines = [f"model = {self.class_name}.from_pretrained({arguments})"]
        if self.has_tokenizer:
            is_same_library = self.library == "transformers"
            imports += ", AutoTokenizer" if is_same_library else "\nfrom transformers import AutoTokenizer"
            lines.append(f"tokenizer = AutoTokenizer.from_pretrained({arguments})")
        return "\n".join([imports, "", *lines])


def loader_of(weights: Checkpoint, path: str | None) -> Loader | None:
    """Return what loads a folder with the files of `weights` and their values at `path`, if anything does."""
    files = files_of(weights)
    config = settings_in(files.get(CONFIG))
    has_vocabulary = not files.keys().isdisjoint(VOCABULARIES)
    if _MODULES in files:
        return Loader("sentence_transformers", _class_of_sentence_model(files))
    if path == ADAPTER_WEIGHTS:
        # Without the model's config, only the tokenizer's own tells its class.
        return Loader("peft", "PeftModel", has_vocabulary and "tokenizer_config.json" in files)
    if "_diffusers_version" in config:
        class_name = str(config.get("_class_name", ""))
        return Loader("diffusers", class_name) if _CLASS_NAME.fullmatch(class_name) else None
    if architecture := class_in_transformers(config):
        return Loader("transformers", architecture, has_vocabulary)
    return None


def _class_of_sentence_model(files: Mapping[str, Variable]) -> str:
    stated = settings_in(files.get("config_sentence_transformers.json")).get("model_type")
    return stated if stated in ("CrossEncoder", "SparseEncoder") else "SentenceTransformer"


def class_in_transformers(config: Mapping[str, Any]) -> str | None:
    """Return the class of transformers that a config is for, or None if it needs its author's own code."""
    model_type, architectures = config.get("model_type"), config.get("architectures")
    if not isinstance(model_type, str) or config.get("auto_map"):
        return None
    if not isinstance(architectures, list) or not architectures:
        return "AutoModel"
    # The library names its classes after the type, as XLMRobertaModel is after "xlm-roberta".
    class_name, family = str(architectures[0]), re.split("[-_]", model_type.lower())[0]
    is_named_so = class_name.lower().startswith(family) and re.search("Model|For[A-Z]", class_name)
    return class_name if is_named_so and _CLASS_NAME.fullmatch(class_name) else None


def reads_shards(weights: Checkpoint, path: str) -> bool:
    """Tell whether the loader of a folder would find an index in place of the one file at `path`."""
    files = files_of(weights)
    config = settings_in(files.get(CONFIG))
    is_of_timm = "architecture" in config and "model_type" not in config
    if path == ADAPTER_WEIGHTS or is_of_timm or config.get("transformers_weights"):
        return False
    if _MODULES in files:
        # Any other module, such as a static embedding, reads its file by itself.
        return _TRANSFORMER_MODULE.search(_content_of(files[_MODULES])) is not None
    # A class with huggingface_hub's mixin reads one file. Only its model card tells of that class.
    return is_model_config(config) or b"pytorch_model_hub_mixin" not in _content_of(files.get("README.md"))


def is_model_config(config: Mapping[str, Any]) -> bool:
    """Tell whether a config.json is that of transformers, timm or diffusers."""
    return "_diffusers_version" in config or not KEYS_OF_MODEL_CONFIGS.isdisjoint(config)


def settings_in(file: Variable | None) -> dict[str, Any]:
    """Return what a config holds, which is nothing if it is absent or no JSON object."""
    content = _content_of(file)
    # Another program's config.json need not be valid JSON.
    with contextlib.suppress(CorruptionError, LimitError):
        return parse_object(content, CONFIG)
    return {}


def _content_of(file: Variable | None) -> bytes:
    if file is None or nbytes_of(file) > MAX_HEADER_BYTES:
        return b""
    return file[...].tobytes()
