"""transformers, PEFT, sentence-transformers and diffusers load from /hub. test_clients.py runs these."""

import os

import diffusers
import huggingface_hub
import peft
import pytest
import sentence_transformers
import torch
import torch.distributed.checkpoint as dcp
import transformers
from transformers import safetensors_conversion

import weightsvc
from tests.frameworks.torch.tiny_models import assert_same_model, assert_same_outputs, build, shuffled
from weightsvc._formats import folder_listing
from weightsvc.torch.checkpoint import RegistryWriter
from weightsvc.torch.transformers import SaveVersion

BERT, LLAMA = "BertForMaskedLM", "LlamaForCausalLM"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "weights", "move"]


@pytest.fixture(autouse=True)
def _the_hubs_registry(hub, registry_path, monkeypatch):
    monkeypatch.setenv("WEIGHTSVC_REGISTRY", str(hub.directory))


@pytest.fixture
def bert(tmp_path):
    """A model, whose folder with a tokenizer is tmp_path/bert."""
    model = build(BERT)
    model.save_pretrained(tmp_path / "bert")
    tokenizer = transformers.BertTokenizer({word: number for number, word in enumerate(WORDS)})
    tokenizer.save_pretrained(tmp_path / "bert")
    return model


def run_offered_code(hub, model, **names):
    """Run the lines that the web page offers for a model, and return the model that they load."""
    path = f"/v1/models/{model}/versions/latest/hub"
    exec(hub.get(path, Authorization=f"Bearer {os.environ['HF_TOKEN']}").json()["code"], names)
    return names["model"]


def test_a_model_and_its_tokenizer(hub, bert, tmp_path):
    weightsvc.save(weightsvc.open(tmp_path / "bert"), "my-bert:prod")
    weightsvc.save(newer := build(BERT), "my-bert")
    loader = transformers.AutoModelForMaskedLM
    assert_same_model(loader.from_pretrained("my-bert", revision="prod"), bert, BERT)
    assert_same_model(loader.from_pretrained("weightsvc/my-bert"), newer, BERT)
    assert_same_model(run_offered_code(hub, "my-bert"), newer, BERT)
    tokenizer = transformers.AutoTokenizer.from_pretrained("my-bert", revision="prod")
    assert tokenizer("weights move")["input_ids"] == [2, 5, 6, 3]
    assert transformers.pipeline("fill-mask", "my-bert", revision="prod")("weights [MASK]")

    hub.requests.clear()
    assert_same_model(loader.from_pretrained("my-bert", revision="prod", local_files_only=True), bert)
    assert not hub.requests


def test_shards(monkeypatch):
    monkeypatch.setattr(folder_listing, "SHARD_BYTES", 4000)
    weightsvc.save(model := build(LLAMA), "my-shards")
    assert huggingface_hub.file_exists("my-shards", "model.safetensors.index.json")
    assert_same_model(transformers.AutoModelForCausalLM.from_pretrained("my-shards"), model, LLAMA)


def test_an_adapter_whose_base_is_here_too(hub):
    weightsvc.save(build(LLAMA), "my-base:stable")
    base = transformers.AutoModelForCausalLM.from_pretrained("my-base", revision="stable")
    config = peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM", revision="stable")
    adapted = shuffled(peft.get_peft_model(base, config))
    weightsvc.save(adapted, "my-adapter:prod")
    weightsvc.save(build(LLAMA), "my-base")

    base = transformers.AutoModelForCausalLM.from_pretrained("my-base", revision="stable")
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained("my-adapter", revision="prod")
    assert_same_outputs(loaded, adapted, LLAMA)
    assert_same_outputs(run_offered_code(hub, "my-adapter", base_model=base), adapted, LLAMA)


def test_a_sentence_transformer(hub, bert, tmp_path):
    model = sentence_transformers.SentenceTransformer(str(tmp_path / "bert"))
    model.append(sentence_transformers.base.modules.Dense(16, 4))
    model.save(str(tmp_path / "sentences"), create_model_card=False)
    weightsvc.save(weightsvc.open(tmp_path / "sentences"), "my-sentences:prod")
    wanted = model.encode("weights move").tolist()
    loaded = sentence_transformers.SentenceTransformer("weightsvc/my-sentences", revision="prod")
    assert loaded.encode("weights move").tolist() == wanted
    assert run_offered_code(hub, "my-sentences").encode("weights move").tolist() == wanted


@pytest.mark.filterwarnings("ignore:The `local_dir_use_symlinks` argument")
def test_diffusers(hub):
    model = shuffled(diffusers.AutoencoderKL(block_out_channels=[4], norm_num_groups=2))
    weightsvc.save(model, "my-vae:prod")
    assert_same_model(diffusers.AutoencoderKL.from_pretrained("my-vae", revision="prod"), model)
    assert_same_model(run_offered_code(hub, "my-vae"), model)


def assert_only_the_model_is_served(hub, name, model):
    assert_same_model(transformers.AutoModelForCausalLM.from_pretrained(name), model.eval(), LLAMA)
    assert_same_model(run_offered_code(hub, name), model)
    [weights] = [each for each in huggingface_hub.list_repo_files(name) if not each.endswith(".json")]
    assert set(weightsvc.open(huggingface_hub.hf_hub_download(name, weights)).read()) == {
        key.replace(".", "/") for key in model.state_dict()
    }


def test_what_a_trainer_saved(hub, tmp_path):
    settings = {"max_steps": 2, "save_strategy": "no", "use_cpu": True, "report_to": "none"}
    arguments = transformers.TrainingArguments(tmp_path, learning_rate=0.1, **settings)
    data = [{"input_ids": torch.arange(3, 9), "labels": torch.arange(3, 9)}]
    callbacks = [SaveVersion("my-run", every_steps=2, resume=True)]
    transformers.Trainer(model := build(LLAMA), arguments, train_dataset=data, callbacks=callbacks).train()
    assert_only_the_model_is_served(hub, "my-run", model)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_what_ranks_saved_with_a_config(hub):
    model = build(LLAMA, architectures=[LLAMA])
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.arange(3, 9)[None]).logits.sum().backward()
    optimizer.step()
    writer = RegistryWriter("my-ranks", files={"model/config.json": model.config.to_json_string().encode()})
    dcp.save({"model": model, "optimizer": optimizer, "step": 1}, storage_writer=writer)
    assert_only_the_model_is_served(hub, "my-ranks", model)


def test_transformers_stops_before_it_asks_hugging_face_for_a_conversion():
    weightsvc.save(build(BERT), "my-private")
    with pytest.raises(huggingface_hub.errors.HfHubHTTPError, match="no discussions"):
        safetensors_conversion.previous_pr(huggingface_hub.HfApi(), "my-private", "", token=None)
