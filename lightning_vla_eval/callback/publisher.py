"""Takes one validation's results to the Trainer's metrics, its loggers and the run's folder."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_vla_eval.analysis.contraction import contraction
from lightning_vla_eval.analysis.score_records import HeldOutScores, add_scores
from lightning_vla_eval.callback.evaluator import Results
from lightning_vla_eval.callback.keys import held_out_key, rollout_values, worst_case_values
from lightning_vla_eval.callback.monitors import monitored_keys
from lightning_vla_eval.callback.patches import Patches, is_a
from lightning_vla_eval.callback.tensorboard import Panels, add_wilson_bands
from lightning_vla_eval.evaluation import RolloutRunner
from lightning_vla_eval.report.clips import episode_gif, save_clip
from lightning_vla_eval.sim import Evaluation, RecordFile

_MOST_UNWRITTEN = 200
_LONGEST_HISTORY = 200


@contextmanager
def _or_warn(task: str) -> Iterator[None]:
    """A picture or a full disk is not worth a training run."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"VLAEvalCallback could not {task}, and goes on: {type(error).__name__}: {error}", stacklevel=3)


class Publisher:
    """Every rank must build it, and must call ``log``. Only rank 0 writes."""

    def __init__(self, trainer: Trainer, module: LightningModule, prefix: str, runner: RolloutRunner | None) -> None:
        self._trainer, self._module, self._prefix, self._runner = trainer, module, prefix, runner
        # A remote store cannot be appended to.
        folders = (trainer.log_dir, trainer.default_root_dir, ".")
        self._folder = next(folder for folder in folders if folder and "://" not in str(folder))
        self._records = RecordFile(self._folder)
        self._unwritten: deque[Callable[[], None]] = deque(maxlen=_MOST_UNWRITTEN)
        self._history: deque[HeldOutScores] = deque(maxlen=_LONGEST_HISTORY)
        self._warned_of_contraction = False

    @property
    def _step(self) -> int:
        """Where Lightning puts this validation on a curve."""
        return self._trainer.fit_loop.epoch_loop._batches_that_stepped

    @property
    def _writers(self) -> list[Any]:
        loggers: list[Any] = self._trainer.loggers if self._trainer.is_global_zero else []
        return [logger.experiment for logger in loggers if is_a(logger, "TensorBoardLogger")]

    def log(self, results: Results, patches: Patches) -> set[str]:
        """Log the keys, and return their names."""
        values: dict[str, float | None] = {**results.scores}
        worst_cases: dict[str, float] = {}
        if results.held_out:
            values["val/seconds"] = results.held_out_seconds
        if results.rollouts and self._runner:
            episodes, suite = results.rollouts.episodes, self._runner.rollouts.suite
            values |= rollout_values(episodes, suite) | {"rollout/seconds": results.rollout_seconds}
            worst_cases = worst_case_values(episodes, suite) if values["rollout/errors"] else {}
        trainer, is_fit = self._trainer, self._trainer.state.fn == "fit"
        # The curve keeps errors out of the rate. A monitor must not: they could lift a checkpoint to the top.
        monitored = monitored_keys(trainer) if is_fit else set()
        shown = self._tensors({key: value for key, value in values.items() if value is not None})
        judged = self._tensors(
            {key: each for key, each in worst_cases.items() if values[key] is None or self._prefix + key in monitored}
        )
        # The Trainer's properties would reduce the module's own metrics, before its hook has added to them.
        stores = trainer._logger_connector
        if is_fit:
            # Past `self.log`, which takes 0.4 ms and a collective for each of up to hundreds of keys.
            stores._callback_metrics.update(shown)
            stores._logged_metrics.update(shown)
            patches.around_next(stores, "log_eval_end_metrics", lambda log, metrics: log({**metrics, **shown}))
        else:  # `validate` returns only what went through it
            for name, value in shown.items():
                self._module.log(name, value, reduce_fx="max", sync_dist=True, batch_size=1)
        stores._callback_metrics.update(judged)
        return {self._prefix + key for key in values}

    def store(self, scores: HeldOutScores | None = None, evaluation: Evaluation | None = None) -> None:
        """Write these records, and any that could not be written before."""
        if not self._trainer.is_global_zero:
            return
        if scores:
            self._unwritten.append(partial(add_scores, self._folder, scores))
            self._note_contraction(scores)
        if evaluation:
            self._unwritten.append(partial(self._records.add, evaluation))
        with _or_warn(f"write its records to {self._folder}"):
            while self._unwritten:
                self._unwritten[0]()
                self._unwritten.popleft()

    def lay_out(self, keys: Iterable[str]) -> None:
        with _or_warn("lay out the Wilson bands"):
            add_wilson_bands(self._writers, keys)

    def draw(self, results: Results, evaluation: Evaluation | None) -> None:
        if not self._writers:
            return
        panels = Panels(self._writers, self._prefix, self._step)
        for index, result in enumerate(results.held_out):
            if result.samples is not None and result.target is not None:
                with _or_warn("plot the sampled chunks"):
                    tag = held_out_key("sampled_chunks", index, len(results.held_out))
                    panels.chunks(tag, result.samples, result.target)
        if evaluation and results.rollouts and self._runner:
            with _or_warn("plot the success rates"):
                panels.factored(evaluation)
            with _or_warn("film the failures"):
                for episode, film in self._runner.film(results.rollouts):
                    gif = episode_gif(episode, film.frames, film.frame_seconds)
                    panels.failure(episode, gif)
                    save_clip(self._folder, evaluation, episode, gif)

    def _note_contraction(self, scores: HeldOutScores) -> None:
        self._history.append(scores)
        if not self._warned_of_contraction and (finding := contraction(self._history)):
            self._warned_of_contraction = True
            warnings.warn(finding, stacklevel=2)

    def _tensors(self, values: dict[str, float]) -> dict[str, torch.Tensor]:
        joined = torch.tensor(list(values.values()), dtype=torch.float32, device=self._module.device)
        return {self._prefix + key: value.clone() for key, value in zip(values, joined, strict=True)}
