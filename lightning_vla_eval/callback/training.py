"""The start and the end of training, which concern all of a Trainer's evaluation callbacks together."""

from collections.abc import Sequence
from typing import Any

from lightning.fabric.utilities.data import sized_len

from lightning_vla_eval._arguments import InputError, is_a
from lightning_vla_eval.callback import _lightning, monitors
from lightning_vla_eval.callback.run import Run
from lightning_vla_eval.evaluation.held_out.loaders import flatten_loaders
from lightning_vla_eval.evaluation.inference import isolate_rng
from lightning_vla_eval.evaluation.trainer import NAMESPACES, overrides
from lightning_vla_eval.report.tensorboard import add_wilson_bands
from lightning_vla_eval.report.writer import or_warn

_UNSUPPORTED = ("DeepSpeedStrategy", "XLAStrategy", "XLAFSDPStrategy")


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


def start_training(trainer: Any, runs: Sequence[Run]) -> None:
    """Before the first step, run each start-up check, and bind the monitors to their keys."""
    first = runs[0]
    with isolate_rng(trainer.strategy.root_device):
        loaders = [None] if first.dummy_loop else flatten_loaders(_lightning.validation_data(trainer))
    if not any(first.evaluator.distributed.gather(lambda: any(sized_len(each) != 0 for each in loaders))):
        raise InputError(
            "The validation data is empty, so Lightning skips validation and VLAEvalCallback would never run. "
            "Give it data, or remove val_dataloader: the callback then brings a loop of its own."
        )
    for run in runs:
        run.check()
        run.evaluator.check_for_leaks()
        run.has_started = True
        rollouts = run.evaluator.rollouts
        monitors.bind_monitors(trainer, run.modes, run.keys.are_fresh, run.undo)
        monitors.check_schedulers(trainer, run.modes, rollouts.every_n_validations if rollouts else 1)
    keys = [key for run in runs for key in run.modes]
    callbacks = [each for each in trainer.callbacks[len(runs) :] if not type(each).__module__.startswith(NAMESPACES)]
    others = [trainer.lightning_module, *callbacks]
    others_log = any(overrides(each, "on_validation_epoch_end", "on_train_epoch_end") for each in others)
    monitors.check_spelling(trainer, keys, first.others_keys, others_log or not first.dummy_loop)
    if first.dummy_loop:
        monitors.keep_epoch_end_saves(trainer, keys, first.undo)
    with or_warn("lay out the Wilson bands"):
        add_wilson_bands(first.summary_writers, keys)


def mark_forced(runs: Sequence[Run]) -> None:
    """Note that the coming validation is an extra one at the end of training, which always plays rollouts."""
    for run in runs:
        run.is_forced = True


def finish_training(trainer: Any, runs: Sequence[Run]) -> None:
    """Validate once more where an early stop has left the last weights without all their scores."""
    if any(map(_lacks_scores, runs)):
        mark_forced(runs)
        ours = {key for run in runs for key in run.modes}
        readers = [monitor for monitor, keys in monitors.monitors_of(trainer).items() if ours.intersection(keys)]
        _lightning.validate_now(trainer, [each for each in readers if is_a(each, "ModelCheckpoint")])
    if any(map(_lacks_scores, runs)):
        _lightning.refuse_changed_lightning("it skipped the last validation")


def _lacks_scores(run: Run) -> bool:
    return run.has_started and (not run.keys.fresh or bool(run.evaluator.rollouts and not run.result.episodes))
