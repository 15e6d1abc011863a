"""Lightning's Trainer, which is given a PackedLoader and nothing else of ours."""

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from recorder import Recorder
from support import digests
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from streampack import PackedDataset, PackedLoader, StreamPackError
from streampack.runtime import frameworks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def loader(texts, small):
    return lambda **options: PackedLoader(PackedDataset(texts[:10].copy, small, 64, objective="mlm"), 6, **options)


def trainer(*callbacks, package=lightning, **options):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    return package.Trainer(accelerator="cpu", callbacks=list(callbacks), enable_checkpointing=saves, **quiet, **options)


def stream(loader, count):
    """What loops of one's own give, pass after pass."""
    return [found for _ in range(count) for found in digests(loader, count)][:count]


class Estimating(Recorder):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return (batch for batch in self.loader)

    def state_dict(self):
        return self.loader.state_dict()

    def load_state_dict(self, state):
        self.loader.load_state_dict(state)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"max_steps": 14}, Recorder),
        ({"max_steps": 14, "limit_train_batches": 4}, Recorder),
        ({"max_epochs": 2}, Recorder),
        ({"max_epochs": 3, "limit_train_batches": 3}, Recorder),
        ({"max_epochs": 2}, Estimating),
        ({"max_epochs": 2, "reload_dataloaders_every_n_epochs": 1}, Recorder),
    ],
)
def test_it_resumes_from_every_checkpoint_and_validates_on_the_same_batches(loader, tmp_path, options, kind):
    def fit(checkpoint=None, callbacks=()):
        trainer(*callbacks, **options).fit(module := kind(), loader(), loader(), ckpt_path=checkpoint)
        return module

    each_step = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = fit(callbacks=[each_step, ModelCheckpoint(tmp_path, "end-{step}", save_top_k=-1)])
    first_pass, steps = digests(loader()), len(whole.trained)
    assert steps > 8 and whole.trained == stream(loader(), steps)
    validations = len(whole.validated) // len(first_pass)
    assert validations and whole.validated == first_pass[:2] + first_pass * validations
    paths = list(tmp_path.glob("*.ckpt"))
    assert len(paths) > steps
    for path in paths:
        step = int(path.stem.rpartition("=")[2])
        assert fit(path).trained == whole.trained[step:], path.name


@pytest.mark.parametrize("length", ["max_steps", "max_epochs"])
def test_a_finished_run_that_is_started_and_saved_again_keeps_its_position(loader, tmp_path, length):
    path, trained = tmp_path / "last.ckpt", []
    for count in (1, 1, 2):
        (own := trainer(**{length: count})).fit(module := Recorder(), loader(), ckpt_path=path if trained else None)
        own.save_checkpoint(path)
        trained += module.trained
    assert len(trained) > 1 and trained == stream(loader(), len(trained))


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_one_loader_for_training_and_validation_is_refused(loader, sanity_steps):
    options = {"max_steps": 4, "val_check_interval": 2, "num_sanity_val_steps": sanity_steps}
    with pytest.raises(StreamPackError, match="second PackedLoader"):
        trainer(**options).fit(Recorder(), *[loader()] * 2)
    (own := trainer(**options)).fit(module := Recorder(), training := loader(), loader())
    own.validate(after := Recorder(), training, verbose=False)
    assert after.validated == digests(loader()) == module.trained + digests(training)


def test_a_loader_inside_a_wrapper_is_exact_too(loader):
    with pytest.raises(StreamPackError, match="Pass evaluation=True"):
        trainer(max_steps=3).fit(Recorder(), loader(), Wrapper(loader()))
    trainer(max_steps=3).fit(module := Recorder(), Wrapper(inner := loader()), Wrapper(loader(evaluation=True)))
    (resumed := loader()).load_state_dict(inner.state_dict())
    assert module.trained + digests(resumed) == digests(loader())


@pytest.mark.parametrize("wrap", [DataLoader, StatefulDataLoader, lambda dataset: dataset])
def test_a_dataset_without_a_packed_loader_is_refused(loader, wrap):
    with pytest.raises(StreamPackError, match=r"Give it PackedLoader\(dataset, batch_size\)"):
        trainer(max_steps=1).fit(Recorder(), wrap(loader().dataset))


def test_a_loader_that_is_read_during_setup_is_refused(loader):
    early = LambdaCallback(setup=lambda own, *others, **more: own.estimated_stepping_batches)
    with pytest.raises(StreamPackError, match="such as configure_optimizers"):
        trainer(early, max_epochs=1).fit(Recorder(), loader())


def test_other_loaders_are_left_alone():
    rows = DataLoader([{"id": torch.tensor(number)} for number in range(4)])
    (own := trainer(max_epochs=1, num_sanity_val_steps=0)).fit(module := Recorder(), rows, rows)
    assert module.trained == module.validated == digests(rows) and own.train_dataloader is rows


def test_the_package_with_the_older_name_is_exact_too(loader):
    module = pytorch_lightning.LightningModule()
    module.weight = torch.nn.Parameter(torch.zeros(1))
    module.training_step = lambda batch: module.weight.sum()
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), lr=0.1)
    trainer(package=pytorch_lightning, max_steps=3).fit(module, used := loader())
    assert digests(used) == digests(loader())[3:]


def test_a_copy_of_the_source_that_is_not_installed_says_so(loader, monkeypatch):
    monkeypatch.setattr(frameworks, "_is_callback_installed", lambda: False)
    with pytest.raises(StreamPackError, match="pip install"):
        trainer(max_steps=1).fit(Recorder(), loader())
