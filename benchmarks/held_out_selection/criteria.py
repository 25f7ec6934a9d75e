"""One of each family of definitions that were tried for the robust action error, and the published rivals.

Samples are ``(B, S, H, A)`` and the target is ``(B, 1, H, A)``, in standard deviations and with NaN where masked.
Lower is better.
"""

import numpy as np

EXECUTED = 4


def lengths(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.nanmean(values**2, axis=(2, 3)))


def _geometric_mean(values: np.ndarray) -> float:
    return np.exp(np.log(values + 0.03).mean())


def _motion(chunks: np.ndarray, degree: int) -> np.ndarray:
    """About its mean, of a polynomial through each chunk that has no padding."""
    powers = np.vander(np.linspace(-1, 1, chunks.shape[2]), degree + 1)
    return np.nanmean(np.var(powers @ np.linalg.pinv(powers) @ chunks, axis=2).mean(axis=2) ** 0.5)


def other_definitions(samples: np.ndarray, target: np.ndarray) -> dict[str, float]:
    distances = lengths(samples - target)
    roots = np.sqrt(distances).mean() ** 2
    shortfalls = {degree: max(0, _motion(target, degree) - _motion(samples, degree)) for degree in (1, 2, 7)}
    return {
        "geometric mean": _geometric_mean(distances),
        "median": np.median(distances),
        "geometric mean, executed steps": _geometric_mean(lengths((samples - target)[:, :, :EXECUTED])),
        "geometric mean, nearest sample": _geometric_mean(distances.min(axis=1)),
        "ours, with the motion of a line": roots + 4 * shortfalls[1],
        "ours, with all motion": roots + 4 * shortfalls[7],
        **{f"ours, with weight {weight}": roots + weight * shortfalls[2] for weight in (0, 2, 8)},
    }


def replan_overlap(samples: np.ndarray, episodes: np.ndarray) -> float:
    """Cho and Yun's: the distance between a chunk's tail and the head of the chunk drawn ``EXECUTED`` steps later."""
    same = episodes[:-EXECUTED] == episodes[EXECUTED:]
    tails, heads = samples[:-EXECUTED, :, EXECUTED:], np.roll(samples, 1, axis=1)[EXECUTED:, :, :-EXECUTED]
    return float(np.nanmean(lengths((tails - heads)[same])))


def critical_error(samples: np.ndarray, target: np.ndarray) -> float:
    """After arXiv 2606.29898: the MSE of the chunks in which the gripper changes. Without a gripper, that of all."""
    is_critical = np.nanmax(target[:, 0, :, -1], axis=1) - np.nanmin(target[:, 0, :, -1], axis=1) > 0.5
    return float(
        np.nanmean((samples - target)[is_critical if target.shape[-1] == 4 and is_critical.any() else ...] ** 2)
    )


def error_quantiles(residuals: np.ndarray) -> np.ndarray:
    return np.quantile(lengths(residuals) ** 2, np.arange(1, 20) / 20, axis=1).mean(axis=1)


def balance(quantiles: np.ndarray) -> np.ndarray:
    """Coverage-reliability balance (arXiv 2611.01565), from each checkpoint's ``error_quantiles``."""
    logs = np.log(quantiles)
    scaled = (logs - np.nanmin(logs, axis=0)) / (np.nanmax(logs, axis=0) - np.nanmin(logs, axis=0))
    return np.maximum(scaled[:, :9].mean(axis=1), scaled[:, 10:].mean(axis=1))
