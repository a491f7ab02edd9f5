"""Models of transformers and diffusers. `from_pretrained` and `save_pretrained` are the judges."""

from tests.frameworks.apart import only_with

only_with("torch")

import json

import diffusers
import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers

import weightsvc
from tests.frameworks.torch.tiny_models import (
    ARCHITECTURES,
    assert_same_folder,
    assert_same_model,
    build,
    shuffled,
)
from weightsvc import MismatchError

BERT, MIXTRAL, VIT = "BertForMaskedLM", "MixtralForCausalLM", "ViTForImageClassification"


def rewrite(path, change):
    safetensors.torch.save_file(change(safetensors.torch.load_file(path)), path, {"format": "pt"})


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_goes_there_and_back(name, tmp_path):
    original = build(name)
    saved = weightsvc.save(original, "net")
    saved.export(f"{tmp_path}/ours/")
    original.save_pretrained(tmp_path / "theirs")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")
    configs = {path.name: json.loads(path.read_text()) for path in (tmp_path / "theirs").glob("*.json")}
    assert {path: json.loads(content) for path, content in saved.files.items()} == configs
    assert_same_model(type(original).from_pretrained(tmp_path / "ours"), original, name)

    # Earlier releases stored the state_dict, to which a user could add the config.
    earlier = weightsvc.save(dict(original.state_dict()), "earlier", files=dict(saved.files))
    for source in (saved, tmp_path / "theirs", earlier):
        report = weightsvc.restore(model := build(name), source)
        assert_same_model(model, original, name)
        assert not report.unused


@pytest.mark.parametrize("repository", ["google-bert/bert-base-uncased", "facebook/dinov2-small"])
def test_a_published_model(repository):
    folder = huggingface_hub.snapshot_download(
        repository, allow_patterns=["config.json", "model.safetensors"]
    )
    wanted = transformers.AutoModel.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(wanted.config)
    weightsvc.restore(model.to_empty(device="cpu"), folder)
    assert_same_model(model, wanted)


@pytest.mark.parametrize("options", [{"strict": False}, {"scope": {"vit": "vit"}}, {"scope": {"vit": ""}}])
def test_a_new_head_must_be_asked_for(options, tmp_path):
    build("ViTModel", like=VIT).save_pretrained(tmp_path)
    model = build(VIT)
    with pytest.raises(MismatchError, match=r"missing +classifier/weight"):
        weightsvc.restore(model, tmp_path)
    report = weightsvc.restore(model, tmp_path, **options)
    assert [*report.missing, *report.skipped] == ["classifier/weight", "classifier/bias"]
    assert_same_model(model.vit, type(model).from_pretrained(tmp_path).vit)


def test_a_base_model_restores_from_one_with_a_head_even_inside_a_plain_module():
    saved = weightsvc.save(original := build(MIXTRAL), "net")
    report = weightsvc.restore(model := build("MixtralModel", like=MIXTRAL), saved)
    assert_same_model(model, original.model)
    assert report.unused == ["lm_head/weight"]
    plain = torch.nn.ModuleDict({"trunk": build("MixtralModel", like=MIXTRAL), "head": torch.nn.Linear(2, 2)})
    weightsvc.restore(plain, saved, {"trunk": ""})
    assert_same_model(plain.trunk, original.model)
    assert [each.key for each in weightsvc.save(plain, "plain").values()] == list(plain.state_dict())


@pytest.mark.parametrize("name", [MIXTRAL, VIT])
def test_a_shallower_model_takes_the_first_blocks_and_the_report_has_the_rest(name, tmp_path):
    build(name, num_hidden_layers=2).save_pretrained(tmp_path)
    model = build(name)
    assert weightsvc.restore(model, tmp_path).unused
    assert_same_model(model, type(model).from_pretrained(tmp_path, num_hidden_layers=1), name)


def test_old_names_and_obsolete_buffers(tmp_path):
    (original := build("CLIPModel")).save_pretrained(tmp_path)
    positions = {"vision_model.embeddings.position_ids": torch.arange(5)[None]}
    rewrite(tmp_path / "model.safetensors", lambda state: state | positions)
    weightsvc.restore(model := build("CLIPModel"), tmp_path)
    assert_same_model(model, original)

    state = (original := build(BERT)).state_dict()
    old = {key.replace("LayerNorm.weight", "LayerNorm.gamma"): value for key, value in state.items()}
    weightsvc.restore(model := build(BERT), old)
    assert_same_model(model, original)


@pytest.mark.parametrize("lost", ["experts.3.w1.", "experts.3."])
def test_a_lost_expert_is_refused(lost, tmp_path):
    build(MIXTRAL).save_pretrained(tmp_path)
    rewrite(tmp_path / "model.safetensors", lambda state: {k: v for k, v in state.items() if lost not in k})
    with pytest.raises(MismatchError, match="experts/gate_up_proj"):
        weightsvc.restore(build(MIXTRAL), tmp_path)


def test_fused_weights_are_cast_and_resized():
    saved = weightsvc.save(original := build(MIXTRAL).bfloat16(), "net")
    assert json.loads(saved.files["config.json"])["dtype"] == "bfloat16"
    assert original.config.architectures is None
    weightsvc.restore(model := build(MIXTRAL, num_local_experts=4), saved, cast=True, resize={"*": "overlap"})
    ours, theirs = (each.model.layers[0].mlp.experts.gate_up_proj for each in (model, original))
    assert torch.equal(ours, theirs[:4].float())


def test_a_head_that_was_untied_is_kept(tmp_path):
    original = build("GPT2LMHeadModel")
    tied = weightsvc.save(original, "net")
    assert "lm_head/weight" not in list(tied)
    assert tied["lm_head/weight"] == tied["transformer/wte/weight"]
    original.lm_head.weight = torch.nn.Parameter(torch.randn(32, 16))
    weightsvc.save(original, "net").export(f"{tmp_path}/pulled/")
    assert_same_model(type(original).from_pretrained(tmp_path / "pulled"), original)
    with pytest.raises(MismatchError, match="tied to"):
        weightsvc.restore(build("GPT2LMHeadModel"), tmp_path / "pulled")


def test_names_that_only_a_key_mapping_would_find_are_not_stored(tmp_path):
    (original := build("LlamaForCausalLM")).save_pretrained(tmp_path)
    rewrite(
        tmp_path / "model.safetensors", lambda state: {k.replace("mlp", "ffn"): v for k, v in state.items()}
    )
    loaded = type(original).from_pretrained(tmp_path, key_mapping={"ffn": "mlp"})
    weightsvc.save(loaded, "net").export(f"{tmp_path}/pulled/")
    assert_same_model(type(original).from_pretrained(tmp_path / "pulled"), original)


@pytest.mark.parametrize("wrap", [torch.nn.DataParallel, lambda model: torch.compile(model, backend="eager")])
def test_wrappers_change_nothing(wrap):
    saved = weightsvc.save(wrap(original := build(MIXTRAL)), "net")
    assert saved.digest == weightsvc.save(original, "net").digest
    weightsvc.restore(wrap(model := build(MIXTRAL)), saved)
    assert_same_model(model, original)


@pytest.mark.parametrize("name", [MIXTRAL, "GPT2LMHeadModel"])
def test_a_member_of_a_nest_has_the_same_names(name):
    saved = weightsvc.save({"model": (original := build(name)), "step": 3}, "run")
    assert list(saved.scope("model")) == list(weightsvc.save(original, "net"))
    weightsvc.restore(model := build(name), saved, "model")
    assert_same_model(model, original)
    state, _ = weightsvc.restore_tree({"model": build(name), "step": 0}, saved)
    assert_same_model(state["model"], original)


def test_a_member_of_a_nest_pulls_as_a_folder_that_loads(tmp_path):
    nest = {"model": (original := build(BERT)), "step": 3}
    member = weightsvc.save(nest, "run").scope("model")
    sources = {"scope": member, "version": weightsvc.save(member, "net")}
    sources["whole"] = weightsvc.save(nest, "run", files=dict(member.files))
    for folder, source in sources.items():
        source.export(f"{tmp_path}/{folder}/")
        assert_same_model(type(original).from_pretrained(tmp_path / folder), original)


def test_arrays_under_a_versions_names_pull_as_a_folder_that_loads(tmp_path):
    saved = weightsvc.save(original := build(VIT), "net")
    weightsvc.save(saved.read(), "edited", files=dict(saved.files)).export(f"{tmp_path}/pulled/")
    assert_same_model(type(original).from_pretrained(tmp_path / "pulled"), original)


def test_diffusers_there_and_back_and_from_deprecated_keys(tmp_path):
    def autoencoder():
        return shuffled(diffusers.AutoencoderKL(block_out_channels=[4], norm_num_groups=2))

    weightsvc.save(original := autoencoder(), "net").export(f"{tmp_path}/pulled/")
    assert_same_model(diffusers.AutoencoderKL.from_pretrained(tmp_path / "pulled"), original)
    weights = tmp_path / "pulled/diffusion_pytorch_model.safetensors"
    rewrite(weights, lambda state: {key.replace(".to_q.", ".query."): value for key, value in state.items()})
    report = weightsvc.restore(model := autoencoder(), tmp_path / "pulled")
    assert any("/query/" in stored for stored in report.restored.values())
    assert_same_model(model, original)
