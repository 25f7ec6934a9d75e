"""Builds a checkpoint's module and data anew, and evaluates it inside a real ``Trainer.validate``.

The patches here are on public methods, and on objects that were built for this one checkpoint.
"""

import gc
import logging
import os
import signal
import tempfile
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any, TypeVar
from unittest.mock import patch

import pytorch_lightning
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.accelerators import AcceleratorRegistry

from lightning_vla_eval._arguments import InputError, check_choice, lightning_namespace
from lightning_vla_eval.evaluation import Evaluator, RolloutRunner
from lightning_vla_eval.evaluation.inference import InferenceContext, isolate_rng, no_progress, progress_bar, seed_rng
from lightning_vla_eval.evaluation.trainer import NoBatches, is_automatic, module_policy, overrides
from lightning_vla_eval.policy.checkpoints import callback_state
from lightning_vla_eval.policy.protocol import Policy, networks_of
from lightning_vla_eval.policy.weights import StaleCopies, stale_copy_caution
from lightning_vla_eval.records.types import as_stored
from lightning_vla_eval.study.checkpoints import Checkpoint, peek, read_checkpoint
from lightning_vla_eval.study.plan import Plan
from lightning_vla_eval.study.restoring import check_loaded, restore

T = TypeVar("T")
Work = Callable[[Evaluator, Policy, InferenceContext], T]
_OtherCallback: Any = pytorch_lightning.Callback


class CheckpointLoader:
    """Runs work on one checkpoint at a time. They share the runner's workers, and nothing of their models or data."""

    def __init__(self, runner: RolloutRunner | None) -> None:
        self._runner = runner
        self._findings: dict[str, str] = {}  # shared, so that each warning is given once

    def run(self, plan: Plan, checkpoint: Checkpoint, work: Work[T]) -> T:
        """Call ``work(evaluator, policy, context)`` at the point of a validation where the callback evaluates."""
        # A module and its Trainer refer to each other, so only a collection frees the weights. It takes a tenth of a
        # second unless it can skip the older objects.
        gc.freeze()
        try:
            with isolate_rng():
                return self._build_and_run(plan, checkpoint, work)
        finally:
            gc.collect()
            gc.unfreeze()

    def _build_and_run(self, plan: Plan, checkpoint: Checkpoint, work: Work[T]) -> T:
        config = plan.configs[checkpoint]
        # In LightningCLI's order, so that a random split holds out what it held out in training.
        seed_rng(next((seed for seed in (checkpoint.training_seed, config.seed) if seed is not None), 0))
        checkpoint.check_unchanged()
        try:
            read = peek if plan.load else read_checkpoint
            contents = {} if checkpoint.is_served else read(checkpoint.path)
            module = _as_module(plan.load(checkpoint.path) if plan.load else config.model and config.model.build())
        finally:  # a write in between is also the cause of any error here
            checkpoint.check_unchanged()
        data, callback = config.data and config.data.build(), config.build_callback()
        limit = config.trainer.get("limit_val_batches")
        changes = {"max_batches": limit if isinstance(limit, int) else None, "distributed": plan.team}
        changes |= {} if plan.max_examples is None else {"max_examples": plan.max_examples}
        evaluator = callback.make_evaluator(**changes)
        evaluator.runner, evaluator.findings = self._runner, self._findings
        if self._runner:
            self._runner.findings.clear()
        _use_scale_of_run(evaluator, callback_state(contents, plan.name), plan, callback.action_scale)
        try:
            make_policy = None if checkpoint.is_served else callback.policy
            validation = _Validation(plan, checkpoint, contents, evaluator, make_policy, work)
            del contents  # so that its weights are freed once they are loaded
            return validation.run(module, data)
        finally:
            evaluator.forget_data()


class _Validation(Callback, _OtherCallback):
    """One ``Trainer.validate`` without batches, in which the module starts as it does in ``fit``."""

    def __init__(
        self,
        plan: Plan,
        checkpoint: Checkpoint,
        contents: dict[str, Any],
        evaluator: Evaluator,
        make_policy: Any,
        work: Work[Any],
    ) -> None:
        self._plan, self._checkpoint, self._evaluator = plan, checkpoint, evaluator
        self._contents, self._make_policy, self._work = contents, make_policy, work
        self._handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        self._until_validation, self._until_done = ExitStack(), ExitStack()
        self._results: list[Any] = []
        self._error: BaseException | None = None

    def run(self, module: Any, data: Any) -> Any:
        """Validate, and return what the work gave."""
        ranks = self._plan.team
        with self._until_done as undo, self._until_validation as early:
            undo.callback(self._restore_signal_handlers)
            for log in map(logging.getLogger, ("lightning.pytorch", "pytorch_lightning", "lightning.fabric")):
                undo.callback(log.setLevel, log.level)
                log.setLevel(max(log.level, logging.WARNING))
            trainer = _make_trainer(
                module, self._plan, self._checkpoint, self, undo.enter_context(tempfile.TemporaryDirectory())
            )
            for part in (module,) if data is None else (data, module):
                part.trainer = trainer
                # Each rank has a Trainer of its own, which would prepare the data on all of them.
                is_preparer = not (ranks.local_rank if part.prepare_data_per_node else ranks.rank)
                ranks.gather(part.prepare_data if is_preparer else _nothing)
                # "fit" is the stage that training set up, and the only one that every module knows.
                early.enter_context(patch.multiple(part, setup=partial(_for_fit, part.setup), prepare_data=_nothing))
                undo.enter_context(patch.object(part, "teardown", partial(_for_fit, part.teardown)))
            early.enter_context(patch.multiple(module, validation_step=_nothing, configure_callbacks=_nothing))
            early.enter_context(patch.object(trainer.strategy, "setup", partial(self._restore, trainer.strategy.setup)))
            # Outside an interactive job, Lightning would load a checkpoint that a requeue left in the working folder.
            early.enter_context(patch.dict(os.environ, SLURM_JOB_NAME="interactive"))
            try:
                trainer.validate(module, datamodule=data, verbose=False)
            except SystemExit as exit:  # Lightning turns Ctrl-C into it
                raise (self._error or exit) from None
            except Exception:
                if not self._results:  # or else an end hook has missed a validation step's outputs, which is harmless
                    raise
        return self._results[0]

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._until_validation.close()
        self._restore_signal_handlers()  # Lightning's would put off a SIGTERM until all the work is done
        if trainer.received_sigterm:
            signal.raise_signal(signal.SIGTERM)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        with module_policy(trainer, self._make_policy) as (policy, context), self._copies.in_use() as stale_layers:
            context = replace(context, progress=no_progress if self._plan.team.rank else progress_bar)
            self._results.append(self._work(self._evaluator, policy, context))
        if stale_layers:
            self._evaluator.add_caution("stale weights", stale_copy_caution(stale_layers))
        # The end hooks have no outputs to work on. As in a sanity check at step 0, what they write for a step then
        # replaces nothing that training wrote.
        trainer.fit_loop.load_state_dict(self._no_progress)
        trainer.sanity_checking = True
        self._until_done.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._error = exception

    def _restore(self, setup_strategy: Callable[[Any], None], trainer: Any) -> None:
        """Once the module is on its device: start it as ``fit`` does, and then load what training made of it."""
        setup_strategy(trainer)
        module, evaluator = trainer.lightning_module, self._evaluator
        source = module if trainer.datamodule is None else trainer.datamodule
        evaluator.training_dataloader = _start_as_in_fit(trainer, source, with_hooks=not self._plan.load)
        contents, self._contents = self._contents, {}
        self._copies = StaleCopies(module)
        data, load = trainer.datamodule, self._plan.load
        for caution in check_loaded(module, contents) if load else restore(module, data, self._checkpoint, contents):
            evaluator.add_caution(caution, caution)
        self._no_progress = trainer.fit_loop.state_dict()
        progress = contents.get("loops", {}).get("fit_loop", self._no_progress)
        # Unless it reloads them, training has the loaders of its first epoch.
        trainer.fit_loop.load_state_dict(progress if trainer.reload_dataloaders_every_n_epochs else self._no_progress)
        if evaluator.max_examples != 0:
            if evaluator.dataloader is None and overrides(source, "val_dataloader"):
                evaluator.dataloader = source.val_dataloader()
            if leak := callback_state(contents, self._plan.name).get("leak"):
                evaluator.add_caution("leak", leak)
        trainer.fit_loop.load_state_dict(progress)  # a policy may depend on global_step or current_epoch
        self._until_validation.enter_context(patch.object(source, "val_dataloader", _no_batches))
        self._until_validation.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # Lightning's remarks on that loader

    def _restore_signal_handlers(self) -> None:
        for number, handler in self._handlers.items():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)


class _PolicyModule(LightningModule):
    """Holds a bare policy, so that a Trainer moves and casts its networks."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.networks, self.configure_eval_policy = torch.nn.ModuleList(networks_of(policy)), lambda: policy


def _use_scale_of_run(evaluator: Evaluator, state: dict[str, Any], plan: Plan, given: object) -> None:
    """Score in the scale that the run began with, unless a config that the user has named gives another."""
    if (
        is_automatic(given)
        or not (plan.config and plan.config.is_file())
        or as_stored(given) == state.get("action_scale")
    ):
        evaluator.scales = dict(state.get("scales", {}))
    if is_automatic(given) and (plan.keeps_units or (state and "branch" not in state)):
        evaluator.action_scale = None  # the default of format 1


def _as_module(loaded: Any) -> Any:
    if hasattr(loaded, "on_validation_start"):  # from either of Lightning's namespaces
        return getattr(loaded, "_orig_mod", loaded)  # torch.compile's wrapper does not pass patches on
    if not isinstance(loaded, Policy):
        raise InputError(f"load must return a LightningModule or a Policy, got {type(loaded).__name__}.")
    return _PolicyModule(loaded)


def _make_trainer(module: Any, plan: Plan, checkpoint: Checkpoint, callback: Callback, scratch: str) -> Any:
    """A Trainer of the module's namespace on one device. It takes no notice of a launcher, and logs to nowhere."""
    namespace = lightning_namespace(type(module))
    devices: Any = 1
    if plan.accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available() and plan.team.size > 1:
        devices = [plan.team.local_rank % torch.cuda.device_count()]  # SLURM may show each task its own GPU alone
        torch.cuda.set_device(devices[0])
    check_choice("accelerator", plan.accelerator, ["auto", "gpu", *AcceleratorRegistry.available_accelerators()])
    config, logger = plan.configs[checkpoint], import_module(f"{namespace}.loggers.logger").DummyLogger
    return import_module(namespace).Trainer(
        **{"max_epochs": -1} | config.schedule,  # estimated_stepping_batches needs it, and only `fit` sets it
        precision=config.trainer.get("precision"),
        accelerator=plan.accelerator,
        devices=devices,
        plugins=[import_module(f"{namespace}.plugins.environments").LightningEnvironment()],
        logger=type("DummyLogger", (logger,), {"log_dir": scratch, "save_dir": scratch})(),  # hooks may use these
        callbacks=[callback],
        enable_checkpointing=False,
        enable_progress_bar=False,
        inference_mode=False,
    )


def _start_as_in_fit(trainer: Any, source: Any, with_hooks: bool) -> Any:
    """Run the parts of ``fit``'s start that set up what checkpoints lack, such as a normaliser.

    Returns:
        The training loader, where it has been built.
    """
    module, loader = trainer.lightning_module, None

    def call(hook: str) -> None:
        try:
            with patch.multiple(module, log=_nothing, log_dict=_nothing):  # no loop is running
                getattr(module, hook)()
        except Exception as error:  # it may need an optimizer, or another part of a Trainer that trains
            name = f"{type(module).__name__}.{hook}"
            warnings.warn(
                f"{name} raised {error!r} outside of training. Check that the policy does not need it.", stacklevel=1
            )

    if with_hooks:
        call("on_fit_start")
    with suppress(Exception):  # this machine may lack the training data, or the process group that its sampler needs
        if with_hooks and overrides(module, "on_train_start"):
            trainer.fit_loop.setup_data()
            loader = trainer.train_dataloader
        elif overrides(type(source), "setup"):  # otherwise, building it could take longer than the evaluation
            loader = source.train_dataloader()
    if with_hooks:
        call("on_train_start")
    return loader


def _for_fit(hook: Callable[[str], None], stage: str) -> None:
    hook("fit")


def _no_batches() -> NoBatches:
    return NoBatches()


def _nothing(*_: Any, **__: Any) -> None:
    """A hook that does nothing, and that pickles."""
