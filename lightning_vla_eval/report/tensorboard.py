"""Draws a result's panels in TensorBoard: the factored table, figures, clips and Wilson bands."""

import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary

from lightning_vla_eval.analysis import factored_rows
from lightning_vla_eval.analysis.ranking import score_key
from lightning_vla_eval.records import Evaluation, HeldOutDetail
from lightning_vla_eval.report.action_figures import episodes_figure, error_figure, sampled_chunks
from lightning_vla_eval.report.clips import saved_clips
from lightning_vla_eval.report.factored_table import markdown_table
from lightning_vla_eval.report.figures import picture, success_bars


class TensorBoardWriter:
    """Writes panels to ``SummaryWriter`` objects at one step, under tags that start with ``prefix``."""

    def __init__(self, writers: Sequence[Any], prefix: str, step: int) -> None:
        self._writers, self._prefix, self._step = writers, prefix, step

    def add_factored(self, evaluation: Evaluation) -> None:
        """The factored table, and its bars."""
        rows, title = factored_rows(evaluation.episodes), f"Success by condition at step {evaluation.step}"
        for writer in self._writers:
            writer.add_text(f"{self._prefix}rollout/table", markdown_table(rows), self._step)
        self._add_figure("rollout/success_by_axis", success_bars([[row] for row in rows], title))

    def add_chunks(self, tag: str, samples: np.ndarray, target: np.ndarray) -> None:
        """Sampled chunks over the demonstrated ones."""
        self._add_figure(tag, sampled_chunks(samples, target))

    def add_detail(self, loader: str, detail: HeldOutDetail) -> None:
        """Where the error lies, and sampled actions along whole episodes."""
        if detail.by_dimension:
            self._add_figure(score_key("error_breakdown", loader), error_figure(detail))
        if detail.traces:
            self._add_figure(score_key("episodes", loader), episodes_figure(detail.traces))

    def add_clips(self, folder: Path, evaluation: Evaluation) -> None:
        """The clips of an evaluation's failures that ``folder`` holds."""
        for episode, clip in saved_clips(folder, evaluation):
            self._add_image(f"failure/{episode.condition}", clip.read_bytes())

    def _add_figure(self, tag: str, figure: Any) -> None:
        picture(figure).save(file := io.BytesIO(), "PNG", compress_level=3)
        self._add_image(tag, file.getvalue())

    def _add_image(self, tag: str, encoded: bytes) -> None:
        """Add a PNG or a GIF. ``add_video`` writes a GIF too, but needs moviepy."""
        width, height = Image.open(io.BytesIO(encoded)).size
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=encoded)
        summary = Summary(value=[Summary.Value(tag=self._prefix + tag, image=image)])
        for writer in self._writers:
            writer._get_file_writer().add_summary(summary, self._step)


def add_wilson_bands(writers: Sequence[Any], keys: Iterable[str]) -> None:
    """Lay out the Custom Scalars tab: each condition's curve inside its band. A run has one layout in all."""
    layout: dict[str, dict[str, Any]] = {}
    for key in reversed(list(keys)):  # TensorBoard shows the last chart first
        prefix, found, condition = key.partition("rollout/success/")
        if found:
            bounds = [f"{prefix}rollout/success_{bound}/{condition}" for bound in ("low", "high")]
            layout.setdefault(f"{prefix}success in its 95% Wilson band", {})[condition] = ["Margin", [key, *bounds]]
    for writer in writers if layout else ():
        writer.add_custom_scalars(layout)
