"""Figures of success by condition, and of a run's held-out curves.

They bypass pyplot, so they touch no global state.
"""

import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image
from scipy.ndimage import gaussian_filter1d

from lightning_vla_eval.analysis import SuccessCounts
from lightning_vla_eval.analysis.curves import Curves
from lightning_vla_eval.analysis.summary import ComparedCondition, ConditionSummary
from lightning_vla_eval.report.escaping import printable
from lightning_vla_eval.report.tables import METRIC_NAMES

#: Inches. Narrow, so that the text can still be read on a phone.
_WIDTH = 5.0
# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#999999", "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442")
#: Each metric's colour, marker and marker size. The sizes differ so that picks of the same step all show.
_STYLES = {
    "robust_action_error": ("black", "*", 19),
    "energy_score": (COLOURS[1], "o", 15),
    "velocity_loss": (COLOURS[3], "s", 10),
    "action_mse": (COLOURS[6], "D", 5.5),
    "reverse_kl": (COLOURS[4], "^", 13),
}
_MAIN_METRICS = ("robust_action_error", "energy_score", "velocity_loss", "action_mse")
_WARM_UP = 0.1
_SMOOTHING = 0.04
_Row = ConditionSummary | ComparedCondition


def success_bars(rows: Sequence[Sequence[SuccessCounts]], title: str = "") -> Figure:
    """A bar for each condition's mean rate, and on it each seed's rate with its Wilson interval.

    Args:
        rows: for each condition, the reference first, the counts of each training seed.
        title: a figure with one stands alone, as in TensorBoard, and is wider than one on the report's page.
    """
    figure, plot, colours = _by_condition([seeds[0] for seeds in rows], 7.5 if title else _WIDTH)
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


def metrics_figure(curves: Curves, metrics: Sequence[str] = _MAIN_METRICS) -> Figure:
    """Held-out metrics over the steps, each scaled from 0 to 1, with a marker at the step that it picks."""
    figure, plot = _over_steps("log scale, lowest to highest")
    for metric in _finite_metrics(curves, metrics):
        steps, values = np.array(curves.steps), np.array(curves.scores[metric])
        kept = (steps >= warm_up_end(curves)) & np.isfinite(values)
        steps, values = steps[kept], normalise(values[kept])
        colour, pick = _STYLES[metric][0], _pick(curves, metric)
        plot.plot(steps, values, ".-", color=colour, alpha=0.35, linewidth=0.9, markersize=4)
        plot.plot(steps, _smoothed(values), color=colour, linewidth=2)
        _mark(plot, metric, pick, values[steps == pick][0])
    plot.set_ylim(-0.08, 1.05)
    _add_legend(figure, plot)
    return figure


def success_figure(curves: Curves) -> Figure:
    """Success in its Wilson band, with what each metric would have picked."""
    figure, plot = _over_steps("success rate")
    steps = list(curves.success)
    rate, low, high = np.array([(s.rate, s.low, s.high) for s in curves.success.values()]).T
    plot.fill_between(steps, low, high, color="0.88", linewidth=0)
    plot.plot(steps, rate, ".-", color="black", linewidth=1.2)
    for metric in _MAIN_METRICS:
        if found := curves.agreements.get(metric):
            _mark(plot, metric, steps[found.pick], rate[found.pick])
    _add_legend(figure, plot)
    return figure


def picture(figure: Figure) -> Image.Image:
    """Render a figure as an RGB image."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def normalise(values: np.ndarray) -> np.ndarray:
    """Logarithms scaled to run from 0 to 1. A curve that is not positive throughout is scaled as it is."""
    scaled = np.log(values) if (values > 0).all() else values
    return (scaled - scaled.min()) / (np.ptp(scaled) or 1)


def warm_up_end(curves: Curves) -> int:
    """The first step to draw: it skips the first tenth of the passes, but never a step that a metric picks."""
    steps = curves.steps
    cut = min(int(np.ceil(_WARM_UP * len(steps))), max(0, len(steps) - 3))
    return min([steps[cut], *(_pick(curves, metric) for metric in _finite_metrics(curves, list(_STYLES)))])


def _by_condition(rows: Sequence[_Row | SuccessCounts], width: float = _WIDTH) -> tuple[Figure, Axes, list[str]]:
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


def plain(text: str) -> str:
    """Escape a name, so that matplotlib does not read it as mathematics."""
    return printable(text).replace("$", r"\$")


def _finite_metrics(curves: Curves, metrics: Sequence[str]) -> list[str]:
    return [metric for metric in metrics if np.isfinite(curves.scores.get(metric, [])).any()]


def _pick(curves: Curves, metric: str) -> int:
    """The step at which a metric is lowest: among those with rollouts, where there are enough."""
    if found := curves.agreements.get(metric):
        return list(curves.success)[found.pick]
    return curves.steps[int(np.nanargmin(curves.scores[metric]))]


def _smoothed(values: np.ndarray) -> np.ndarray:
    # Mirrored through its ends, a curve keeps its slope there.
    padded = np.pad(values, len(values), mode="reflect", reflect_type="odd")
    return gaussian_filter1d(padded, max(0.8, _SMOOTHING * len(values)))[len(values) : -len(values)]


def _over_steps(label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(_WIDTH, 3.3), layout="constrained")
    plot = figure.subplots()
    plot.set(xlabel="step", ylabel=label)
    plot.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    plot.spines[["top", "right"]].set_visible(False)
    return figure, plot


def _mark(plot: Axes, metric: str, step: int, value: float) -> None:
    colour, marker, size = _STYLES[metric]
    plot.plot(
        step,
        value,
        marker,
        label=METRIC_NAMES[metric],
        clip_on=False,
        zorder=3,
        color=colour,
        ms=size,
        mfc="none",
        mew=1.8,
    )


def _add_legend(figure: Figure, plot: Axes) -> None:
    if plot.get_legend_handles_labels()[0]:
        figure.legend(
            loc="outside upper center", ncols=2, frameon=False, markerscale=0.6, columnspacing=1.2, handletextpad=0.4
        )
