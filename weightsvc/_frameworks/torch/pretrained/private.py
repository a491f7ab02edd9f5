"""Every name of transformers, PEFT and diffusers that saving and restoring use, and that they do not export.

tests/frameworks/torch/test_pretrained_private.py says which one has moved.
"""

import copy
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

_Tensors = Mapping[str, Any]


def is_any_imported() -> bool:
    """Tell whether the program can have a model of these libraries at all."""
    return any(library in sys.modules for library in ("transformers", "diffusers"))


def _is_instance(module: Any, defined_in: str, class_name: str) -> bool:
    """Tell whether a module is of a library's class, without importing anything."""
    return isinstance(module, getattr(sys.modules.get(defined_in), class_name, ()))


def is_of_transformers(module: Any) -> bool:
    return _is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def is_of_peft(module: Any) -> bool:
    return _is_instance(module, "peft.peft_model", "PeftModel")


def is_adapter_layer(module: Any) -> bool:
    return _is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def is_of_diffusers(module: Any) -> bool:
    return _is_instance(module, "diffusers.models.modeling_utils", "ModelMixin")


# transformers


def converts_weights() -> bool:
    """Tell whether transformers has the conversions that came with its version 5."""
    return importlib.util.find_spec("transformers.core_model_loading") is not None


def sort_stored_keys(
    model: Any, stored_keys: Iterable[str], own: _Tensors
) -> tuple[dict[str, str], list[tuple[Callable[[_Tensors], _Tensors], list[str]]]]:
    """Sort stored keys by what `from_pretrained` does with them.

    Returns:
        The stored key for each key of the model that is at most renamed. Then each function that converts
        stored tensors into the model's, with the keys that it takes.
    """
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(model, hf_quantizer=getattr(model, "hf_quantizer", None))
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    converter_of = {pattern: each for each in converters for pattern in each.source_patterns}

    renamed: dict[str, str] = {}
    # For the first key that a conversion makes, the pattern that each of its stored keys has matched.
    patterns: dict[str, dict[str, str]] = defaultdict(dict)
    # Experts are stacked in this order.
    for stored_key in sorted(stored_keys, key=loading.dot_natural_key):
        key, pattern = loading.rename_source_key(
            stored_key, renamings, converters, model.base_model_prefix, own
        )
        if key not in own and stored_key in own:
            key, pattern = stored_key, None
        if key in own and pattern is None:
            renamed.setdefault(key, stored_key)
        elif key in own:
            patterns[key][stored_key] = pattern

    def convert(first_key: str, tensors: _Tensors) -> _Tensors:
        matched = patterns[first_key]
        converter = copy.deepcopy(converter_of[next(iter(matched.values()))])
        for stored_key, pattern in matched.items():
            converter.add_tensor(first_key, stored_key, pattern, tensors[stored_key])
        made = converter.convert(first_key, model=model, config=model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}

    return renamed, [(partial(convert, key), list(matched)) for key, matched in patterns.items()]


def as_published(model: Any, tensors: _Tensors) -> _Tensors:
    """Return a model's tensors under the names and in the layouts of its published files."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, dict(tensors)))


def keys_tied_on_load(model: Any) -> Collection[str]:
    """Return the keys that `from_pretrained` ties to another, and so does not look for."""
    return tuple(getattr(model, "all_tied_weights_keys", ()))


def keys_never_saved(model: Any) -> Collection[str]:
    """Return the keys of tensors that the model computes when it is built, such as fixed positions."""
    return tuple(model._keys_to_ignore_on_save or ())


def keys_ignored_on_load(model: Any, stored_keys: Collection[str]) -> Collection[str]:
    """Return the stored keys that `from_pretrained` would not even report if the model lacked them."""
    report = SimpleNamespace(missing_keys=set(), unexpected_keys=set(stored_keys))
    model._adjust_missing_and_unexpected_keys(report)
    return set(stored_keys).difference(report.unexpected_keys)


def has_loaded_adapter(model: Any) -> bool:
    """Tell whether a model of transformers was given an adapter by its `add_adapter` or `load_adapter`."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


# PEFT


def with_current_adapter_keys(model: Any, adapter: str, tensors: _Tensors) -> _Tensors:
    """Return an adapter's tensors as they are for today's layers of transformers, if it has older ones."""
    if not (is_of_transformers(base_of(model)) and converts_weights()):
        return tensors
    from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers

    config = model.peft_config[adapter]
    return dict(convert_peft_adapter_state_dict_for_transformers(model, config, dict(tensors), adapter))


def base_of(model: Any) -> Any:
    return model.get_base_model() if is_of_peft(model) else model


# diffusers


def with_current_diffusers_keys(model: Any, tensors: _Tensors) -> _Tensors:
    """Return stored tensors with the keys of deprecated layers renamed."""
    renamed = dict(tensors)
    model._fix_state_dict_keys_on_load(renamed)
    return renamed
