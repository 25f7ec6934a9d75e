"""What the callback adds: to the model calls of a held-out pass, and to a training step between evaluations."""

import logging
import random
import tempfile
import time
import warnings
from statistics import median

import torch
from lightning.pytorch import Callback, Trainer
from timing import fastest
from torch.utils.data import DataLoader

from lightning_vla_eval import VLAEvalCallback
from lightning_vla_eval.minivla import MiniVLA, TabletopData

SAMPLES = 8
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
SCRATCH = tempfile.TemporaryDirectory()
QUIET["default_root_dir"] = SCRATCH.name


@torch.no_grad()
def bare_calls(module, loader):
    """Load each batch, encode it, draw the samples and predict one velocity."""
    policy = module.configure_eval_policy()
    for batch in loader:
        context, actions = policy.encode(batch), batch["action"]
        policy.sample_chunks(context, SAMPLES, torch.randn(len(actions), SAMPLES, *actions.shape[1:]))
        module.velocity(context, torch.randn_like(actions), torch.rand(len(actions)))


class SideBySide(Callback):
    """After each validation of the callback's, times the bare calls."""

    def __init__(self, loader):
        self.loader, self.ratios = loader, []

    def on_train_batch_end(self, *_):
        self.start = time.perf_counter()

    def on_validation_end(self, trainer, module):
        ours = time.perf_counter() - self.start
        self.ratios.append(ours / fastest({"bare": lambda: bare_calls(module, self.loader)}, rounds=1)["bare"])


def held_out_ratio(width, batch_size, data):
    whole = data.val_dataloader()
    loader = DataLoader(range(2048), batch_size, collate_fn=whole.collate_fn)
    timer = SideBySide(loader)
    callbacks = [VLAEvalCallback(dataloader=loader, num_samples=SAMPLES), timer]
    schedule = {"max_steps": 15, "val_check_interval": 1, "check_val_every_n_epoch": None}
    Trainer(callbacks=callbacks, **schedule, **QUIET).fit(MiniVLA(width=width), data)
    return median(timer.ratios)


class Alternates(Callback):
    """Takes the callback out of the Trainer for a random half of the steps, so both kinds meet the same machine."""

    def __init__(self, callback):
        self.callback, self.seconds, self.last = callback, ([], []), time.perf_counter()

    def on_train_batch_end(self, trainer, *_):
        now, is_in = time.perf_counter(), self.callback in trainer.callbacks
        self.seconds[is_in].append(now - self.last)
        trainer.callbacks, self.last = random.choice([[self], [self.callback, self]]), now


def step_ratio(callback, data):
    timer = Alternates(callback)
    trainer = Trainer(max_steps=3000, val_check_interval=10**6, check_val_every_n_epoch=None, **QUIET)
    trainer.callbacks = [timer.callback, timer]
    trainer.fit(MiniVLA(), data)
    return median(timer.seconds[True]) / median(timer.seconds[False]), median(timer.seconds[False])


logging.disable(logging.INFO)
warnings.simplefilter("ignore")
torch.manual_seed(0)
demonstrations = TabletopData(demonstrations=100, held_out=70)
for width, batch_size in ((256, 128), (256, 16), (1024, 128)):
    ratio = held_out_ratio(width, batch_size, demonstrations)
    print(f"held-out pass / bare calls, width {width}, batches of {batch_size}: {ratio:.2f}", flush=True)
for callback in (VLAEvalCallback(), Callback()):
    ratio, seconds = step_ratio(callback, demonstrations)
    print(f"training step with / without {type(callback).__name__}(): {ratio:.4f}, of {1e3 * seconds:.1f} ms")
