"""The private names that we use of transformers, PEFT and diffusers. One that moves fails by name."""

from tests.frameworks.apart import only_with

only_with("torch")

import pkgutil

import pytest

from tests.frameworks.torch.tiny_models import build
from weightsvc._frameworks.torch.pretrained import private


@pytest.mark.parametrize(
    "name",
    [
        "transformers.conversion_mapping:get_model_conversion_mapping",
        "transformers.core_model_loading:WeightConverter.add_tensor",
        "transformers.core_model_loading:WeightConverter.convert",
        "transformers.core_model_loading:WeightConverter.source_patterns",
        "transformers.core_model_loading:WeightRenaming",
        "transformers.core_model_loading:dot_natural_key",
        "transformers.core_model_loading:rename_source_key",
        "transformers.core_model_loading:revert_weight_conversion",
        "transformers.modeling_utils:PreTrainedModel._adjust_missing_and_unexpected_keys",
        "transformers.modeling_utils:PreTrainedModel._hf_peft_config_loaded",
        "transformers.modeling_utils:PreTrainedModel._keys_to_ignore_on_save",
        "peft.peft_model:PeftModel",
        "peft.tuners.tuners_utils:BaseTunerLayer.merged",
        "peft.utils.transformers_weight_conversion:convert_peft_adapter_state_dict_for_transformers",
        "diffusers.models.modeling_utils:ModelMixin._fix_state_dict_keys_on_load",
    ],
)
def test_a_name_is_where_it_was(name):
    pkgutil.resolve_name(name)


def test_a_model_lists_its_tied_keys():
    assert list(private.keys_tied_on_load(build("GPT2LMHeadModel"))) == ["lm_head.weight"]
