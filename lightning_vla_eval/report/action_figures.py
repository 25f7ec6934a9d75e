"""Figures of sampled against demonstrated actions, and of where their error lies."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lightning_vla_eval.records.details import HeldOutDetail, Trace
from lightning_vla_eval.report.figures import COLOURS, plain

_MAX_DIMENSIONS = 8


def error_figure(detail: HeldOutDetail) -> Figure:
    """The mean absolute error by action dimension, by step of the chunk and, where it is known, by phase."""
    parts = {"action dimension": detail.by_dimension, "step of the chunk": detail.by_step}
    parts |= {"% of the episode": detail.by_phase} if detail.by_phase else {}
    figure = Figure(figsize=(7.5, 2.4), dpi=100)
    figure.subplots_adjust(left=0.1, right=0.98, top=0.95, bottom=0.2, wspace=0.1)
    for plot, (label, errors) in zip(figure.subplots(1, len(parts), sharey=True), parts.items(), strict=True):
        width = 100 / len(errors) if label.startswith("%") else 1
        places = width * (np.arange(len(errors)) + 0.5 * (width > 1))
        plot.bar(places, np.array(errors, float), 0.85 * width, color=COLOURS[1])
        plot.xaxis.set_major_locator(MaxNLocator(8 if width == 1 else 5, integer=True, min_n_ticks=1, steps=[1, 2, 5]))
        plot.set(xlabel=label, xlim=(places[0] - 0.6 * width, places[-1] + 0.6 * width))
        plot.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("mean absolute error")
    return figure


def episodes_figure(traces: Sequence[Trace]) -> Figure:
    """Sampled chunks over the demonstrated actions, along whole episodes that stand side by side."""
    lengths = [int(trace.frames[-1]) + trace.target.shape[1] for trace in traces]
    gap = max(2, sum(lengths) // 30)
    offsets = np.cumsum([0, *(length + gap for length in lengths)])
    starts = np.concatenate([offset + trace.frames for offset, trace in zip(offsets, traces, strict=False)])
    samples, target = (np.concatenate(part) for part in zip(*(trace[2:] for trace in traces), strict=True))
    figure = _chunks_figure(starts, samples, target, offsets[1:-1] - gap / 2, marker="" if target.shape[1] > 1 else ".")
    names = [f"episode {plain(trace.episode[:30])}" for trace in traces]
    figure.axes[-1].set_xticks(offsets[:-1] + np.divide(lengths, 2), names)
    figure.axes[-1].set_xlabel(f"time, with a new chunk of {target.shape[1]} steps at each break")
    return figure


def sampled_chunks(samples: np.ndarray, target: np.ndarray) -> Figure:
    """Sampled chunks over the demonstrated ones, with a column for each observation and a row for each dimension.

    Args:
        samples: ``(N, S, H, A)``. The first 8 of the ``A`` dimensions are drawn.
        target: the demonstrated chunks, ``(N, H, A)``. NaN leaves a gap.
    """
    count, steps = target.shape[:2]
    starts = np.arange(count) * (steps + 1)
    figure = _chunks_figure(starts, samples[..., :_MAX_DIMENSIONS], target[..., :_MAX_DIMENSIONS], starts[1:] - 1, ".")
    figure.axes[-1].set_xticks(starts + (steps - 1) / 2, [f"example {index + 1}" for index in range(count)])
    figure.axes[-1].set_xlabel(f"the {steps} steps of each chunk")
    return figure


def _chunks_figure(
    starts: np.ndarray, samples: np.ndarray, target: np.ndarray, borders: np.ndarray, marker: str
) -> Figure:
    """A plot for each dimension, with each chunk at its start. They share it, as axes are what takes time to draw."""
    _, draws, steps, size = samples.shape
    height = 1.0 + (1.3 if size <= _MAX_DIMENSIONS else 0.9) * size
    figure = Figure(figsize=(7.5, height), dpi=100)
    figure.subplots_adjust(left=0.1, right=0.98, top=1 - 0.45 / height, bottom=0.55 / height, hspace=0.15)
    places = (starts[:, None] + np.arange(steps + 1)).ravel()
    gap = ((0, 0), (0, 0), (0, 1), (0, 0))
    lines = np.pad(np.concatenate([samples, target[:, None]], axis=1), gap, constant_values=np.nan)
    for dimension, plot in enumerate(figure.subplots(size, squeeze=False)[:, 0]):
        series = lines[..., dimension].transpose(1, 0, 2).reshape(draws + 1, -1)
        drawn = plot.plot(places, series[:-1].T, f"{marker}-", color=COLOURS[1], alpha=0.45, linewidth=1, markersize=2)
        drawn += plot.plot(places, series[-1], f"{marker}-", color="black", linewidth=1.6, markersize=4)
        plot.vlines(borders, 0, 1, transform=plot.get_xaxis_transform(), color="lightgrey")
        plot.set(xticks=[], xlim=(-1, places.max()), ylabel=f"action {dimension}")
        plot.yaxis.set_major_locator(MaxNLocator(3))
    plot.tick_params(axis="x", length=0)
    figure.legend([drawn[0], drawn[-1]], ["sampled", "demonstrated"], loc="upper center", ncols=2, frameon=False)
    return figure
