"""Figures of a run's held-out curves, and of the checkpoints that they pick."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.ndimage import gaussian_filter1d

from lightning_vla_eval.analysis.curves import Curves
from lightning_vla_eval.report.figures import COLOURS, WIDTH
from lightning_vla_eval.report.tables import METRIC_NAMES

#: Each metric's colour, marker and marker size. The sizes differ so that picks of the same step all show.
_STYLES = {
    "energy_score": (COLOURS[1], "o", 15),
    "velocity_loss": (COLOURS[3], "s", 10),
    "action_mse": (COLOURS[6], "D", 5.5),
    "reverse_kl": (COLOURS[4], "^", 13),
}
_TOGETHER = ("energy_score", "velocity_loss", "action_mse")
_WARM_UP = 0.1
_SMOOTHING = 0.04


def metrics_figure(curves: Curves) -> Figure:
    """Energy score, velocity loss and action MSE on one scale."""
    return _normalised(curves, _TOGETHER)


def reverse_kl_figure(curves: Curves) -> Figure:
    return _normalised(curves, ("action_mse", "reverse_kl"))


def success_figure(curves: Curves) -> Figure:
    """Success in its Wilson band, with what each metric would have picked."""
    figure, plot = _over_steps("success rate")
    steps = list(curves.success)
    rate, low, high = np.array([(s.rate, s.low, s.high) for s in curves.success.values()]).T
    plot.fill_between(steps, low, high, color="0.88", linewidth=0)
    plot.plot(steps, rate, ".-", color="black", linewidth=1.2)
    for metric in _TOGETHER:
        if found := curves.agreements.get(metric):
            _mark(plot, metric, steps[found.pick], rate[found.pick])
    _add_legend(figure, plot)
    return figure


def normalise(values: np.ndarray) -> np.ndarray:
    """Logarithms scaled to run from 0 to 1. A curve that is not positive throughout is scaled as it is."""
    scaled = np.log(values) if (values > 0).all() else values
    return (scaled - scaled.min()) / (np.ptp(scaled) or 1)


def warm_up_end(curves: Curves) -> int:
    """The first step drawn: the first tenth of the passes is cut, but never a pick."""
    steps = curves.steps
    cut = min(int(np.ceil(_WARM_UP * len(steps))), max(0, len(steps) - 3))
    return min([steps[cut], *(_pick(curves, metric) for metric in _drawn(curves, list(_STYLES)))])


def _drawn(curves: Curves, metrics: Sequence[str]) -> list[str]:
    return [metric for metric in metrics if np.isfinite(curves.scores.get(metric, [])).any()]


def _pick(curves: Curves, metric: str) -> int:
    if found := curves.agreements.get(metric):
        return list(curves.success)[found.pick]
    return curves.steps[int(np.nanargmin(curves.scores[metric]))]


def _normalised(curves: Curves, metrics: Sequence[str]) -> Figure:
    figure, plot = _over_steps("log scale, lowest to highest")
    for metric in _drawn(curves, metrics):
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


def _smoothed(values: np.ndarray) -> np.ndarray:
    # Mirrored through its ends, a curve keeps its slope there.
    padded = np.pad(values, len(values), mode="reflect", reflect_type="odd")
    return gaussian_filter1d(padded, max(0.8, _SMOOTHING * len(values)))[len(values) : -len(values)]


def _over_steps(label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(WIDTH, 3.3), layout="constrained")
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
        figure.legend(loc="outside upper center", ncols=3, frameon=False, columnspacing=1.2, handletextpad=0.4)
