"""A model of diffusers. Its files hold the state_dict, and old ones have some other keys."""

import functools

from weightsvc._formats.model_folders import CONFIG
from weightsvc._frameworks.torch.pretrained import private
from weightsvc._frameworks.torch.pretrained.library import Library, Tensors, Translation, trace


class Diffusers(Library):
    def translate(self, stored: Tensors) -> Translation:
        return trace(functools.partial(private.with_current_diffusers_keys, self.module), stored)

    def to_save(self, tensors: Tensors) -> Tensors:
        return tensors

    def files(self) -> dict[str, bytes]:
        return {CONFIG: self.module.to_json_string().encode()}
