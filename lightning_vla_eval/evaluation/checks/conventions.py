"""Finds rollout observations in another form than the held-out ones.

The held-out rows come from anywhere in a demonstration, and the rollout's from the start of other episodes. So only
what stays the same counts as evidence, and where there is too little of it nothing is said.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lightning_vla_eval.policy.batches import leaves

# What datasets add for their own use, and no simulator could give.
_BOOKKEEPING = ("index", "_is_pad", "timestamp", "reward", "done", "success")


_TURNS: dict[str, Callable[[Tensor], Tensor]] = {
    "turned by 180 degrees": lambda images: images.flip(-2, -1),
    "flipped top to bottom": lambda images: images.flip(-2),
    "flipped left to right": lambda images: images.flip(-1),
    "turned 90 degrees anticlockwise": lambda images: images.rot90(1, (-2, -1)),
    "turned 90 degrees clockwise": lambda images: images.rot90(-1, (-2, -1)),
    "transposed": lambda images: images.mT,
    "transposed and turned by 180 degrees": lambda images: images.mT.flip(-2, -1),
}
_THUMBNAIL = 32
_MOST_ROWS = 32
#: The share of a picture that must agree under a turn and not without it. Objects that line up by chance cover less.
_TELLING_SHARE = 0.05
_LEAST_STATE_ROWS = 4
_LONGEST_STATE = 128


def observation_mismatches(held_out: Any, rollout: Any) -> list[str]:
    """One sentence for each difference in keys, shapes, types, value ranges and orientation."""
    expected, given = dict(leaves(held_out)), dict(leaves(rollout))
    found = []
    if missing := [key for key in expected if key not in given and not key.endswith(_BOOKKEEPING)]:
        found.append(f"Held-out batches have {_names(missing)}, which rollouts lack: they have {_names(list(given))}.")
    alike = []
    for key, theirs in expected.items():
        if (
            isinstance(theirs, Tensor)
            and isinstance(ours := given.get(key), Tensor)
            and ours.numel()
            and theirs.numel()
        ):
            if difference := _difference(theirs, ours):
                found.append(f"{_names([key])} {difference}.")
            else:
                alike.append(key)
    return found + misalignments(*({key: side[key] for key in alike} for side in (expected, given)))


def _names(keys: list[str]) -> str:
    return ", ".join(repr(key) if key else "a bare tensor" for key in keys)


def _difference(held_out: Tensor, rollout: Tensor) -> str | None:
    # Token ids and their masks are padded to the longest row, so their length and range may differ.
    are_tokens = all(side.ndim == 2 and not side.is_floating_point() for side in (held_out, rollout))
    if are_tokens:
        return None
    if held_out.shape[1:] != rollout.shape[1:]:
        return f"has shape {tuple(held_out.shape[1:])} in held-out batches, and {tuple(rollout.shape[1:])} in rollouts"
    if held_out.is_floating_point() != rollout.is_floating_point():
        return f"is {held_out.dtype} in held-out batches, and {rollout.dtype} in rollouts"
    (low, high), (our_low, our_high) = ([x.item() for x in torch.aminmax(side.float())] for side in (held_out, rollout))
    reach, our_reach = max(-low, high), max(-our_low, our_high)
    if held_out.ndim >= 4:
        # Images span their range in every batch, so that bytes, [0, 1] and [-1, 1] can be told apart.
        differs = max(reach, our_reach) > 4 * min(reach, our_reach) or (low < -0.05) != (our_low < -0.05)
    else:
        # A rollout starts from few states, so only another scale or a far offset is telling.
        width = max(high - low, our_high - our_low)
        differs = (
            max(reach, our_reach) > 10 * min(reach, our_reach) > 0
            or max(our_low - high, low - our_high) > 2 * width > 0
        )
    ranges = f"[{low:.3g}, {high:.3g}] in held-out batches, and in [{our_low:.3g}, {our_high:.3g}] in rollouts"
    return f"has values in {ranges}" if differs else None


def misalignments(held_out: Mapping[str, Tensor], rollout: Mapping[str, Tensor]) -> list[str]:
    """One sentence for each flipped or turned image and each state in another layout.

    Both map the same keys to batches, in any normalisation. Images are ``(B, [T,] C, H, W)`` or ``(B, [T,] H, W, C)``,
    and states ``(B, [T,] D)``.
    """
    found = []
    for key, theirs in held_out.items():
        theirs, ours = (side.detach().float().cpu() for side in (theirs, rollout[key]))
        comparable = theirs.shape[1:] == ours.shape[1:] and theirs.ndim >= 2
        if comparable and all(side.numel() and side.isfinite().all() for side in (theirs, ours)):
            difference = _orientation(theirs, ours) if theirs.ndim >= 4 else _layout(theirs, ours)
            if difference:
                found.append(f"{repr(key) if key else 'The observation'} {difference}.")
    return found


def _orientation(held_out: Tensor, rollout: Tensor) -> str | None:
    if min(held_out.shape[-3], held_out.shape[-1]) > 4:
        return None  # no dimension holds colours
    known, seen = _edges(_thumbnails(held_out)), _thumbnails(rollout)

    def agreement(images: Tensor) -> float:
        # With the best match only, as the held-out rows may show many other scenes.
        return (_edges(images) @ known.T).amax(dim=1).mean().item() / known.shape[1]

    scores = {name: agreement(turn(seen)) for name, turn in _TURNS.items()}
    best = max(scores, key=scores.__getitem__)
    if scores[best] - agreement(seen) < _TELLING_SHARE:
        return None
    return f"has another orientation in rollouts: it matches the held-out images once it is {best}"


def _thumbnails(images: Tensor) -> Tensor:
    """Small grey squares of unit contrast."""
    images = images[:_MOST_ROWS].flatten(0, -4)
    grey = images.mean(dim=1 if images.shape[1] <= 4 else 3)
    small = functional.adaptive_avg_pool2d(grey, _THUMBNAIL)
    return small / (small.std(dim=(1, 2), keepdim=True) + 1e-12)


def _edges(thumbnails: Tensor) -> Tensor:
    """Which way the brightness slopes at each pixel. It saturates, so that a small bright object gets few votes."""
    slopes = torch.cat([thumbnails.diff(dim=axis).flatten(1) for axis in (1, 2)], dim=1)
    return torch.tanh(slopes / 0.1)


def _layout(held_out: Tensor, rollout: Tensor) -> str | None:
    are_tokens = bool((held_out == held_out.round()).all())
    if are_tokens or len(held_out) < _LEAST_STATE_ROWS or not 2 < held_out.shape[-1] <= _LONGEST_STATE:
        return None
    (low, high), (our_low, our_high) = (side.flatten(0, -2).aminmax(dim=0) for side in (held_out, rollout))
    span = torch.maximum(high, our_high).max() - torch.minimum(low, our_low).min()
    width = torch.maximum(high - low, our_high - our_low)
    # A few rows may agree in one dimension by chance, as on a closed gripper.
    width = width.clamp(min=width.median())
    # gaps[i, j]: how far the rollout's dimension i lies from the held-out dimension j.
    gaps = torch.maximum(our_low[:, None] - high, low - our_high[:, None]).clamp(min=0)
    strays = (gaps.diagonal() > torch.maximum(3 * width, 0.2 * span)).nonzero()[:, 0]
    if not len(strays):
        return None
    worst = int(strays[gaps.diagonal()[strays].argmax()])
    # A start may lie at the edge of what demonstrations visit. It tells only from afar, or where values swap places.
    swapped = (gaps[strays][:, strays].amin(dim=1) < 0.05 * span).all()
    if not swapped and gaps[worst, worst] < 0.45 * span:
        return None
    return (
        f"seems to have another layout in rollouts: dimension {worst} is in [{low[worst]:.3g}, {high[worst]:.3g}] in "
        f"held-out batches, and in [{our_low[worst]:.3g}, {our_high[worst]:.3g}] in rollouts. Check the order of its "
        "values, and how it writes a rotation"
    )
