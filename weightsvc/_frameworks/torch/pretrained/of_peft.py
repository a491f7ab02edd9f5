"""A model with an adapter of PEFT. Its files hold only the adapter, whose name is no part of their keys."""

import contextlib
import copy
import functools
import json
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch

from weightsvc._formats.model_folders import ADAPTER_CONFIG
from weightsvc._frameworks.torch.pretrained import private
from weightsvc._frameworks.torch.pretrained.library import Library, Tensors, Translation, trace

# A PeftModel has its base under this key. An adapter's file has the prefix even if there was no PeftModel.
_BASE_PREFIX = "base_model.model."
# The key of the virtual tokens that prompt learning has found.
_PROMPT = "prompt_embeddings"
# The network that computes them is stored under this key, without the adapter's name, so that PEFT passes
# over it. The model that PEFT builds for loading has no such network, and a table of another shape.
_ENCODER = "prompt_encoder."
# The settings that change what an adapter adds, though its shapes stay the same, have one of these words.
_WORDS_OF_SCALING = ("alpha", "rslora", "scaling", "prng_key")
# These ways to initialize LoRA change the base too, which the adapter's file does not hold.
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


class Peft(Library):
    takes_whole_source = True

    def __init__(self, module: Any, own: Tensors) -> None:
        super().__init__(module, own)
        if private.is_of_peft(module):
            self._adapter, self._prefix = module.active_adapters[0], ""
        else:
            self._adapter, self._prefix = module.active_adapters()[0], _BASE_PREFIX
        self._config = module.peft_config[self._adapter]
        self._own_encoder = f"{_ENCODER}{self._adapter}."

    def translate(self, stored: Tensors) -> Translation:
        if self._keys_in_file is None:
            return {}
        current = trace(
            functools.partial(private.with_current_adapter_keys, self.module, self._adapter), stored
        )
        translation: Translation = {}
        for key, found in current.items():
            # Beside the adapter, a file may hold tensors of the base under their own keys.
            own_key = self._keys_in_file.get(key, key.removeprefix(self._prefix))
            if own_key not in self.own and _PROMPT not in self._keys_in_file:
                own_key = own_key.replace(_ENCODER, self._own_encoder, 1)
            if own_key in self.own:
                translation[own_key] = found
        return translation

    def to_save(self, tensors: Tensors) -> Tensors | None:
        # One folder has no place for several adapters.
        if len(self.module.peft_config) > 1 or self._keys_in_file is None:
            return None
        saved = dict(self._adapter_in(tensors, with_embeddings="auto"))
        # PEFT leaves out whatever else is trained, though its loader takes it.
        held = {id(tensor) for tensor in saved.values()}
        for key in self._trained_keys():
            if key in tensors and id(tensors[key]) not in held:
                saved[self._prefix + key.replace(self._own_encoder, _ENCODER, 1)] = tensors[key]
        return saved

    def files(self) -> dict[str, bytes]:
        config, base = copy.deepcopy(self._config), private.base_of(self.module)
        config.inference_mode = True
        config.base_model_name_or_path = (
            config.base_model_name_or_path or vars(base).get("name_or_path") or None
        )
        # If the config names no task, AutoPeftModel needs the base model's class to build it.
        base_class = None
        if config.task_type is None:
            base_class = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder, auto_mapping_dict=base_class)
            return {ADAPTER_CONFIG: Path(folder, ADAPTER_CONFIG).read_bytes()}

    def may_lack(self, translation: Translation) -> Collection[str]:
        if not self._is_adapter_file(translation):
            return ()
        needed = set((self._keys_in_file or {}).values())
        needed.update(key for key in self.own if key.startswith(self._own_encoder))
        return self.own.keys() - needed

    def obsolete(self, stored_keys: Collection[str]) -> Collection[str]:
        keys_in_file = self._keys_in_file or {}
        if _PROMPT in keys_in_file:
            # The model takes the finished prompt, and has no encoder.
            return [key for key in stored_keys if key.startswith(_ENCODER)]
        # With bias="all", PEFT writes the bias of a trained head under two keys.
        counts = Counter(keys_in_file.values())
        repeated = [key for key, own_key in keys_in_file.items() if counts[own_key] > 1]
        # The stored prompt is not needed either: a trainable prompt encoder computes it from its weights.
        return [key for key in stored_keys if key.endswith((_PROMPT, *repeated))]

    def doubt(self, translation: Translation, file_beside: Callable[[str], bytes]) -> str | None:
        if any(private.is_adapter_layer(layer) and layer.merged for layer in self.module.modules()):
            return "no effect while the model's adapter is merged into its base: call unmerge_adapter() first"
        stored = {}
        with contextlib.suppress(ValueError, TypeError):
            stored = dict(json.loads(file_beside(ADAPTER_CONFIG)))
        if not all(isinstance(source, str) for source in translation.values()):
            # When PEFT fuses the adapters of experts, it changes this setting to match.
            stored.pop("alpha_pattern", None)
        for setting, ours in self._config.to_dict().items():
            theirs = stored.get(setting, ours)
            if _acts_otherwise(setting, ours, theirs):
                return (
                    f"{setting}={theirs!r:.80} in its {ADAPTER_CONFIG}, but the model has {ours!r:.80}: "
                    "build the model with the stored setting"
                )
        return None

    def _is_adapter_file(self, translation: Translation) -> bool:
        """Tell whether a source is an adapter's file. A state_dict has the adapter's name in its keys."""
        keys = (self._keys_in_file or {}).values()
        if any(key in translation and translation[key] not in (key, self._prefix + key) for key in keys):
            return True
        # The encoder of a prompt is not among the keys that PEFT writes.
        return bool(self._config.is_prompt_learning) and translation.keys() <= set(self._trained_keys())

    @functools.cached_property
    def _keys_in_file(self) -> dict[str, str] | None:
        """The model's key for each key of the adapter's file, or None if the file holds other values.

        Some methods prune or pack their weights when they are saved. Only PEFT can load those.
        """
        apart = {key: torch.empty_like(tensor) for key, tensor in self.own.items()}
        keys_by_id = {id(tensor): key for key, tensor in apart.items()}
        try:
            saved = self._adapter_in(apart, with_embeddings=False)
        except RuntimeError:
            # The method has asked for the values of a stand-in.
            return None
        if any(id(tensor) not in keys_by_id for key, tensor in saved.items() if key != _PROMPT):
            return None
        return {key: keys_by_id[id(tensor)] for key, tensor in saved.items() if id(tensor) in keys_by_id}

    def _adapter_in(self, tensors: Tensors, *, with_embeddings: bool | str) -> Tensors:
        """Return what PEFT writes into the adapter's file."""
        from peft import get_peft_model_state_dict

        # PEFT warns that it saves the embeddings too, or that it could not ask the Hub about them.
        with warnings.catch_warnings(action="ignore", category=UserWarning), torch.no_grad():
            saved = get_peft_model_state_dict(
                self.module, dict(tensors), self._adapter, save_embedding_layers=with_embeddings
            )
        # Prompt learning takes its tensors from the module, and not from those that it is given.
        live = {id(tensor): key for key, tensor in self.module.named_parameters()}
        if _PROMPT in saved:
            table = self.module.prompt_encoder[self._adapter].embedding.weight
            if torch.equal(saved[_PROMPT].cpu(), table.cpu()):
                saved[_PROMPT] = table
        return {
            self._prefix + key: tensors.get(live.get(id(value), ""), value) for key, value in saved.items()
        }

    def _trained_keys(self) -> list[str]:
        """Return the keys of all that training changes: parameters, and the statistics of normalizations."""
        keys = [key for key, parameter in self.module.named_parameters() if parameter.requires_grad]
        for path, layer in self.module.named_modules():
            if getattr(layer, "track_running_stats", False):
                keys += [key for key, _ in layer.named_buffers(path, recurse=False)]
        return keys


def _acts_otherwise(setting: str, ours: Any, theirs: Any) -> bool:
    """Tell whether the same weights of an adapter give other outputs under two values of a setting."""
    if (ours or None) == (theirs or None):
        return False
    if setting == "init_lora_weights":
        return any(str(value).lower().startswith(_CHANGING_THE_BASE) for value in (ours, theirs))
    return any(word in setting for word in _WORDS_OF_SCALING)
