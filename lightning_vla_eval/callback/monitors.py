"""Makes each checkpoint, early stop and plateau scheduler act on a score of the present weights, or refuses it."""

import difflib
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning_vla_eval._arguments import InputError, is_a
from lightning_vla_eval.callback import _lightning
from lightning_vla_eval.evaluation.result import Mode

_OUR_KEY = re.compile(
    r"(^|/)(val_by_\w+/|rollout/(success|gap|score)"
    r"|val/(robust_action_error|energy_score|action_mse|velocity_loss|reverse_kl|start_rate)(/|$))",
    re.IGNORECASE,
)


def monitors_of(trainer: Any) -> dict[Any, list[str]]:
    """Each ``ModelCheckpoint`` and ``EarlyStopping``, with the keys that it monitors or puts in a file's name."""
    found = [callback for callback in trainer.callbacks if is_a(callback, "ModelCheckpoint", "EarlyStopping")]
    in_names = [re.findall(r"\{(.*?)[:}]", getattr(monitor, "filename", None) or "") for monitor in found]
    return {
        monitor: [key for key in (monitor.monitor, *keys) if key] for monitor, keys in zip(found, in_names, strict=True)
    }


def plateau_schedulers(trainer: Any) -> list[Any]:
    """The configs of the ``ReduceLROnPlateau`` schedulers that Lightning steps."""
    configs = trainer.lr_scheduler_configs if trainer.lightning_module.automatic_optimization else []
    return [config for config in configs if config.reduce_on_plateau]


def check_spelling(trainer: Any, ours: Collection[str], theirs: Collection[str] | None, others_log: bool) -> None:
    """Refuse a monitored key that is a slip for one of ours.

    Args:
        theirs: the keys that were logged in the sanity check, if it ran.
        others_log: whether the module or another callback can log in validation. Any key may then be theirs, even one
            that the sanity check did not show, so only the nearest misses are refused.
    """
    plain = {re.sub(r"[\W_]", "", key): key for key in ours}
    for monitor, keys in monitors_of(trainer).items():
        for key in keys:
            if key in ours or key in (theirs or ()) or key.lower().startswith("train"):
                continue
            letters = re.sub(r"[\W_]", "", key.lower())
            looks_ours = (
                (_OUR_KEY.search(key) and theirs is not None)
                if others_log
                else (_OUR_KEY.search(key) or "rollout/" in key)
            )
            if looks_ours or difflib.get_close_matches(letters, plain, cutoff=0.95 if others_log else 0.85):
                hint = "".join(
                    f" Did you mean {near!r}?" for near in difflib.get_close_matches(key.lower(), ours, 1, 0.8)
                )
                raise InputError(
                    f"{_describe(monitor)} reads {key!r}, which is none of VLAEvalCallback's keys to monitor.{hint} "
                    f"In this run they are: {', '.join(ours)}."
                )


def keep_epoch_end_saves(trainer: Any, ours: Collection[str], undo: ExitStack) -> None:
    """Have each ``ModelCheckpoint`` on a training key save at epochs' ends, as it does without the callback.

    Once there is a dummy loop it would save at validations, where that key still has the last epoch's value.
    """
    for monitor, keys in monitors_of(trainer).items():
        is_theirs = is_a(monitor, "ModelCheckpoint") and monitor.monitor and not any(key in ours for key in keys)
        if (
            is_theirs
            and trainer.check_val_every_n_epoch == 1
            and _lightning.monitor_setting(monitor, "save_on_train_epoch_end") is None
        ):
            _lightning.save_at_epoch_end(monitor, True, undo)


def bind_monitors(
    trainer: Any, modes: Mapping[str, Mode], are_fresh: Callable[[list[str]], bool], undo: ExitStack
) -> None:
    """Have each monitor of these keys act only while no batch has been trained on since they were logged.

    ``callback_metrics`` has no time stamps, so at any other time an old score would be credited to new weights.
    """

    def when_fresh(keys: list[str], hook: Callable[..., None], *arguments: Any) -> None:
        if are_fresh(keys):
            hook(*arguments)

    for monitor, read in monitors_of(trainer).items():
        if not (keys := [key for key in read if key in modes]):
            continue
        _check_mode(_describe(monitor), monitor.mode, modes.get(monitor.monitor))
        if is_a(monitor, "ModelCheckpoint"):
            _check_checkpoint(trainer, monitor, any(key in (monitor.filename or "") for key in keys))
            if _averages_weights(trainer):  # which may change them again at the epoch's end
                _lightning.save_at_epoch_end(monitor, False, undo)
        else:
            _check_epoch_end(trainer, monitor, "check_on_train_epoch_end")
        for hook in ("on_validation_end", "on_train_epoch_end"):
            _lightning.wrap(monitor, hook, partial(when_fresh, keys), undo)


def check_schedulers(trainer: Any, modes: Mapping[str, Mode], every: int) -> None:
    """Refuse a ``ReduceLROnPlateau`` in the wrong mode, or one that would step at times without rollouts."""
    for config in plateau_schedulers(trainer):
        name = f"ReduceLROnPlateau(monitor={config.monitor!r})"
        _check_mode(name, getattr(config.scheduler, "mode", modes.get(config.monitor)), modes.get(config.monitor))
        epochs = every * (trainer.check_val_every_n_epoch or 1)
        is_in_step = config.interval == "epoch" and _validates_at_epoch_end(trainer) and config.frequency % epochs == 0
        if config.monitor in modes and "rollout/" in config.monitor and every > 1 and not is_in_step:
            raise InputError(
                f"{name} would step at times that have no rollouts, since every_n_validations={every}. Remove "
                f"every_n_validations, or validate at epochs' ends and give the scheduler frequency={epochs}."
            )


def _describe(monitor: Any) -> str:
    setting = f"monitor={monitor.monitor!r}" if monitor.monitor else f"filename={monitor.filename!r}"
    return f"{type(monitor).__name__}({setting})"


def _check_mode(name: str, given: str | None, right: Mode) -> None:
    if right and given != right:
        raise InputError(
            f"{name} has mode={given!r}, which takes the worst checkpoint for the best. Pass mode={right!r}."
        )


def _averages_weights(trainer: Any) -> bool:
    return any(is_a(callback, "WeightAveraging") for callback in trainer.callbacks)


def _validates_at_epoch_end(trainer: Any) -> bool:
    interval = getattr(trainer, "val_check_interval", None)  # absent where it is a time
    return trainer.check_val_every_n_epoch is not None and interval in (1.0, trainer.num_training_batches)


def _check_checkpoint(trainer: Any, checkpoint: Any, names_a_score: bool) -> None:
    for setting in ("every_n_train_steps", "train_time_interval"):
        if _lightning.monitor_setting(checkpoint, setting):
            raise InputError(
                f"{_describe(checkpoint)} has {setting}, so it would save new weights under an earlier validation's "
                f"score. Remove {setting} and set the pace with Trainer(val_check_interval=..., "
                "check_val_every_n_epoch=None). For plain periodic saves, add a second ModelCheckpoint without monitor."
            )
    if getattr(checkpoint, "save_on_exception", False) and names_a_score:
        raise InputError(
            f"{_describe(checkpoint)} has save_on_exception=True, so it would put an earlier score in the name of a "
            "file of later weights. Remove save_on_exception, and give it to a second ModelCheckpoint."
        )
    _check_epoch_end(trainer, checkpoint, "save_on_train_epoch_end")
    if checkpoint.save_weights_only and _averages_weights(trainer):
        raise InputError(
            f"{_describe(checkpoint)} has save_weights_only=True, with which Lightning saves the raw weights, while "
            "WeightAveraging has the averaged ones scored. Remove save_weights_only."
        )


def _check_epoch_end(trainer: Any, monitor: Any, setting: str) -> None:
    if _lightning.monitor_setting(monitor, setting) and not (
        trainer.check_val_every_n_epoch == 1 and _validates_at_epoch_end(trainer)
    ):
        raise InputError(
            f"{_describe(monitor)} has {setting}=True, but this Trainer does not validate just at each epoch's end, "
            f"so it would act on the score of earlier weights. Remove {setting}."
        )
