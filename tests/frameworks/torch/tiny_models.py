"""Models of transformers, PEFT and diffusers that are built in milliseconds, and how to compare them."""

import torch
import transformers

import weightsvc

_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_TEXT = dict(_SIZES, vocab_size=32, pad_token_id=0, bos_token_id=1, eos_token_id=2)
_DECODER = dict(_TEXT, num_key_value_heads=2)
_IMAGE = dict(_SIZES, image_size=8, patch_size=4)
_SEQ2SEQ = {
    "vocab_size": 32,
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 8,
    "decoder_ffn_dim": 8,
}
_SEQ2SEQ |= {"pad_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 0, "max_position_embeddings": 16}
_TOKENS = {"input_ids": torch.arange(3, 9)[None]}
_TOKENS_TWICE = {**_TOKENS, "decoder_input_ids": torch.arange(3)[None]}
_PIXELS = {"pixel_values": torch.linspace(-1, 1, 192).reshape(1, 3, 8, 8)}
_SOUND = {"input_values": torch.linspace(-1, 1, 40)[None]}
_CONVOLUTIONS = {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [2], "num_conv_pos_embedding_groups": 2}

# The settings and the inputs of each. Over ten experts show whether they are stacked in the order of numbers.
ARCHITECTURES = {
    "BertForMaskedLM": (_TEXT, _TOKENS),
    "GPT2LMHeadModel": (
        {"vocab_size": 32, "n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 1, "eos_token_id": 2},
        _TOKENS,
    ),
    "GPTNeoXForCausalLM": (_TEXT, _TOKENS),
    "LlamaForCausalLM": (_DECODER, _TOKENS),
    "MixtralForCausalLM": (dict(_DECODER, num_local_experts=12), _TOKENS),
    "Qwen3MoeForCausalLM": (
        dict(_DECODER, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=8),
        _TOKENS,
    ),
    "MambaForCausalLM": ({"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1}, _TOKENS),
    "NomicBertModel": (_TEXT, _TOKENS),
    "T5ForConditionalGeneration": (
        {"vocab_size": 32, "d_model": 16, "d_kv": 4, "d_ff": 8, "num_layers": 1},
        _TOKENS_TWICE,
    ),
    "MarianMTModel": (_SEQ2SEQ, _TOKENS_TWICE),
    "ViTForImageClassification": (_IMAGE, _PIXELS),
    "Dinov2Model": (dict(_IMAGE, use_swiglu_ffn=True), _PIXELS),
    "CLIPModel": ({"text_config": _TEXT, "vision_config": _IMAGE}, {**_TOKENS, **_PIXELS}),
    "ResNetModel": ({"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}, _PIXELS),
    "Wav2Vec2Model": (_TEXT | _CONVOLUTIONS, _SOUND),
    "LlavaForConditionalGeneration": ({"text_config": _DECODER, "vision_config": _IMAGE}, _TOKENS),
}


def build(class_name, like=None, **changes):
    """Return a model whose weights all differ. `like` names the architecture whose settings it has."""
    kind = getattr(transformers, class_name)
    settings = {**ARCHITECTURES[like or class_name][0], **changes}
    return shuffled(kind(kind.config_class(**{key: _copy(value) for key, value in settings.items()})))


def _copy(setting):
    return dict(setting) if isinstance(setting, dict) else setting


def shuffled(model):
    """Give random values to all that is trained, since initializers leave much of it at zero or one."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.normal_(std=0.3)
    return model.eval()


def assert_same_model(model, wanted, like=None):
    """Check the state_dicts, and with the name of an architecture also the outputs for its inputs."""
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=0, atol=0)
    if like:
        assert_same_outputs(model, wanted, like)


def assert_same_outputs(model, wanted, like):
    inputs = ARCHITECTURES[like][1]
    with torch.no_grad():
        torch.testing.assert_close(model(**inputs)[0], wanted(**inputs)[0])


def assert_same_folder(ours, theirs):
    """Check that two folders hold the same variables under the same keys."""
    ours, theirs = weightsvc.open(ours), weightsvc.open(theirs)
    assert {each.key for each in ours.values()} == {each.key for each in theirs.values()}
    assert not weightsvc.diff(ours, theirs).changed
