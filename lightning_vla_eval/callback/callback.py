"""Lightning's hooks around an :class:`Evaluator`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal

import pytorch_lightning
import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Callback
from torchmetrics import Metric

from lightning_vla_eval._arguments import InputError, is_a
from lightning_vla_eval.callback import _lightning, monitors
from lightning_vla_eval.callback.logged_keys import LoggedKeys
from lightning_vla_eval.callback.weights import ScoredWeights
from lightning_vla_eval.evaluation import DistributedContext, Evaluator, Example, Result, Rollouts
from lightning_vla_eval.evaluation.held_out.loaders import flatten_loaders
from lightning_vla_eval.evaluation.inference import isolate_rng
from lightning_vla_eval.evaluation.result import Mode
from lightning_vla_eval.evaluation.trainer import module_policy, overrides
from lightning_vla_eval.policy.checkpoints import OTHER_WEIGHTS_SCORED, warn_if_marked
from lightning_vla_eval.policy.protocol import networks_of
from lightning_vla_eval.records.types import Evaluation, new_run_id
from lightning_vla_eval.report.tensorboard import add_wilson_bands
from lightning_vla_eval.report.writer import RunWriter, or_warn

_UNSUPPORTED = ("DeepSpeedStrategy", "XLAStrategy", "XLAFSDPStrategy")
# Both namespaces' Trainers check that a callback is of their own class.
_OtherCallback: Any = pytorch_lightning.Callback


@dataclass
class _Run:
    """What lasts for one call of ``fit`` or ``validate``."""

    evaluator: Evaluator
    writer: RunWriter
    keys: LoggedKeys
    #: The keys that can be monitored, once the start-up check has run.
    modes: dict[str, Mode] | None = None
    #: The keys that others logged in the sanity check, if it ran.
    others_keys: set[str] | None = None
    has_started: bool = False
    is_over: bool = False
    loaded_step: int | None = None
    result: Result = field(default_factory=Result)
    weights: ScoredWeights | None = None


class VLAEvalCallback(Callback, _OtherCallback):
    """At each validation, scores a policy on held-out demonstrations and plays it in a simulator.

    It logs the ``val/`` and ``rollout/`` keys of an :class:`Evaluator`, which ``ModelCheckpoint`` and ``EarlyStopping``
    can monitor, and writes records that ``report`` reads. A module needs no validation loop of its own.

    Args:
        policy: ``policy(module) -> Policy``; by default the module's ``configure_eval_policy()``.
        dataloader: the held-out data, or a list of loaders; by default the Trainer's validation data.
        unpack: ``unpack(batch) -> Example``; the default reads ``(observation, actions)`` pairs and LeRobot's dicts.
        num_samples: chunks drawn for each observation.
        max_examples: the size of the held-out subset. ``None`` takes all, and 0 leaves the held-out pass out.
        rollouts: what to play in a simulator, by default on the ``"validation"`` split.
        name: put before each key, as in ``<name>/rollout/score``, so that several callbacks can run together.
        seed: picks the held-out subset and its noise.
        action_scale: what each action dimension is divided by before it is scored, or ``"std"``.
        action_groups: named lists of action dimensions, each of which gets an energy score of its own.
        executed: the first steps of a chunk that get an energy score of their own.
        metrics: torchmetrics of your own with ``update(samples, target, mask)``, each logged as ``val/<name>``.

    Attributes:
        last_evaluation: the latest rollouts, with their episodes, step and protocol.

    Example:
        >>> from lightning.pytorch.callbacks import ModelCheckpoint
        >>> from lightning_vla_eval.suites import Tabletop
        >>> callbacks = [
        ...     VLAEvalCallback(rollouts=Rollouts(Tabletop(), episodes=50)),
        ...     ModelCheckpoint(monitor="rollout/score", mode="max"),
        ... ]
    """

    def __init__(
        self,
        policy: Callable[[Any], Any] | None = None,
        *,
        dataloader: Any = None,
        unpack: Callable[[Any], Example] | None = None,
        num_samples: int = 8,
        max_examples: int | None = 2048,
        rollouts: Rollouts | None = None,
        name: str | None = None,
        seed: int = 0,
        action_scale: Sequence[float] | Literal["std"] | None = None,
        action_groups: Mapping[str, Sequence[int]] | None = None,
        executed: int | None = None,
        metrics: Mapping[str, Metric] | None = None,
    ) -> None:
        if policy is not None and (not callable(policy) or isinstance(policy, torch.nn.Module)):
            raise TypeError(f"policy must be a function from the module to a Policy, got {type(policy).__name__}.")
        data = {"dataloader": dataloader, "unpack": unpack, "max_examples": max_examples, "seed": seed}
        scores = {
            "action_scale": action_scale,
            "action_groups": action_groups,
            "executed": executed,
            "metrics": metrics,
        }
        self._arguments: dict[str, Any] = (
            data | scores | {"num_samples": num_samples, "rollouts": rollouts, "name": name}
        )
        self.make_evaluator()  # a bad argument should fail here
        self.policy, self.name = policy, name
        self.last_evaluation: Evaluation | None = None
        self._state: dict[str, Any] = {}
        self._run: _Run | None = None
        # Of a Trainer's callbacks of this class, the first holds these for all.
        self._undo: ExitStack | None = None
        self._dummy_loop: _lightning.DummyLoop | None = None

    def make_evaluator(self, **changes: Any) -> Evaluator:
        """An :class:`Evaluator` with this callback's arguments, apart from ``changes``. The commands use it too."""
        return Evaluator(**self._arguments | changes)

    @cached_property  # Lightning reads it at every hook
    def state_key(self) -> str:
        return self._generate_state_key(name=self.name)

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what belongs to a running Trainer, so that a module which holds the callback can be pickled."""
        own = {name: value for name, value in vars(self).items() if name not in ("log", "log_dict")}
        return own | {"_run": None, "_undo": None, "_dummy_loop": None}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # Handing over `log` is the Trainer's only contact with a callback before it turns away a module without a
        # validation_step, so the dummy loop has to be added here.
        trainer: Any = getattr(getattr(value, "__self__", None), "trainer", None) if name == "log" else None
        if trainer is not None and trainer.state.fn in ("fit", "validate") and self is _ours(trainer)[0]:
            _lightning.check_internals(trainer)
            self._undo = undo = ExitStack()
            self._dummy_loop = _lightning.DummyLoop(trainer, undo) if _lightning.DummyLoop.is_needed(trainer) else None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage not in ("fit", "validate"):
            return
        ours = _ours(trainer)
        check_trainer(trainer, [callback.name for callback in ours])
        if (undo := ours[0]._undo) is None:
            _lightning.refuse_changed_lightning("it did not hand the callback its log method before setup")
        dummy_loop = self._dummy_loop = ours[0]._dummy_loop
        if self is ours[0]:
            # First in line, `on_validation_epoch_end` comes after every start hook and before every end hook. Averaged
            # weights are then in place, whichever callback or module swaps them, and every rank gets there.
            undo.callback(setattr, trainer, "callbacks", trainer.callbacks)
            trainer.callbacks = [*ours, *(callback for callback in trainer.callbacks if callback not in ours)]
            if trainer.world_size > 1 and not dummy_loop:
                _lightning.include_empty_ranks(trainer, undo)
        if not self._state or (stage == "fit" and trainer.global_step == 0):
            self._state = {"run": new_run_id(), "training_seed": torch.initial_seed(), "validations": 0}
        limit = dummy_loop.batch_limit if dummy_loop else trainer.limit_val_batches
        changes = {"max_batches": limit if isinstance(limit, int) else None}
        if trainer.fast_dev_run:  # as little work as still gives every key
            rollouts, examples = self._arguments["rollouts"], self._arguments["max_examples"]
            changes |= {
                "max_examples": 0 if examples == 0 else 8,
                "rollouts": rollouts and replace(rollouts, episodes=1),
            }
        distributed = DistributedContext.detect() if trainer.world_size > 1 else DistributedContext()
        # A remote store cannot be appended to.
        folder = next(
            each for each in (trainer.log_dir, trainer.default_root_dir, ".") if each and "://" not in str(each)
        )
        self._run = run = _Run(
            self.make_evaluator(distributed=distributed, **changes), RunWriter(folder), LoggedKeys(trainer)
        )
        # Only the strategy sees a checkpoint after every hook has had its say, and in `validate` on Lightning 2.4.
        _lightning.wrap(trainer.strategy, "save_checkpoint", partial(self._save_checkpoint, trainer, run), undo)
        _lightning.wrap(trainer.strategy, "load_checkpoint", partial(self._load_checkpoint, trainer, run), undo)

    def on_sanity_check_end(self, trainer: Any, pl_module: Any) -> None:
        if run := self._run:
            run.others_keys = set(trainer.callback_metrics)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        resumes_from_added = self._state.pop("ends_epoch_forced", False)
        if self._run and self._undo:
            _lightning.validate_after_last_batch(trainer, resumes_from_added, self._undo)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if run := self._run:
            if not run.has_started:  # not in `on_train_start`, which comes before the module's own
                _start_training(trainer)
            run.evaluator.training_episodes.add(batch)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._run:
            self._run.keys.fresh.clear()
            if _lightning.is_last_batch(trainer):
                self._state["ends_epoch_forced"] = trainer.is_last_batch

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if (run := self._run) is None:
            return
        if trainer.sanity_checking:
            # The training loader is not known yet, and it decides whether such a loader may be read in this process.
            if all(getattr(each, "num_workers", 1) for each in flatten_loaders(self._arguments["dataloader"])):
                self._check(trainer, run)
            return
        if trainer.state.fn == "fit" and not run.has_started:
            _start_training(trainer)
        step = trainer.global_step if run.loaded_step is None else run.loaded_step
        boards, weights = _summary_writers(trainer), ScoredWeights(pl_module, step)
        with module_policy(trainer, self.policy) as (policy, context):
            weights.note_policy(networks_of(policy) if context.sharded is None else [])
            self._update_data(trainer, run)
            run.result = result = run.evaluator.evaluate(
                policy, rollouts=self._are_rollouts_due(trainer, run), videos=bool(boards), context=context
            )
        run.weights = None if context.sharded else weights
        run.keys.log(result, self.log)
        # Each call of validate() stands alone: it may score other weights at the same step.
        run.writer.run = self._state["run"] if trainer.state.fn == "fit" else new_run_id()
        run.writer.training_seed = self._state["training_seed"]
        self.last_evaluation = result.records(run.writer.run, step, run.writer.training_seed)[1] or self.last_evaluation
        # With these, the commands can check a checkpoint that has been moved away from its records.
        self._state |= {"logged": {"step": step, "scores": result.scores}, "leak": run.evaluator.findings.get("leak")}
        if trainer.is_global_zero and not trainer.fast_dev_run:
            with or_warn(f"write its records to {run.writer.folder}"):
                run.writer.store(result, step)
        if boards:
            run.writer.add_panels(result, step, boards, result.prefix, _lightning.logger_step(trainer))

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run and not trainer.sanity_checking:
            self._run.keys.show_worst_cases(self._run.result)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._state.pop("ends_epoch_forced", None)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        """Where an early stop has left the last weights without all their scores, validate once more."""
        runs = [callback._run for callback in _ours(trainer) if callback._run and callback._run.has_started]
        for run in runs:
            run.is_over = True
        if self is _ours(trainer)[0] and any(
            not run.keys.fresh or (run.evaluator.rollouts and not run.result.episodes) for run in runs
        ):
            ours = {key for run in runs for key in run.modes or ()}
            savers = [each for each, keys in monitors.monitors_of(trainer).items() if ours.intersection(keys)]
            _lightning.validate_now(trainer, [each for each in savers if is_a(each, "ModelCheckpoint")])

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close()

    def _update_data(self, trainer: Any, run: _Run) -> None:
        """Give the evaluator the Trainer's present loaders, which it may have reloaded."""
        run.evaluator.training_dataloader = trainer.train_dataloader if trainer.state.fn == "fit" else None
        if self._arguments["dataloader"] is None and run.evaluator.max_examples != 0:
            if self._dummy_loop:
                run.evaluator.dataloader = self._dummy_loop.loaders()
            elif trainer.val_dataloaders is not None or run.evaluator.dataloader is None:
                run.evaluator.dataloader = _lightning.validation_data(trainer)

    def _check(self, trainer: Any, run: _Run) -> dict[str, Mode]:
        """Run the evaluator's start-up check, once."""
        with isolate_rng(trainer.strategy.root_device):
            self._update_data(trainer, run)
        if run.modes is None:
            by_task = any("val_by_task/" in key for keys in monitors.monitors_of(trainer).values() for key in keys)
            with module_policy(trainer, self.policy) as (policy, context):
                run.modes = run.evaluator.check(policy, by_task=by_task, context=context)
            run.keys.check(run.modes)
        return run.modes

    def _are_rollouts_due(self, trainer: Any, run: _Run) -> bool:
        if trainer.state.fn != "fit" or (rollouts := self._arguments["rollouts"]) is None:
            return True
        self._state["validations"] += 1
        may_stop = trainer.current_epoch >= (trainer.min_epochs or 0) and trainer.global_step >= (
            trainer.min_steps or 0
        )
        is_last = run.is_over or _lightning.is_last_batch(trainer) or (trainer.should_stop and may_stop)
        return is_last or self._state["validations"] % rollouts.every_n_validations == 0

    def _save_checkpoint(
        self, trainer: Any, run: _Run, save: Callable, checkpoint: dict, filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Mark a checkpoint that lacks the scored weights, and warn of the first."""
        if trainer.is_global_zero and run.weights and run.weights.are_missing_from(checkpoint):
            checkpoint[OTHER_WEIGHTS_SCORED] = True
            warn_if_marked(checkpoint, filepath, partial(run.evaluator.warn_once, "other weights"))
        save(checkpoint, filepath, *args, **kwargs)

    def _load_checkpoint(self, trainer: Any, run: _Run, load: Callable, *args: Any, **kwargs: Any) -> dict:
        checkpoint = load(*args, **kwargs)
        warn_if_marked(checkpoint, trainer.ckpt_path)
        if trainer.state.fn == "validate":
            run.loaded_step = checkpoint.get("global_step")
            self._state = dict(checkpoint.get("callbacks", {}).get(self.state_key, self._state))
        return checkpoint

    def _close(self) -> None:
        undo, run = self._undo, self._run
        self._undo = self._run = self._dummy_loop = None
        if undo:
            undo.close()
        if run:
            run.evaluator.close()
            run.writer.close()


def check_trainer(trainer: Any, names: Sequence[str | None]) -> None:
    """Refuse a Trainer under which the callback cannot do its job. ``names`` are those of all its callbacks of ours."""
    strategy, otherwise = trainer.strategy, "or evaluate the saved checkpoints with `lightning-vla-eval watch`."
    if is_a(strategy, *_UNSUPPORTED):
        raise InputError(f"VLAEvalCallback does not run under {type(strategy).__name__}. Use DDP or FSDP, {otherwise}")
    if is_a(strategy, "ModelParallelStrategy") and (size := strategy.device_mesh["tensor_parallel"].size()) > 1:
        raise InputError(
            f"VLAEvalCallback gives each rank other episodes, which a tensor_parallel_size of {size} cannot take. Pass "
            f"ModelParallelStrategy(data_parallel_size={trainer.world_size}, tensor_parallel_size=1), {otherwise}"
        )
    if trainer.limit_val_batches == 0:
        raise InputError(
            "Trainer(limit_val_batches=0) turns validation off, so VLAEvalCallback would never run. Remove it. "
            "To play rollouts alone, pass max_examples=0 to the callback."
        )
    if len(set(names)) < len(names):
        raise InputError(f"Each VLAEvalCallback of a Trainer needs a name of its own, got {list(names)}.")


def _start_training(trainer: Any) -> None:
    """Before the first step, run every callback's start-up check, and bind the monitors to their keys."""
    runs = {callback: callback._run for callback in _ours(trainer) if callback._run}
    (first, first_run), *_ = runs.items()
    undo, dummy_loop = first._undo or ExitStack(), first._dummy_loop
    with isolate_rng(trainer.strategy.root_device):
        loaders = [None] if dummy_loop else flatten_loaders(_lightning.validation_data(trainer))
    if not any(first_run.evaluator.distributed.gather(lambda: any(sized_len(each) != 0 for each in loaders))):
        raise InputError(
            "The validation data is empty, so Lightning skips validation and VLAEvalCallback would never run. "
            "Give it data, or remove val_dataloader: the callback then brings a loop of its own."
        )
    keys = [key for callback, run in runs.items() for key in callback._check(trainer, run)]
    others = [trainer.lightning_module, *(callback for callback in trainer.callbacks if callback not in runs)]
    others_log = not dummy_loop or any(
        overrides(each, "on_validation_epoch_end", "on_train_epoch_end") for each in others
    )
    monitors.check_spelling(trainer, keys, first_run.others_keys, others_log)
    if dummy_loop:
        monitors.keep_epoch_end_saves(trainer, keys, undo)
    for run in runs.values():
        run.has_started, modes, rollouts = True, run.modes or {}, run.evaluator.rollouts
        monitors.bind_monitors(trainer, modes, run.keys.are_fresh, undo)
        monitors.check_schedulers(trainer, modes, rollouts.every_n_validations if rollouts else 1)
        run.evaluator.check_for_leaks()
    with or_warn("lay out the Wilson bands"):
        add_wilson_bands(_summary_writers(trainer), keys)


def _summary_writers(trainer: Any) -> list[Any]:
    return [each.experiment for each in trainer.loggers if trainer.is_global_zero and is_a(each, "TensorBoardLogger")]


def _ours(trainer: Any) -> list[VLAEvalCallback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, VLAEvalCallback)]
