"""Lightning's hooks around an :class:`Evaluator`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal

import pytorch_lightning
import torch
from lightning.pytorch import Callback
from torchmetrics import Metric

from lightning_vla_eval.callback import _lightning
from lightning_vla_eval.callback.run import Run
from lightning_vla_eval.callback.tracker import RunTracker
from lightning_vla_eval.callback.training import check_trainer, finish_training, mark_forced, start_training
from lightning_vla_eval.evaluation import DistributedContext, Evaluator, Example, Rollouts
from lightning_vla_eval.evaluation.trainer import is_automatic
from lightning_vla_eval.records import Evaluation, Origin

# Both namespaces' Trainers check that a callback is of their own class.
_OtherCallback: Any = pytorch_lightning.Callback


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
        action_scale: what each action dimension is divided by before it is scored. ``"std"`` takes the held-out
            actions' standard deviations, and ``None`` keeps the data's units. ``"auto"`` is ``"std"``, except in a
            resumed run that recorded no scale. A resumed run keeps the scale that it began with.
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
        action_scale: Sequence[float] | Literal["auto", "std"] | None = "auto",
        action_groups: Mapping[str, Sequence[int]] | None = None,
        executed: int | None = None,
        metrics: Mapping[str, Metric] | None = None,
    ) -> None:
        if policy is not None and (not callable(policy) or isinstance(policy, torch.nn.Module)):
            raise TypeError(f"policy must be a function from the module to a Policy, got {type(policy).__name__}.")
        self._arguments: dict[str, Any] = {
            "dataloader": dataloader,
            "unpack": unpack,
            "num_samples": num_samples,
            "max_examples": max_examples,
            "rollouts": rollouts,
            "name": name,
            "seed": seed,
            "action_scale": "std" if is_automatic(action_scale) else action_scale,
            "action_groups": action_groups,
            "executed": executed,
            "metrics": metrics,
        }
        self.make_evaluator()  # a bad argument should fail here
        self.policy, self.name, self.action_scale = policy, name, action_scale
        self.last_evaluation: Evaluation | None = None
        self._state: dict[str, Any] = {}
        self._run: Run | None = None
        # Of a Trainer's callbacks of this class, the first holds these for all.
        self._undo: ExitStack | None = None
        self._dummy_loop: _lightning.DummyLoop | None = None
        self._seed: int | None = None
        self._module_id: int | None = None

    def make_evaluator(self, **changes: Any) -> Evaluator:
        """An :class:`Evaluator` with this callback's arguments, apart from ``changes``. The commands use it too."""
        return Evaluator(**self._arguments | changes)

    @cached_property  # Lightning reads it at every hook
    def state_key(self) -> str:
        return self._generate_state_key(name=self.name)

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state.clear()  # in place, as the run holds it too
        self._state.update(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what belongs to a running Trainer, so that a module which holds the callback can be pickled."""
        own = {name: value for name, value in vars(self).items() if name not in ("log", "log_dict")}
        return own | {"_run": None, "_undo": None, "_dummy_loop": None, "_module_id": None}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # Handing over `log` is the Trainer's only contact with a callback before it turns away a module without a
        # validation_step, so the dummy loop has to be added here.
        trainer: Any = getattr(getattr(value, "__self__", None), "trainer", None) if name == "log" else None
        if trainer is not None and trainer.state.fn in ("fit", "validate") and self is _ours(trainer)[0]:
            _lightning.check_internals(trainer)
            self._undo = undo = ExitStack()
            self._seed = torch.initial_seed()  # before any `setup`, which may seed again to fix a split
            self._dummy_loop = _lightning.DummyLoop(trainer, undo) if _lightning.DummyLoop.is_needed(trainer) else None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage not in ("fit", "validate"):
            return
        ours = _ours(trainer)
        check_trainer(trainer, [callback.name for callback in ours])
        if (undo := ours[0]._undo) is None:
            _lightning.refuse_changed_lightning("it did not hand the callback its log method before setup")
        dummy_loop = ours[0]._dummy_loop
        if self is ours[0]:
            # First in line, `on_validation_epoch_end` comes after every start hook and before every end hook. Averaged
            # weights are then in place, whichever callback or module swaps them, and every rank gets there.
            undo.callback(setattr, trainer, "callbacks", trainer.callbacks)
            trainer.callbacks = [*ours, *(callback for callback in trainer.callbacks if callback not in ours)]
            if trainer.world_size > 1 and not dummy_loop:
                _lightning.include_empty_ranks(trainer, undo)
        is_other_module, self._module_id = self._module_id not in (None, id(pl_module)), id(pl_module)
        if not self._state or (trainer.global_step == 0 if stage == "fit" else is_other_module):
            self.load_state_dict({"validations": 0})
        tracker = RunTracker.of(trainer, ours[0]._seed, undo)
        tracker.parent = tracker.parent or Origin.from_dict(self._state)  # this Trainer has trained before
        limit = dummy_loop.batch_limit if dummy_loop else trainer.limit_val_batches
        changes: dict[str, Any] = {"max_batches": limit if isinstance(limit, int) else None}
        changes["distributed"] = DistributedContext.detect() if trainer.world_size > 1 else DistributedContext()
        if trainer.fast_dev_run:  # as little work as still gives every key
            rollouts, examples = self._arguments["rollouts"], self._arguments["max_examples"]
            changes |= {
                "max_examples": 0 if examples == 0 else 8,
                "rollouts": rollouts and replace(rollouts, episodes=1),
            }
        evaluator = self.make_evaluator(**changes)
        self._run = Run(trainer, evaluator, self.policy, self._state, self.state_key, tracker, dummy_loop, undo)

    def on_sanity_check_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.others_keys = set(trainer.callback_metrics)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.begin(self.action_scale)
        resumes_from_forced = self._state.pop("ends_epoch_forced", False)
        if self._undo:
            _lightning.validate_after_last_batch(
                trainer, resumes_from_forced, partial(mark_forced, _runs(trainer)), self._undo
            )

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if run := self._run:
            if not run.has_started:  # not in `on_train_start`, which comes before the module's own
                start_training(trainer, _runs(trainer))
            run.evaluator.training_episodes.add(batch)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._run:
            self._run.keys.fresh.clear()
            if _lightning.is_last_batch(trainer):
                self._state["ends_epoch_forced"] = trainer.is_last_batch

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run and self._run.progress:
            self._run.progress.note_weights()  # before anyone swaps in an average

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if (run := self._run) and trainer.sanity_checking:
            run.check()
        elif run:
            if trainer.state.fn == "fit" and not run.has_started:
                start_training(trainer, _runs(trainer))
            elif trainer.state.fn != "fit":
                run.begin(self.action_scale)
            self.last_evaluation = run.validate(self.log) or self.last_evaluation

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run and not trainer.sanity_checking:
            self._run.end_validation()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._state.pop("ends_epoch_forced", None)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._undo:
            finish_training(trainer, _runs(trainer))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        undo, self._undo, self._run, self._dummy_loop = self._undo, None, None, None
        if undo:
            undo.close()


def _runs(trainer: Any) -> list[Run]:
    return [callback._run for callback in _ours(trainer) if callback._run]


def _ours(trainer: Any) -> list[VLAEvalCallback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, VLAEvalCallback)]
