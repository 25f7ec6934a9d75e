"""How much a watcher on a core of its own slows training. Needs Linux, and two cores.

The watcher is stopped and let go in turns of a second, so that steps with and without it meet the same machine. It gets
more checkpoints than it can evaluate, and so is never idle.
"""

import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_vla_eval import read_records
from lightning_vla_eval.minivla import MiniVLA, TabletopData

STEPS, TURN = 12_000, 50


class Alternates(Callback):
    def __init__(self, watcher):
        self.watcher, self.seconds, self.turns, self.start = watcher, ([], []), [], None

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step % TURN == 0:
            if self.start:
                self.seconds[self.is_running].append(time.perf_counter() - self.start)
            self.turns = self.turns or random.sample([False, True], 2)
            self.is_running = self.turns.pop()
            os.killpg(self.watcher.pid, signal.SIGCONT if self.is_running else signal.SIGSTOP)
            self.start = time.perf_counter()


def main(run):
    own, other, *_ = sorted(os.sched_getaffinity(0))
    command = [sys.executable, "-m", "lightning_vla_eval", "watch", run, "--config", "configs/minivla.yaml"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    watcher = subprocess.Popen(["taskset", "-c", str(other), *command], start_new_session=True, **quiet)
    os.sched_setaffinity(0, {own})
    torch.set_num_threads(1)
    timer, saver = Alternates(watcher), ModelCheckpoint(every_n_train_steps=TURN)
    try:
        logger = TensorBoardLogger(run, name="", version="")
        trainer = Trainer(max_steps=STEPS, callbacks=[timer, saver], logger=logger, enable_progress_bar=False)
        trainer.fit(MiniVLA(), TabletopData(200))
    finally:
        os.killpg(watcher.pid, signal.SIGKILL)
    without, beside = (np.array(each[5 : STEPS // TURN // 2 - 1]) for each in timer.seconds)
    error = (beside - without).std(ddof=1) / np.sqrt(len(without)) / without.mean()
    print(f"training with / without a busy watcher: {beside.mean() / without.mean():.4f} +/- {error:.4f}")
    print(f"a step takes {1e3 * without.mean() / TURN:.1f} ms; {len(read_records(Path(run, 'watch')))} were evaluated")


if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
