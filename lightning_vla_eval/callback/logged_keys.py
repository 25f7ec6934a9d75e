"""Takes a result's keys to the loggers and to ``callback_metrics``, and makes sure that they arrive unchanged."""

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
        self._until_logged = undo.enter_context(ExitStack())

    def log(self, result: Result, log: Callable[..., None]) -> None:
        """Log a result's keys. Every rank must call it, in ``on_validation_epoch_end``."""
        self.check(result.monitor_values)
        trainer, rounded = self._trainer, torch.tensor(list(result.metrics.values()), dtype=torch.float32)
        self._values |= zip(result.metrics, rounded.tolist(), strict=True)
        self.fresh, by_task = set(result.monitor_values), {}
        # The values are equal on all ranks, and their maximum is exact where their mean would be rounded.
        options = {"sync_dist": True, "reduce_fx": "max"} if trainer.world_size > 1 else {}
        for key, value in zip(result.metrics, rounded.to(trainer.strategy.root_device), strict=True):
            if "val_by_task/" in key and trainer.state.fn == "fit":
                by_task[key] = value.clone()
            else:
                log(key, value, batch_size=1, **options)

        def with_tasks(log_metrics: Callable[..., None], metrics: dict[str, float], step: int | None = None) -> None:
            is_ours = f"{result.prefix}val/seconds" in metrics
            log_metrics({**metrics, **{key: self._values[key] for key in by_task}} if is_ours else metrics, step)

        # `self.log` takes 0.3 ms and a collective for each key, and there may be hundreds of tasks. So theirs join the
        # others on the way into the loggers.
        trainer.callback_metrics.update(by_task)
        for logger in trainer.loggers if by_task else ():
            _lightning.wrap(logger, "log_metrics", with_tasks, self._until_logged)

    def finish(self, result: Result) -> None:
        """After the loggers have had the rates, give monitors those with each broken episode counted as a loss."""
        self._until_logged.close()
        monitored = {each.monitor for each in (*monitors_of(self._trainer), *plateau_schedulers(self._trainer))}
        for key, value in result.monitor_values.items() if self._trainer.state.fn == "fit" else ():
            if key not in result.metrics or (key in monitored and result.monitor_values is not result.metrics):
                _lightning.show_to_monitors(self._trainer, key, value, is_logged=key in result.metrics)
                self._values[key] = torch.tensor(value, dtype=torch.float32).item()
        self.check()

    def check(self, coming: Collection[str] = ()) -> None:
        """Refuse to go on where a key of ours holds another value than ours, or one of those ``coming`` holds any."""
        metrics = self._trainer.callback_metrics
        if lost := [key for key in self.fresh if key not in metrics and self._trainer.state.fn == "fit"]:
            _lightning.refuse_changed_lightning(f"{lost[0]} was logged, but is not in callback_metrics")
        held = {key: float(metrics[key]) for key in (*self._values, *coming) if key in metrics}
        if taken := [key for key, value in held.items() if repr(value) != repr(self._values.get(key))]:  # NaN is NaN
            raise InputError(
                f"The module logs {', '.join(taken)}, and so does VLAEvalCallback. Rename the module's, or give the "
                "callback a name, which is put before its keys."
            )

    def are_fresh(self, keys: Collection[str]) -> bool:
        """Whether a monitor that reads these keys now gets scores of the present weights."""
        self.check()
        return self.fresh.issuperset(keys)
