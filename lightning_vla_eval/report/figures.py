"""Figures of success by condition, and of sampled chunks. They bypass pyplot, so they touch no global state."""

import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from lightning_vla_eval.analysis import SuccessCounts
from lightning_vla_eval.analysis.summary import ComparedCondition, ConditionSummary
from lightning_vla_eval.report.escaping import printable

#: Inches. Narrow, so that the text can still be read on a phone.
WIDTH = 5.0
# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#999999", "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442")
_MAX_DIMENSIONS = 8
_Row = ConditionSummary | ComparedCondition


def success_bars(rows: Sequence[Sequence[SuccessCounts]], title: str = "") -> Figure:
    """A bar for each condition's mean rate, and on it each seed's rate with its Wilson interval.

    Args:
        rows: for each condition, the reference first, the counts of each training seed.
        title: a figure with one stands alone, as in TensorBoard, and is wider than one on the report's page.
    """
    figure, plot, colours = _by_condition([seeds[0] for seeds in rows], 7.5 if title else WIDTH)
    rate, low, high = np.array([[(s.rate, s.low, s.high) for s in seeds] for seeds in rows], float).transpose(2, 0, 1)
    plot.barh(range(len(rows)), rate.mean(axis=1), color=colours, alpha=0.75)
    places = np.arange(len(rows))[:, None] + np.linspace(-0.45, 0.45, rate.shape[1] + 2)[1:-1]
    plot.hlines(places.ravel(), low.ravel(), high.ravel(), color="black", linewidth=0.8)
    plot.plot(rate.ravel(), places.ravel(), "o", color="black", markersize=2.5)
    plot.axvline(rate[0].mean(), color="black", linestyle=":", linewidth=1)
    plot.set(xlim=(0, 1.02), xlabel="success rate, with 95% Wilson intervals")
    plot.set_title(plain(title), loc="left")
    return figure


def gaps_figure(rows: Sequence[_Row], label: str) -> Figure:
    """Each mean gap with its interval, and a tick for each seed's."""
    figure, plot, colours = _by_condition(rows)
    gap, low, high = np.array([(row.contrast.gap, row.contrast.low, row.contrast.high) for row in rows], float).T
    seeds = np.array([[seed.gap for seed in row.contrast.seeds] for row in rows], float)
    places = np.arange(len(rows))
    plot.axvline(0, color="black", linestyle=":", linewidth=1)
    plot.hlines(places, low, high, color=colours, linewidth=5, alpha=0.75)
    plot.plot(seeds, places, "|", color="black", markersize=10, markeredgewidth=0.8)
    plot.plot(gap, places, "o", color="black", markersize=4.5)
    plot.set_xlabel(plain(textwrap.fill(label, 40, max_lines=1)))
    return figure


def _by_condition(rows: Sequence[_Row | SuccessCounts], width: float = WIDTH) -> tuple[Figure, Axes, list[str]]:
    """A line for each condition, with its axis named at the right, and a colour for each axis."""
    figure = Figure(figsize=(width, 0.8 + 0.3 * len(rows)), dpi=100, layout="constrained")
    plot = figure.subplots()
    axes = list(dict.fromkeys(row.axis for row in rows))
    plot.set_yticks(range(len(rows)), [_short(row.condition, 24) for row in rows])
    plot.set_ylim(len(rows) - 0.4, -0.6)
    plot.spines[["top", "right"]].set_visible(False)
    for place, row in enumerate(rows):
        if row.axis != "none" and (place == 0 or row.axis != rows[place - 1].axis):
            position = plot.get_yaxis_transform()
            plot.text(1.02, place, _short(row.axis, 14), transform=position, va="center", color="0.35", size="small")
    return figure, plot, [COLOURS[axes.index(row.axis) % len(COLOURS)] for row in rows]


def _short(name: str, most: int) -> str:
    half = (most - 1) // 2
    return plain(name if len(name) <= most else f"{name[:half]}\N{HORIZONTAL ELLIPSIS}{name[-half:]}")


def sampled_chunks(samples: np.ndarray, target: np.ndarray) -> Figure:
    """Samples ``(N, S, H, A)`` over the demonstrated ``(N, H, A)``: a column for each observation, a row for each
    of the first action dimensions. NaN leaves a gap."""
    count, draws, steps, size = samples.shape
    shown = min(size, _MAX_DIMENSIONS)
    height = 1.0 + 1.3 * shown
    figure = Figure(figsize=(7.5, height), dpi=100)
    figure.subplots_adjust(left=0.1, right=0.98, top=1 - 0.45 / height, bottom=0.55 / height, wspace=0.08, hspace=0.15)
    # One plot for each dimension, with the observations side by side in it: axes are what takes time to draw.
    places = np.arange(count)[:, None] * (steps + 1) + np.arange(steps + 1)
    gap = ((0, 0), (0, 0), (0, 1), (0, 0))
    lines = np.pad(np.concatenate([samples, target[:, None]], axis=1), gap, constant_values=np.nan)
    for dimension, plot in enumerate(figure.subplots(shown, squeeze=False)[:, 0]):
        series = lines[..., dimension].transpose(1, 0, 2).reshape(draws + 1, -1)
        drawn = plot.plot(places.ravel(), series[:-1].T, ".-", color=COLOURS[1], alpha=0.45, linewidth=1, markersize=2)
        drawn += plot.plot(places.ravel(), series[-1], ".-", color="black", linewidth=1.8, markersize=4)
        plot.vlines(places[:-1, -1], 0, 1, transform=plot.get_xaxis_transform(), color="lightgrey")
        plot.set(xticks=[], xlim=(-1, places.max()), ylabel=f"action {dimension}")
        plot.yaxis.set_major_locator(MaxNLocator(3))
    plot.set_xticks(places[:, :-1].mean(axis=1), [f"example {index + 1}" for index in range(count)])
    plot.tick_params(axis="x", length=0)
    plot.set_xlabel(f"the {steps} steps of each chunk")
    figure.legend([drawn[0], drawn[-1]], ["sampled", "demonstrated"], loc="upper center", ncols=2, frameon=False)
    return figure


def plain(text: str) -> str:
    """Keep matplotlib from reading a name as mathematics."""
    return printable(text).replace("$", r"\$")


def picture(figure: Figure) -> Image.Image:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
