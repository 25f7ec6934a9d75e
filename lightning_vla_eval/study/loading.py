"""Brings a checkpoint to life as the callback would meet it: same Trainer plugins, same hooks, same data."""

import logging
import warnings
from typing import Any

import pytorch_lightning
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_module

from lightning_vla_eval.callback.evaluator import Evaluator
from lightning_vla_eval.evaluation.isolation import kept_generators, seed_generators
from lightning_vla_eval.evaluation.team import ALONE
from lightning_vla_eval.policy.networks import networks_of
from lightning_vla_eval.policy.protocol import Policy
from lightning_vla_eval.study.checkpoints import Checkpoint, read_checkpoint
from lightning_vla_eval.study.plan import Plan

_CPU = torch.device("cpu")


class _PolicyModule(LightningModule):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.networks, self._get_policy = torch.nn.ModuleList(networks_of(policy)), lambda: policy

    def configure_eval_policy(self) -> Policy:
        return self._get_policy()


class Loader:
    """Holds one model at a time. A run's checkpoints share one module and one held-out set."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._held: tuple[Checkpoint, Any, Evaluator] | None = None

    def load(self, checkpoint: Checkpoint) -> Evaluator:
        """An evaluator of these weights, which lasts until the next call."""
        if self._held and self._held[0] == checkpoint:
            return self._held[2]
        with kept_generators(_CPU):
            if self._held and self._held[0].run == checkpoint.run and self._plan.load is None:
                _, module, evaluator = self._held
            else:
                self._held = None  # frees the last model first
                module, evaluator = self._build(checkpoint)
            if self._plan.load is None:
                _restore(module, checkpoint)
            # Where a module swaps its averaged weights in.
            module.on_validation_start()
            module.on_validation_epoch_start()
        self._held = checkpoint, module, evaluator
        return evaluator

    def _build(self, checkpoint: Checkpoint) -> tuple[Any, Evaluator]:
        plan, config = self._plan, self._plan.configs[checkpoint]
        # In LightningCLI's order, so that a random split holds out what it held out in training.
        seed = next((seed for seed in (checkpoint.training_seed, config.seed) if seed is not None), 0)
        seed_generators(seed, _CPU)
        module = _as_module(plan.load(checkpoint.path) if plan.load else config.model and config.model.build())
        data = config.data and config.data.build()
        settings = plan.settings(checkpoint)
        trainer = _quiet_trainer(module, accelerator=plan.accelerator, **config.trainer)
        _attach(trainer, module, data)
        return module, Evaluator(settings, trainer, module, ALONE)


def _quiet_trainer(module: Any, **options: Any) -> Trainer:
    """Without the lines on devices, which would come again for every run."""
    kind: Any = pytorch_lightning.Trainer if isinstance(module, pytorch_lightning.LightningModule) else Trainer
    log = rank_zero_module.log
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        return kind(devices=1, logger=False, enable_checkpointing=False, **options)
    finally:
        log.setLevel(level)


def _as_module(loaded: Any) -> Any:
    if hasattr(loaded, "on_validation_start"):  # from either of Lightning's namespaces
        return loaded
    if not isinstance(loaded, Policy):
        raise ValueError(f"load must return a LightningModule or a Policy, got {type(loaded).__name__}.")
    return _PolicyModule(loaded)


def _attach(trainer: Trainer, module: Any, data: Any) -> None:
    """The start of ``fit``. Its stage is the one that the callback saw, and the only one that every module knows."""
    trainer.strategy.connect(module)
    trainer._data_connector.attach_data(module, datamodule=data)
    module.log = module.log_dict = lambda *_, **__: None  # no loop is running
    parts = [module] if data is None else [data, module]
    for part in parts:
        part.prepare_data()
    for part in parts:
        part.setup("fit")
    module.configure_model()
    trainer.precision_plugin.convert_module(module).to(trainer.strategy.root_device)


def _restore(module: Any, checkpoint: Checkpoint) -> None:
    contents, data = read_checkpoint(checkpoint.path), module.trainer.datamodule
    module.on_load_checkpoint(contents)
    try:
        module.load_state_dict(contents["state_dict"], strict=module.strict_loading)
    except RuntimeError as error:
        raise ValueError(f"{checkpoint.path} does not fit the config's model. {error}") from None
    if data is not None and type(data).__qualname__ in contents:
        data.load_state_dict(contents[type(data).__qualname__])
    saved = {key: value for key, value in contents.get("hyper_parameters", {}).items() if not key.startswith("_")}
    for key, value in saved.items():
        if isinstance(value, str | int | float) and module.hparams.get(key, value) != value:
            warnings.warn(
                f"Run {checkpoint.run} was trained with {key}={value!r}, but is scored with the config's "
                f"{module.hparams[key]!r}.",
                stacklevel=2,
            )
