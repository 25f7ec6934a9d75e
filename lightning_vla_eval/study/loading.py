"""Brings a checkpoint to life as the callback would meet it: same Trainer plugins, same hooks, same data."""

import logging
import warnings
from importlib import import_module
from typing import Any

import pytorch_lightning
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_module

from lightning_vla_eval.callback.evaluator import Evaluator
from lightning_vla_eval.callback.patches import has_stock_hooks
from lightning_vla_eval.evaluation.isolation import kept_generators, seed_generators
from lightning_vla_eval.evaluation.team import Team
from lightning_vla_eval.policy.networks import networks_of
from lightning_vla_eval.policy.protocol import Policy
from lightning_vla_eval.study.checkpoints import Checkpoint, read_checkpoint
from lightning_vla_eval.study.plan import Plan

_CPU = torch.device("cpu")
#: Where a module swaps its averaged weights in.
_START_HOOKS = ("on_validation_start", "on_validation_epoch_start")


class _PolicyModule(LightningModule):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.networks, self._get_policy = torch.nn.ModuleList(networks_of(policy)), lambda: policy

    def configure_eval_policy(self) -> Policy:
        return self._get_policy()


class Loader:
    """Holds one model at a time. A run's checkpoints share one module and one held-out set."""

    def __init__(self) -> None:
        self._held: tuple[Checkpoint, Any, Evaluator] | None = None

    def load(self, plan: Plan, checkpoint: Checkpoint) -> Evaluator:
        """An evaluator of these weights, which lasts until the next call."""
        if self._held and self._held[0] == checkpoint:
            return self._held[2]
        with kept_generators(_CPU):
            if self._held and self._held[0].run == checkpoint.run and not plan.load and _is_reusable(self._held[1]):
                _, module, evaluator = self._held
            else:
                self._held = None  # frees the last model first
                module, evaluator = _build(plan, checkpoint)
            if plan.load is None:
                _restore(module, checkpoint)
            for hook in _START_HOOKS:
                getattr(module, hook)()
        self._held = checkpoint, module, evaluator
        return evaluator


def _is_reusable(module: Any) -> bool:
    """What a start hook did cannot be undone: the end hooks expect a validation loop's outputs."""
    return has_stock_hooks(module, _START_HOOKS)


def _build(plan: Plan, checkpoint: Checkpoint) -> tuple[Any, Evaluator]:
    config = plan.configs[checkpoint]
    # In LightningCLI's order, so that a random split holds out what it held out in training.
    seed = next((seed for seed in (checkpoint.training_seed, config.seed) if seed is not None), 0)
    seed_generators(seed, _CPU)
    module = _as_module(plan.load(checkpoint.path) if plan.load else config.model and config.model.build())
    data = config.data and config.data.build()
    settings = plan.settings(checkpoint)
    trainer = _own_trainer(module, plan, config.trainer)
    _attach(trainer, module, data, plan.team)
    return module, Evaluator(settings, trainer, module, plan.team)


def _own_trainer(module: Any, plan: Plan, options: dict[str, Any]) -> Trainer:
    """A Trainer of one device, which takes no notice of a launcher and prints nothing."""
    kind: Any = pytorch_lightning.Trainer if isinstance(module, pytorch_lightning.LightningModule) else Trainer
    environment = import_module(kind.__module__.replace("trainer.trainer", "plugins.environments")).LightningEnvironment
    devices: Any = 1
    if plan.accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available() and plan.team.size > 1:
        devices = [plan.team.local_rank % torch.cuda.device_count()]  # SLURM may show each task its own GPU alone
        torch.cuda.set_device(devices[0])
    log = rank_zero_module.log
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": plan.team.rank == 0}
        return kind(accelerator=plan.accelerator, devices=devices, plugins=[environment()], **quiet, **options)
    finally:
        log.setLevel(level)


def _as_module(loaded: Any) -> Any:
    if hasattr(loaded, "on_validation_start"):  # from either of Lightning's namespaces
        return loaded
    if not isinstance(loaded, Policy):
        raise ValueError(f"load must return a LightningModule or a Policy, got {type(loaded).__name__}.")
    return _PolicyModule(loaded)


def _attach(trainer: Trainer, module: Any, data: Any, team: Team) -> None:
    """The start of ``fit``. Its stage is the one that the callback saw, and the only one that every module knows."""
    trainer.strategy.connect(module)
    trainer._data_connector.attach_data(module, datamodule=data)
    module.log = module.log_dict = lambda *_, **__: None  # no loop is running
    parts = [module] if data is None else [data, module]
    preparing = [part for part in parts if not (team.local_rank if part.prepare_data_per_node else team.rank)]
    team.gather(lambda: len([part.prepare_data() for part in preparing]))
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
