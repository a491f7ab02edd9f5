"""A model of transformers. Its files keep the names and layouts under which it was first published."""

import copy
from collections.abc import Collection

from weightsvc._formats.model_folders import CONFIG
from weightsvc._frameworks.torch.pretrained import private
from weightsvc._frameworks.torch.pretrained.library import Library, Tensors, Translation, trace


class Transformers(Library):
    def translate(self, stored: Tensors) -> Translation:
        renamed, conversions = private.sort_stored_keys(self.module, stored, self.own)
        translation: Translation = {}
        for function, keys in conversions:
            translation |= trace(function, {key: stored[key] for key in keys})
        return translation | renamed

    def to_save(self, tensors: Tensors) -> Tensors:
        left_out = set(self._computed_when_built())
        tied = set(private.keys_tied_on_load(self.module))
        # A tie that the config asks for may have been undone since.
        held = {id(tensor) for key, tensor in self.own.items() if key not in tied}
        left_out.update(key for key in tied if id(self.own.get(key)) in held)
        kept = {key: tensor for key, tensor in tensors.items() if key not in left_out}
        return private.as_published(self.module, kept)

    def files(self) -> dict[str, bytes]:
        config = copy.deepcopy(self.module.config)
        config.dtype = str(self.module.dtype).removeprefix("torch.")
        # FSDP gives a module a subclass with this prefix.
        config.architectures = [type(self.module).__name__.removeprefix("FSDP")]
        # This names the file that the model was loaded from.
        vars(config).pop("transformers_weights", None)
        files = {CONFIG: config.to_json_string().encode()}
        if self.module.can_generate():
            text = self.module.generation_config.to_json_string(keys_to_pop=["compile_config"])
            files["generation_config.json"] = text.encode()
        return files

    def may_lack(self, translation: Translation) -> Collection[str]:
        return self._computed_when_built()

    def obsolete(self, stored_keys: Collection[str]) -> Collection[str]:
        return private.keys_ignored_on_load(self.module, stored_keys)

    def converts_under_own_keys(self) -> bool:
        saved = self.to_save(self.own)
        return saved.keys() <= self.own.keys() and any(saved[key] is not self.own[key] for key in saved)

    def _computed_when_built(self) -> list[str]:
        return [key for key in private.keys_never_saved(self.module) if key in self.own]
