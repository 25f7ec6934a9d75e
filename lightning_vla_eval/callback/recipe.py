"""Reads a run's recipe from its Trainer: the settings that decide what is trained."""

import inspect
import os
import re
from typing import Any

from lightning.fabric.utilities.data import sized_len
from torch.nn.parameter import is_lazy

from lightning_vla_eval.evaluation.held_out.loaders import flatten_loaders
from lightning_vla_eval.records.recipes import EXAMPLES, as_recipe

#: The learning rates of an optimizer's parameter groups. A resume loads them, as far as a schedule has brought them.
GROUP_RATES = "group_lrs"
_OF_A_TRAINER = ("precision", "gradient_clip_val", "limit_train_batches", "overfit_batches")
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
        | {GROUP_RATES: [group.get("initial_lr", group.get("lr")) for group in each.param_groups]}
        for index, each in enumerate(trainer.optimizers)
    }
    schedulers = {
        f"scheduler{index or ''}": {"class": type(config.scheduler)} | _kept_arguments(config.scheduler)
        for index, config in enumerate(trainer.lr_scheduler_configs)
    }
    training = {name: getattr(trainer, name) for name in _OF_A_TRAINER} | {
        "batch_size": batch_size * trainer.world_size * trainer.accumulate_grad_batches,
        "callbacks": sorted(filter(_CHANGES_WEIGHTS.search, (type(each).__name__ for each in trainer.callbacks))),
    }
    if schedulers:  # the length shapes a schedule, while without one a longer run only goes on from a shorter one
        training |= {"max_steps": trainer.max_steps, "max_epochs": trainer.max_epochs}
    if not any(map(is_lazy, weights := list(module.parameters()))):
        training["parameters"] = sum(weight.numel() for weight in weights)
        training["trained_parameters"] = sum(weight.numel() for weight in weights if weight.requires_grad)
    recipe |= {EXAMPLES: sum(filter(None, sizes))} | as_recipe(optimizers | schedulers | {"trainer": training})
    return recipe | {"seed_everything": os.environ.get("PL_GLOBAL_SEED")}


def _settings_of(part: Any, prefix: str) -> dict[str, Any]:
    """Its class and hyperparameters. Many save none, but keep their arguments as attributes."""
    return {} if part is None else as_recipe({"class": type(part)} | _kept_arguments(part) | dict(part.hparams), prefix)


def _kept_arguments(part: object) -> dict[str, Any]:
    names = inspect.signature(type(part).__init__).parameters.keys() - {"optimizer", "last_epoch", "verbose"}
    return {name: value for name, value in getattr(part, "__dict__", {}).items() if name in names}
