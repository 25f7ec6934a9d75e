"""Reads a run's recipe from its Trainer: the settings that decide what is trained."""

import inspect
import os
import re
from typing import Any

from lightning.fabric.utilities.data import sized_len

from lightning_vla_eval.evaluation.held_out.loaders import flatten_loaders
from lightning_vla_eval.records.recipes import EXAMPLES, as_recipe

_OF_AN_OPTIMIZER = ("lr", "weight_decay", "betas", "momentum")
_CHANGES_WEIGHTS = re.compile("EMA|Ema|Averag|Prun|Finetun|Accumulation")


def recipe_of(trainer: Any) -> dict[str, Any]:
    """The settings of the module and the data module, and those of the training that is about to start."""
    module, loaders = trainer.lightning_module, flatten_loaders(trainer.train_dataloader)
    recipe = _settings_of(module, "model") | _settings_of(trainer.datamodule, "data")
    sizes = [sized_len(getattr(loader, "dataset", None)) for loader in loaders]
    batch_size = sum(getattr(loader, "batch_size", None) or 0 for loader in loaders)
    optimizers = {
        f"optimizer{index or ''}": {"class": type(each)}
        | {key: value for key, value in getattr(each, "defaults", {}).items() if key in _OF_AN_OPTIMIZER}
        for index, each in enumerate(trainer.optimizers)
    }
    schedulers = [type(config.scheduler) for config in trainer.lr_scheduler_configs]
    training = {
        "batch_size": batch_size * trainer.world_size * trainer.accumulate_grad_batches,
        "precision": trainer.precision,
        "gradient_clip_val": trainer.gradient_clip_val,
        "callbacks": sorted(filter(_CHANGES_WEIGHTS.search, (type(each).__name__ for each in trainer.callbacks))),
        "schedulers": schedulers,
        # The length shapes a schedule. Without one, a longer run only goes on from where a shorter one ends.
        **({"max_steps": trainer.max_steps, "max_epochs": trainer.max_epochs} if schedulers else {}),
        "parameters": sum(weight.numel() for weight in module.parameters()),
        "trained_parameters": sum(weight.numel() for weight in module.parameters() if weight.requires_grad),
    }
    recipe |= {EXAMPLES: sum(filter(None, sizes))} | as_recipe(optimizers | {"trainer": training})
    return recipe | {"seed_everything": os.environ.get("PL_GLOBAL_SEED")}


def _settings_of(part: Any, prefix: str) -> dict[str, Any]:
    """Its class and hyperparameters. Many save none, but keep their arguments as attributes."""
    if part is None:
        return {}
    kept = {name: vars(part)[name] for name in inspect.signature(type(part).__init__).parameters if name in vars(part)}
    return as_recipe({"class": type(part)} | kept | dict(part.hparams), prefix)
