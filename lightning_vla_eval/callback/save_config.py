"""Saves the config of ``fit`` in the run's folder, so that each checkpoint leads to the config that trained it."""

from contextlib import ExitStack
from typing import Any

import pytorch_lightning
import torch
import yaml
from lightning.pytorch import Callback

from lightning_vla_eval.callback.tracker import RunTracker
from lightning_vla_eval.records.configs import save_config
from lightning_vla_eval.records.recipes import as_recipe

_OtherCallback: Any = pytorch_lightning.Callback


class SaveConfig(Callback, _OtherCallback):
    """Takes the place of Lightning's ``SaveConfigCallback``. It also records the run where no other callback does."""

    def __init__(self, parser: Any, config: Any) -> None:
        seed = config.get("seed_everything")
        self._text, self._seed = (
            parser.dump(config, skip_none=False),
            seed if type(seed) is int else torch.initial_seed(),
        )
        self._undo = ExitStack()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        tracker, config = RunTracker.of(trainer, self._seed, self._undo), yaml.safe_load(self._text)
        tracker.seed = self._seed
        for part in ("model", "data", "optimizer", "lr_scheduler"):
            tracker.settings |= as_recipe((config.get(part) or {}).get("init_args", {}), part.removeprefix("lr_"))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.is_global_zero:
            tracker = RunTracker.of(trainer, self._seed, self._undo)
            save_config(tracker.folder, tracker.origin.branch.id, self._text)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._undo.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._undo.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_undo": ExitStack()}  # a data module takes its Trainer along to spawned workers
