"""The folder of a whole training state. `from_pretrained` is the judge."""

from tests.frameworks.apart import only_with

only_with("torch")

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict

import weightsvc
from tests.frameworks.torch.test_adapters import LLAMA, METHODS, base, lora, tuned
from tests.frameworks.torch.tiny_models import (
    ARCHITECTURES,
    assert_same_folder,
    assert_same_model,
    assert_same_outputs,
    build,
)
from weightsvc import FormatError
from weightsvc._formats import folder_listing
from weightsvc.torch.checkpoint import RegistryWriter

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled:UserWarning")
BERT, GPT2 = "BertForMaskedLM", "GPT2LMHeadModel"


def optimizer_of(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return optimizer


def config_of(model):
    return model.config.to_json_string().encode()


def prefixed(prefix, model):
    return {prefix + key: tensor for key, tensor in model.state_dict().items()}


def assert_loads(version, original, folder, like=None):
    version.export(f"{folder}/")
    loaded, info = type(original).from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"]
    assert not info["unexpected_keys"]
    assert_same_model(loaded, original, like)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_state_dict_of_an_architecture_loads_from_shards(name, tmp_path, monkeypatch):
    monkeypatch.setattr(folder_listing, "SHARD_BYTES", 2000)
    model = build(name)
    state = {"state_dict": prefixed("module._orig_mod.", model), "epoch": 3}
    assert_loads(weightsvc.save(state, "run", files={"config.json": config_of(model)}), model, tmp_path, name)
    assert (tmp_path / "model.safetensors.index.json").exists()


def test_a_model_beside_its_optimizer_is_the_same_folder_as_the_model_alone():
    model = build(GPT2)
    state = {"model": model, "optimizer": optimizer_of(model), "ema": model.state_dict(), "step": 3}
    whole, alone = (folder_listing.list_folder(weightsvc.save(each, "run")) for each in (state, model))
    assert {path: file.etag for path, file in whole.files.items()} == {
        path: file.etag for path, file in alone.files.items()
    }
    assert whole.loader.class_name == GPT2


@pytest.mark.parametrize("path", ["config.json", "model/config.json"])
@pytest.mark.parametrize("scope", ["", "model", "state_dict", "app/model"])
def test_what_many_ranks_save(scope, path, tmp_path):
    model = build(LLAMA)
    weights, optimizer = get_state_dict(model, optimizer_of(model))
    states = {
        "": {**weights, "optim": optimizer},
        "model": {"model": weights, "optim": optimizer},
        "state_dict": {"state_dict": weights, "opt": optimizer, "step": 3},
        "app/model": {"app": {"model": weights, "optim": optimizer}},
    }
    files = {path: config_of(model)}
    dcp.save(states[scope], storage_writer=RegistryWriter("run", files=files))
    assert_loads(weightsvc.open("run:1"), model, tmp_path / "ours")
    dcp.save(states[scope], checkpoint_id=tmp_path / "theirs")
    pushed = weightsvc.save(weightsvc.open(tmp_path / "theirs"), "run", files=files)
    assert_loads(pushed, model, tmp_path / "pushed")


@pytest.mark.parametrize("name", [BERT, GPT2, LLAMA])
def test_a_model_within_another_module(name, tmp_path):
    model = build(name)
    holder = torch.nn.ModuleDict({"model": model})
    files = {"config.json": config_of(model)}
    assert_loads(weightsvc.save({"model": holder, "step": 3}, "run", files=files), model, tmp_path / "alone")

    holder["head"] = torch.nn.Linear(2, 2)
    with pytest.raises(FormatError, match=r"only a module within it.*'model/model/config\.json'"):
        weightsvc.save({"model": holder}, "run", files=files).export(f"{tmp_path}/refused/")
    chosen = weightsvc.save({"model": holder}, "run", files={"model/model/config.json": config_of(model)})
    assert_loads(chosen, model, tmp_path / "chosen")


def test_a_model_without_a_head_within_another_module(tmp_path):
    model = build(LLAMA).model
    version = weightsvc.save(prefixed("my_model.", model), "run", files={"config.json": config_of(model)})
    assert_loads(version, model, tmp_path)


def as_lightning_saves(**modules):
    state_dict = torch.nn.ModuleDict(modules).state_dict()
    return {"state_dict": state_dict, "epoch": 3, "pytorch-lightning_version": "2.5.0"}


@pytest.mark.parametrize("name", [BERT, "CLIPModel", "GPTNeoXForCausalLM", "Wav2Vec2Model"])
def test_any_model_within_a_lightning_module(name, tmp_path):
    model = build(name)
    version = weightsvc.save(as_lightning_saves(net=model), "run", files={"config.json": config_of(model)})
    assert_loads(version, model, tmp_path)


def test_a_model_with_lora_within_a_lightning_module(tmp_path):
    (original := tuned(lora())).save_pretrained(tmp_path / "theirs")
    files = {"adapter_config.json": tmp_path / "theirs/adapter_config.json"}
    weightsvc.save(as_lightning_saves(net=original), "run", files=files).export(f"{tmp_path}/ours/")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")


def test_a_config_of_diffusers_for_a_lightning_module(tmp_path):
    unet, files = torch.nn.Linear(2, 2), {"config.json": b'{"_diffusers_version": "0.35.0"}'}
    weightsvc.save(as_lightning_saves(unet=unet), "run", files=files).export(f"{tmp_path}/alone/")
    assert set(weightsvc.open(tmp_path / "alone")) == {"weight", "bias"}
    both = weightsvc.save(as_lightning_saves(unet=unet, vae=torch.nn.PReLU()), "run", files=files)
    with pytest.raises(FormatError, match=r"'state_dict/unet/config\.json'"):
        both.export(f"{tmp_path}/both/")


def test_a_head_beside_the_model_is_not_dropped(tmp_path):
    model = build(LLAMA)
    state = {"decoder": model.model.state_dict(), "lm_head": model.lm_head.state_dict()}
    with pytest.raises(FormatError, match=r"'decoder', 'lm_head'.*'decoder/config\.json'"):
        weightsvc.save(state, "run", files={"config.json": config_of(model)}).export(f"{tmp_path}/out/")


def test_ties_that_the_config_does_not_make(tmp_path):
    model = build(LLAMA, num_hidden_layers=2, tie_word_embeddings=False)
    model.lm_head.weight = model.model.embed_tokens.weight
    model.model.layers[1].mlp = model.model.layers[0].mlp
    version = weightsvc.save({"model": model.state_dict()}, "run", files={"config.json": config_of(model)})
    assert_loads(version, model, tmp_path)


def saved_live(model, folder):
    model.save_pretrained(folder)
    files = {"model/adapter_config.json": folder / "adapter_config.json"}
    dcp.save({"model": model.state_dict(), "step": 3}, storage_writer=RegistryWriter("run", files=files))
    return weightsvc.open("run:latest")


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("method", ["lora", "dora", "with a head", "on embeddings"])
def test_the_state_dict_of_a_model_with_lora(method, tmp_path, monkeypatch):
    monkeypatch.setattr(folder_listing, "SHARD_BYTES", 100)
    original = tuned(METHODS[method]())
    saved_live(original, tmp_path / "theirs").export(f"{tmp_path}/ours/")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")
    assert_same_outputs(peft.PeftModel.from_pretrained(base(), tmp_path / "ours").eval(), original, LLAMA)


@pytest.mark.parametrize("method", ["with tokens", "ia3", "vera", "prompt"])
def test_the_state_dict_of_another_adapter_is_refused(method, tmp_path):
    with pytest.raises(FormatError, match=r"PEFT would pass over.*get_peft_model_state_dict"):
        saved_live(tuned(METHODS[method]()), tmp_path / "theirs").export(f"{tmp_path}/ours/")


def test_an_adapter_with_only_the_config_of_its_base_is_refused(tmp_path):
    version = weightsvc.save(
        {"model": tuned(lora()).state_dict()}, "run", files={"config.json": config_of(base())}
    )
    with pytest.raises(FormatError, match=r"has no adapter_config\.json"):
        version.export(f"{tmp_path}/out/")


def test_a_variant_in_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_listing, "SHARD_BYTES", 2000)
    (model := build(BERT)).save_pretrained(tmp_path / "in", variant="fp16")
    assert_loads(weightsvc.save(weightsvc.open(tmp_path / "in"), "net"), model, tmp_path / "out")
    assert_same_model(transformers.BertForMaskedLM.from_pretrained(tmp_path / "out", variant="fp16"), model)


@pytest.mark.parametrize("attribute", ["net", "model"])
def test_a_module_around_a_model_of_a_rarer_type_is_refused(attribute, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(vocab_size=8, **sizes))
    model.config.architectures = [type(model).__name__]
    state, config = {"run": torch.nn.ModuleDict({attribute: model})}, model.config.to_json_string().encode()
    with pytest.raises(FormatError, match=rf"only a module within it.*'run/{attribute}/config\.json'"):
        weightsvc.save(state, "run", files={"config.json": config}).export(f"{tmp_path}/refused/")
    weightsvc.save(state, "run", files={f"run/{attribute}/config.json": config}).export(f"{tmp_path}/out/")
    loaded = type(model).from_pretrained(tmp_path / "out")
    assert torch.equal(loaded.gpt_neox.embed_in.weight, model.gpt_neox.embed_in.weight)


def test_a_module_around_a_rarer_model_with_no_head_loses_its_step(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.GPTNeoXModel(transformers.GPTNeoXConfig(vocab_size=8, **sizes))
    model.config.architectures = [type(model).__name__]
    state, config = {"run": torch.nn.ModuleDict({"model": model})}, model.config.to_json_string().encode()
    weightsvc.save(state, "run", files={"config.json": config}).export(f"{tmp_path}/out/")
    assert torch.equal(type(model).from_pretrained(tmp_path / "out").embed_in.weight, model.embed_in.weight)


def test_an_authors_own_class_does_not_lose_its_step(tmp_path):
    layers = torch.nn.ModuleDict({"first": torch.nn.Linear(2, 2), "second": torch.nn.Linear(2, 2)})
    own = torch.nn.ModuleDict({"model": layers})
    files = {"run/config.json": b'{"model_type": "mynet", "architectures": ["MynetModel"]}'}
    version = weightsvc.save({"run": own, "step": 3}, "run", files=files)
    with pytest.raises(FormatError, match="pull or save only that scope"):
        version.export(f"{tmp_path}/refused/")
    version.scope("run").export(f"{tmp_path}/out/")
    assert {each.key for each in weightsvc.open(tmp_path / "out").values()} == set(own.state_dict())
