"""What one callback does during one call of ``fit`` or ``validate``: check, evaluate, log and store."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import cached_property
from typing import Any

from torch.nn import ModuleList

from lightning_vla_eval._arguments import InputError, is_a
from lightning_vla_eval.analysis.trends import parting
from lightning_vla_eval.callback import _lightning
from lightning_vla_eval.callback.logged_keys import LoggedKeys
from lightning_vla_eval.callback.monitors import monitors_of
from lightning_vla_eval.callback.tracker import RunTracker
from lightning_vla_eval.callback.weights import STALE, ScoredWeights, TrainingProgress
from lightning_vla_eval.evaluation import Evaluator, Result
from lightning_vla_eval.evaluation.held_out.loaders import flatten_loaders
from lightning_vla_eval.evaluation.inference import isolate_rng
from lightning_vla_eval.evaluation.result import Mode
from lightning_vla_eval.evaluation.trainer import is_automatic, module_policy, overrides
from lightning_vla_eval.policy.checkpoints import OTHER_WEIGHTS_SCORED, warn_if_marked
from lightning_vla_eval.policy.loading_checks import loading_cautions
from lightning_vla_eval.policy.protocol import Policy, networks_of
from lightning_vla_eval.policy.weights import sample_weights, stale_copy_caution
from lightning_vla_eval.records.types import Evaluation, HeldOutScores, as_stored
from lightning_vla_eval.report.writer import RunWriter, or_warn


class Run:
    """Connects an evaluator to a Trainer until ``undo`` is closed. Every rank must build it and make the same calls.

    Args:
        state, state_key: the callback's state, and where a checkpoint holds it.

    Attributes:
        modes: of the keys that can be monitored. Empty until the start-up check has run.
        others_keys: the keys that others logged in the sanity check, if it ran.
        result: of the latest validation.
        progress: follows how the weights change in ``fit``. None in ``validate``.
        is_forced: whether the present validation is an extra one, at the end of training.
    """

    def __init__(
        self,
        trainer: Any,
        evaluator: Evaluator,
        make_policy: Callable[[Any], Policy] | None,
        state: dict[str, Any],
        state_key: str,
        tracker: RunTracker,
        dummy_loop: _lightning.DummyLoop | None,
        undo: ExitStack,
    ) -> None:
        self._trainer, self._make_policy, self._state, self._state_key = trainer, make_policy, state, state_key
        self.evaluator, self.dummy_loop, self.undo = undo.enter_context(evaluator), dummy_loop, undo
        self.keys, self.result = LoggedKeys(trainer, undo), Result()
        self.has_started = self.is_forced = False
        self.modes: dict[str, Mode] = {}
        self.others_keys: set[str] | None = None
        self._own_loader, self._tracker = evaluator.dataloader, tracker
        self.progress: TrainingProgress | None = None
        self._used: dict[str, Any] = {}
        self._loaded: dict[str, Any] = {}
        self._weights: ScoredWeights | None = None
        self.summary_writers = [
            each.experiment for each in trainer.loggers if trainer.is_global_zero and is_a(each, "TensorBoardLogger")
        ]
        # Only the strategy sees a checkpoint after every hook has had its say, and in `validate` on Lightning 2.4.
        _lightning.wrap(trainer.strategy, "save_checkpoint", self._save_checkpoint, undo)
        _lightning.wrap(trainer.strategy, "load_checkpoint", self._load_checkpoint, undo)

    @cached_property
    def _writer(self) -> RunWriter:
        writer = RunWriter(self._tracker.folder)
        writer.trends += [self._parting] * any("energy" in str(each.monitor) for each in monitors_of(self._trainer))
        return self.undo.enter_context(writer)

    def _parting(self, history: Sequence[HeldOutScores]) -> str | None:
        """The warning that the monitored energy score misleads. The state keeps a resumed run from repeating it."""
        monitored = [each.monitor for each in monitors_of(self._trainer) if each.monitor in self.modes]
        finding = next(filter(None, (parting(key, history) for key in monitored)), None)
        if self._state.get("curves_parted") or not finding:
            return None
        self._state["curves_parted"] = True
        return finding

    def begin(self, action_scale: object) -> None:
        """Once any checkpoint has been loaded: take up the scale that the run began with, and note the branch."""
        state, evaluator = self._state, self.evaluator
        if self._trainer.state.fn == "fit" or is_automatic(action_scale):
            evaluator.scales = dict(state.get("scales", {}))
        if "run" in state and "branch" not in state and is_automatic(action_scale):
            evaluator.action_scale = None  # format 1 recorded no scale, and its default was the data's units
        if self._trainer.state.fn != "fit":
            self._check_loaded()
            return
        self.progress = TrainingProgress(self._trainer.lightning_module)
        given = as_stored(evaluator.action_scale)
        if (began := state.setdefault("action_scale", given)) != given and not is_automatic(action_scale):
            evaluator.warn_once(
                "scale",
                f"This run began with action_scale={began}, and keeps it in place of {given}, so that its scores stay "
                "comparable. For another scale, load the weights into a new run.",
            )
        evaluator.action_scale = began
        state |= self._tracker.origin.as_dict()

    def check(self) -> None:
        """Run the evaluator's start-up check, once: in the sanity check, or else before the first training step.

        It is left out where it would not be safe. A mistake then shows at the first validation.
        """
        trainer = self._trainer
        self._update_data()
        if self.modes:
            return
        tasks = [key for keys in monitors_of(trainer).values() for key in keys if "val_by_task/" in key]
        if trainer.sanity_checking:
            # Whether a loader without workers may be read in this process depends on the training loader, which
            # Lightning has not built yet.
            is_safe = all(getattr(loader, "num_workers", 1) for loader in flatten_loaders(self._own_loader))
        else:
            # The policy may need what the module's hooks prepare, or fill a cache that only they clear.
            is_safe = not overrides(trainer.lightning_module, *_lightning.VALIDATION_HOOKS)
        if is_safe:
            with module_policy(trainer, self._make_policy) as (policy, context):
                self.modes = self.evaluator.check(policy, by_task=bool(tasks), context=context)
            if trainer.is_global_zero and self.evaluator.runner and self.evaluator.runner.cost:
                logging.getLogger("lightning.pytorch").info(self.evaluator.runner.cost)
            self.keys.check(self.modes)
            self._used = sample_weights(ModuleList(networks_of(policy)))
        elif not trainer.sanity_checking:
            ours = f"{self.evaluator.empty_result.prefix}val_by_task/"
            self.modes = self.evaluator.possible_keys() | {key: "min" for key in tasks if key.startswith(ours)}

    def validate(self, log: Callable[..., None]) -> Evaluation | None:
        """Evaluate the present weights, log the keys with ``log``, and store the records. Returns the rollouts."""
        trainer, boards = self._trainer, self.summary_writers
        step = trainer.global_step if trainer.state.fn == "fit" else self._tracker.step
        self._update_data()
        weights, plays = ScoredWeights(trainer.lightning_module, step), self._count_validation()
        copies = self.progress.copies.in_use() if self.progress else nullcontext(list[str]())
        with module_policy(trainer, self._make_policy) as (policy, context), copies as stale_layers:
            used = sample_weights(ModuleList(networks_of(policy)))
            self._weights = None if context.sharded else weights.used_by(networks_of(policy))
            self.result = result = self.evaluator.evaluate(policy, rollouts=plays, videos=bool(boards), context=context)
        self.keys.log(result, log)
        cautions, earlier, self._used = list(result.cautions), self._used, used
        if self.progress and not context.sharded:
            is_stale = self.progress.is_stale(used, earlier, self.evaluator.trial_chunks, result)
            if is_stale or stale_layers:
                cautions.append(STALE if is_stale else stale_copy_caution(stale_layers))
                self.evaluator.warn_once("stale weights", f"At step {step}: {cautions[-1]}")
        if trainer.state.fn == "fit":
            # With these, the commands can check a checkpoint that has been moved away from its records.
            logged = {"step": step, "scores": result.scores, "protocol": result.held_out_protocol, "cautions": cautions}
            self._state |= {"logged": logged, "scales": dict(self.evaluator.scales)}
            self._state["leak"] = self.evaluator.findings.get("leak")
        scores, evaluation = result.records(self._tracker.origin, step, cautions=cautions)
        if trainer.is_global_zero and not trainer.fast_dev_run:
            with or_warn(f"write its records to {self._writer.folder}"):
                self._writer.store(scores, evaluation, result.videos)
        if boards:
            self._writer.add_panels(result, evaluation, boards, result.prefix, _lightning.logger_step(trainer))
        return evaluation

    def end_validation(self) -> None:
        """Once every hook has logged, prepare the keys for the monitors."""
        trainer, result = self._trainer, self.result
        self.keys.finish(result)
        # Without the start-up check, the keys that depend on the policy or on the data are known only now.
        for key in {key for keys in monitors_of(trainer).values() for key in keys} & self.modes.keys():
            if key.removeprefix(result.prefix).startswith("val") and key not in result.metrics:
                if key not in trainer.callback_metrics:
                    keys = ", ".join(result.metrics)
                    raise InputError(f"{key!r} is monitored, but is none of this run's keys: {keys}.")
                self.keys.fresh.add(key)  # the module has logged it

    def _check_loaded(self) -> None:
        """Give a caution for weights that the checkpoint of a ``validate`` call did not load."""
        checkpoint, self._loaded = self._loaded, {}
        if checkpoint:
            for caution in loading_cautions(self._trainer.lightning_module, checkpoint, self._trainer.ckpt_path):
                self.evaluator.add_caution(caution, caution)

    def _update_data(self) -> None:
        """Give the evaluator the Trainer's present loaders, which it may have reloaded."""
        trainer, evaluator = self._trainer, self.evaluator
        evaluator.training_dataloader = trainer.train_dataloader if trainer.state.fn == "fit" else None
        if self._own_loader is None and evaluator.max_examples != 0:
            with isolate_rng(trainer.strategy.root_device):
                evaluator.dataloader = (
                    self.dummy_loop.loaders() if self.dummy_loop else _lightning.validation_data(trainer)
                )

    def _count_validation(self) -> bool:
        """Count this validation if it is a scheduled one, and say whether it plays rollouts."""
        trainer, rollouts = self._trainer, self.evaluator.rollouts
        if trainer.state.fn != "fit" or rollouts is None or self.is_forced:
            return True
        self._state["validations"] += 1
        may_stop = trainer.current_epoch >= (trainer.min_epochs or 0) and trainer.global_step >= (
            trainer.min_steps or 0
        )
        is_last = _lightning.is_last_batch(trainer) or (trainer.should_stop and may_stop)
        return is_last or self._state["validations"] % rollouts.every_n_validations == 0

    def _save_checkpoint(self, save: Callable, checkpoint: dict, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """Mark a checkpoint that lacks the scored weights, and warn of the first."""
        if self._trainer.is_global_zero and self._weights and self._weights.are_missing_from(checkpoint):
            checkpoint[OTHER_WEIGHTS_SCORED] = True
        save(checkpoint, filepath, *args, **kwargs)
        warn_if_marked(checkpoint, filepath, lambda message: self.evaluator.warn_once("other weights", message))

    def _load_checkpoint(self, load: Callable, *args: Any, **kwargs: Any) -> dict:
        warn_if_marked(checkpoint := load(*args, **kwargs), self._trainer.ckpt_path)
        if self._trainer.state.fn == "validate":
            self._loaded = checkpoint  # to be checked once the module's hook has had its say
            self._state |= checkpoint.get("callbacks", {}).get(self._state_key, {})
        return checkpoint
