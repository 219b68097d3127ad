"""Training libraries need nothing from us, whether they are set up before `optimize` or after."""

import lightning
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from blocks import net, ops_run
from timm.scheduler import CosineLRScheduler
from torch.optim import SGD
from torch.utils.data import DataLoader, TensorDataset

import intel_ext

pytestmark = pytest.mark.filterwarnings("ignore")


def unchanged(model, optimizer):
    return model, optimizer


def loader():
    return DataLoader(TensorDataset(torch.randn(32, 8, 6, 5), torch.randint(4, (32,))), 8)


def sgd(model):
    return SGD(model.parameters(), 0.1, momentum=0.9)


def with_a_timm_scheduler(before, after, folder):
    model = net().train()
    model, optimizer = before(model, sgd(model))
    scheduler = CosineLRScheduler(optimizer, 8, warmup_t=2, warmup_lr_init=1e-6)
    model, optimizer = after(model, optimizer)
    losses = []
    for step, (x, labels) in enumerate(list(loader()) * 2):
        scheduler.step(step)
        optimizer.zero_grad()
        losses.append(F.cross_entropy(model(x), labels))
        losses[-1].backward()
        optimizer.step()
    return losses, model.state_dict(), optimizer.state_dict()


def with_accelerate(before, after, folder):
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), net().train()
    model, optimizer, batches = accelerator.prepare(*before(model, sgd(model)), loader())
    model, optimizer = after(model, optimizer)
    losses = []
    for x, labels in batches:
        with accelerator.accumulate(model):
            losses.append(F.cross_entropy(model(x), labels))
            accelerator.backward(losses[-1])
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state(folder)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    return losses, weights, torch.load(folder / "optimizer.bin")


def with_lightning(before, after, folder):
    losses = []

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = net().train()

        def configure_optimizers(self):
            _, optimizer = before(self, sgd(self))
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

        def on_train_start(self):
            after(self, self.optimizers())

        def training_step(self, batch, index):
            losses.append(F.cross_entropy(self.model(batch[0]), batch[1]))
            return losses[-1]

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, gradient_clip_val=0.5, default_root_dir=folder, **quiet
    )
    trainer.fit(Task(), loader())
    saved = torch.load(trainer.checkpoint_callback.best_model_path)
    return losses, saved["state_dict"], saved["optimizer_states"][0]


@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("train", [with_a_timm_scheduler, with_accelerate, with_lightning])
def test_losses_and_checkpoints_are_stocks(train, first, tmp_path):
    def run(optimize, name):
        torch.manual_seed(0)
        places = (optimize, unchanged) if first else (unchanged, optimize)
        results.append(train(*places, tmp_path / name))

    results = []
    assert "intel_ext::convolution" in ops_run(run, intel_ext.optimize, "ours")
    run(unchanged, "stock")
    ours, stock = ((losses, weights, saved["state"]) for losses, weights, saved in results)
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-5)
    assert results[0][2]["param_groups"] == results[1][2]["param_groups"]
