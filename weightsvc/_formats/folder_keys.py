"""The keys under which `from_pretrained` looks for a model's variables.

A state_dict that was saved in the midst of training has other keys: wrappers add steps to them, and PEFT the
name of its adapter. A loader passes over keys that it does not know, and keeps its random weights.
"""

import re
from collections.abc import Mapping
from typing import Any

from weightsvc._base.errors import FormatError
from weightsvc._base.names import QUANTISED, abridge, join, relative_to
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, aliases_of, files_of, label_of, scope_of
from weightsvc._formats.folder_loaders import class_in_transformers, settings_in
from weightsvc._formats.folder_model import Model
from weightsvc._formats.model_folders import ADAPTER_CONFIG, CONFIG
from weightsvc._formats.pytorch.state_dicts import came_from_pytorch
from weightsvc._formats.shards import TOKEN_TABLE

Keyed = dict[str, Variable]

# The steps that torch.compile, activation checkpointing and FSDP add, at any depth.
_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
# The step that DistributedDataParallel adds to the start.
_PARALLEL = "module."

_BASE_PREFIX = "base_model.model."
# The start of the keys in an adapter's file.
_ADAPTER_KEYS = ("base_model.", "prompt_embeddings", "prompt_encoder.")
# A key of LoRA in a live model. The groups are what comes before the adapter's name, that name, and the rest.
_LIVE_LORA = re.compile(
    r"(.+\.lora_(?:embedding_[AB]|magnitude_vector))\.(?!weight\Z)([^.]+)(?:\.weight)?()"
    r"|(.+\.lora_[AB])\.([^.]+)(\.weight|\.bias)"
    r"|(.+)\.modules_to_save\.([^.]+)(\..+)"
)

# For common types of model, a pattern for a key that each such model has, with or without a head. Whatever
# comes before it in a key is the path of another module, which holds the model.
_TOKENS = r"embeddings\.word_embeddings\.weight"
_DECODERS = ("gemma", "gemma2", "gemma3_text", "llama", "mistral", "mixtral", "phi3", "qwen2", "qwen3")
_LANDMARKS = {
    **{name: rf"({name}\.)?{_TOKENS}" for name in ("albert", "bert", "distilbert", "electra", "mpnet")},
    **dict.fromkeys(("roberta", "xlm-roberta"), rf"(roberta\.)?{_TOKENS}"),
    **{name: rf"({name}\.)?embeddings\.cls_token" for name in ("dinov2", "vit")},
    **dict.fromkeys(_DECODERS, r"(model\.|transformer\.)?embed_tokens\.weight"),
    "bart": r"(model\.)?shared\.weight",
    "deberta-v2": rf"(deberta\.)?{_TOKENS}",
    "gpt2": r"(transformer\.)?wte\.weight",
    "modernbert": r"(model\.)?embeddings\.tok_embeddings\.weight",
    "resnet": r"(resnet\.)?embedder\.embedder\.convolution\.weight",
    "t5": r"(transformer\.)?shared\.weight",
    "whisper": r"(model\.)?decoder\.embed_tokens\.weight",
}
_USUAL_LANDMARK = r"model\.embed_tokens\.weight"
# What transformers calls the body of a model, where that is not named after the model's type.
_BODY = re.compile(r"(\w+_)?(model|encoder)|transformer|decoder|backbone|bert|roberta|vit")
# The class of a model with no head, such as SwinModel.
_CLASS_OF_BODY = re.compile(r"(?!Auto)\w+(?<!Head)Model")


def keys_for_loader(checkpoint: Checkpoint, model: Model) -> tuple[Keyed, bool]:
    """Return a model's variables by the keys of its file, and whether that is the file of an adapter."""
    config = settings_in(model.files.get(CONFIG))
    # Weights that came from a loader's own file already have its keys.
    is_live = bool(model.scope) or came_from_pytorch(checkpoint)
    pairs = [(_dotted(name, variable), variable) for name, variable in model.variables.items()]
    has_lora = any(".lora_" in key and _LIVE_LORA.fullmatch(key) for key, _ in pairs)
    # Where PEFT has chosen the keys, it has left out the ties that it does not need.
    if has_lora or ADAPTER_CONFIG not in model.files:
        pairs += _ties(checkpoint, model, config)
    pairs = _without_wrappers(pairs)
    keyed = dict(pairs)
    if len(keyed) < len(pairs):
        raise _refusal(checkpoint, "two of its variables would get the same key", "Rename one of them.")
    if flat := [key for key in keyed if key.endswith("_flat_param")]:
        cause = f"{flat[0]!r:.200} is many parameters that FSDP has flattened"
        raise _refusal(checkpoint, cause, "Save what `get_model_state_dict` returns.")

    if ADAPTER_CONFIG in model.files:
        if has_lora:
            keyed = _lora_in(keyed, checkpoint, settings_in(model.files[ADAPTER_CONFIG]))
        if CONFIG not in model.files or all(key.startswith(_ADAPTER_KEYS) for key in keyed):
            if is_live:
                _check_is_adapter(keyed, checkpoint)
            return keyed, True
    if is_live and class_in_transformers(config):
        if has_lora or any(key.startswith(_BASE_PREFIX) for key in keyed):
            cause = f"it is a model of PEFT, but has no {ADAPTER_CONFIG}"
            raise _refusal(checkpoint, cause, "Save it with that file, or merge the adapter first.")
        keyed = _without_holder(keyed, checkpoint, model.scope, config)
    return keyed, False


def _refusal(checkpoint: Checkpoint, cause: str, advice: str) -> FormatError:
    return FormatError(
        f"Cannot make a folder of {label_of(checkpoint)} that loads: {cause}. Nothing was written. {advice}"
    )


def _dotted(name: str, variable: Variable) -> str:
    """Return the key of a variable whose name within its model is `name`."""
    is_own_key = "." in variable.key and variable.key.replace(".", "/") == name.replace(".", "/")
    return variable.key if is_own_key else name.replace("/", ".")


def _ties(checkpoint: Checkpoint, model: Model, config: Mapping[str, Any]) -> list[tuple[str, Variable]]:
    """Return the further keys of tied variables, apart from those that the loader ties by itself."""
    if not came_from_pytorch(checkpoint):
        return []
    ties = []
    for variable in model.variables.values():
        for alias in aliases_of(variable):
            name = relative_to(alias, join(scope_of(checkpoint), model.scope))
            if not name or alias == QUANTISED or name in model.variables:
                continue
            key = name.replace("/", ".")
            if not _is_tied_on_load(key, config):
                ties.append((key, variable))
    return ties


def _is_tied_on_load(key: str, config: Mapping[str, Any]) -> bool:
    """Tell whether transformers takes a key's values from the table of tokens, or from that head's bias."""
    if "model_type" not in config or not TOKEN_TABLE.fullmatch(key.replace("decoder.bias", "decoder.weight")):
        return False
    # The encoder and the decoder of one model share their table whatever the head does.
    return config.get("tie_word_embeddings") is not False or key.endswith("embed_tokens.weight")


def _without_wrappers(pairs: list[tuple[str, Variable]]) -> list[tuple[str, Variable]]:
    pairs = [(_WRAPPER.sub("", key), variable) for key, variable in pairs]
    # An averaged model has the same step, and a counter beside it.
    while (dotted := [key for key, _ in pairs if "." in key]) and all(
        key.startswith(_PARALLEL) for key in dotted
    ):
        pairs = [(key.removeprefix(_PARALLEL), variable) for key, variable in pairs]
    return pairs


def _without_holder(keyed: Keyed, checkpoint: Checkpoint, scope: str, config: Mapping[str, Any]) -> Keyed:
    """Return the keys without the steps into a module that holds the model, as a LightningModule does."""
    is_body = _CLASS_OF_BODY.fullmatch(class_in_transformers(config) or "")
    if scope and is_body and all(key.startswith("model.") for key in keyed):
        # The library's models with no head have no body within them, but an author's own class may have one.
        if config["model_type"] not in _LANDMARKS and join(scope, CONFIG) in files_of(checkpoint):
            raise _may_have_holder(checkpoint, scope, "model")
        keyed = {key.removeprefix("model."): variable for key, variable in keyed.items()}
    if config["model_type"] not in _LANDMARKS and _has_parts(config):
        # A model that consists of several has their landmarks at any depth.
        _check_has_no_holder(keyed, checkpoint, scope, config)
        return keyed
    landmark = re.compile(rf"(?<![^.]){_LANDMARKS.get(config['model_type'], _USUAL_LANDMARK)}\Z")
    holders = sorted({key[: match.start()] for key in keyed if (match := landmark.search(key))})
    if not holders:
        _check_has_no_holder(keyed, checkpoint, scope, config)
    if not holders or "" in holders:
        return keyed
    if len(holders) > 1 or not all(key.startswith(holders[0]) for key in keyed):
        path = join(join(scope, holders[0].replace(".", "/").rstrip("/")), CONFIG)
        raise _refusal(
            checkpoint,
            f"its config describes only a module within it, {abridge([each[:-1] for each in holders])}",
            f"For a folder of that module alone, save it with files={{{path!r}: ...}}.",
        )
    return {key.removeprefix(holders[0]): variable for key, variable in keyed.items()}


def _check_has_no_holder(keyed: Keyed, checkpoint: Checkpoint, scope: str, config: Mapping[str, Any]) -> None:
    """Raise if the keys of a model with no known landmark look as if another module held that model."""
    model_type = str(config["model_type"]).replace("-", "_")
    paths = [key.split(".") for key in keyed if "." in key]
    tops = {path[0] for path in paths}
    suspects = set()
    if len(tops) == 1:
        suspects = {top for top in tops if not _BODY.fullmatch(top) and not model_type.startswith(top)}
    if len(tops) == 1 or not _has_parts(config):
        # A model's body lies at the top, so one that lies a step further down has a holder.
        bodies = ("model", "transformer", "bert", "roberta", "vit", model_type)
        above_bodies = {path[0] for path in paths if path[1] in bodies}
        suspects |= {top for top in above_bodies if not model_type.startswith(top)}
    if scope and suspects:
        raise _may_have_holder(checkpoint, scope, min(suspects))


def _may_have_holder(checkpoint: Checkpoint, scope: str, step: str) -> FormatError:
    module = join(scope, step)
    return _refusal(
        checkpoint,
        f"its config may describe only a module within it, {module!r}",
        f"If so, save it with files={{{join(module, CONFIG)!r}: ...}}. If the config describes all of "
        f"{scope!r}, pull or save only that scope.",
    )


def _has_parts(config: Mapping[str, Any]) -> bool:
    """Tell whether a config holds the configs of other models."""
    return any(isinstance(value, dict) and "model_type" in value for value in config.values())


def _lora_in(keyed: Keyed, checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Keyed:
    """Return what PEFT writes into an adapter's file, given the state_dict of a model with LoRA."""
    prefix = "" if any(key.startswith(_BASE_PREFIX) for key in keyed) else _BASE_PREFIX
    adapter: Keyed = {}
    names, layers = set(), set()
    for key, variable in keyed.items():
        if match := _LIVE_LORA.fullmatch(key):
            start, name, rest = (group for group in match.groups() if group is not None)
            adapter[prefix + start + rest] = variable
            names.add(name)
            layers.add(start.rpartition(".lora_")[0])
    if len(names) > 1:
        cause = f"it holds several adapters, {abridge(sorted(names))}"
        raise _refusal(checkpoint, cause, "Save what `peft.get_peft_model_state_dict` returns for one.")

    [name], bias = names, settings.get("bias")
    for key, variable in keyed.items():
        if _LIVE_LORA.fullmatch(key) or ".original_module." in key:
            continue
        layer, _, leaf = key.partition(".base_layer.")
        trains_bias = bias == "all" or (bias == "lora_only" and layer in layers)
        # A table of tokens may have grown, and a BatchNorm learns even where its parameters are frozen.
        is_table = layer in layers and TOKEN_TABLE.fullmatch(f"{layer}.{leaf}")
        is_statistic = key.endswith((".running_mean", ".running_var"))
        if (trains_bias and key.endswith(".bias")) or is_table or is_statistic:
            adapter[prefix + key] = variable
        elif name in key.split("."):
            raise _not_as_peft_writes(checkpoint, key)
    return adapter


def _check_is_adapter(keyed: Keyed, checkpoint: Checkpoint) -> None:
    """Raise if the keys are those of a live model, and not those that PEFT writes."""
    if keyed and not any(key.startswith(_ADAPTER_KEYS) for key in keyed):
        raise _not_as_peft_writes(checkpoint, next(iter(keyed)))
    named = [key for key in keyed if "default" in key.split(".")]
    # PEFT itself leaves the adapter's name in a few keys, as in those of VeRA's projections.
    layers = [key.replace(".base_layer.", ".") for key in keyed if key.endswith(".base_layer.weight")]
    has_base = not all(map(TOKEN_TABLE.fullmatch, layers))
    if named and (has_base or len(named) == len(keyed) or named[0].startswith("prompt_encoder.")):
        raise _not_as_peft_writes(checkpoint, named[0])


def _not_as_peft_writes(checkpoint: Checkpoint, key: str) -> FormatError:
    return _refusal(
        checkpoint,
        f"PEFT would pass over {key!r:.200} in an adapter's file",
        "Give `weightsvc.save` the model itself, or save what `peft.get_peft_model_state_dict` returns.",
    )
