"""The definitions that were tried for the robust action error, and the published rivals.

Each takes the samples' residuals ``(B, S, H, A)`` in standard deviations, with NaN where masked. Lower is better.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

EXECUTED = 4


def distances(residuals: np.ndarray, axis: int | tuple[int, ...] = (2, 3)) -> np.ndarray:
    return np.sqrt(np.nanmean(residuals**2, axis=axis))


def _mean(concave: Callable, lengths: Callable, residuals: np.ndarray) -> float:
    return float(np.nanmean(concave(lengths(residuals)).reshape(len(residuals), -1), axis=1).mean())


_CONCAVE = {
    "log": lambda d: np.log(d + 0.03),
    "fourth root": lambda d: d**0.25,
    "square root": np.sqrt,
    "plain": lambda d: d,
}
_LENGTHS = {
    "chunk": distances,
    "step": partial(distances, axis=3),
    "value": np.abs,
    "executed steps": lambda residuals: distances(residuals[:, :, :EXECUTED]),
    "first step": lambda residuals: distances(residuals[:, :, :1]),
}
CANDIDATES = {
    f"{name} of each {part}": partial(_mean, concave, lengths)
    for part, lengths in _LENGTHS.items()
    for name, concave in _CONCAVE.items()
} | {"median of each chunk": lambda residuals: float(np.median(distances(residuals)))}


def replan_overlap(samples: np.ndarray, episodes: np.ndarray) -> float:
    """Cho and Yun's: the distance between a chunk's tail and the head of the chunk drawn ``EXECUTED`` steps later."""
    same = episodes[:-EXECUTED] == episodes[EXECUTED:]
    tails, heads = samples[:-EXECUTED, :, EXECUTED:], np.roll(samples, 1, axis=1)[EXECUTED:, :, :-EXECUTED]
    return float(distances((tails - heads)[same]).mean())


def critical_error(residuals: np.ndarray, target: np.ndarray) -> float:
    """After arXiv 2606.29898: the MSE of the chunks in which the gripper changes. Without one, the MSE of all."""
    is_critical = np.nanmax(target[..., -1], axis=1) - np.nanmin(target[..., -1], axis=1) > 0.3
    return float(np.nanmean(residuals[is_critical if target.shape[-1] == 4 and is_critical.any() else ...] ** 2))


def error_quantiles(residuals: np.ndarray) -> np.ndarray:
    return np.quantile(distances(residuals) ** 2, np.arange(1, 20) / 20, axis=1).mean(axis=1)


def balance(quantiles: np.ndarray) -> np.ndarray:
    """Coverage-reliability balance (arXiv 2611.01565), from each checkpoint's ``error_quantiles``."""
    logs = np.log(quantiles)
    scaled = (logs - np.nanmin(logs, axis=0)) / (np.nanmax(logs, axis=0) - np.nanmin(logs, axis=0))
    return np.maximum(scaled[:, :9].mean(axis=1), scaled[:, 10:].mean(axis=1))
