from tests.frameworks.apart import only_with

only_with("torch")

import enum
import pickle
import warnings

import pytest
import torch
import torch._dynamo  # Otherwise each forked process would import this anew.
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

with warnings.catch_warnings(action="ignore"):
    import lightning
    import pytorch_lightning
    from lightning.pytorch.callbacks import (
        BaseFinetuning,
        EarlyStopping,
        LearningRateFinder,
        ModelCheckpoint,
        StochasticWeightAveraging,
        WeightAveraging,
    )
    from lightning.pytorch.strategies import ModelParallelStrategy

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
from weightsvc._frameworks import run_saver
from weightsvc.torch.lightning import SaveVersion

pytestmark = [
    FORKING,
    pytest.mark.filterwarnings("ignore:The '.*_dataloader' does not have many workers"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec"),
]

# With batches of 2 and 2 batches to a step, an epoch has 3 steps, of which the last has one batch.
DATA = torch.randn(20, 4, generator=torch.Generator().manual_seed(0))


class Jittered(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return DATA[index] + 0.1 * torch.randn(4)


class Countdown:
    """A loader that keeps its own place, and starts each epoch one row further."""

    def __init__(self):
        self.position = 0

    def __len__(self):
        return 5

    def __iter__(self):
        for _ in range(5 - self.position % 5):
            self.position += 1
            yield DATA[self.position : self.position + 2]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Parts:
    journal = None

    def __init__(self, width=8, activation=nn.ReLU):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, width), activation(), nn.Dropout(0.3), nn.Linear(width, 4))

    def training_step(self, batch):
        loss = (self.net(batch) - batch).square().mean()
        self.log("epoch_loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        self.log("step_loss", loss)
        if self.journal:
            self.journal.add(loss + noise())
        return loss

    def validation_step(self, batch):
        self.log("val_loss", (self.net(batch) - batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05)
        # Asking for the number of steps makes the loaders early.
        decay = torch.optim.lr_scheduler.ExponentialLR(
            optimizer, 1 - 1 / self.trainer.estimated_stepping_batches
        )
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
        return [optimizer], [
            {"scheduler": decay, "interval": "step"},
            {"scheduler": plateau, "monitor": "val_loss"},
        ]


class Net(Parts, lightning.LightningModule):
    pass


class ShardedNet(Net):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def fit(callbacks, model=None, data=None, package=lightning, ckpt_path=None, **settings):
    defaults = {"max_epochs": 4, "enable_checkpointing": False, "enable_model_summary": False}
    trainer = package.Trainer(
        **(defaults | settings),
        accelerator="cpu",
        accumulate_grad_batches=2,
        callbacks=callbacks,
        logger=False,
        enable_progress_bar=False,
    )
    if data is None:
        data = DataLoader(Jittered(10 * trainer.num_devices), 2, shuffle=True)
    trainer.fit(model or Net(), data, DataLoader(DATA[-4:], 2), ckpt_path=ckpt_path)
    return trainer


def training(kind=Net, make_data=lambda: None, make_settings=dict):
    def train(journal, callbacks, seed):
        seed_all(seed)
        model = kind()
        model.journal = journal
        seed_all(seed + 1000 * int(journal.path.name[-1]))
        fit(callbacks, model, make_data(), **make_settings())

    return train


def every_two_steps():
    return SaveVersion("run", every_steps=2, monitor="loss", resume=True)


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def with_workers():
    generator = torch.Generator().manual_seed(5)
    return DataLoader(Jittered(10), 2, shuffle=True, num_workers=1, generator=generator)


@pytest.mark.parametrize(
    ("make_data", "settings"),
    [
        (lambda: None, {}),
        (lambda: None, {"max_steps": 12, "val_check_interval": 2, "reload_dataloaders_every_n_epochs": 1}),
        (with_workers, {}),
        (Countdown, {}),
    ],
    ids=["plain", "by steps", "workers", "stateful loader"],
)
def test_a_killed_run_goes_on_with_the_same_losses(make_data, settings, tmp_path):
    train = training(make_data=make_data, make_settings=lambda: settings)
    assert_resumes_exactly(train, every_two_steps, tmp_path, [(5, 1), (4, 1), (4, 1)])
    assert history() == [(1, 2), (2, 4), (2, 6), (3, 8), (4, 10), (4, 12)]


def test_two_ranks_save_one_version_and_keep_their_own_generators(tmp_path):
    train = training(make_settings=lambda: {"devices": 2, "strategy": "ddp"})
    assert_resumes_exactly(train, every_two_steps, tmp_path, [(8, 1)], ranks=2)
    assert history() == [(1, 2), (2, 4), (2, 6), (3, 8), (4, 10), (4, 12)]


def test_ranks_of_fsdp2_save_their_own_shards(tmp_path):
    def settings():
        return {"devices": 2, "strategy": ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)}

    assert_resumes_exactly(
        training(ShardedNet, make_settings=settings), every_two_steps, tmp_path, [(8, 1)], 2
    )
    assert history() == [(1, 2), (2, 4), (2, 6), (3, 8), (4, 10), (4, 12)]
    assert len(weightsvc.open("run:best")["model/net/0/weight"].parts) == 2
    weightsvc.restore(Net(), "run:best", "model")


def test_lightning_loads_an_exported_version(tmp_path):
    keeping = ModelCheckpoint(tmp_path, monitor="val_loss", save_top_k=2)
    trainer = fit([SaveVersion("run"), keeping], Net(6), enable_checkpointing=True)
    assert history() == [(1, 3), (2, 6), (3, 9), (4, 12)]
    best = weightsvc.open("run:best")
    assert best.metadata["val_loss"] == keeping.best_model_score.item()
    assert best.metadata["loss"] > 0
    weightsvc.restore(restored := Net(6), "run:best", "model")
    assert_same_weights(restored, Net.load_from_checkpoint(keeping.best_model_path, weights_only=False))

    with pytest.warns(UserWarning, match="the hyperparameter 'activation'"):
        weightsvc.open("run:latest").export(tmp_path / "pulled.ckpt")
    assert_same_weights(Net.load_from_checkpoint(tmp_path / "pulled.ckpt"), trainer.lightning_module)
    with pytest.warns(UserWarning, match="add the following callbacks"):
        fit([SaveVersion("run", resume="run:1")], Net(6), ckpt_path=tmp_path / "pulled.ckpt", max_epochs=5)
    assert history()[4:] == [(5, 15)]


def test_a_version_has_no_metric_of_earlier_weights():
    fit([SaveVersion("run", every_steps=2)], max_steps=7)
    assert history() == [(1, 2), (1, 3), (2, 4), (2, 6), (3, 7)]
    names = [set(each.metadata) - {"epoch", "step", "loss"} for each in weightsvc.connect().versions("run")]
    of_step, of_epoch = {"step_loss"}, {"step_loss", "epoch_loss", "val_loss"}
    assert names == [of_step, of_epoch, of_step, of_epoch, of_step]
    assert_best_has_the_least("val_loss")


def test_callbacks_get_their_state_and_a_finished_run_stays_as_it_is():
    def trained(epochs):
        stopping = EarlyStopping("val_loss", min_delta=100.0, patience=9)
        trainer = fit([SaveVersion("run", resume=True), stopping], max_epochs=epochs)
        return trainer.lightning_module, stopping.wait_count

    first, again = trained(3), trained(3)
    assert_same_weights(first[0], again[0])
    assert [first[1], again[1], trained(4)[1]] == [2, 2, 3]
    assert history() == [(1, 3), (2, 6), (3, 9), (4, 12)]
    assert list(weightsvc.connect().versions("run")[-1].parents) == ["run:3"]


def test_a_tuner_that_runs_the_loops_first_neither_saves_nor_undoes_resuming(tmp_path):
    for epochs in (1, 2):
        finder = LearningRateFinder(num_training_steps=2, update_attr=False)
        # The tuner's own checkpoint has the class that is a hyperparameter.
        with torch.serialization.safe_globals([nn.ReLU]):
            fit([SaveVersion("run", resume=True), finder], max_epochs=epochs, default_root_dir=tmp_path)
    assert history() == [(1, 3), (2, 6)]


def test_two_callbacks_leave_the_trainer_as_they_found_it():
    trainer = fit([SaveVersion("run"), SaveVersion("other")], max_epochs=1)
    assert not any(map(callable, vars(trainer.fit_loop).values()))
    trainer.fit_loop.max_epochs = 2
    trainer.fit(trainer.lightning_module, trainer.train_dataloader, trainer.val_dataloaders)
    assert history() == [(1, 3), (2, 6)]


def test_the_callback_pickles_and_serves_pytorch_lightning_too():
    class OldNet(Parts, pytorch_lightning.LightningModule):
        pass

    saver = pickle.loads(pickle.dumps(SaveVersion("run", resume=True)))
    for epochs in (1, 2):
        fit([saver], OldNet(), package=pytorch_lightning, max_epochs=epochs)
    assert history() == [(1, 3), (2, 6)]


@pytest.mark.parametrize(("ranks", "epochs"), [(1, 1), (1, 3), (2, 3)])
def test_a_failed_upload_is_raised_on_every_rank(ranks, epochs, monkeypatch):
    def fail(*_):
        raise UnavailableError("the disk is full")

    def work(rank):
        with pytest.raises(UnavailableError, match="the disk is full"):
            fit([SaveVersion("run")], max_epochs=epochs, devices=ranks)

    monkeypatch.setattr(run_saver, "push", fail)
    assert in_processes(work, ranks) == {0}


def test_what_cannot_work_is_refused_before_the_first_step():
    class Keeper(lightning.Callback):
        def state_dict(self):
            return {"lock": object()}

    with pytest.raises(FormatError, match=r"cannot save 'callbacks/.*Keeper/lock'"):
        fit([SaveVersion("run"), Keeper()])
    with pytest.raises(MismatchError, match="could never take the tag"):
        fit([SaveVersion("run", monitor="val_loss")], limit_val_batches=0)
    trainer = lightning.Trainer(accelerator="cpu", logger=False)
    trainer._accelerator_connector.strategy = object.__new__(lightning.pytorch.strategies.DeepSpeedStrategy)
    with pytest.raises(FormatError, match="under DeepSpeed"):
        SaveVersion("run").setup(trainer, Net(), "fit")
    assert weightsvc.connect().models() == []

    fit([SaveVersion("run")], max_steps=1)
    with pytest.raises(
        MismatchError, match="in the middle of an epoch of 5 batches, since an epoch now has 2"
    ):
        fit([SaveVersion("run", resume=True)], data=DataLoader(Jittered(10), 5))


def test_a_resumed_run_tags_the_best_as_an_unbroken_one_does():
    def trained(steps):
        fit([SaveVersion("run", every_steps=2, resume=True)], max_steps=steps)
        return weightsvc.open("run:best").metadata

    assert "val_loss" not in trained(2)
    # The first validation takes the tag from a version that has only a training loss, however low that is.
    weightsvc.save(weightsvc.open("run:1"), "run:best", metadata={"loss": 0.0})
    assert trained(3)["step"] == 3
    # The rest of a run may have no validation.
    assert trained(4)["step"] == 3


@pytest.mark.parametrize("name", ["on_run_end", "_can_stop_early"])
def test_a_release_without_a_private_name_is_refused(name, monkeypatch):
    monkeypatch.delattr(lightning.pytorch.loops._FitLoop, name)
    with pytest.raises(FormatError, match=f"with lightning {lightning.__version__}, whose .* no `{name}`"):
        fit([SaveVersion("run")])
    assert weightsvc.connect().models() == []


def test_a_run_that_has_stopped_early_stays_stopped():
    first, again = (
        fit([SaveVersion("run", resume=True), EarlyStopping("val_loss", min_delta=100.0, patience=1)])
        for _ in range(2)
    )
    assert_same_weights(first.lightning_module, again.lightning_module)
    assert history() == [(1, 3), (2, 6)]


def test_each_validation_is_saved_and_resumes_even_within_a_step(tmp_path):
    train = training(make_settings=lambda: {"val_check_interval": 3, "max_epochs": 2})
    assert_resumes_exactly(train, lambda: SaveVersion("run", resume=True), tmp_path, [(4, 1)])
    assert history() == [(1, 1), (1, 3), (2, 4), (2, 6)]
    assert_best_has_the_least("val_loss")


def test_two_ranks_keep_the_gradients_of_a_step_that_is_under_way():
    def work(rank):
        def trained(callbacks):
            seed_all(0)
            return fit(callbacks, max_epochs=1, val_check_interval=3, devices=2).lightning_module

        unbroken = trained([SaveVersion("run")])
        resumed = trained([SaveVersion("other", resume="run:1")])
        torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict())

    assert in_processes(work, 2) == {0}


def test_the_best_goes_by_the_mean_loss_of_several_validation_loaders():
    class Twice(Net):
        def val_dataloader(self):
            return [DataLoader(DATA[-2:], 2), DataLoader(DATA[-4:-2], 2)]

        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("val_loss", [[1.0, 7.0], [2.0, 4.0], [9.0, 1.0]][self.current_epoch][dataloader_idx])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.05)

    settings = {"enable_checkpointing": False, "enable_progress_bar": False, "logger": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=[SaveVersion("run")], **settings)
    trainer.fit(Twice(), DataLoader(DATA, 10))
    assert [each.metadata["val_loss"] for each in weightsvc.connect().versions("run")] == [4.0, 3.0, 5.0]
    assert_best_has_the_least("val_loss")


class Unscheduled(Net):
    def configure_optimizers(self):
        return torch.optim.Adam([each for each in self.parameters() if each.requires_grad], 0.05)


def test_what_a_run_has_thawed_stays_thawed():
    class Thawing(BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net[:2], train_bn=False)

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.net[:2], optimizer)

    def trained(callbacks, epochs):
        seed_all(0)
        model = Unscheduled()
        model.net[1] = nn.BatchNorm1d(8)
        return fit([*callbacks, Thawing()], model, max_epochs=epochs).lightning_module

    for epochs in (2, 3, 4):
        resumed = trained([SaveVersion("run", resume=True)], epochs)
    assert_same_weights(resumed, trained([], 4))


@pytest.mark.filterwarnings("ignore:SWA is currently only supported every epoch")
@pytest.mark.parametrize("make_average", [WeightAveraging, lambda: StochasticWeightAveraging(0.1, 1)])
def test_a_finished_run_ends_with_its_averaged_weights_again(make_average):
    first, again = (
        fit([SaveVersion("run", resume=True), make_average()], Unscheduled(), max_epochs=3) for _ in range(2)
    )
    assert_same_weights(first.lightning_module, again.lightning_module)


class Width(enum.IntEnum):
    NARROW = 6


def test_an_export_warns_of_an_enum_among_the_hyperparameters(tmp_path):
    fit([SaveVersion("run")], Net(Width.NARROW), max_steps=1)
    with pytest.warns(UserWarning, match="the hyperparameter 'width'"):
        weightsvc.open("run:1").export(tmp_path / "pulled.ckpt")
