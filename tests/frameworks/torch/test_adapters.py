"""Models with an adapter. PEFT's own saving and loading are the judges."""

from tests.frameworks.apart import only_with

only_with("torch")

import json

import peft
import pytest
import safetensors.torch
import torch

import weightsvc
from tests.frameworks.torch.tiny_models import (
    assert_same_folder,
    assert_same_model,
    assert_same_outputs,
    build,
    shuffled,
)
from weightsvc import MismatchError

LLAMA = "LlamaForCausalLM"
_PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}


def base(name=LLAMA):
    """Return the same model at each call."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return build(name)


def lora(**changes):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"], **changes})


def tuned(config, name=LLAMA, **options):
    return shuffled(peft.get_peft_model(base(name), config, **options))


METHODS = {
    "lora": lora,
    "dora": lambda: lora(use_dora=True),
    "with a head": lambda: lora(modules_to_save=["lm_head"]),
    "with tokens": lambda: lora(trainable_token_indices=[3, 4]),
    "on embeddings": lambda: lora(target_modules=["embed_tokens"]),
    "ia3": peft.IA3Config,
    "vera": lambda: peft.VeraConfig(r=2),
    "prompt": lambda: peft.PromptTuningConfig(**_PROMPT),
    "prefix": lambda: peft.PrefixTuningConfig(**_PROMPT),
}


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("method", METHODS)
def test_an_adapter_goes_there_and_back(method, tmp_path):
    original = tuned(METHODS[method]())
    saved = weightsvc.save(original, "net")
    saved.export(f"{tmp_path}/ours/")
    original.save_pretrained(tmp_path / "theirs")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")
    config = json.loads((tmp_path / "theirs/adapter_config.json").read_text())
    ours = json.loads(saved.files["adapter_config.json"])
    # The modules are a set, and so in any order.
    assert ours | {"target_modules": None} == config | {"target_modules": None}
    assert_same_outputs(peft.PeftModel.from_pretrained(base(), tmp_path / "ours"), original, LLAMA)
    # Earlier releases stored the whole state_dict.
    for source in (saved, tmp_path / "theirs", dict(original.state_dict())):
        weightsvc.restore(model := tuned(METHODS[method]()), source)
        assert_same_model(model, original, LLAMA)


def test_what_else_is_trained_is_kept(tmp_path):
    def partly_unfrozen():
        model = tuned(lora())
        model.base_model.model.model.norm.requires_grad_()
        return shuffled(model)

    def with_encoder():
        return tuned(peft.PromptEncoderConfig(**_PROMPT, encoder_hidden_size=4))

    def with_projection():
        return tuned(peft.PrefixTuningConfig(**_PROMPT, prefix_projection=True, encoder_hidden_size=4))

    for make in (partly_unfrozen, with_encoder, with_projection):
        saved = weightsvc.save(original := make(), "net")
        assert len(saved) < 10
        weightsvc.restore(model := make(), saved)
        assert_same_model(model, original)
        saved.export(folder := f"{tmp_path}/{make.__name__}/")
        assert_same_outputs(loaded := peft.PeftModel.from_pretrained(base(), folder), original, LLAMA)
        weightsvc.restore(shuffled(loaded), saved)
        assert_same_outputs(loaded, original, LLAMA)


def test_a_bias_that_peft_writes_twice_is_not_left_over(tmp_path):
    def with_biases():
        config = lora(target_modules=["q_proj"], modules_to_save=["classifier"], bias="all")
        return tuned(config, "ViTForImageClassification")

    (original := with_biases()).save_pretrained(tmp_path / "theirs")
    for source, scope in [(tmp_path / "theirs", None), (weightsvc.save({"model": original}, "run"), "model")]:
        weightsvc.restore(model := with_biases(), source, scope)
        assert_same_model(model, original)


def test_an_adapter_that_would_act_otherwise_is_refused():
    saved = weightsvc.save(tuned(lora()), "net")
    (merged := tuned(lora())).merge_adapter()
    for model, why in [
        (tuned(lora(lora_alpha=64)), "lora_alpha=8 in its adapter_config.json, but the model has 64"),
        (tuned(lora(init_lora_weights="pissa")), "init_lora_weights=True .* the model has 'pissa'"),
        (tuned(lora(target_modules=["q_proj"])), "v_proj/lora_A"),
        (tuned(lora(target_modules=["q_proj", "k_proj", "v_proj"])), r"missing .*k_proj/lora_A"),
        (merged, r"unmerge_adapter\(\)"),
    ]:
        with pytest.raises(MismatchError, match=why):
            weightsvc.restore(model, saved)
    weightsvc.restore(tuned(lora(init_lora_weights="gaussian")), saved)


def test_a_whole_state_dict_must_have_all_of_the_base():
    state = {key: value for key, value in tuned(lora()).state_dict().items() if "lm_head" not in key}
    with pytest.raises(MismatchError, match=r"missing .*lm_head"):
        weightsvc.restore(tuned(lora()), state)


def test_an_adapters_name_and_holder_do_not_matter(tmp_path):
    saved = weightsvc.save(torch.nn.DataParallel(original := tuned(lora(), adapter_name="mine")), "net")
    (model := base()).add_adapter(lora())
    weightsvc.restore(model, saved)
    assert_same_outputs(model, original, LLAMA)
    weightsvc.save(model, "net").export(f"{tmp_path}/pulled/")
    assert_same_outputs(peft.PeftModel.from_pretrained(base(), tmp_path / "pulled"), original, LLAMA)


def test_several_adapters_are_stored_as_the_state_dict():
    def with_two():
        (model := tuned(lora())).add_adapter("second", lora())
        return model

    saved = weightsvc.save(original := with_two(), "net")
    assert not saved.files
    weightsvc.restore(model := with_two(), saved)
    assert_same_model(model, original)


def test_an_adapter_for_experts_that_transformers_has_since_fused(tmp_path):
    name, state = "MixtralForCausalLM", {}
    for expert in range(12):
        for layer, (inputs, outputs) in {"w1": (16, 24), "w2": (24, 16), "w3": (16, 24)}.items():
            key = f"base_model.model.model.layers.0.block_sparse_moe.experts.{expert}.{layer}"
            state[f"{key}.lora_A.weight"] = torch.randn(2, inputs)
            state[f"{key}.lora_B.weight"] = torch.randn(outputs, 2)
    lora(target_modules=["w1", "w2", "w3"]).save_pretrained(tmp_path)
    safetensors.torch.save_file(state, tmp_path / "adapter_model.safetensors")
    wanted, model = (
        peft.PeftModel.from_pretrained(base(name), tmp_path, is_trainable=True) for _ in range(2)
    )
    weightsvc.restore(shuffled(model), tmp_path)
    assert_same_model(model, wanted)


def test_a_member_of_a_nest_is_only_the_adapter():
    saved = weightsvc.save({"model": (original := tuned(lora())), "step": 3}, "run")
    assert list(saved.scope("model")) == list(weightsvc.save(original, "net"))
    state, _ = weightsvc.restore_tree({"model": tuned(lora()), "step": 0}, saved)
    assert_same_model(state["model"], original)
    with pytest.raises(MismatchError, match="lora_alpha"):
        weightsvc.restore(tuned(lora(lora_alpha=64)), saved, "model")
