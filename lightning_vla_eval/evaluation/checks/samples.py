"""Finds what makes a held-out pass's scores meaningless: values that are not finite, and samples that never differ."""

from collections.abc import Iterator, Mapping

import numpy as np

from lightning_vla_eval.evaluation.held_out.scoring import HeldOutResult

#: A dimension drowns the rest where it has this share of the squared error, in a scale this far below all others.
_DROWNING_SHARE, _TINY_SCALE = 0.95, 0.01


def are_tied(one: Mapping[str, float], other: Mapping[str, float]) -> bool:
    """Whether two passes have exactly the same scores, as only the same policy would. Greedy tokens may tie anyway."""
    return one == other and any(score > 0 for key, score in one.items() if key.startswith("val/sample_spread"))


def sample_findings(found: HeldOutResult, num_samples: int) -> Iterator[tuple[str, str]]:
    """The kind and the message of each finding."""
    in_samples, in_targets = found.non_finite
    if in_samples:
        yield (
            "non-finite samples",
            f"The policy gave non-finite actions (NaN or infinity) for {in_samples} of {found.examples} held-out "
            "examples, so the val/ scores are NaN. Have its weights diverged, does it divide by a standard deviation "
            "of 0, or do the observations hold NaN?",
        )
    if in_targets:
        yield (
            "non-finite demonstrations",
            f"The demonstrated actions of {in_targets} of {found.examples} held-out examples hold non-finite values "
            "(NaN or infinity) that are not masked, so the val/ scores are NaN. Mask them, or drop those examples.",
        )
    if (dimension := _drowning_dimension(found)) is not None:
        yield (
            "drowning dimension",
            f"Action dimension {dimension} hardly varies in the demonstrations, so in its own scale its errors drown "
            "all the others'. If it is an idle joint's jitter, give action_scale as numbers, with a wide one for it.",
        )
    if found.scores["sample_spread"] == 0:
        yield (
            "equal samples",
            f"All {num_samples} samples of each observation are identical. That is right for a regression head or for "
            "greedy decoding; any other is ignoring its noise, or being given zeros.",
        )


def _drowning_dimension(found: HeldOutResult) -> int | None:
    samples, target = found.shown
    if found.scale is None or len(scale := np.array(found.scale)) != target.shape[-1]:
        return None
    errors = np.nansum(np.square((samples - target[:, None]) / scale), axis=(0, 1, 2))
    worst = int(errors.argmax())
    is_tiny = len(scale) > 2 and scale[worst] < _TINY_SCALE * np.delete(scale, worst).min()
    return worst if is_tiny and errors[worst] > _DROWNING_SHARE * errors.sum() else None
