"""The definitions, in loops and float64, and the two-mode toy."""

import numpy as np
import torch
from scipy.spatial.distance import cdist


def by_definition(name, samples, target, mask=None, distance="rms", bandwidth=1.0):
    if name == "robust_action_error":
        terms = (by_definition(term, samples, target, mask) for term in ("root", "shortfall"))
        return next(terms) ** 2 + 4 * max(0, next(terms))
    scores = []
    for index in range(len(target)):
        keep = np.ones(target.shape[1:], dtype=bool)
        if mask is not None:
            keep &= mask[index].numpy().reshape([*mask.shape[1:], *[1] * (target.ndim - mask.ndim)])
        if not keep.any():
            continue
        x, y = samples[index].double().numpy()[:, keep], target[index].double().numpy()[keep]
        to_target, between, count = cdist(x, y[None])[:, 0], cdist(x, x), len(x)
        unit = np.sqrt(len(y)) if distance == "rms" else 1.0
        spread = between.sum() / max(count * (count - 1), 1) / unit
        kernel = np.exp(-(between**2) / (2 * bandwidth**2))
        formulas = {
            "root": np.sqrt(to_target / unit).mean(),
            "shortfall": name == "shortfall"
            and motion(target[index], keep) - np.mean([motion(each, keep) for each in samples[index]]),
            "energy_score": to_target.mean() / unit - spread / 2,
            "sample_spread": spread,
            "action_mse": ((x - y) ** 2).mean(),
            "reverse_kl": (to_target**2 / (2 * bandwidth**2) + np.log(kernel.mean(axis=1))).mean(),
        }
        scores.append(formulas[name])
    return float(np.mean(scores))


def motion(chunk, keep):
    squares = 0
    for values, counts in (
        zip(*(each.reshape(len(keep), -1).T for each in (chunk.double().numpy(), keep)), strict=True)
        if keep.ndim > 1
        else ()
    ):
        if (steps := np.flatnonzero(counts)).size:
            squares += len(steps) * np.polyval(np.polyfit(steps, values[steps], min(2, len(steps) - 1)), steps).var()
    return np.sqrt(squares / keep.sum())


def two_modes(*shape, centre=1.0, width=0.15):
    return centre * (2.0 * torch.randint(2, shape) - 1) + width * torch.randn(shape)


def two_mode_velocity(centre, width=0.15):
    """The exact field, with noise at zero, that carries N(0, 1) to an even mixture at +-centre."""

    def velocity(context, x, t):
        t = t.reshape(-1, *[1] * (x.ndim - 1))
        variance = (1 - t) ** 2 + (t * width) ** 2
        mode = centre * torch.tanh(t * centre * x / variance)
        return mode + (t * width**2 - (1 - t)) / variance * (x - t * mode)

    return velocity
