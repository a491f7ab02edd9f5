"""`push --all-files` and `push --parent`."""

import json
import os
import shutil

import pytest

import weightsvc
from tests.cli.commands import run_cli
from tests.values import counting

STATE = {
    "optimizer.pt": b"moments",
    "trainer_state.json": b"{}",
    "global_step20/rank_0.pt": b"shard",
    "modeling.py": b"",
}
UNRELATED = [".env", ".git/config", "logs/.token", "checkpoint-10/x", "__pycache__/x.pyc", "env/pyvenv.cfg"]


def write_files(folder, files):
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)


@pytest.fixture
def step(tmp_path):
    """The folder of a run's newest step."""
    folder = tmp_path / "run/checkpoint-20"
    write_files(folder, STATE | {"config.json": b'{"model_type": "bert"}'})
    weightsvc.save({"w": counting(3)}, "base:prod").export(folder / "model.safetensors")
    return folder


def test_all_files_are_those_of_the_step_that_is_pushed(step, tmp_path):
    write_files(step, dict.fromkeys(UNRELATED, b"secret"))
    write_files(step.parent, {"notes.txt": b"beside the step"})
    weightsvc.connect(step / "registry").save({"w": counting(1)}, "other")
    (step / "copy.pt").symlink_to("optimizer.pt")

    printed = run_cli("push", step.parent, "net", "--all-files").stdout
    assert set(weightsvc.open("net:1").files) == {*STATE, "config.json", "copy.pt"}
    assert "Left 7 files: .env, .git/, __pycache__/, checkpoint-10/, env/, logs/.token, registry/." in (
        printed.replace("'", "")
    )
    run_cli("pull", "net:1", f"{tmp_path}/back/")
    assert {path: (tmp_path / "back" / path).read_bytes() for path in STATE} == STATE


def test_all_files_of_an_archive_without_a_config(step, tmp_path):
    (step / "config.json").unlink()
    shutil.rmtree(step / "global_step20")
    run_cli("push", shutil.make_archive(tmp_path / "packed", "zip", step), "net", "--all-files")
    assert set(weightsvc.open("net:1").files) == {"optimizer.pt", "trainer_state.json", "modeling.py"}


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda step: (step / "key").symlink_to(__file__), "links out"),
        (lambda step: (step / "data").symlink_to(step.parent), "neither a regular file"),
        (lambda step: os.mkfifo(step / "pipe"), "neither a regular file"),
        (lambda step: (step / "12:00.log").touch(), "colon"),
        (lambda step: write_files(step, {"optimizer_0/.metadata": b""}), "starts with a dot"),
    ],
)
def test_a_file_that_cannot_be_taken_needs_partial(make, why, step):
    make(step)
    assert why in run_cli("push", step, "net", "--all-files", status=1).stderr
    assert why in run_cli("push", step, "net", "--all-files", "--partial").stderr
    assert set(weightsvc.open("net:1").files) == {*STATE, "config.json"}


def test_all_files_needs_a_whole_folder(step):
    refused = run_cli("push", step / "model.safetensors", "net", "--all-files", status=1)
    assert "not given as a folder" in refused.stderr
    run_cli("push", step, "net", "--all-files", "--scope", "w", status=2)


def test_parents_are_recorded_by_their_numbers(step):
    pushed = run_cli("push", step, "net", "--parent", "base:prod", "--parent", "hf://a/b", "--json")
    assert json.loads(pushed.stdout)["parents"] == ["base:1", "hf://a/b"]
    run_cli("push", step, "net", "--parent", "base:7", status=1)
    assert "'base:latest'" in run_cli("push", step, "net", "--parent", "base", status=2).stderr
    assert len(weightsvc.connect().versions("net")) == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_trainer_resumes_from_the_pulled_folder(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    rows = [{"input_ids": [row, 1, 2], "labels": [row, 1, 2]} for row in range(8)]

    def train(resume_from=None):
        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
        arguments = transformers.TrainingArguments(
            tmp_path / "run", max_steps=4, save_steps=2, per_device_train_batch_size=2, use_cpu=True
        )
        trainer = transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=rows)
        trainer.train(resume_from)
        return trainer.model.state_dict()

    expected = train()
    run_cli("push", tmp_path / "run/checkpoint-2", "net", "--all-files")
    shutil.rmtree(tmp_path / "run")
    run_cli("pull", "net:1", f"{tmp_path}/back/")
    torch.testing.assert_close(train(str(tmp_path / "back")), expected, rtol=0, atol=0)
