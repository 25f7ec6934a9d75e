"""Takes a result's keys to the loggers and to ``callback_metrics``, and makes sure that they arrive unchanged."""

import math
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

import torch

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.callback import _lightning
from lightning_vla_eval.callback.monitors import monitors_of, plateau_schedulers
from lightning_vla_eval.evaluation import Result


class LoggedKeys:
    """Logs results through ``self.log``, and holds ``callback_metrics`` to what was logged.

    Attributes:
        fresh: the keys that have been logged since the last training batch.
    """

    def __init__(self, trainer: Any, undo: ExitStack) -> None:
        self._trainer, self.fresh = trainer, set[str]()
        self._values: dict[str, float] = {}
        self._part_keys: list[str] = []
        self._seconds_key = ""
        for logger in trainer.loggers:
            _lightning.wrap(logger, "log_metrics", self._log_with_parts, undo)

    def log(self, result: Result, log: Callable[..., None]) -> None:
        """Log a result's keys. Every rank must call it, in ``on_validation_epoch_end``."""
        self.check(result.monitor_values)
        trainer, rounded = self._trainer, torch.tensor(list(result.metrics.values()), dtype=torch.float32)
        self._values |= zip(result.metrics, rounded.tolist(), strict=True)
        self.fresh, self._seconds_key = set(result.monitor_values), f"{result.prefix}val/seconds"
        # `self.log` takes 0.3 ms and a collective for each key, and there may be hundreds of tasks. So in training
        # the keys of parts go straight to `callback_metrics`, and join the others on the way into the loggers.
        self._part_keys = [key for key in result.metrics if "val_by_" in key and trainer.state.fn == "fit"]
        # The values are equal on all ranks, and their maximum is exact where their mean would be rounded.
        options = {"sync_dist": True, "reduce_fx": "max"} if trainer.world_size > 1 else {}
        values = dict(zip(result.metrics, rounded.to(trainer.strategy.root_device), strict=True))
        direct = list(values) if trainer.barebones else self._part_keys  # a barebones Trainer ignores `self.log`
        trainer.callback_metrics.update({key: values.pop(key).clone() for key in direct})
        for key, value in values.items():
            log(key, value, batch_size=1, **options)

    def finish(self, result: Result) -> None:
        """After the loggers have had the rates, give monitors those with each broken episode counted as a loss."""
        if self._trainer.state.fn == "fit" and result.metrics.get(f"{result.prefix}rollout/errors"):
            monitored = {each.monitor for each in (*monitors_of(self._trainer), *plateau_schedulers(self._trainer))}
            for key, value in result.monitor_values.items():
                if key in monitored or key not in result.metrics:
                    _lightning.show_to_monitors(self._trainer, key, value, is_logged=key in result.metrics)
                    self._values[key] = torch.tensor(value, dtype=torch.float32).item()
        self.check()

    def check(self, unlogged: Collection[str] = ()) -> None:
        """Refuse to go on where a key of ours has been lost, or where the module logs it too.

        Args:
            unlogged: further keys of ours, which must have no value before we first log them.
        """
        metrics = self._trainer.callback_metrics
        if lost := [key for key in self.fresh if key not in metrics and self._trainer.state.fn == "fit"]:
            _lightning.refuse_changed_lightning(f"{lost[0]} was logged, but is not in callback_metrics")
        held = {key: float(metrics[key]) for key in (*self._values, *unlogged) if key in metrics}
        if taken := [key for key, value in held.items() if not _are_same(value, self._values.get(key))]:
            raise InputError(
                f"The module logs {', '.join(taken)}, and so does VLAEvalCallback. Rename the module's, or give the "
                "callback a name, which is put before its keys."
            )

    def are_fresh(self, keys: Collection[str]) -> bool:
        """Whether a monitor that reads these keys now gets scores of the present weights."""
        self.check()
        return self.fresh.issuperset(keys)

    def _log_with_parts(self, log_metrics: Callable[..., None], metrics: Any, *args: Any, **kwargs: Any) -> None:
        if self._part_keys and self._seconds_key in metrics:
            metrics = {**metrics, **{key: self._values[key] for key in self._part_keys}}
        log_metrics(metrics, *args, **kwargs)


def _are_same(value: float, logged: float | None) -> bool:
    return value == logged or (logged is not None and math.isnan(value) and math.isnan(logged))
