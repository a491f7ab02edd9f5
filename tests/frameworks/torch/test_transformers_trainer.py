from tests.frameworks.apart import only_with

only_with("torch")

import threading

import peft
import pytest
import torch
import transformers
from transformers.distributed import DistributedConfig

import weightsvc
from tests.frameworks.torch.killed_runs import (
    FORKING,
    assert_best_has_the_least,
    assert_resumes_exactly,
    history,
    in_processes,
    noise,
    seed_all,
)
from weightsvc import FormatError, MismatchError, UnavailableError
from weightsvc._frameworks import run_saver, together
from weightsvc.torch.transformers import SaveVersion

pytestmark = FORKING

# With batches of 2 and 2 batches to a step, an epoch has 3 steps, of which the last has one batch.
_TOKENS = torch.randint(3, 32, (20, 6), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in _TOKENS]
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}


def model_of(seed=0, kind="Llama", **settings):
    torch.manual_seed(seed)
    config = getattr(transformers, f"{kind}Config")(
        **SIZES, **settings, vocab_size=32, num_key_value_heads=2, attention_dropout=0.3
    )
    return getattr(transformers, f"{kind}ForCausalLM")(config)


def adapted(seed):
    base = model_of()
    torch.manual_seed(seed)
    return peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "v_proj"], lora_dropout=0.2))


def sharded(path):
    config = DistributedConfig(fsdp_size=2)
    return transformers.AutoModelForCausalLM.from_pretrained(path, distributed_config=config)


class Trainer(transformers.Trainer):
    journal = None

    def training_step(self, *arguments):
        loss = super().training_step(*arguments)
        if self.journal:
            self.journal.add(loss + noise())
        return loss


def trainer_of(folder, callbacks, model=None, ranks=1, parts=None, **settings):
    defaults = {"num_train_epochs": 3, "eval_strategy": "epoch", "save_strategy": "no", "learning_rate": 0.01}
    args = transformers.TrainingArguments(
        folder,
        **(defaults | settings),
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        warmup_steps=2,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
    )
    data = {"train_dataset": DATA[: 10 * ranks], "eval_dataset": DATA[-2:]}
    return Trainer(model or model_of(), args, callbacks=callbacks, **(data | (parts or {})))


def training(folder, make_model=model_of, ranks=1, **settings):
    def train(journal, callbacks, seed):
        trainer = trainer_of(folder, callbacks, make_model(seed), ranks, **settings)
        trainer.journal = journal
        seed_all(seed + 1000 * trainer.args.process_index)
        trainer.train()

    return train


def every_two_steps():
    return SaveVersion("run", every_steps=2, monitor="loss", resume=True)


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make_model", "settings"),
    [
        (model_of, {"data_seed": 7}),
        (adapted, {"data_seed": 7}),
        # Its version has the experts apart, under other names than the model's own.
        (
            lambda seed: model_of(seed, "Mixtral", num_local_experts=3),
            {"train_sampling_strategy": "group_by_length"},
        ),
    ],
    ids=["plain", "peft", "experts and an order from the global generator"],
)
def test_a_killed_run_goes_on_with_the_same_losses(make_model, settings, tmp_path):
    train = training(tmp_path, make_model, **settings)
    assert_resumes_exactly(train, every_two_steps, tmp_path, [(5, 1), (4, 1), (4, 1)])
    assert history() == [(1, 2), (2, 4), (2, 6), (3, 8), (3, 9)]


def test_a_scheduler_that_goes_by_a_metric_has_made_its_step(tmp_path):
    settings = {"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "loss", "data_seed": 7}
    train = training(
        tmp_path, **settings, lr_scheduler_kwargs={"patience": 0, "threshold": 0.9}, num_train_epochs=4
    )
    assert_resumes_exactly(train, lambda: SaveVersion("run", resume=True), tmp_path, [(11, 1)])


def test_two_ranks_save_one_version_and_keep_their_own_generators(tmp_path):
    train = training(tmp_path, ranks=2, data_seed=7, ddp_backend="gloo", ddp_find_unused_parameters=False)
    assert_resumes_exactly(train, every_two_steps, tmp_path, [(5, 1)], ranks=2)
    assert history() == [(1, 2), (2, 4), (2, 6), (3, 8), (3, 9)]


def test_ranks_of_fsdp2_save_their_own_shards(tmp_path):
    def make_model(seed):
        return sharded(tmp_path / ("first" if seed == 0 else "other"))

    model_of(0).save_pretrained(tmp_path / "first")
    model_of(1).save_pretrained(tmp_path / "other")
    train = training(tmp_path, make_model, ranks=2, data_seed=7, ddp_backend="gloo")
    assert_resumes_exactly(train, every_two_steps, tmp_path, [(5, 1)], ranks=2)
    assert history() == [(1, 2), (2, 4), (2, 6), (3, 8), (3, 9)]
    version = weightsvc.open("run:best")
    assert len(version["model/lm_head/weight"].parts) == len(version["optimizer/state/0/exp_avg"].parts) == 2
    version.export(f"{tmp_path}/pulled/")
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "pulled")


def test_a_version_has_the_metrics_and_a_model_that_loads_with_its_tokenizer(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "tea"]
    tokenizer = transformers.BertTokenizer({word: n for n, word in enumerate(words)})
    parts = {"processing_class": tokenizer, "data_collator": transformers.default_data_collator}
    saver = SaveVersion("run:last", metadata={"data": "tiny"})
    settings = {"save_strategy": "epoch", "load_best_model_at_end": True}
    trainer = trainer_of(tmp_path, [saver], parts=parts, **settings)
    trainer.train()

    assert history() == [(1, 3), (2, 6), (3, 9)]
    versions = weightsvc.connect().versions("run")
    logged = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    assert [each.metadata["eval_loss"] for each in versions] == logged
    assert all(each.metadata["data"] == "tiny" and each.metadata["loss"] > 0 for each in versions)
    assert weightsvc.open("run:last").ref == "run:3"
    best = weightsvc.open("run:best")
    assert best.metadata["eval_loss"] == min(logged) < logged[-1]

    # The Trainer has gone back to its best weights, which the last version must not have.
    weightsvc.restore(restored := model_of(1), "run:best", "model")
    assert_same_weights(restored, trainer.model)
    weightsvc.restore(restored, "run:last", "model")
    assert_same_weights(restored, type(restored).from_pretrained(tmp_path / "checkpoint-9"))
    best.export(f"{tmp_path}/pulled/")
    assert_same_weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "pulled"), trainer.model)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "pulled")("tea").input_ids == [2, 5, 3]


def test_of_a_peft_model_only_the_adapter_is_stored(tmp_path):
    trainer = trainer_of(tmp_path, [SaveVersion("run")], adapted(0), max_steps=2)
    trainer.train()
    scope = weightsvc.open("run:latest").scope("model")
    assert all("lora" in name for name in scope)
    weightsvc.open("run:latest").export(f"{tmp_path}/pulled/")
    assert_same_weights(peft.PeftModel.from_pretrained(model_of(), tmp_path / "pulled"), trainer.model)


def test_callbacks_and_the_scaler_get_their_state_and_a_finished_run_stays_as_it_is(tmp_path):
    def trained(seed, scale):
        stopping = transformers.EarlyStoppingCallback(9, early_stopping_threshold=100.0)
        settings = {"max_steps": 7, "metric_for_best_model": "loss"}
        trainer = trainer_of(
            tmp_path, [SaveVersion("run", resume=True), stopping], model_of(seed), **settings
        )
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        trainer.train()
        return trainer.model, stopping.early_stopping_patience_counter, trainer.accelerator.scaler.get_scale()

    first, again = trained(0, 4.0), trained(1, 8.0)
    assert_same_weights(first[0], again[0])
    assert first[1] == 2
    assert again[1] >= 2
    assert again[2] == first[2] == 4.0
    assert history() == [(1, 3), (2, 6), (3, 7)]


def test_resume_may_name_a_version_which_becomes_the_parent(tmp_path):
    trainer_of(tmp_path, [SaveVersion("base")], num_train_epochs=2).train()
    trainer_of(tmp_path, [SaveVersion("run", resume="base:1")], num_train_epochs=2).train()
    assert history() == [(2, 6)]
    assert list(weightsvc.connect().versions("run")[0].parents) == ["base:1"]
    weightsvc.save(model_of(), "weights")
    with pytest.raises(MismatchError, match=r"Cannot resume from weights:1.*weightsvc\.restore"):
        trainer_of(tmp_path, [SaveVersion("weights", resume=True)]).train()
    with pytest.raises(weightsvc.NotFoundError):
        trainer_of(tmp_path, [SaveVersion("run", resume="base:9")]).train()


def test_a_pulled_file_resumes_and_a_pulled_folder_says_so(tmp_path):
    trainer_of(tmp_path, [SaveVersion("base")], num_train_epochs=2).train()
    folder, file = f"{tmp_path}/pulled/", f"{tmp_path}/pulled.pt"
    with weightsvc.open("base:1") as version:
        version.export(folder)
        version.export(file)
    with pytest.raises(MismatchError, match=r"model's folder.*\.pt file"):
        trainer_of(tmp_path, [SaveVersion("run", resume=folder)], num_train_epochs=2).train()
    trainer_of(tmp_path, [SaveVersion("run", resume=file)], num_train_epochs=2).train()
    assert history() == [(2, 6)]


def test_training_goes_on_while_a_copy_is_uploaded(tmp_path, monkeypatch):
    moved_on, push, seen = threading.Event(), run_saver.push, {}

    def late_push(*arguments):
        assert moved_on.wait(60)
        return push(*arguments)

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, optimizer, **kwargs):
            moment = optimizer.state_dict()["state"][0]["exp_avg"]
            seen[state.global_step] = model.model.embed_tokens.weight.detach().clone(), moment.clone()
            if state.global_step == 5:
                moved_on.set()

    monkeypatch.setattr(run_saver, "push", late_push)
    model = model_of()
    # `weightsvc.save` would only view tensors of this size.
    model.resize_token_embeddings(2048, mean_resizing=False)
    trainer_of(tmp_path, [SaveVersion("run"), Watch()], model, num_train_epochs=2).train()
    version = weightsvc.open("run:1")
    for name, tensor in zip(
        ("model/model/embed_tokens/weight", "optimizer/state/0/exp_avg"), seen[3], strict=True
    ):
        assert (version[name][...] == tensor.numpy()).all()


@pytest.mark.parametrize(("ranks", "epochs"), [(1, 1), (1, 3), (2, 3)])
def test_a_failed_upload_is_raised_on_every_rank(ranks, epochs, tmp_path, monkeypatch):
    def fail(*_):
        raise UnavailableError("the disk is full")

    def work(rank):
        settings = {"ddp_backend": "gloo", "ddp_find_unused_parameters": False} if ranks > 1 else {}
        trainer = trainer_of(tmp_path, [SaveVersion("run")], num_train_epochs=epochs, **settings)
        with pytest.raises(UnavailableError, match="the disk is full"):
            trainer.train()

    monkeypatch.setattr(run_saver, "push", fail)
    assert in_processes(work, ranks) == {0}


def test_a_failed_upload_of_one_ranks_shards_is_raised_on_every_rank(tmp_path, monkeypatch):
    def fail(*_):
        raise UnavailableError("the disk is full")

    def work(rank):
        if rank == 1:
            monkeypatch.setattr(together, "send_share", fail)
        trainer = trainer_of(tmp_path, [SaveVersion("run")], sharded(tmp_path / "model"), ddp_backend="gloo")
        with pytest.raises(UnavailableError, match="the disk is full"):
            trainer.train()

    model_of().save_pretrained(tmp_path / "model")
    assert in_processes(work, 2) == {0}
    assert weightsvc.connect().models() == []


def test_what_cannot_work_is_refused_before_the_first_step(tmp_path):
    def refused(trainer, kind, message):
        with pytest.raises(kind, match=message):
            trainer.train()
        assert trainer.state.global_step == 0

    trainer = trainer_of(tmp_path, [SaveVersion("run", resume=True)])
    trainer.is_deepspeed_enabled = True
    refused(trainer, FormatError, "under DeepSpeed")
    trainer = trainer_of(tmp_path, [])
    trainer.add_callback(SaveVersion("run", resume=True))
    refused(trainer, FormatError, r"Trainer\(callbacks=")
    trainer = trainer_of(tmp_path, [SaveVersion("run", monitor="eval_loss")], eval_strategy="no")
    refused(trainer, MismatchError, "could never take the tag")


def test_a_misspelt_monitor_is_raised_after_the_first_evaluation(tmp_path):
    trainer = trainer_of(tmp_path, [])
    trainer.add_callback(SaveVersion("run", monitor="eval_acuracy", mode="max"))
    with pytest.raises(FormatError, match="monitor is 'eval_acuracy', but the metrics are"):
        trainer.train()
    assert history() == [(1, 3)]


@pytest.mark.parametrize(("monitor", "best"), [(None, "run:2"), ("eval_misses", "run:3")])
def test_the_best_goes_by_the_metric_of_the_trainer_unless_one_is_named(monitor, best, tmp_path):
    scores = iter([{"f1": 0.1, "misses": 3}, {"f1": 0.9, "misses": 2}, {"f1": 0.5, "misses": 1}])
    saver = SaveVersion("run", monitor=monitor, mode=monitor and "min")
    parts = {"compute_metrics": lambda _: next(scores)}
    trainer_of(tmp_path, [saver], parts=parts, metric_for_best_model="f1").train()
    assert weightsvc.open("run:best").ref == best


def test_a_release_that_would_not_load_the_weights_is_refused(tmp_path, monkeypatch):
    class Skipping(transformers.Trainer):
        def train(self, resume_from_checkpoint):
            self._inner_training_loop(2, self.args, resume_from_checkpoint)

    trainer = trainer_of(tmp_path, [SaveVersion("run")], max_steps=1)
    trainer.train()
    with pytest.raises(FormatError, match="does not call `_load_from_checkpoint`"):
        Skipping(model_of(), trainer.args, None, DATA, DATA, callbacks=[every_two_steps()]).train()
    monkeypatch.delattr(transformers.Trainer, "_load_from_checkpoint")
    with pytest.raises(FormatError, match=f"with transformers {transformers.__version__}, whose .* has no"):
        trainer_of(tmp_path, [every_two_steps()]).train()
    assert history() == [(1, 1)]


def test_the_trials_of_a_search_do_not_resume_from_each_other(tmp_path):
    with pytest.raises(FormatError, match="Pass resume=False"):
        trainer_of(tmp_path, [every_two_steps()]).train(trial={})


def test_a_run_that_has_stopped_early_goes_on_only_with_more_patience(tmp_path):
    def last_step(patience):
        callbacks = [SaveVersion("run", resume=True), transformers.EarlyStoppingCallback(patience, 100.0)]
        settings = {"num_train_epochs": 9, "metric_for_best_model": "loss"}
        return trainer_of(tmp_path, callbacks, **settings).train().global_step

    assert [last_step(1), last_step(1), last_step(2)] == [6, 6, 9]


def test_a_killed_run_finds_its_place_in_any_epoch_of_a_stream(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (DATA[row] for row in torch.randperm(10))

    train = training(tmp_path, parts={"train_dataset": Stream()}, max_steps=9)
    assert_resumes_exactly(train, every_two_steps, tmp_path, [(5, 1), (4, 1), (4, 1)])
    assert history() == [(1, 2), (2, 4), (2, 6), (3, 8), (3, 9)]


@pytest.mark.parametrize(
    ("options", "steps"),
    [({}, [2, 3, 4, 6, 8, 9]), ({"every_steps": 5}, [5, 6, 9]), ({"best_tag": None}, [3, 6, 9])],
)
def test_evaluations_between_the_saved_steps_compete_for_the_best(options, steps, tmp_path):
    trainer_of(tmp_path, [SaveVersion("run", **options)], eval_strategy="steps", eval_steps=2).train()
    assert [step for _, step in history()] == steps
    if "best_tag" not in options:
        assert_best_has_the_least("eval_loss")


def test_the_best_goes_by_the_mean_loss_of_several_evaluation_sets(tmp_path):
    parts = {"eval_dataset": {"one": DATA[-2:], "other": DATA[-4:-2]}}
    trainer_of(tmp_path, [SaveVersion("run")], parts=parts).train()
    for each in weightsvc.connect().versions("run"):
        mean = (each.metadata["eval_one_loss"] + each.metadata["eval_other_loss"]) / 2
        assert each.metadata["eval_loss"] == pytest.approx(mean)
    assert_best_has_the_least("eval_loss")
