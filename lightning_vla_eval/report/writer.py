"""Writes results into a run's folder: records and clips for ``report``, and curves and panels for TensorBoard."""

import os
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_vla_eval.analysis.trends import contraction
from lightning_vla_eval.records import (
    Branch,
    Episode,
    Evaluation,
    HeldOutScores,
    Origin,
    RecordWriter,
    read_records,
    read_scores,
)
from lightning_vla_eval.records.recipes import as_recipe
from lightning_vla_eval.records.types import Record
from lightning_vla_eval.report import tensorboard
from lightning_vla_eval.report.clips import episode_gif, save_clip

if TYPE_CHECKING:
    from lightning_vla_eval.evaluation import Result
    from lightning_vla_eval.sim.simulator import Video

_MOST_UNWRITTEN, _LONGEST_HISTORY = 400, 200


@contextmanager
def or_warn(task: str) -> Iterator[None]:
    """Turn an error into a warning: a picture or a full disk is not worth a training run."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"The evaluation could not {task}, and goes on: {type(error).__name__}: {error}", stacklevel=3)


class RunWriter:
    """Stores an :class:`Evaluator`'s results as TensorBoard curves, and as records that ``report`` reads.

    Close it, or use it in a ``with`` block. Every rank may call it, and only rank 0 writes.

    Args:
        folder: the run's folder.
        training_seed: lets ``report`` match this run with others of the same seed.
        run: the run's id. To go on with a run after a resume, pass the ``run`` attribute that its writer had.
        recipe: your settings, such as ``vars(args)``. ``report`` pools runs only where theirs are the same.

    Example:
        >>> with Evaluator(dataloader=held_out) as evaluator, RunWriter("runs/plain") as writer:  # doctest: +SKIP
        ...     writer.write(evaluator.evaluate(policy), step=500)
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        training_seed: int | None = None,
        run: str | None = None,
        *,
        recipe: Any = None,
    ) -> None:
        self.folder, self._is_resumed = Path(folder), run is not None
        self._origin = Origin.new(None if training_seed is None else int(training_seed), as_recipe(recipe or {}))
        self.run = run or self._origin.run
        self._records = RecordWriter(folder)
        self._summary_writer: Any = None
        self._unwritten: deque[Evaluation | HeldOutScores] = deque(maxlen=_MOST_UNWRITTEN)
        self._history: deque[HeldOutScores] = deque(maxlen=_LONGEST_HISTORY)
        #: The trends to warn of. Each is removed once it has been found.
        self.trends: list[Callable[[Sequence[HeldOutScores]], str | None]] = [contraction]
        self._has_bands = False

    def __enter__(self) -> "RunWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Write what could not be written before, and close the event file."""
        with or_warn(f"write its records to {self.folder}"):
            self._flush()
        if self._summary_writer:
            self._summary_writer.close()

    def write(self, result: "Result", step: int) -> None:
        """Store a result and draw it at ``step``. A full disk costs a warning, and the records follow later."""
        if result.rank == 0:
            if self._is_resumed:
                self._origin, self._is_resumed = self._continued(int(step)), False
            scores, evaluation = result.records(self._origin, int(step), cautions=result.cautions)
            with or_warn(f"write its records to {self.folder}"):
                self.store(scores, evaluation, result.videos)
            with or_warn("draw its curves"):
                self.add_curves(result, evaluation, int(step), self.folder, result.prefix)

    def store(
        self,
        scores: HeldOutScores | None,
        evaluation: Evaluation | None,
        videos: Sequence[tuple[Episode, "Video"]] = (),
    ) -> None:
        """Store records and clips. After an ``OSError``, the records are kept for the next call."""
        self._unwritten.extend(record for record in (scores, evaluation) if record)
        if scores and self.trends:
            self._history.append(replace(scores, protocol={}, by_loader={}))
            history = [each for each in self._history if _is_one_curve(each, scores)]
            for trend in [*self.trends]:
                if finding := trend(history):
                    self.trends.remove(trend)
                    warnings.warn(finding, stacklevel=2)
        self._flush()
        if evaluation:
            for episode, video in videos:
                save_clip(self.folder, evaluation, episode, episode_gif(episode, video.frames, video.frame_seconds))

    def add_curves(
        self, result: "Result", evaluation: Evaluation | None, step: int, folder: Path, prefix: str, bands: bool = True
    ) -> None:
        """Draw a result's keys under ``prefix`` and its panels, in an event file of this writer's own in ``folder``."""
        from torch.utils.tensorboard import SummaryWriter

        writer = self._summary_writer = self._summary_writer or SummaryWriter(
            str(folder), filename_suffix=".evaluation"
        )
        tags = {prefix + key.removeprefix(result.prefix): value for key, value in result.metrics.items()}
        for tag, value in tags.items():
            writer.add_scalar(tag, value, step)
        if bands and result.episodes and not self._has_bands:  # a run has one layout in all
            tensorboard.add_wilson_bands([writer], tags)
            self._has_bands = True
        self.add_panels(result, evaluation, [writer], prefix, step)
        writer.flush()

    def add_panels(
        self, result: "Result", evaluation: Evaluation | None, writers: Sequence[Any], prefix: str, x: int
    ) -> None:
        """Draw the figures and clips of a stored result in these ``SummaryWriter`` objects, at ``x`` on their axis."""
        panels = tensorboard.TensorBoardWriter(writers, prefix, x)
        for tag, chunks in result.sampled_chunks.items():
            with or_warn("plot the sampled chunks"):
                panels.add_chunks(tag, *chunks)
        for loader, detail in result.details.items():
            with or_warn("plot where the error lies"):
                panels.add_detail(loader, detail)
        if evaluation:
            with or_warn("plot the success rates"):
                panels.add_factored(evaluation)
            with or_warn("show the failures"):
                panels.add_clips(self.folder, evaluation)

    def _continued(self, step: int) -> Origin:
        """A new branch of the run, which goes on from what the folder holds before ``step``."""
        earlier: list[Record] = []
        for read in (read_scores, partial(read_records, warn=lambda _: None)):
            with suppress(OSError, ValueError):
                earlier += [record for record in read(self.folder) if record.run == self.run]
        parent = max((record.branch for record in earlier), key=attrgetter("started"), default=Branch())
        origin = Origin(self.run, self._origin.training_seed, parent)
        return origin.continued(step - 1, self._origin.branch.recipe or parent.recipe)

    def _flush(self) -> None:
        while self._unwritten:
            self._records.add(self._unwritten[0])
            self._unwritten.popleft()


def _is_one_curve(earlier: HeldOutScores, latest: HeldOutScores) -> bool:
    return earlier.key[:2] == latest.key[:2] and latest.branch.passed_through(earlier.branch, earlier.step)
