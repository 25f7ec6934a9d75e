"""Builds a checkpoint's module anew, and evaluates it inside a real ``Trainer.validate``, as training did."""

import json
import logging
import random
import signal
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any, TypeVar
from unittest.mock import patch

import numpy as np
import pytorch_lightning
import torch
from lightning.pytorch import Callback, LightningModule

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.evaluation import Evaluator, RolloutRunner
from lightning_vla_eval.evaluation.inference import InferenceContext, isolate_rng, no_progress, progress_bar, seed_rng
from lightning_vla_eval.evaluation.trainer import NoBatches, module_policy, overrides
from lightning_vla_eval.policy.protocol import Policy, networks_of
from lightning_vla_eval.study.checkpoints import Checkpoint, callback_state, read_checkpoint
from lightning_vla_eval.study.plan import Plan

T = TypeVar("T")
Work = Callable[[Evaluator, Policy, InferenceContext], T]
_OtherCallback: Any = pytorch_lightning.Callback


@dataclass
class _Shared:
    """What the checkpoints of one config and training seed share: the data, which may take long to set up."""

    key: str
    evaluator: Evaluator
    make_policy: Callable[[Any], Policy] | None
    has_own_loader: bool
    data: Any
    #: The RNG state once the data was set up, which the module's ``setup`` goes on from.
    rng_state: tuple[Any, ...] | None = None


class CheckpointLoader:
    """Runs work on one checkpoint at a time, each with a module of its own. All share the runner's workers."""

    def __init__(self, runner: RolloutRunner | None) -> None:
        self._runner = runner
        self._shared: _Shared | None = None

    def run(self, plan: Plan, checkpoint: Checkpoint, work: Work[T]) -> T:
        """Call ``work(evaluator, policy, context)`` at the point of a validation where the callback evaluates."""
        config = plan.configs[checkpoint]
        seed = next((seed for seed in (checkpoint.training_seed, config.seed) if seed is not None), 0)
        key = json.dumps([plan.settings(checkpoint), seed])
        with isolate_rng():
            # In LightningCLI's order, so that a random split holds out what it held out in training.
            seed_rng(seed)
            module = _as_module(plan.load(checkpoint.path) if plan.load else config.model and config.model.build())
            if self._shared is None or self._shared.key != key:
                self._shared, data, callback = None, config.data and config.data.build(), config.build_callback()
                limit = config.trainer.get("limit_val_batches")
                changes = {} if plan.max_examples is None else {"max_examples": plan.max_examples}
                evaluator = callback.make_evaluator(
                    distributed=plan.team, max_batches=limit if isinstance(limit, int) else None, **changes
                )
                evaluator.runner = self._runner
                self._shared = _Shared(key, evaluator, callback.policy, evaluator.dataloader is not None, data)
            return _Validation(plan, checkpoint, self._shared, work).run(module)


class _Validation(Callback, _OtherCallback):
    """One ``Trainer.validate`` without batches, in which the module starts as it does in ``fit``."""

    def __init__(self, plan: Plan, checkpoint: Checkpoint, shared: _Shared, work: Work[Any]) -> None:
        self._plan, self._checkpoint, self._shared, self._work = plan, checkpoint, shared, work
        self._handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        self._until_validation = ExitStack()
        self._results: list[Any] = []
        self._error: BaseException | None = None

    def run(self, module: Any) -> Any:
        with ExitStack() as undo:
            for log in map(logging.getLogger, ("lightning.pytorch", "pytorch_lightning", "lightning.fabric")):
                undo.callback(log.setLevel, log.level)
                log.setLevel(max(log.level, logging.WARNING))
            trainer = _make_trainer(module, self._plan, self._plan.configs[self._checkpoint].trainer, self)
            undo.callback(self._restore_signal_handlers)
            # "fit" is the stage that training set up, and the only one that every module knows.
            hooks = patch.multiple(
                module, setup=partial(_for_fit, module.setup), prepare_data=_nothing, validation_step=_nothing
            )
            undo.enter_context(self._until_validation).enter_context(hooks)
            undo.enter_context(patch.object(trainer.strategy, "setup", partial(self._restore, trainer.strategy.setup)))
            try:
                trainer.validate(module, NoBatches(), verbose=False)
            except SystemExit as exit:  # Lightning turns Ctrl-C into it
                raise (self._error or exit) from None
            except Exception:
                if not self._results:  # or else an end hook has missed a validation step's outputs, which is harmless
                    raise
        return self._results[0]

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        shared, ranks = self._shared, self._plan.team
        if (data := shared.data) is not None:
            trainer.datamodule, data.trainer = data, trainer
        if shared.rng_state is None:
            # Each rank has a Trainer of its own, which would prepare the data on all of them.
            parts = [
                each
                for each in (data, pl_module)
                if each and not (ranks.local_rank if each.prepare_data_per_node else ranks.rank)
            ]
            ranks.gather(lambda: len([type(part).prepare_data(part) for part in parts]))
            if data is not None:
                data.setup("fit")
                data.teardown = _nothing  # the next checkpoint needs it too
            shared.rng_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
        for set_state, state in zip(
            (random.setstate, np.random.set_state, torch.set_rng_state), shared.rng_state, strict=True
        ):
            set_state(state)  # type: ignore[operator]

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._until_validation.close()

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._restore_signal_handlers()  # Lightning's would put off a SIGTERM until all the work is done
        with module_policy(trainer, self._shared.make_policy) as (policy, context):
            context = replace(context, progress=no_progress if self._plan.team.rank else progress_bar)
            self._results.append(self._work(self._shared.evaluator, policy, context))

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._error = exception

    def _restore(self, setup_strategy: Callable[[Any], None], trainer: Any) -> None:
        """Once the module is on its device: start it as ``fit`` does, and then load what training made of it."""
        setup_strategy(trainer)
        module, data, evaluator = trainer.lightning_module, self._shared.data, self._shared.evaluator
        contents = {} if self._plan.load else read_checkpoint(self._checkpoint.path)
        _start_as_in_fit(module, keep_weights=not contents)
        if contents:
            _load(module, data, contents, self._checkpoint)
        restore_progress = partial(_restore_progress, trainer, contents)
        if trainer.reload_dataloaders_every_n_epochs:  # otherwise the loaders are those of the first epoch
            restore_progress()
        source, state = data or module, callback_state(contents, self._plan.name)
        if evaluator.max_examples != 0:
            if not self._shared.has_own_loader and overrides(source, "val_dataloader"):
                evaluator.dataloader = source.val_dataloader()
            if state.get("leak"):
                evaluator.warn_once("leak", f"When {self._checkpoint.path} was trained: {state['leak']}")
            # Where `setup` has not built the training set, asking for it could take longer than the evaluation.
            is_built = overrides(type(source), "setup") and overrides(source, "train_dataloader")
            if "leak" not in state and is_built and evaluator.training_dataloader is None:
                with suppress(OSError):  # this machine may hold the held-out data alone
                    evaluator.training_dataloader = source.train_dataloader()
        restore_progress()

    def _restore_signal_handlers(self) -> None:
        for number, handler in self._handlers.items():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)


class _PolicyModule(LightningModule):
    """Holds a bare policy, so that a Trainer moves and casts its networks."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.networks, self.configure_eval_policy = torch.nn.ModuleList(networks_of(policy)), lambda: policy


def _as_module(loaded: Any) -> Any:
    if hasattr(loaded, "on_validation_start"):  # from either of Lightning's namespaces
        return loaded
    if not isinstance(loaded, Policy):
        raise InputError(f"load must return a LightningModule or a Policy, got {type(loaded).__name__}.")
    return _PolicyModule(loaded)


def _make_trainer(module: Any, plan: Plan, options: dict[str, Any], callback: Callback) -> Any:
    """A Trainer of the module's namespace on one device, which takes no notice of a launcher and prints nothing."""
    namespace = "pytorch_lightning" if isinstance(module, pytorch_lightning.LightningModule) else "lightning.pytorch"
    devices: Any = 1
    if plan.accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available() and plan.team.size > 1:
        devices = [plan.team.local_rank % torch.cuda.device_count()]  # SLURM may show each task its own GPU alone
        torch.cuda.set_device(devices[0])
    return import_module(namespace).Trainer(
        **options | {"limit_val_batches": 1.0, "accelerator": plan.accelerator, "devices": devices},
        plugins=[import_module(f"{namespace}.plugins.environments").LightningEnvironment()],
        logger=import_module(f"{namespace}.loggers.logger").DummyLogger(),  # a hook may use self.logger
        callbacks=[callback],
        enable_checkpointing=False,
        enable_progress_bar=False,
        inference_mode=False,
    )


def _start_as_in_fit(module: Any, keep_weights: bool) -> None:
    """Call the hooks in which a module sets up what its checkpoints lack, such as a normaliser."""
    hooks = [hook for hook in ("on_fit_start", "on_train_start") if overrides(module, hook)]
    loaded = (
        {name: value.to("cpu", copy=True) for name, value in module.state_dict().items() if torch.is_tensor(value)}
        if hooks and keep_weights
        else {}
    )
    for hook in hooks:
        try:
            getattr(module, hook)()
        except Exception as error:  # it may need an optimizer, or another part of a Trainer that trains
            message = f"{type(module).__name__}.{hook} raised {error!r} outside of training."
            warnings.warn(f"{message} If the policy needs what it sets up, the scores are wrong.", stacklevel=1)
    if loaded:
        module.load_state_dict(loaded, strict=False)


def _load(module: Any, data: Any, contents: dict[str, Any], checkpoint: Checkpoint) -> None:
    module.on_load_checkpoint(contents)
    try:
        module.load_state_dict(contents["state_dict"], strict=module.strict_loading)
    except RuntimeError as error:
        raise InputError(f"{checkpoint.path} does not fit the config's model. {error}") from None
    if data is not None and type(data).__qualname__ in contents:
        data.load_state_dict(contents[type(data).__qualname__])
    for key, value in contents.get("hyper_parameters", {}).items():
        if not key.startswith("_") and isinstance(value, str | int | float) and module.hparams.get(key, value) != value:
            warnings.warn(
                f"Run {checkpoint.run} was trained with {key}={value!r}, but is scored with the config's "
                f"{module.hparams[key]!r}.",
                stacklevel=2,
            )


def _restore_progress(trainer: Any, contents: dict[str, Any]) -> None:
    """Give the Trainer the checkpoint's ``global_step`` and ``current_epoch``, which a policy may depend on."""
    if progress := contents.get("loops", {}).get("fit_loop"):
        trainer.fit_loop.load_state_dict(progress)


def _for_fit(hook: Callable[[str], None], stage: str) -> None:
    hook("fit")


def _nothing(*_: Any, **__: Any) -> None:
    """A hook that does nothing, and that pickles."""
