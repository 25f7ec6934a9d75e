"""Finds what makes a held-out pass's scores meaningless: values that are not finite, and samples that never differ."""

from collections.abc import Iterator

from lightning_vla_eval.evaluation.held_out.scoring import HeldOutResult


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
    if found.scores["sample_spread"] == 0:
        yield (
            "equal samples",
            f"All {num_samples} samples of each observation are identical. That is right for a regression head; any "
            "other is ignoring its noise, or being given zeros.",
        )
